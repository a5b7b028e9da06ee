import bz2
import errno
import gzip
import json
import signal
import struct
import tracemalloc
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tyro

from megak3.cli.prepare import prepare
from megak3.data import Corpus, DataConfig, load_tokenizer, open_train
from megak3.data.prepare import Tally, prepare_corpus
from megak3.data.preview import printable
from megak3.data.records import Reader
from megak3.data.tokenizer import ByteTokenizer
from megak3.errors import ConfigError, DataError
from tests.test_data_tokenizer import write_json, write_tiktoken

TEXTS = ["hello [EOS]", "two\r\nlines \u2028 中文 😀", " x "]
EOS = 257


def jsonl(texts, field="text"):
    return "".join(json.dumps({"id": 1, field: text}, ensure_ascii=False) + "\n" for text in texts).encode()


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def documents(prefix):
    """Megatron's format, read without megak3."""
    index, data = Path(f"{prefix}.idx").read_bytes(), Path(f"{prefix}.bin").read_bytes()
    magic, version, code, n, m = struct.unpack_from("<9sQBQQ", index)
    assert (magic, version) == (b"MMIDIDX\0\0", 1)
    table, letter = struct.unpack(f"<{n}i{n}q{m}q", index[34:]), {4: "i", 8: "H"}[code]
    sequences = [struct.unpack_from(f"<{table[i]}{letter}", data, table[n + i]) for i in range(n)]
    assert (table[2 * n], table[-1]) == (0, n)
    return [[token for part in sequences[a:b] for token in part] for a, b in pairwise(table[2 * n :])]


def as_bytes(texts):
    return [[*text.encode(), EOS] for text in texts]


@pytest.fixture
def run(tmp_path):
    """Write the files, prepare them, and give the documents."""

    def run(files, **options):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content)
        prepare(
            [tmp_path / name for name in files], out=tmp_path / "out/c.v1", **{"tokenizer": "bytes"} | options
        )
        return documents(tmp_path / "out/c.v1")

    return run


SAME_RECORDS = {
    "clean.jsonl": jsonl(TEXTS),
    "bom.jsonl": b"\xef\xbb\xbf" + jsonl(TEXTS),
    "joined.jsonl": b"".join(b"\xef\xbb\xbf" + jsonl([text]) for text in TEXTS),
    "crlf.JSONL": jsonl(TEXTS).replace(b"\n", b"\r\n"),
    "blank.json": b"\n" + jsonl(TEXTS).replace(b"\n", b"\n \n\n"),
    "unended.ndjson": jsonl(TEXTS)[:-1],
    "empty_records.jsonl": jsonl(["", *TEXTS, ""]),
    "members.jsonl.gz": gzip.compress(jsonl(TEXTS[:1])) + gzip.compress(jsonl(TEXTS[1:])),
    "frames.jsonl.zst": zstd(jsonl(TEXTS[:1])) + zstd(jsonl(TEXTS[1:])),
    "a.json.bz2": bz2.compress(jsonl(TEXTS)),
    "a.parquet": parquet(id=[1, 2, 3], text=TEXTS),
}


@pytest.mark.parametrize("name", SAME_RECORDS)
def test_records_in_any_form_give_the_same_tokens(run, name):
    assert run({name: SAME_RECORDS[name]}) == as_bytes(TEXTS)


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("file", ["  é\nb\n\n\nc\n"]),
        ("paragraph", ["  é\nb\n", "c\n"]),
        ("line", ["  é\n", "b\n", "c\n"]),
    ],
)
def test_text_in_any_form_gives_the_same_tokens(run, unit, expected):
    clean = "  é\nb\n\n\nc\n".encode()
    forms = [
        clean,
        b"\xef\xbb\xbf" + clean,
        clean.replace(b"\n", b"\r\n"),
        b"\n \n" + clean + b"\n\n",
        clean[:-1],
    ]
    files = {f"{n}.txt": form for n, form in enumerate(forms)} | {"z.txt.gz": gzip.compress(clean)}
    assert run(files | {"empty.txt": b""}, document=unit) == as_bytes(expected) * len(files)


