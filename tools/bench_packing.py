"""Time the first packing of a large corpus and its later opens, each in a new process, with their memory.

The documents' lengths are log-normal. Their tokens are zeros in sparse files, so only the index takes space.
"""

import argparse
import hashlib
import json
import os
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
ROWS, STAGE_AFTER = 200, 0.4  # the second stage begins after this share of an epoch


def write_corpus(prefix: Path, documents: int, median: int, sigma: float, chat: bool) -> int:
    lengths = np.random.RandomState(0).lognormal(np.log(median), sigma, documents).astype("<i4") + 2
    with open(f"{prefix}.idx", "wb") as index:
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, documents, documents + 1))
        lengths.tofile(index)
        (2 * (lengths.cumsum(dtype="<i8") - lengths)).tofile(index)
        np.arange(documents + 1, dtype="<i8").tofile(index)
    tokens, header = int(lengths.sum(dtype=np.int64)), b"MK3MASK\0" + struct.pack("<Q", 1)
    files = {".bin": (b"", 2 * tokens)} | ({".mask": (header, len(header) + tokens)} if chat else {})
    for suffix, (head, size) in files.items():
        Path(f"{prefix}{suffix}").write_bytes(head)
        os.truncate(f"{prefix}{suffix}", size)
    return tokens


def private_mb() -> float:
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1e3


def measure(checkout: str, stages: list[dict]) -> None:
    sys.path.insert(0, checkout)
    from megak3.data import Corpus, DataConfig, mixing

    before, wall, cpu = private_mb(), time.perf_counter(), time.process_time()
    corpora = {stages[0]["train"]: Corpus(stages[0]["train"])}
    places = mixing.Places(corpora, seed=0, vocab_size=288, longest=stages[-1]["seq_len"])
    mix = places.mix(config := DataConfig(**stages[0]))
    for stage in stages[1:]:
        plain_rows = len(mix.sources[0].corpus) // config.seq_len
        places.advance(int(STAGE_AFTER * getattr(mix.sources[0], "rows", plain_rows)))
        mix = places.mix(config := DataConfig(**stage))
    wall, cpu, kept = time.perf_counter() - wall, time.process_time() - cpu, private_mb() - before
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1e3
    mix.row(0)  # imports torch
    began = time.process_time()
    lengths = [mix.row(index).packing.lengths for index in range(ROWS)]
    row_ms = (time.process_time() - began) / ROWS * 1e3
    digest = hashlib.sha256(repr(lengths).encode()).hexdigest()[:8]
    print(f"{wall:.3f} | {cpu:.3f} | {peak:,.0f} | {kept:,.0f} | {row_ms:.1f} | {digest} |")
    if getattr(config, "packing", None):
        print(mixing.packing_summary(mix, config), file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=10_000_000)
    parser.add_argument("--text", action="store_true", help="long text, upsampled, in place of conversations")
    parser.add_argument(
        "--against", help="also measure this checkout of megak3; the rows' digests must agree"
    )
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.measure:
        return measure(*json.loads(flags.measure))
    with tempfile.TemporaryDirectory() as folder:
        prefix = Path(folder, "corpus")
        median, sigma, seq_len = (700, 1.6, 65_536) if flags.text else (300, 0.8, 8192)
        tokens = write_corpus(prefix, flags.documents, median, sigma, not flags.text)
        first = {"train": str(prefix), "seq_len": seq_len}
        first |= {"long_weight": 4, "long_from": 32_768} if flags.text else {}
        cases = {"one stage": [first], "a stage of 4 × the length": [first, first | {"seq_len": 4 * seq_len}]}
        if flags.text:
            cases["a stage after plain rows of 8,192"] = [{"train": str(prefix), "seq_len": 8192}, first]
        print(f"{flags.documents:,} documents, {tokens:,} tokens, rows of {seq_len:,}\n")
        print(
            "| | Seconds | CPU seconds | Peak, MB | Kept, MB | A row, ms | Rows' digest |\n|---|" + "--:|" * 6
        )
        for name, stages in cases.items():
            runs = {"first start": ROOT, "later start": ROOT}
            for run, checkout in (
                runs | ({"other checkout": flags.against} if flags.against else {})
            ).items():
                job = json.dumps([str(checkout), stages])
                done = subprocess.run(
                    [sys.executable, __file__, "--measure", job], capture_output=True, text=True
                )
                if done.returncode:
                    sys.exit(done.stderr)
                print(f"| {name}, {run} | {done.stdout}", end="", flush=True)
                if run == "later start" and flags.text:
                    print(done.stderr, end="", file=sys.stderr)
        sizes = [x.stat().st_size / 1e6 for x in Path(folder).glob(".corpus.packing/*.v*")]
        print(f"\nFiles: {', '.join(f'{size:,.0f} MB' for size in sorted(sizes, reverse=True))}")


if __name__ == "__main__":
    main()
