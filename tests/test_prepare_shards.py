"""Shards: the same bytes however the work is cut, shared or interrupted, and no stale ones."""

import gzip
import json
import os
import random
import re
import subprocess
import sys
from collections import Counter
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from megak3.cli.prepare import prepare
from megak3.data import Corpus, CorpusWriter, load_tokenizer
from megak3.data.images import ImageWriter
from megak3.data.prepare import steps as prepare_steps
from megak3.data.prepare.parts import Part, cut, shard_size
from megak3.data.prepare.tokenise import encode_piece
from megak3.data.prepare.workspace import Workspace
from megak3.data.records import Reader
from megak3.data.shards import Executor
from megak3.errors import DataError
from tests.test_prepare import as_bytes, documents, jsonl
from tests.test_shards import slurm  # noqa: F401

ROOT = Path(__file__).parent.parent


@pytest.fixture
def small(monkeypatch):
    """Shards of 2 KiB, and ranges of 16 KiB."""
    monkeypatch.setattr("megak3.data.prepare.parts.SMALLEST", 2048)
    monkeypatch.setattr("megak3.data.prepare.parts._FILE_COST", 100)
    monkeypatch.setattr("megak3.data.prepare.job._TRIFLE", 0)
    monkeypatch.setattr("megak3.data.prepare.tokenise._CHUNK", 900)
    monkeypatch.setattr("megak3.data.prepare.shard_index._BLOCK", 5)
    monkeypatch.setattr("megak3.data.checksums.CHUNK", 1 << 14)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.fixture
def tokenised(monkeypatch):
    """The names of the files that were read, once for each shard."""
    names, real = [], prepare_steps.tokenise_shard

    def spy(parts, *rest):
        real(parts, *rest)
        names.extend(Path(part.path).name for part in parts)

    monkeypatch.setattr(prepare_steps, "tokenise_shard", spy)
    return names


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def run(source, name="out", **options):
    prepare([source], out=source.parent / name / "c", **{"tokenizer": "bytes"} | options)
    return source.parent / name / "c"


def files_of(out):
    return {x.name: x.read_bytes() for x in out.parent.rglob("[!.]*") if x.is_file()}


def numbered(name, count):
    return [f"{name} {n} " + "é" * (n % 40) for n in range(count)]


def write_mixed(folder, chance):
    """Every format, with sizes around a shard's."""

    def record():
        text = "".join(chance.choices("ab é\n", k=chance.choice([1, 9, 80, 700, 3000])))
        clips = [[f".{n % 3}.png" for n in range(chance.randrange(1, 7))] for _ in range(chance.randrange(3))]
        return {"text": text, "images": clips if chance.random() < 0.4 else []}

    for n in range(3):
        Image.new("RGB", (30, 30), (n, 0, 0)).save(folder / f".{n}.png")
    for number in range(12):
        records = [record() for _ in range(chance.choice([0, 1, 3, 25]))]
        lines = "".join(json.dumps(x) + chance.choice(["\n", "\r\n", "\n\n"]) for x in records).encode()
        kind = chance.choice(["jsonl", "jsonl", "jsonl.gz", "json", "txt", "parquet" if records else "txt"])
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(records), folder / f"{number:02}.{kind}", row_group_size=3)
            continue
        other = {"jsonl.gz": gzip.compress(lines), "json": json.dumps(records, indent=1).encode()}
        other["txt"] = "".join(x["text"] for x in records).encode()
        (folder / f"{number:02}.{kind}").write_bytes(other.get(kind, lines))


def passages(source):
    """Each document's pieces, from whole files."""
    found = [[]]
    for path in sorted(source.glob("[!.]*")):
        with path.open("rb") as file:
            for piece in Reader("text", "file").pieces(path, file):
                found[-1].append(piece)
                found += [[]] * piece.closes
    return found[:-1]


def ids_of(piece, tokenizer):
    return np.append(encode_piece(piece, tokenizer)[0], np.full(int(piece.closes), tokenizer.eos_id))


def write_in_one_pass(prefix, pieces, tokenizer):
    tokenizer.save(f"{prefix}.tokenizer")
    with CorpusWriter(prefix, tokenizer.vocab_size) as writer, ImageWriter(Path(f"{prefix}.images")) as album:
        for piece in pieces:
            for at, picture in encode_piece(piece, tokenizer)[1]:
                album.add(writer.tokens + at, picture)
            ids = ids_of(piece, tokenizer)
            writer.add(ids, np.array([len(ids)]), np.array([piece.closes]))
        album.finish(writer.tokens)


