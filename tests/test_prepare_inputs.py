"""What `prepare` takes for its input: formats by content, links, curated folders and odd images."""

import bz2
import gzip
import io
import json
import lzma
import os
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageOps

from megak3.cli.prepare import prepare
from megak3.data.pictures import patches, picture_of
from megak3.data.records import Reader, find_files, training_files
from megak3.errors import ConfigError, DataError
from tests.test_prepare import as_bytes, documents, jsonl, parquet, run, zstd  # noqa: F401

# ruff: noqa: F811

TEXTS = ['one, "two"', "a;b\tc\nd", "é"]
CSV = 'id,text\n1,"one, ""two"""\n2,"a;b\tc\nd"\n3,é\n'.encode()
RECORDS = [{"text": x} for x in TEXTS]
SAME = {
    "part-00000": ("JSON", jsonl(TEXTS)),
    "x.gz": ("JSON", gzip.compress(jsonl(TEXTS))),
    "a.jl": ("JSON", b"\xef\xbb\xbf\r\n" + jsonl(TEXTS).replace(b"\n", b"\r\n")),
    "a.txt": ("JSON", jsonl(TEXTS)),
    "a.jsonl.1": ("JSON", bz2.compress(jsonl(TEXTS))),
    "packed.jsonl": ("JSON", zstd(jsonl(TEXTS))),
    "array": ("JSON", json.dumps(RECORDS, indent=1).encode()),
    "long": ("JSON", json.dumps({"pad": "x" * 70_000} | RECORDS[0]).encode() + b"\n" + jsonl(TEXTS[1:])),
    "part.snappy": ("Parquet", parquet(text=TEXTS)),
    "a.csv": ("CSV", CSV),
    "excel.CSV": ("CSV", b"\xef\xbb\xbf\r\n" + CSV.replace(b"\n", b"\r\n") + b",\r\n"),
    "semicolons.csv": ("CSV", CSV.replace(b"id,", b"id;").replace(b',"', b';"').replace(b"3,", b"3;")),
    "a.tsv.gz": ("CSV", gzip.compress('text\tid\n"one, ""two"""\t1\n"a;b\tc\nd"\t2\né\t3'.encode())),
    "export": ("CSV", CSV),
    "spaced.csv": ("CSV", CSV.replace(b"id,", b"id, ").replace(b',"', b', "').replace(b"3,", b"3, ")),
    "joined.csv": ("CSV", CSV.replace(b"3,", b'\xef\xbb\xbf"id",text\nid,text\n3,')),
}


@pytest.mark.parametrize("name", SAME)
def test_records_under_any_name(run, capsys, name):
    assert run({name: SAME[name][1], "z.md": b"z\n"}) == as_bytes([*TEXTS, "z\n"])
    assert f"1 as {SAME[name][0]}, 1 as plain text" in capsys.readouterr().out