def test_a_long_text_stays_one_document(run, monkeypatch, tmp_path):
    monkeypatch.setattr("megak3.data.records.PIECE", 7)
    monkeypatch.setattr("megak3.data.prepare.tokenise._CHUNK", 200)
    texts = ["".join("x" * (n * k % 23) + "\n" for n in range(1, 20)) for k in (1, 2, 3, 5)]
    files = {f"{n}.txt": text.encode() for n, text in enumerate(texts)}
    kept, held = run(files, valid_fraction=0.5), documents(tmp_path / "out/c.v1.valid")
    assert len(held) == 2 and sorted(kept + held) == sorted(as_bytes(texts))


def test_folders_and_the_command_line(tmp_path):
    root = tmp_path / "in"
    for name in ("b/2.txt", "a.md", "b/1.txt", ".git/config", "b/.hidden"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name + "\n")
    args = [str(root), "--tokenizer", "bytes", "--out", str(root / "c")]
    for _ in range(2):  # the second time, the output lies among the input
        tyro.cli(prepare, args=args)
        assert documents(root / "c") == as_bytes(["a.md\n", "b/1.txt\n", "b/2.txt\n"])
    tyro.cli(prepare, args=[*args, "--glob", "*.md"])
    assert documents(root / "c") == as_bytes(["a.md\n"])
    with pytest.raises(DataError, match="no file that matches"):
        tyro.cli(prepare, args=[*args, "--glob", "*.py"])


def test_choice_of_field(run):
    files = {"a.jsonl": jsonl(TEXTS, "body"), "b.parquet": parquet(body=TEXTS, text=[1, 2, 3])}
    assert run(files, field="body") == as_bytes(TEXTS * 2)


def test_choice_of_format(run):
    assert run({"part-0": jsonl(TEXTS)}, format="jsonl") == as_bytes(TEXTS)
    assert run({"a.json": b"[]\n"}, format="text") == as_bytes(["[]\n"])


def test_the_output_trains(run, tmp_path, monkeypatch):
    monkeypatch.setattr("megak3.data.prepare.tokenise._CHUNK", 300)
    texts = [f"hello {n} <|open|>" + " it's" * (n % 7) for n in range(100)]
    spec = str(write_tiktoken(tmp_path / "tiktoken.model"))
    tokenizer, prefix = load_tokenizer(spec), str(tmp_path / "out/c.v1")
    expected = [[*tokenizer.encode(text), tokenizer.special("[EOT]")] for text in texts]
    kept = run({"a.jsonl": jsonl(texts)}, tokenizer=spec, eos="[EOT]", valid_fraction=0.1)
    held = documents(f"{prefix}.valid")
    assert len(held) == 10 and held == [x for x in expected if x in held]
    assert kept == [x for x in expected if x not in held]
    source = open_train(DataConfig(prefix, f"{prefix}.valid"), seed=0, vocab_size=tokenizer.vocab_size)
    assert "hello" in load_tokenizer(source.tokenizer_dir).decode(source.row(0).tokens)


def test_ids_beyond_16_bits(run, tmp_path):
    model = {"type": "WordLevel", "vocab": {f"w{n}": n for n in range(1 << 16)}, "unk_token": "w0"}
    spec = write_json(tmp_path / "t.json", model, {"</s>": 1 << 16})
    assert run({"a.jsonl": jsonl(["w65535"])}, tokenizer=str(spec)) == [[65535, 65536]]


