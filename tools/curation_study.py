"""Plant copies, junk and evaluation items in real text, and see what `megak3 curate` finds. Linux only.

The similarities that judge it are computed here, from sets of word tuples, with none of its code.
"""

import base64
import gzip
import hashlib
import html
import io
import json
import os
import random
import re
import string
import subprocess
import sys
import sysconfig
import tempfile
import time
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import tyro
from PIL import Image

from megak3.cli.tables import print_table

FILES = 24
BINS = (0.95, 0.85, 0.8, 0.7, 0.5, 0.0)
Record = dict[str, Any]


def real_texts(folders: list[Path], endings: tuple[str, ...]) -> Iterator[str]:
    for path in (x for folder in folders for x in sorted(folder.rglob("*")) if x.name.endswith(endings)):
        if "site-packages" in path.parts or not path.is_file():
            continue
        try:
            text = path.read_text("utf-8")
        except UnicodeError:
            continue
        if path.suffix == ".html":
            text = re.sub(r'(?s)<head>.*?</head>|<ul class="docnav.*?</ul>', "", text)
            text = html.unescape(re.sub(r"<[^>]*>", "", re.sub(r"</(div|h\d|pre)>", "\n", text)))
            text = re.sub(r"\s*\n\s*", "\n", text).strip()
        if text.strip() and len(text) < 40_000:
            yield text


def kind_of(character: str) -> str:
    if re.match("CJK UNIFIED|HIRAGANA|KATAKANA LETTER", unicodedata.name(character, "")):
        return "alone"
    category = unicodedata.category(character)[0]
    return "word" if category in "LNM" else "operator" if category == "S" or character in "*/%-" else ""


def shingles(text: str) -> set[tuple[str, ...]]:
    text, words = unicodedata.normalize("NFKC", text).casefold(), []
    for kind, run in groupby(text, {x: kind_of(x) for x in set(text)}.get):
        word = "".join(run)
        words += list(word) if kind == "alone" else [word] if kind else []
    return {tuple(words[at : at + 5]) for at in range(max(1, len(words) - 4))}


def jaccard(a: set, b: set) -> float:
    return len(a & b) / len(a | b)


def edited(text: str, rate: float, rng: random.Random) -> str:
    def other(word: re.Match) -> str:
        return f" w{rng.randrange(10**6)} " if rng.random() < rate else word[0]

    return re.sub(r"[\u4e00-\u9fff]|[^\W\u4e00-\u9fff]+", other, text) + "\nMirrored."


def junk(texts: list[str], rng: random.Random) -> dict[str, str]:
    text, data = rng.choice([x for x in texts if len(x) > 5000]), rng.randbytes(rng.randrange(2000, 20_000))
    phrase, lines = " ".join(text.split()[-rng.randrange(3, 40) :]), rng.randrange(200, 2000)
    chinese = rng.choice([x for x in texts if len(x.encode()) > 1.5 * len(x)] or ["没有中文的语料。" * 20])
    events = ["INFO worker {} sent a heartbeat", "WARN retrying request {}", "ERROR connection {} was reset"]
    return {
        "binary": data.decode(errors="replace"),
        "base64": text[:500] + "\n" + base64.encodebytes(data).decode(),
        "hex dump": "\n".join(
            f"{at:08x}: {data[at : at + 16].hex(' ', 2)}" for at in range(0, len(data), 16)
        ),
        "loop": text[:1000] + f" {phrase}" * lines,
        "log": "\n".join(
            f"2024-05-01 10:{n // 60:02}:{n % 60:02} {rng.choice(events).format(rng.randrange(9999))}"
            for n in range(lines)
        ),
        "mojibake": chinese.encode().decode("latin-1"),
        "symbols": "".join(rng.choices(string.punctuation + " ", k=lines)),
    }