@pytest.mark.parametrize(
    "text",
    [
        'Write\n\nrecords like\n{"text": "this"}\n',
        '{\n "cells": [{"text": "a notebook"}]\n}\n',
        "Well, yes\nOh, no\nAh, so\n",
        "text, and more\nof it\nhere\n",
        "{{ template }}\n",
        "PAR1 is a name\n",
    ],
)
def test_text_that_only_looks_like_records(run, text):
    assert run({"a": text.encode()}) == as_bytes([text])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("part-0", jsonl(TEXTS, "body"), r"line 1: there is no field 'text'.*--field.*--format text"),
        ("part-0", b"{oops\n" + jsonl(TEXTS), "line 1: it is not JSON"),
        ("a.csv", b"id,body\n1,a\n", r"no column 'text'.*\['id', 'body'\].*--format text"),
        ("table", b"id\tbody\n1\ta\n2\tb\n", r"no column 'text'.*--format text"),
        ("a.csv", b"text,text\na,b\n", "more than one column 'text'"),
        ("a.csv", b'\nid,text\n1,"a\nb"\n2,c,d\n', r"a.csv, line 5: it has 3 cell\(s\), and the header 2"),
        ("a.tsv", b'id\ttext\n1\t"open\n2\tb\n', "a.tsv, line 2: it is not CSV"),
        ("a.csv", b"id,text\n1,caf\xe9\n", "a.csv, line 2: it is not valid UTF-8"),
    ],
)
def test_records_that_do_not_fit_are_never_taken_for_text(run, name, content, message):
    with pytest.raises(DataError, match=message):
        run({name: content})


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        *(
            (name, POINTER, "a Git LFS pointer")
            for name in ("a", "a.txt", "a.jsonl", "a.csv.gz", "a.parquet")
        ),
        ("a.txt", POINTER.replace(b"\n", b"\r\n"), "a Git LFS pointer"),
        ("a.jsonl.xz", lzma.compress(jsonl(TEXTS)), "compressed with xz"),
        ("a.zip", b"PK\x03\x04\x14\0", "a zip archive"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_file_that_does_not_hold_its_data_is_named_with_the_cause(run, capsys, name, content, cause):
    files = {name: content, "b.txt": b"b\n"}
    with pytest.raises(DataError, match=f"{name} is {cause}"):
        run(files)
    assert run(files, skip_bad=True) == as_bytes(["b\n"])
    assert f"{name} is {cause}" in capsys.readouterr().err


def test_damaged_files_are_all_named_and_the_rest_is_kept(run, capsys, monkeypatch):
    monkeypatch.setattr("megak3.data.records.PIECE", 8)
    table = parquet(text=list("stuvwx"))
    at = pq.ParquetFile(pa.BufferReader(table)).metadata.row_group(1).column(0).data_page_offset
    files = {
        "a.jsonl": b"{\n" * 12,
        "b.txt": b"1234567\nlong\ncaf\xe9\n",
        "c.parquet": table[:-5],
        "d.parquet": table[:at] + b"\xff" * 9 + table[at + 9 :],
        "e.txt": b"e\n",
    }
    assert run(files, skip_bad=True) == as_bytes(["1234567\n\n", *"stwx", "e\n"])
    printed = capsys.readouterr()
    assert "Skipped 15 bad" in printed.out
    for name in ("b.txt, line 3", "c.parquet is damaged", "d.parquet, row 3: the rows from here to 4"):
        assert name in printed.err


def tree(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def test_links_give_each_file_once(tmp_path, caplog):
    tree(tmp_path, "in/b/1.txt", "in/c.txt", "outside/2.txt", "unrelated/3.txt")
    links = {"a": "b", "a.txt": "c.txt", "b/loop": "..", "d": "../outside", "e": "d", "up": ".."}
    for name, target in links.items():
        (tmp_path / "in" / name).symlink_to(target)
    found = find_files([tmp_path / "in", tmp_path / "in/c.txt", tmp_path / "outside"], "*")
    assert [str(x.relative_to(tmp_path / "in")) for x in found] == ["b/1.txt", "c.txt", "d/2.txt"]
    assert "5 path(s) lead to what is read already" in caplog.text and caplog.text.count("loops back") == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.symlink_to("gone"), "bad is a link to gone, which does not exist"),
        (lambda path: path.symlink_to("bad"), "bad is a link to bad, which is a loop"),
        (os.mkfifo, "bad is not a regular file"),
    ],
)
def test_what_is_no_file_is_named(tmp_path, capsys, make, message):
    tree(tmp_path, "in/a.txt")
    make(tmp_path / "in/bad")
    for path in ("in", "in/bad"):
        with pytest.raises(DataError, match=message):
            find_files([tmp_path / path], "*")
    assert find_files([tmp_path / "in"], "*.txt") == [tmp_path / "in/a.txt"]
    prepare([tmp_path / "in"], tokenizer="bytes", out=tmp_path / "c", skip_bad=True)
    assert documents(tmp_path / "c") == as_bytes(["in/a.txt\n"]) and message in capsys.readouterr().err


def curated(folder, **sides):
    tree(folder, "report.txt", ".curate/work", "train/left-over.txt")
    marker = {"version": 1, "field": "body", "train": [], "valid": []}
    for side, texts in sides.items():
        (folder / side).mkdir(exist_ok=True)
        (folder / side / "0.jsonl.gz").write_bytes(gzip.compress(jsonl(texts, "body")))
        marker[side] = [f"{side}/0.jsonl.gz"]
    (folder / "curated.json").write_text(json.dumps(marker))
    return folder


