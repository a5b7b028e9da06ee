"""`megak3 curate`, from files to a folder that `prepare` reads."""

import datetime
import gzip
import io
import json
import os
import random
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

pytest.importorskip("datatrove", reason="needs the curate extra")

from megak3.cli import main
from megak3.cli.curate import curate
from megak3.cli.prepare import prepare
from megak3.curation import matching, pipeline, plan, scan
from megak3.curation.settings import Evals
from megak3.data import Corpus
from megak3.data.shards import Executor
from megak3.errors import ConfigError, DataError
from tests.curation import chinese, photo, prose, write_jsonl
from tests.test_shards import slurm  # noqa: F401


@pytest.fixture(autouse=True)
def a_shard_for_each_file(monkeypatch, tmp_path):
    monkeypatch.setattr(plan, "_FILE_BYTES", plan.SHARD_BYTES)
    monkeypatch.chdir(tmp_path)


def run(*files, out="out", workers=1, **flags):
    curate([Path(x) for x in files or ["in"]], out=Path(out), workers=workers, **flags)
    return kept("train", out)


def read(path):
    return [json.loads(line) for line in gzip.decompress(Path(path).read_bytes()).splitlines()]


def kept(split, out="out"):
    return [
        x for name in json.loads(Path(out, "curated.json").read_text())[split] for x in read(f"{out}/{name}")
    ]


def texts(records):
    return [record["text"] for record in records]


def contents(out):
    files = (x for x in Path(out).rglob("*") if x.is_file() and ".curate" not in x.parts)
    return {str(x.relative_to(out)): x.read_bytes() for x in files}