@pytest.mark.parametrize("seed", range(6))
def test_joined_shards_are_what_one_writer_writes(small, source, tmp_path, monkeypatch, seed):
    monkeypatch.setattr("megak3.data.records.PIECE", 500)
    monkeypatch.setattr("megak3.data.prepare.shard_index.EXACT", 0 if seed == 5 else 10**6)
    write_mixed(source, random.Random(seed))
    out, tokenizer = run(source, valid_fraction=0.3 * (seed % 2)), load_tokenizer("bytes")
    held, sides = documents(f"{out}.valid") if seed % 2 else [], {"c": [], "c.valid": []}
    for pieces in passages(source):
        ids = np.concatenate([ids_of(x, tokenizer) for x in pieces]).tolist()
        sides["c.valid" if ids in held else "c"] += pieces
    for name in filter(sides.get, sides):
        write_in_one_pass(tmp_path / "plain" / name, sides[name], tokenizer)
    assert files_of(out) == files_of(tmp_path / "plain/c")


@pytest.mark.parametrize("kind", ["chat", "pairs"])
def test_workers_and_shards_change_no_conversation(source, monkeypatch, capsys, caplog, kind):
    def turns(n, reply):
        return [{"role": "user", "content": f"q{n}"}, {"role": "assistant", "content": reply * (1 + n % 9)}]

    records = [
        {"messages": turns(n, "a")}
        if kind == "chat"
        else {"chosen": turns(n, "a"), "rejected": turns(n, "b")}
        for n in range(120)
    ]
    for record in records[99:]:
        record["thinking"], record["reasoning_effort"] = False, "low"
    (source / "a.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records))
    whole = run(source, "whole", valid_fraction=0.2, **{kind: True})
    monkeypatch.setattr("megak3.data.prepare.parts.SMALLEST", 2048)
    monkeypatch.setattr("megak3.data.prepare.job._FEW_RANGES", 0 if kind == "chat" else 99)
    capsys.readouterr(), caplog.clear()
    out = run(source, valid_fraction=0.2, workers=2 if kind == "chat" else 1, **{kind: True})
    assert files_of(out) == files_of(whole)
    assert caplog.text.count("`thinking` is false") == 1 and "a.jsonl, line 100: " in caplog.text
    corpus = Corpus(out)
    longest = np.diff(corpus.document_ends(0, len(corpus)), prepend=0).max()
    said = rf"c.mask: {corpus.mask.sum():,} tokens are the assistant's.* --data.seq-len {longest};"
    assert re.search(said, capsys.readouterr().out)


def test_a_million_tiny_files_make_few_shards_and_a_change_stays_local():
    files = [Part(f"/data/{n}.txt", None, False, [100, 0, 0], 0, 100) for n in range(30_000)]
    assert shard_size(files * 34) == 1 << 22 and shard_size(files * 31, 1 << 22) == 1 << 22
    before, after = (
        {tuple(x.path for x in run) for run in cut(given, Reader("text", "file"), 1 << 22)}
        for given in (files, files[:7000] + files[7001:])
    )
    assert 15 < len(before) < 60 and len(after - before) == 1


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\n\n", b"\r\r\n"])
def test_parts_of_a_file_name_the_true_line(small, source, tokenised, capsys, ending):
    lines = jsonl(numbered("a", 300)).splitlines()
    lines[17], lines[250] = b"{", b"{"
    (source / "a.jsonl").write_bytes(b"\xef\xbb\xbf" + ending.join(lines))
    each = len(ending.splitlines())
    places = [f"a.jsonl, line {n * each + 1}: it is not JSON" for n in (17, 250)]
    with pytest.raises(DataError, match="(?s)" + ".*".join(places)):
        run(source)
    assert len(tokenised) >= 8
    tokenised.clear()
    expected = [x for n, x in enumerate(numbered("a", 300)) if n not in (17, 250)]
    assert documents(run(source, skip_bad=True)) == as_bytes(expected)
    assert len(tokenised) == 2 and re.search("(?s)" + ".*".join(places), capsys.readouterr().err)


def test_parts_of_a_table_name_the_true_row(small, source, tokenised, capsys):
    texts = numbered("a", 400)
    values = pa.array([b"caf\xe9" if n == 333 else x.encode() for n, x in enumerate(texts)]).view(pa.string())
    pq.write_table(pa.table({"text": values}), source / "a.parquet", row_group_size=50, compression="none")
    with pytest.raises(DataError, match=r"a.parquet, row 334: it is not valid UTF-8"):
        run(source)
    assert len(tokenised) > 3
    assert documents(run(source, skip_bad=True)) == as_bytes(texts[:333] + texts[334:])
    assert "a.parquet, row 334" in capsys.readouterr().err


def with_a_truncated_file(source):
    for name in "abc":
        (source / f"{name}.jsonl").write_bytes(jsonl(numbered(name, 40)))
    (source / "z.jsonl.gz").write_bytes(gzip.compress(jsonl(numbered("z", 2000)))[:-200])
    with pytest.raises(DataError, match=r"(?s)z.jsonl.gz is damaged.*3 of 4 shards are finished"):
        run(source)
    return [x for name in "abc" for x in numbered(name, 40)]


@pytest.mark.parametrize("remedy", ["mend", "remove", "skip"])
def test_one_bad_file_costs_only_its_own_shard(small, source, tokenised, caplog, capsys, remedy):
    good = with_a_truncated_file(source)
    tokenised.clear()
    if remedy == "mend":
        (source / "z.jsonl.gz").write_bytes(gzip.compress(jsonl(numbered("z", 2000))))
    elif remedy == "remove":
        (source / "z.jsonl.gz").unlink()
    found = documents(out := run(source, skip_bad=remedy == "skip"))
    assert found == as_bytes(good + numbered("z", len(found) - len(good)))
    assert len(found) - len(good) in {"mend": [2000], "remove": [0], "skip": range(1700, 2000)}[remedy]
    assert set(tokenised) <= {"z.jsonl.gz"} and "Going on from 3 of" in caplog.text
    printed = capsys.readouterr()
    assert ("z.jsonl.gz is damaged" in printed.err) == ("Skipped 1 bad" in printed.out) == (remedy == "skip")
    assert [x.name for x in out.parent.glob(".*")] == [".c.prepared"]


def edit_in_secret(path):
    """The same size and modification time."""
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b"a 1 ", b"A 1 "))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda source: edit_in_secret(source / "a.jsonl"),
        lambda source: Image.new("RGB", (99, 99)).save(source / ".p.png"),
        lambda source: load_tokenizer("bytes", eos="[PAD]").save(source / ".tokenizer"),
        lambda source: {"eos": "[BOS]"},
        lambda source: {"max_patches": 4},
        lambda source: {"image_field": None},
        lambda source: {"document": "line"},
        lambda source: {"field": "other"},
    ],
)
def test_nothing_stale_is_reused(small, source, change, finished):
    load_tokenizer("bytes").save(source / ".tokenizer")
    Image.new("RGB", (60, 60)).save(source / ".p.png")
    records = [{"text": x, "other": "o", "images": [".p.png"]} for x in numbered("a", 12)]
    (source / "a.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records))
    (source / "b.txt").write_text("line\n" * 200)
    options = {"tokenizer": str(source / ".tokenizer")}
    first = files_of(run(source, "out" if finished else "first", **options))
    if not finished:
        with pytest.raises(DataError, match="is none"):
            run(source, valid_fraction=0.01, **options)
    options |= change(source) or {}
    assert files_of(run(source, **options)) == files_of(run(source, "fresh", **options)) != first


def test_shards_with_skipped_records_need_the_flag(small, source):
    (source / "a.jsonl").write_bytes(jsonl(numbered("a", 20)) + b"{\n")
    with pytest.raises(DataError, match="is none"):
        run(source, skip_bad=True, valid_fraction=0.01)
    with pytest.raises(DataError, match=r"--skip-bad.*a.jsonl, line 21"):
        run(source)


def test_a_late_command_finds_the_job_done(small, source, tokenised, capsys):
    (source / "a.jsonl").write_bytes(jsonl(["a"]) + b"{\n")
    out = run(source, skip_bad=True)
    capsys.readouterr()
    run(source, skip_bad=True)
    printed = capsys.readouterr()
    assert tokenised == ["a.jsonl"] and "was made from this input" in printed.out and "line 2" in printed.err
    Path(f"{out}.bin").write_bytes(b"oops")
    assert documents(run(source, skip_bad=True)) == as_bytes("a")


def test_a_file_that_changes_under_the_command_is_refused(small, source, monkeypatch):
    (source / "a.jsonl").write_bytes(jsonl(["a 1 "]))
    monkeypatch.setattr("megak3.data.prepare.job._probe", lambda *_: edit_in_secret(source / "a.jsonl"))
    with pytest.raises(DataError, match=r"a.jsonl changed after the command began"):
        run(source)


def in_a_fork(action):
    if not (child := os.fork()):
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return child


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_death_before_any_rename_or_sync_leaves_old_or_new_files_and_can_be_resumed(small, source):
    def die_at(moment):
        calls = count()
        for name in ("fsync", "rename", "replace"):
            real = getattr(os, name)
            setattr(os, name, lambda *x, real=real: os._exit(9) if next(calls) == moment else real(*x))
        run(source, f"out{moment}", valid_fraction=0.2)

    (source / "a.jsonl").write_bytes(jsonl(numbered("a", 20)))
    (source / "b.jsonl").write_bytes(jsonl(numbered("b", 20)))
    expected = run(source, valid_fraction=0.2)
    for moment in count():
        (out := source.parent / f"out{moment}/c").parent.mkdir()
        with CorpusWriter(out, 288) as old:
            old.add(np.array([1]), np.array([1]), np.array([True]))
        if not (status := status_of(in_a_fork(lambda: die_at(moment)))):  # noqa: B023
            break
        assert status == 9
        if Path(f"{out}.idx").exists():
            assert Corpus(out).read(0, len(Corpus(out)), 288).tolist() in (
                [1],
                Corpus(expected).tokens.tolist(),
            )
        assert files_of(run(source, f"out{moment}", valid_fraction=0.2)) == files_of(expected)
    assert moment > 50


@pytest.mark.filterwarnings("ignore:.*fork")
def test_commands_at_once_read_each_file_once(small, source, tmp_path, monkeypatch):
    def logged(parts, *rest, real=prepare_steps.tokenise_shard):
        with (tmp_path / "log").open("a") as log:
            log.write(f"{Path(parts[0].path).name}\n")
        real(parts, *rest)

    for n in range(20):
        (source / f"{n}.jsonl").write_bytes(jsonl(numbered(n, 20)))
    expected = files_of(run(source, "alone", valid_fraction=0.1))
    monkeypatch.setattr(prepare_steps, "tokenise_shard", logged)
    for name in "abc":
        children = [in_a_fork(lambda: run(source, name, valid_fraction=0.1)) for _ in range(4)]  # noqa: B023
        assert list(map(status_of, children)) == [0] * 4
        assert files_of(tmp_path / name / "c") == expected
    assert Counter((tmp_path / "log").read_text().split()) == {f"{n}.jsonl": 3 for n in range(20)}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_another_job_for_the_same_output_is_refused(source, tmp_path):
    def other():
        with pytest.raises(DataError, match="another `megak3 prepare` is writing"):
            run(source)

    (source / "a.txt").write_text("a")
    (tmp_path / "out").mkdir()
    space = Workspace(tmp_path / "out/.c.prepare")
    with space.arriving():
        space.stay()
    assert status_of(in_a_fork(other)) == 0
    with space.leaving() as last:
        assert last
    assert not space.folder.exists()


def test_sigkill():
    command = [sys.executable, ROOT / "tools/kill_prepare.py", "--megabytes", "30", "--kills", "2"]
    printed = subprocess.check_output([*command, "--workers", "1", "--commands", "2"], text=True)
    assert printed.count("files are the same") == 2


@pytest.mark.parametrize("exact", [0, 10**6])
def test_validation_sees_every_kind_of_periodic_input_and_no_copy_of_training(source, monkeypatch, exact):
    monkeypatch.setattr("megak3.data.prepare.shard_index.EXACT", exact)
    (source / "a.jsonl").write_bytes(jsonl(f"{'abcd'[n % 4]}{n % 8000}" for n in range(10_000)))
    out = run(source, valid_fraction=0.01)
    held = documents(f"{out}.valid")
    assert len(held) == 100 if exact else 65 < len(held) < 135
    assert {chr(x[0]) for x in held} == set("abcd")
    assert not set(map(tuple, held)) & set(map(tuple, documents(out)))


@pytest.mark.parametrize(
    ("texts", "held", "parted"),
    [([*"abcdefghij", *"z" * 90], 10, False), ([*"abcdefgh"] * 2, 2, False), ([*"ab"] * 200, 40, True)],
)
def test_validation_among_many_copies(source, capsys, texts, held, parted):
    (source / "a.jsonl").write_bytes(jsonl(texts))
    out = run(source, valid_fraction=0.1)
    train, valid = ({x[0] for x in documents(prefix)} for prefix in (out, f"{out}.valid"))
    assert Corpus(f"{out}.valid").documents == held
    assert len(train & valid) == 2 * parted and ("holds copies" in capsys.readouterr().out) == parted


def test_a_file_that_cannot_be_divided_is_named(small, source, caplog):
    (source / "a.txt").write_text("line\n" * 30_000)
    assert Corpus(run(source)).documents == 1
    assert re.search(r"one worker reads .*a.txt", caplog.text)


def test_slurm_workers_write_the_same_files(small, source, slurm):  # noqa: F811
    (source / "a.jsonl").write_bytes(jsonl(numbered("a", 200)))
    out = run(source, workers=1, executor=Executor("slurm", "cpu"))
    assert files_of(out) == files_of(run(source, "local"))