def test_a_curated_folder_gives_its_listed_files_and_its_split(tmp_path):
    def read(path, **options):
        prepare([path], tokenizer="bytes", out=tmp_path / "c", **options)
        return documents(tmp_path / "c"), documents(tmp_path / "c.valid")

    folder = curated(tmp_path / "in/m", train="ab", valid="v")
    tree(tmp_path, "in/z.txt")
    assert read(folder) == (as_bytes("ab"), as_bytes("v"))
    assert read(tmp_path / "in", glob="*.txt") == (as_bytes([*"ab", "in/z.txt\n"]), as_bytes("v"))
    with pytest.raises(ConfigError, match="Leave out --valid-fraction"):
        read(tmp_path / "in", valid_fraction=0.5)
    assert list(map(len, read(curated(tmp_path / "whole", train="abcd"), valid_fraction=0.25))) == [3, 1]


@pytest.mark.parametrize(
    "paths",
    ["m/train m/valid", "m/valid m", "m/valid/0.jsonl.gz m/train/0.jsonl.gz", "links", "m/train links/v"],
)
def test_held_out_files_stay_so_by_any_path(tmp_path, monkeypatch, paths):
    monkeypatch.chdir(tmp_path)
    (curated(Path("m"), train="ab", valid="v") / "train/left-over.txt").unlink()
    Path("links").mkdir()
    Path("links/t").symlink_to("../m/train")
    Path("links/v").symlink_to("../m/valid/0.jsonl.gz")
    prepare(files := list(map(Path, paths.split())), tokenizer="bytes", out=Path("c"))
    assert (documents(Path("c")), documents(Path("c.valid"))) == (as_bytes("ab"), as_bytes("v"))
    with pytest.raises(ConfigError, match="is held out"):
        training_files(files, "*", Reader("text", "file"), "rephrasings")


def test_held_out_files_alone_are_a_corpus_and_the_report_is_none(tmp_path):
    folder = curated(tmp_path / "m", train="ab", valid="v")
    prepare([folder / "valid"], tokenizer="bytes", out=tmp_path / "c")
    assert documents(tmp_path / "c") == as_bytes("v") and not (tmp_path / "c.valid.idx").exists()
    with pytest.raises(DataError, match=r"report.txt is not data.*give the folder"):
        find_files([folder / "report.txt", folder / "train"], "*")
    (folder / "valid/0.jsonl.gz").write_bytes(b"")
    with pytest.raises(DataError, match="missing or empty"):
        find_files([folder / "valid"], "*")


def test_another_input_that_repeats_held_out_documents_is_reported(tmp_path, capsys):
    folder = curated(tmp_path / "m", train="ab", valid="uvw")
    for texts, said in (("xyz", False), ("avxwv", True), (None, True)):  # the last finds the receipt
        if texts:
            (tmp_path / "more.jsonl").write_bytes(jsonl(texts))
        prepare([folder, tmp_path / "more.jsonl"], tokenizer="bytes", out=tmp_path / "c")
        printed = capsys.readouterr().err
        assert ("are copies" in printed) == ("Warning: 3 document(s)" in printed) == said


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_images_that_are_not_read_are_mentioned(tmp_path, caplog, capsys, name):
    record = {"text": "A photo.", "image": "a.png"}
    data = parquet(text=["A photo."], image=["a.png"]) if "parquet" in name else json.dumps(record).encode()
    (tmp_path / name).write_bytes(data)
    prepare([tmp_path / name], tokenizer="bytes", out=tmp_path / "c", image_field=None)
    assert not caplog.text
    prepare([tmp_path / name], tokenizer="bytes", out=tmp_path / "c", image_field="imgae")
    assert caplog.text.count("Give --image-field image ") == 1
    assert "--image-field imgae gave no image" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "curated.json").unlink(), "is unfinished"),
        (lambda folder: (folder / "curated.json").write_text("{"), "is damaged"),
        (lambda folder: (folder / "curated.json").write_text('{"version": 2}'), "has version 2"),
        (lambda folder: (folder / "train/0.jsonl.gz").unlink(), "which is missing"),
        (lambda folder: (folder / "train/0.jsonl.gz").write_bytes(b""), "missing or empty"),
    ],
)
def test_a_spoiled_curated_folder_is_refused(tmp_path, spoil, message):
    spoil(curated(tmp_path / "m", train="ab"))
    with pytest.raises(DataError, match=message):
        find_files([tmp_path], "*")