def spread(documents, files=3):
    for n in range(files):
        write_jsonl(
            Path(f"in/{n}.jsonl"), documents[n * len(documents) // files : (n + 1) * len(documents) // files]
        )


def shingles(text):
    words = text.replace(".", "").split()
    return {tuple(words[at : at + 5]) for at in range(len(words) - 4)}


def jaccard(a, b):
    return len(a & b) / len(a | b)


def families(seed, size=120):
    """Each document is new, or an earlier one with up to 12 words changed."""
    rng, documents = random.Random(seed), []
    for n in range(size):
        words = (rng.choice(documents) if n and rng.random() < 0.7 else prose(1000 * seed + n)).split()
        for _ in range(rng.choice([0, 2, 4, 5, 6, 12])):
            words[rng.randrange(len(words))] = f"edit{rng.randrange(10**6)}"
        documents.append(" ".join(words))
    return documents


@pytest.mark.parametrize(("seed", "similarity"), [(0, 0.8), (1, 0.8), (2, 0.6), (3, 0.9)])
def test_copies_and_the_split_match_a_comparison_of_all_pairs(seed, similarity):
    spread(documents := families(seed))
    expected = {}
    for text in documents:
        if all(jaccard(shingles(text), other) < similarity for other in expected.values()):
            expected[text] = shingles(text)
    assert texts(run(similarity=similarity)) == list(expected)
    for note in read("out/removed.jsonl.gz"):
        copy, first = (int(x["file"][3]) * 40 + x["number"] - 1 for x in (note, note["kept"]))
        assert first < copy and documents[first] in expected
        actual = jaccard(shingles(documents[copy]), expected[documents[first]])
        assert note["detail"] == ("" if note["rule"] == "exact-copy" else f"similarity {actual:.3f}")

    train, valid = texts(run(similarity=similarity, valid_fraction=0.3)), texts(kept("valid"))
    assert sorted(train + valid) == sorted(expected) and len(valid) == round(0.3 * len(expected))
    assert max(jaccard(expected[a], expected[b]) for a in train for b in valid) < 0.5
    assert texts(run(dedup="exact")) == list(dict.fromkeys(documents))
    assert not Path("out/valid").exists()


def test_a_chain_stays_on_one_side_though_its_ends_share_nothing():
    words = prose(0, 1000).split()
    chain = [" ".join(words[at : at + 200]) for at in range(0, 800, 40)]
    random.Random(0).shuffle(chain)
    spread(chain + [prose(n) for n in range(1, 21)])
    train = texts(run(valid_fraction=0.4))
    assert len(kept("valid")) == 16 and set(chain) <= set(train)
    shutil.rmtree("in")
    spread(chain)
    with pytest.raises(DataError, match="one group of similar"):
        run(valid_fraction=0.4)


def test_what_counts_as_a_copy():
    hanzi = chinese(0)
    distinct = [hanzi, chinese(1), "a + b", "a - b", "2 + 2 = 4", "2 + 3 = 5", "Yes.", "No.", "कल", "काल"]
    spread([*distinct, hanzi[:150] + "改" + hanzi[151:], hanzi.replace("\n", "\r\n"), "YES!"])
    assert texts(run()) == distinct
    assert [x["rule"] for x in read("out/removed.jsonl.gz")] == ["near-copy", "exact-copy", "near-copy"]


def test_a_shared_template_is_reported_and_hides_no_copy(monkeypatch, capsys):
    monkeypatch.setattr(matching, "DEPTH", 4)
    pages = [f"{prose(0, 150)} {prose(n, 50)}" for n in range(1, 100)]
    spread([*pages, pages[0] + " Edited."])
    assert texts(run()) == pages
    assert "share a template" in capsys.readouterr().err


def test_workers_change_no_byte(slurm):  # noqa: F811
    spread([*families(0, 40), "?!"], files=4)
    run(valid_fraction=0.2)
    run(valid_fraction=0.2, out="other", workers=2)
    run(valid_fraction=0.2, out="cluster", executor=Executor("slurm", "cpu"))
    assert contents("out") == contents("other") == contents("cluster")


def test_a_stop_at_any_write_changes_no_byte(monkeypatch):
    class Killed(BaseException):
        pass

    def stopping(function):
        def call(*args):
            if next(calls) == when:
                raise Killed
            return function(*args)

        return call

    spread([prose(1, 20), prose(2, 20), prose(1, 20), prose(3, 20)], files=2)
    run(out="expected", valid_fraction=0.3)
    run("in/0.jsonl", out="earlier")
    monkeypatch.setattr(os, "fsync", stopping(lambda descriptor: None))
    monkeypatch.setattr(os, "replace", stopping(os.replace))
    for when in count():
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("earlier", "out", ignore=shutil.ignore_patterns("scans"))
        calls = count()
        try:
            run(valid_fraction=0.3)
            break
        except Killed:
            assert not Path("out/curated.json").exists() or contents("out") in map(
                contents, ("earlier", "expected")
            )
        run(valid_fraction=0.3)
        assert contents("out") == contents("expected"), when
    assert when > 30


def test_only_what_changed_is_read_again(monkeypatch):
    read_files, original = [], scan.read_documents
    monkeypatch.setattr(scan, "read_documents", lambda *x: read_files.append(str(x[0].path)) or original(*x))

    def files_read(**flags):
        read_files.clear()
        run(**flags)
        return [name[3] for name in read_files]

    spread([prose(n) for n in range(6)])
    Path("in/1.jsonl").write_text('{"text": "Sound."}\n{"text": \n')
    with pytest.raises(DataError, match=r"(?s)1.jsonl, line 2: it is not JSON.*2 of 3 shards are finished"):
        run()
    assert not Path("out/curated.json").exists()
    write_jsonl(Path("in/1.jsonl"), ["Mended."])
    assert files_read() == ["1"]
    assert files_read() == files_read(similarity=0.9) == []
    before = os.stat("in/1.jsonl")
    os.utime(write_jsonl(Path("in/1.jsonl"), ["Varied."]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert files_read() == ["1"] and "Varied." in texts(kept("train"))
    os.remove("out/train/000001.jsonl.gz")
    assert files_read() == [] and len(kept("train")) == 5
    for item in (prose(0), prose(1)):
        Path("items.txt").write_text(item)
        assert files_read(evals=Evals((Path("items.txt"),))) == ["0", "1", "2"]
        assert len(kept("train")) == 4 and item not in texts(kept("train"))
    shutil.rmtree("out/.curate")
    assert len(run("in/0.jsonl")) == 2 and os.listdir("out/train") == ["000000.jsonl.gz"]


def test_formats_places_and_prepare():
    Path("in").mkdir()
    Path("in/a.txt.gz").write_bytes(
        gzip.compress(b"\xef\xbb\xbf\r\nOne,\r\ntwo.\r\n\r\n\r\nThree.\r\n \r\nThree.")
    )
    day = datetime.date(2024, 1, 2)
    rows = {"body": ["Four.", None, "Four."], "text": ["x"] * 3, "day": [day] * 3}
    pq.write_table(pa.table(rows), "in/b.parquet")
    Path("in/c.jsonl").write_text('\n{"body": "Five.", "odd": "\\ud800"}\nnot json\n{"body": ""}')
    main("curate in --out out --field body --document paragraph --skip-bad --workers 1".split())  # noqa: SIM905
    assert kept("train") == [
        {"text": "One,\ntwo.\n", "source": "in/a.txt.gz, line 2"},
        {"text": "Three.\n", "source": "in/a.txt.gz, line 6"},
        {"text": "Four.", "original_text": "x", "day": "2024-01-02"},
        {"text": "Five.", "odd": "\ud800"},
    ]
    report = Path("out/report.txt").read_text()
    for place in ("a.txt.gz, line 8", "kept: in/a.txt.gz, line 6", "b.parquet, row 2", "b.parquet, row 3"):
        assert place in report
    assert "c.jsonl, line 3: it is not JSON" in report and "c.jsonl, line 4" in report
    prepare([Path("out")], tokenizer="bytes", out=Path("tokens"))
    assert len(Corpus("tokens")) == sum(len(text) + 1 for text in texts(kept("train")))


def test_images_and_clips(capsys):
    Path("in").mkdir()
    for n in range(8):
        photo(n).save(f"in/{n}.png")
        photo(n).resize((90, 90)).save(f"in/{n}.jpg", quality=70)
    photo(7).save(inline := io.BytesIO(), "PNG")
    pq.write_table(pa.table({"text": ["Inline."], "pics": [[{"bytes": inline.getvalue()}]]}), "in/b.parquet")
    records = [
        ("Describe <image>.", ["0.png"]),
        ("Describe <image>.", ["1.png"]),
        ("Describe <image>.", ["0.jpg"]),
        ("What colour is it?", ["1.jpg"]),
        ("", [[f"{n}.png" for n in range(2, 7)]]),
        ("", [[f"{n}.jpg" for n in range(3, 7)]]),
        ("Describe <image>.", []),
    ]
    write_jsonl(Path("in/a.jsonl"), [{"text": x, "pics": y, "id": n} for n, (x, y) in enumerate(records)])

    def ids(**flags):
        return [x.get("id") for x in run("in/a.jsonl", "in/b.parquet", image_field="pics", **flags)]

    assert ids(repeated_images="remove") == [0, 1, 4, 6, None]
    for fraction in (0.2, 0.4, 0.6, 0.8):
        train = ids(valid_fraction=fraction)
        assert (1 in train) == (3 in train)
    assert ids() == [0, 1, 3, 4, 6, None]
    assert "1 kept record(s) only have images that came before" in capsys.readouterr().err
    prepare([Path(shutil.copytree("out", "moved/away"))], tokenizer="bytes", out=Path("tokens"))
    assert Corpus("tokens").images.frames == 9
    photo(9).save("in/0.jpg")
    assert 2 in ids()


def test_the_flags_for_the_raw_files_do_not_misread_the_output(capsys):
    write_jsonl(Path("in/a"), [{"body": "Describe <image>.", "pics": [f"{n}.png"]} for n in range(3)])
    for n in range(3):
        photo(n).save(f"in/{n}.png")
    flags = {"field": "body", "image_field": "pics"}
    assert run("in/a", **flags) == run("out", out="again", format="text", **flags)
    prepare([Path("out")], tokenizer="bytes", out=Path("tokens"), **flags)
    assert Corpus("tokens").images.frames == 3 and "gave no image" not in str(capsys.readouterr())
    run("in/a", field="body", image_field="pix")
    assert "--image-field pix gave no image" in capsys.readouterr().err


def test_another_field_or_other_code_filters_again(monkeypatch):
    write_jsonl(Path("in/a.jsonl"), [{"text": "One.", "title": "Two."}, {"text": "Three.", "title": "Four."}])
    assert texts(run()) == ["One.", "Three."] and texts(run(field="title")) == ["Two.", "Four."]
    assert Path(scan.__file__).read_text() in pipeline._code()
    monkeypatch.setattr(pipeline, "_code", lambda: ["a later release"])
    monkeypatch.setattr(scan, "chosen_rules", lambda *_: [("quality", "new", lambda x: "T" * ("T" in x.raw))])
    assert texts(run(field="title")) == ["Four."]


def test_the_report_is_plain_text_and_warns(capsys):
    write_jsonl(Path("in/\x1b[2J\n.jsonl"), ["\x1b]0;title\x07 \x9b31m \u202eHello."] * 3)
    run()
    report = Path("out/report.txt").read_text()
    assert report.replace("\n", "").isprintable() and r"in/\x1b[2J\n.jsonl, line 3" in report
    assert "deduplication step removed 2 of the 3" in report
    assert "deduplication step removed 2 of the 3" in capsys.readouterr().err


def test_nothing_left_says_why_and_spares_an_earlier_result():
    spread(["Short.", "Brief.", "Terse."])
    with pytest.raises(DataError, match=r"no document is left.*--skip-rules gopher-quality.*out/report.txt"):
        run(rules="web")
    assert sorted(contents("out")) == ["removed.jsonl.gz", "report.txt"]
    run()
    before = contents("out")
    with pytest.raises(DataError, match="no document is left"):
        run(rules="web")
    assert contents("out") == before


@pytest.mark.parametrize(
    "name", ["report.txt", "curated.json", "train/000000.jsonl.gz", "valid/mine", "train"]
)
def test_other_files_are_not_overwritten(name):
    spread(["One.", "Two.", "Three."])
    write_jsonl(Path("out", name), ["Mine."])
    before = contents("out")
    with pytest.raises(ConfigError, match="curate did not write it"):
        run()
    assert contents("out") == before


def test_another_job_in_the_folder_is_left_alone():
    spread(["One.", "Two.", "Three."])
    run()
    hold = "import fcntl; fcntl.lockf(f := open('out/.curate/lock'), fcntl.LOCK_SH, 1, 1); input('held\\n')"
    with subprocess.Popen(
        [sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        assert len(run()) == 3
        with pytest.raises(ConfigError, match="another curate"):
            run(similarity=0.9)
        other.communicate(b"\n")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "datatrove", None)
    with pytest.raises(ConfigError, match=r"pip install 'megak3\[curate\]'"):
        run()


def test_the_output_is_no_input():
    spread(["One.", "Two.", "Three."])
    for out in ("in", "in/clean"):
        with pytest.raises(ConfigError, match="is within the input"):
            run(out=out)
    assert run() == run("out", out="again")
    with pytest.raises(ConfigError, match="would replace the input"):
        run("out/train")


@pytest.mark.parametrize("name", ["big.jsonl", "big.parquet"])
def test_a_large_file_is_shared_among_shards(name, monkeypatch):
    documents = [*families(0, 30), None]
    write_jsonl(Path("big.jsonl"), [{"text": x} for x in documents])
    pq.write_table(pa.table({"text": documents}), "big.parquet", row_group_size=7)
    whole = run(name, out="whole", skip_bad=True)
    monkeypatch.setattr(plan, "SHARD_BYTES", 3000)
    assert run(name, skip_bad=True) == whole and len(os.listdir("out/train")) > 2
    assert read("out/removed.jsonl.gz") == read("whole/removed.jsonl.gz")
    with pytest.raises(DataError, match=r"(line|row) 31: field 'text' must be a string"):
        run(name)


def test_a_damaged_file_is_skipped_only_on_request(capsys):
    data = gzip.compress("\n\n".join(prose(n) for n in range(100)).encode())
    Path("cut.gz").write_bytes(data[:-9000])
    with pytest.raises(DataError, match=r"cut\.gz is damaged"):
        run("cut.gz", document="paragraph")
    found = run("cut.gz", document="paragraph", skip_bad=True)
    assert found == [
        {"text": prose(n) + "\n", "source": f"cut.gz, line {2 * n + 1}"} for n in range(len(found))
    ]
    assert len(found) > 40 and "1 damaged part(s)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"similarity": 80}, "--similarity 80"),
        ({"similarity": float("nan")}, "--similarity nan"),
        ({"valid_fraction": 1}, "--valid-fraction 1"),
        ({"valid_fraction": 0.1, "valid_similarity": 0.9}, "must not exceed"),
        ({"field": "body"}, "no field 'body'"),
        ({"evals": Evals((Path("absent"),))}, "absent does not exist"),
    ],
)
def test_bad_settings_are_refused_before_any_work(flags, message):
    spread(["One.", "Two.", "Three."])
    with pytest.raises((ConfigError, DataError), match=message):
        run(**flags)
    assert not Path("out").exists()


def test_a_flag_that_has_no_effect_is_named(capsys):
    spread([prose(n) for n in range(3)])
    Path("a.txt").write_text(prose(4))
    evals = write_jsonl(Path("evals.jsonl"), [{"question": prose(5), "answer": "Yes."}, {"question": "Why?"}])
    run("in", "a.txt", document="line", evals=Evals((evals,), ("question", "answer")))
    assert "was not used" not in capsys.readouterr().err
    run(document="line", evals=Evals((evals,), ("question", "anwser")))
    said = capsys.readouterr().err
    assert "--document line was not used" in said and "--evals.fields anwser was not used" in said
    run("a.txt", field="body")
    assert "--field body was not used" in capsys.readouterr().err


def test_holding_out_rephrasings_gets_a_warning(capsys):
    spread([prose(n) for n in range(6)])
    Path("in/.rephrase").mkdir()
    for fraction in (0.0, 0.5):
        run(valid_fraction=fraction)
        assert ("in holds rephrasings" in capsys.readouterr().err) == bool(fraction)
        prepare([Path("in")], tokenizer="bytes", out=Path("tokens"), valid_fraction=fraction)
        assert ("in holds rephrasings" in capsys.readouterr().err) == bool(fraction)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_conversations_are_sent_to_the_command_that_reads_them(name):
    record = {"messages": [{"role": "user", "content": "Hello."}]}
    write_jsonl(Path("a.jsonl"), [record])
    pq.write_table(pa.Table.from_pylist([record]), "a.parquet")
    with pytest.raises(DataError, match="`prepare --chat`"):
        run(name)