GOOD = jsonl(["fine"]) + b"\n"
BAD_FILES = [
    ("a.jsonl", GOOD + b'{"text": "cut', "a.jsonl, line 3: it is not JSON"),
    ("a.jsonl.gz", gzip.compress(GOOD + b"[1]"), "a.jsonl.gz, line 3: it is not a JSON object"),
    ("a.jsonl", GOOD + b'{"body": "x"}', r"line 3: there is no field 'text'.*\['body'\] with --field"),
    ("a.jsonl", GOOD + b'{"text": null}', "line 3: field 'text' must be a string, not null"),
    ("a.jsonl", GOOD + b'{"text": "caf\xe9"}', "line 3: it is not valid UTF-8 after 'caf'"),
    ("a.jsonl", GOOD + b'{"text": "\\ud83d"}', "line 3: it is not valid UTF-8"),
    ("a.jsonl", GOOD + jsonl(["x" * 9000]), "line 3: the record is longer than 4,000"),
    ("a.jsonl", GOOD + b"[" * 3900, "line 3: it is not JSON"),
    ("a.jsonl", GOOD.decode().encode("utf-16"), "line 1: it is not valid UTF-8"),
    ("a.txt", b"one\ncaf\xe9\n", "a.txt, line 2: it is not valid UTF-8"),
    ("a.txt", "one".encode("utf-16-le"), "a.txt, line 1: it is binary or UTF-16"),
    ("a.jsonl.gz", gzip.compress(GOOD * 99)[:-9], "a.jsonl.gz is damaged, cut short"),
    ("a.jsonl.zst", zstd(GOOD * 99)[:-3], "a.jsonl.zst is damaged, cut short"),
    ("a.parquet", parquet(text=["a", "b", None]), "a.parquet, row 3: field 'text' must be a string"),
    ("a.parquet", parquet(body=["a"]), r"a.parquet has no column 'text'.*\['body'\]"),
    ("a.parquet", parquet(text=["a"])[:-5], "a.parquet is damaged"),
]


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=[case[2] for case in BAD_FILES])
def test_bad_input_is_located_and_changes_nothing(run, tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr("megak3.data.records.MAX_RECORD", 4000)
    monkeypatch.setattr("megak3.data.prepare.tokenise._CHUNK", 1)
    run({"old.txt": b"old"})
    before = snapshot(tmp_path / "out")
    with pytest.raises(DataError, match=message):
        run({"good.jsonl": jsonl(TEXTS), name: content})
    assert snapshot(tmp_path / "out") == before


def test_skipping_bad_records_counts_them(run, monkeypatch, capsys):
    monkeypatch.setattr("megak3.data.records.MAX_RECORD", 100)
    content = b"{\n" + jsonl(["a", "x" * 500, "", None, "b"])
    assert run({"a.jsonl": content}, skip_bad=True) == as_bytes("ab")
    printed = capsys.readouterr()
    assert "3 bad and 1 empty" in printed.out
    assert all(f"a.jsonl, line {number}:" in printed.err for number in (1, 3, 5))


def test_a_full_disk_keeps_the_earlier_corpus(run, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    run({"old.txt": b"old"})
    before = snapshot(tmp_path / "out")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(DataError, match=r"cannot write .*No space left"):
        run({"new.txt": b"new"})
    assert snapshot(tmp_path / "out") == before


def test_sigterm_leaves_nothing(run, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        run({"a.txt": b"a"})
    assert not list((tmp_path / "out").iterdir())


def test_a_foreign_tokenizer_folder_is_not_replaced(run, tmp_path):
    run({"a.txt": b"a"})
    (tmp_path / "out/c.v1.tokenizer/notes.txt").write_text("mine")
    before = snapshot(tmp_path / "out")
    with pytest.raises(DataError, match="would be replaced"):
        run({"a.txt": b"b"})
    assert snapshot(tmp_path / "out") == before


def test_requests_that_cannot_work(run, tmp_path):
    for files, options, error, message in [
        ({}, {}, ConfigError, "at least one file"),
        ({"a.txt": b"\n"}, {}, DataError, "no text"),
        ({"a.txt": b"a"}, {"valid_fraction": 0.1}, DataError, "--document paragraph"),
        ({"a.txt": b"a"}, {"valid_fraction": 10}, ConfigError, "--valid-fraction 10"),
        ({"a.txt": b"a"}, {"workers": 0}, ConfigError, "--workers 0"),
    ]:
        with pytest.raises(error, match=message):
            run(files, **options)
    with pytest.raises(DataError, match=r"absent.txt does not exist"):
        prepare([tmp_path / "absent.txt"], tokenizer="bytes", out=tmp_path / "out/c")
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_memory_does_not_grow_with_the_input(tmp_path, monkeypatch, name):
    for constant in ("records.PIECE", "prepare.tokenise._CHUNK", "corpus._BLOCK"):
        monkeypatch.setattr(f"megak3.data.{constant}", 1 << 12)
    monkeypatch.setattr("megak3.data.checksums.CHUNK", 1 << 14)
    peaks = []
    for lines in (1, 2_000, 20_000):  # the first run does the imports
        (tmp_path / name).write_bytes(jsonl(["some words"]) * lines)
        tracemalloc.start()
        prepare([tmp_path / name], tokenizer="bytes", out=tmp_path / "c")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_the_function_writes_what_the_command_does(tmp_path):
    (source := tmp_path / "a.jsonl").write_text('{"text": "ab"}\n{"text": ""}\nbad\n{"text": "c"}\n')
    bad, tallies = [], []
    reader, tokenizer = Reader("text", "file", on_bad=bad.append), load_tokenizer("bytes")
    (prefix,) = prepare_corpus(
        [source], tmp_path / "out", reader=reader, tokenizer=tokenizer, on_progress=tallies.append
    )
    assert Corpus(prefix).tokens.tolist() == [97, 98, 257, 99, 257]
    assert len(bad) == 1 and "line 3" in str(bad[0])
    assert tallies[-1] == Tally(source.stat().st_size, 1)


def call(source, on_bad=None, **options):
    options = {"tokenizer": load_tokenizer("bytes")} | options
    reader = Reader("text", "file", on_bad=on_bad)
    return prepare_corpus([source], source.with_name("out"), reader=reader, **options)[0]


@pytest.mark.parametrize("workers", [1, 2])
def test_on_bad_hears_of_every_bad_record_in_order_at_every_call(tmp_path, monkeypatch, workers):
    monkeypatch.setattr("megak3.data.prepare.parts.SMALLEST", 256)
    (source := tmp_path / "a.jsonl").write_bytes((jsonl(["good"]) + b'{"text": 1}\n') * 40)
    expected = [f"{source}, line {n}: field 'text' must be a string, not 1" for n in range(2, 81, 2)]
    for _ in range(2):  # the second finds its files there already
        heard = []
        assert len(documents(call(source, heard.append, workers=workers))) == 40
        assert [(type(x), str(x)) for x in heard] == [(DataError, x) for x in expected]


def test_on_bad_hears_of_them_when_nothing_is_left(tmp_path):
    (source := tmp_path / "a.jsonl").write_text('{"text": 1}\n' * 12)
    heard = []
    with pytest.raises(DataError, match="no text"):
        call(source, heard.append)
    assert len(heard) == 12


@pytest.mark.parametrize("kind", [DataError, OSError, KeyError])
def test_a_callback_that_raises_leaves_the_earlier_corpus(tmp_path, kind):
    (source := tmp_path / "a.jsonl").write_bytes(jsonl(["old"]))
    before, heard = documents(out := call(source)), []
    source.write_bytes(jsonl(["new", ""]) + b"bad\n")

    def stop(error):
        heard.append(error)
        raise kind("enough")

    with pytest.raises(kind, match="enough"):
        call(source, stop)
    assert len(heard) == 1
    with pytest.raises(ZeroDivisionError):
        call(source, heard.append, on_progress=lambda tally: 1 / (1 - tally.empty))
    assert documents(out) == before


def test_on_bad_does_not_let_the_function_drop_the_rest_of_a_file(tmp_path):
    (source := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(jsonl(map(str, range(50_000))))[:-100])
    with pytest.raises(DataError, match="is damaged"):
        call(source, lambda error: None)
    assert list(tmp_path.iterdir()) == [source]


def test_one_worker_encodes_with_the_callers_own_tokenizer(tmp_path):
    class Shifted(ByteTokenizer):
        def encode_array(self, text):
            return super().encode_array(text) + self.shift

    (source := tmp_path / "a.jsonl").write_bytes(jsonl(["a"]))
    tokenizer = Shifted()
    for tokenizer.shift in (1, 2):
        assert documents(call(source, tokenizer=tokenizer)) == [[97 + tokenizer.shift, EOS]]


def test_reports_spell_out_what_a_terminal_would_act_on():
    assert printable("é中\x1b[2J\n\u202e\udc80") == r"é中\x1b[2J\n\u202e\udc80"
    assert printable("a\r\n", keep="\n") == "a\\r\n"