PIXELS = Image.fromarray(np.random.default_rng(0).integers(0, 256, (28, 56, 3), np.uint8))


def saved(kind, **options):
    PIXELS.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def with_chunk(kind, data, crc=None):
    png, crc = saved("PNG"), zlib.crc32(kind + data) if crc is None else crc
    return png[:33] + len(data).to_bytes(4) + kind + data + crc.to_bytes(4) + png[33:]


def with_segment(marker, data):
    return b"\xff\xd8\xff" + marker + (len(data) + 2).to_bytes(2) + data + saved("JPEG")[2:]


def pixels_of(data):
    picture = picture_of(data, None)
    return patches(picture.frames, picture.size)


ODD = {
    "PNG, EXIF that is not TIFF": with_chunk(b"eXIf", b"not TIFF at all"),
    "PNG, EXIF that is not hex": with_chunk(b"tEXt", b"Raw profile type exif\0\nexif\n4\nzz"),
    "PNG, a huge comment": with_chunk(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(2 << 20))),
    "PNG, a wrong CRC in a comment": with_chunk(b"tEXt", b"Comment\0a", crc=0),
    "PNG, a short resolution": with_chunk(b"pHYs", b"\0"),
    "JPEG, EXIF that is not TIFF": with_segment(b"\xe1", b"Exif\0\0not TIFF"),
    "JPEG, a short profile": with_segment(b"\xe2", b"ICC_PROFILE\0"),
    "WEBP, EXIF that is not TIFF": saved("WEBP", exif=b"not TIFF"),
}


@pytest.mark.parametrize("name", ODD)
def test_odd_metadata_leaves_the_pixels_readable(name):
    assert np.array_equal(pixels_of(ODD[name]), pixels_of(saved(name.split(",")[0])))
    with pytest.raises(DataError, match="is damaged"):
        pixels_of(ODD[name][:-400])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 10))
def test_images_are_turned_as_pillow_turns_them(kind, orientation):
    (exif := Image.Exif())[274] = orientation
    data = saved(kind, exif=exif)
    ImageOps.exif_transpose(Image.open(io.BytesIO(data))).save(upright := io.BytesIO(), "BMP")
    assert np.array_equal(pixels_of(data), pixels_of(upright.getvalue()))


@pytest.mark.parametrize("last", [b"4\td", b'4\t5"\tx'])
def test_the_lines_that_a_stray_quote_swallows_are_named(run, capsys, last):
    assert run({"a.tsv": b'id\ttext\n1\ta\n2\t"b\n3\tc\n' + last}, skip_bad=True) == as_bytes(["a"])
    said = capsys.readouterr().err
    assert "a.tsv, line 3: " in said and "one record of all lines up to 5" in said


def test_a_document_flag_that_meets_no_text_file_is_named(run, capsys):
    for files, said in [({"a.jsonl": jsonl(TEXTS)}, True), ({"a.jsonl": jsonl(TEXTS), "b.md": b"b"}, False)]:
        run(files, document="line")
        assert ("--document line was not used" in capsys.readouterr().out) == said


def test_rephrase_and_synthesize_name_a_flag_that_fits_no_file(tmp_path, caplog):
    (records := tmp_path / "a.jsonl").write_text('{"body": "One."}\n')
    (text := tmp_path / "b.txt").write_text("Two.\n")
    training_files([records, text], "*", Reader("body", "line"), "text")
    assert not caplog.text
    training_files([records], "*", Reader("body", "line"), "text")
    assert "--document line was not used" in caplog.text and "--field" not in caplog.text
    training_files([text], "*", Reader("body", "line"), "text")
    assert "--field body was not used" in caplog.text