def planted(texts: list[str], count: int, rng: random.Random) -> tuple[list[Record], list[Record]]:
    """The records, with each copy after its source, and the evaluation set."""
    records: list[Record] = [{"text": text, "kind": "real"} for text in texts]
    long = [x for x in records if len(x["text"]) > 2500]
    sources = iter(rng.sample(long, min(len(long), 12 * count)) * 12)
    added, items = [], []
    for _ in range(count):
        source = next(sources)["text"]
        added.append({"text": source.replace("\n", "\r\n"), "kind": "exact copy", "source": source})
        for rate in (0.002, 0.01, 0.018, 0.026, 0.04, 0.06):
            source = next(sources)["text"]
            copy = edited(source, rate, rng)
            similarity = jaccard(shingles(source), shingles(copy))
            kind = f"edited copy, from {next(x for x in BINS if similarity >= x):.2f}"
            added.append({"text": copy, "kind": kind, "source": source})
        added += [{"text": text, "kind": f"junk: {kind}"} for kind, text in junk(texts, rng).items()]
        source = next(sources)
        source |= {"text": source["text"][: rng.randrange(2100, len(source["text"]))], "kind": "cut short"}
        for kind, length in (("long", 30), ("short", 6)):
            words = rng.sample(re.findall(r"[A-Za-z]{3,}", " ".join(rng.sample(texts, 20))), length)
            items.append({"question": " ".join(words).capitalize() + "?", "answer": "None of the above"})
            host, quoted = next(sources), "\n".join(words[5:20] if kind == "long" else words).upper()
            host |= {
                "text": host["text"].replace("\n", f"\n{quoted}\n", 1),
                "kind": f"{kind} evaluation item",
            }
    rng.shuffle(added)
    return records + added, items


def write(records: list[Record], folder: Path, times: int = 1) -> None:
    """Each repeat has its letters and Chinese characters shifted, so that it is no copy."""
    folder.mkdir()
    for turn in range(times):
        shift = {ord(x): ord(x) + turn for x in map(chr, range(0x4E00, 0x9F00))}
        for letters in (string.ascii_lowercase, string.ascii_uppercase):
            shift |= str.maketrans(letters, letters[turn:] + letters[:turn])
        for part in range(FILES):
            own = range(part * len(records) // FILES, (part + 1) * len(records) // FILES)
            lines = [{"text": records[n]["text"].translate(shift), "id": n} for n in own]
            text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
            (folder / f"{turn}-{part:02}.jsonl").write_text(text, "utf-8")


def curate(folder: Path, out: Path, *flags: object) -> list[str]:
    """The input's MB, seconds, CPU seconds, and the largest process's peak MB."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "megak3", "curate", folder, "--out", out, *map(str, flags)]
    # A small process in between, since a child's peak memory starts at its parent's.
    measure = (
        "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=s.DEVNULL); "
        "u = r.getrusage(r.RUSAGE_CHILDREN); print(u.ru_utime + u.ru_stime, u.ru_maxrss)"
    )
    cpu, peak = subprocess.check_output([sys.executable, "-c", measure, *command]).split()
    size = sum(path.stat().st_size for path in folder.iterdir())
    figures = size / 1e6, time.perf_counter() - started, float(cpu), int(peak) * 1024 / 1e6
    return [f"{x:,.0f}" for x in figures]


def read(*paths: Path) -> list[Record]:
    return [json.loads(line) for path in paths for line in gzip.decompress(path.read_bytes()).splitlines()]


def digest(out: Path) -> str:
    paths = sorted(x for x in out.rglob("*") if x.is_file() and ".curate" not in x.parts)
    return hashlib.sha256(b"".join(x.read_bytes() for x in paths)).hexdigest()[:12]


def judge(records: list[Record], out: Path) -> None:
    def record_at(place: Record) -> Record:
        return records[int(place["file"][-8:-6]) * len(records) // FILES + place["number"] - 1]

    train, valid = ([records[x["id"]] for x in read(*out.glob(f"{side}/*"))] for side in ("train", "valid"))
    kept = {x["text"] for x in train + valid}
    steps: dict[str, Counter] = defaultdict(Counter)
    for note in read(out / "removed.jsonl.gz"):
        record = record_at(note)
        record["step"] = note["step"]
        if note["step"] == "deduplication":
            right = jaccard(shingles(record["text"]), shingles(record_at(note["kept"])["text"])) >= 0.8
        elif note["step"] == "decontamination":
            right = "evaluation" in record["kind"]
        else:
            right = record["kind"].startswith(("junk", "cut"))
        steps[note["step"]].update(removed=1, right=right)
    kinds: dict[str, Counter] = defaultdict(Counter)
    for record in records:
        if "source" not in record or record["source"] in kept:  # else there is nothing to be a copy of
            kinds[record["kind"]].update(count=1, removed="step" in record)
    rows = [
        [kind, f"{x['count']:,}", f"{x['removed']:,}", f"{x['removed'] / x['count']:.1%}"]
        for kind, x in sorted(kinds.items())
    ]
    print_table(["Documents", "Count", "Removed", "Share"], rows)
    rows = [
        [x, str(n["removed"]), str(n["right"]), f"{n['right'] / n['removed']:.1%}"] for x, n in steps.items()
    ]
    print_table(["Step", "Removed", "Rightly", "Precision"], sorted(rows))

    held, holders, closest = [shingles(x["text"]) for x in valid], defaultdict(list), 0.0
    for number, own in enumerate(held):
        for shingle in own:
            holders[shingle].append(number)
    for own in (shingles(x["text"]) for x in train):
        for number, shared in Counter(n for x in own & holders.keys() for n in holders[x]).items():
            closest = max(closest, shared / (len(own) + len(held[number]) - shared))
    print(f"The closest of all {len(train):,} × {len(valid):,} pairs across the split: {closest:.3f}\n")


def pictures(folders: list[Path], scratch: Path) -> None:
    paths = [x for folder in folders for x in sorted(folder.rglob("*")) if x.suffix in (".png", ".jpg")]
    changes = {"JPEG, quality 60": (1, "JPEG"), "half the size": (0.5, "PNG"), "both": (0.5, "JPEG")}
    records = [{"text": "", "images": [str(path.absolute())], "kind": "real"} for path in paths]
    for path in paths:
        image = Image.open(path)
        if min(image.size) < 128 or image.convert("RGBA").getextrema()[3][0] < 255:  # JPEG is opaque
            continue
        for kind, (scale, form) in changes.items():
            size = round(image.width * scale), round(image.height * scale)
            image.convert("RGB").resize(size).save(data := io.BytesIO(), form, quality=60)
            inline = {"bytes": f"data:;base64,{base64.b64encode(data.getvalue()).decode()}"}
            records.append({"text": "", "images": [inline], "kind": kind})
    (folder := scratch / "pictures").mkdir()
    (folder / "all.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records))
    curate(folder, scratch / "pictures-out")
    notes = read(scratch / "pictures-out/removed.jsonl.gz")
    removed, count = (
        Counter(records[x["number"] - 1]["kind"] for x in notes),
        Counter(x["kind"] for x in records),
    )
    print_table(["Images", "Count", "Removed"], [[x, str(n), str(removed[x])] for x, n in count.items()])
    for note in notes:
        if note["number"] <= len(paths) and note["rule"] == "near-copy":
            print(paths[note["number"] - 1].name, "was taken for", paths[note["kept"]["number"] - 1].name)


def main(
    prose: tyro.conf.Positional[list[Path]], count: int = 40, times: int = 10, keep: Path | None = None
) -> None:
    """Args:
    prose: Folders of .txt, .rst, .md, .html and image files, to join the standard library's packages.
    count: How many documents of each kind to plant.
    times: The size of the larger corpus.
    keep: A new folder in which to leave the inputs and the reports.
    """
    library = Path(sysconfig.get_path("stdlib"))
    code = real_texts([x for x in sorted(library.iterdir()) if x.name != "test"], (".py",))
    texts = [*code, *real_texts(prose, (".txt", ".rst", ".md", ".html"))]
    records, items = planted(texts, count, random.Random(0))
    with tempfile.TemporaryDirectory() as name:
        os.makedirs(scratch := keep or Path(name), exist_ok=True)
        write([{"text": text} for text in texts], scratch / "real")
        curate(scratch / "real", scratch / "real-out")
        print(
            "Before planting:", (scratch / "real-out/report.txt").read_text("utf-8").partition("\nA doc")[0]
        )
        (evals := scratch / "evals.jsonl").write_text("".join(json.dumps(x) + "\n" for x in items))
        flags, rows = ("--evals.files", evals, "--valid-fraction", 0.1), []
        write(records, scratch / "1x")
        write(records, scratch / f"{times}x", times)
        for size, workers in ((1, 1), (1, 2), (1, 3), (times, 1)):
            out = scratch / f"out-{size}-{workers}"
            figures = curate(scratch / f"{size}x", out, *flags, "--workers", workers)
            rows.append([f"{size * len(records):,}", str(workers), *figures, digest(out)])
        print_table(["Documents", "Workers", "MB", "Seconds", "CPU seconds", "Peak MB", "Output"], rows)
        judge(records, scratch / "out-1-1")
        pictures(prose, scratch)


if __name__ == "__main__":
    tyro.cli(main)
