"""Measure `prepare` by input size and workers, and opening and reading a large corpus. Linux only."""

import contextlib
import io
import json
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, product
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

from megak3.cli.prepare import prepare
from megak3.data import Corpus, CorpusWriter, DataConfig, builtin_corpus, open_train


def in_new_process(function: Callable[..., str], *args: Any) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def memory_mb(key: str) -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[key].split()[0]) * 1024 / 1e6


def cpu_seconds() -> float:
    workers = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + workers.ru_utime + workers.ru_stime


def write_text(path: Path, megabytes: float) -> None:
    """The standard library's source over and over: plain, as records of 4,000 characters, or as chats."""
    tokens = Corpus(builtin_corpus("train")).tokens
    text = tokens[tokens < 256].astype(np.uint8).tobytes().decode(errors="ignore")
    with path.open("wb") as file:
        for number, start in enumerate(cycle(range(0, len(text) - 4000, 4000))):
            part = f"# {number}\n{text[start : start + 4000]}"
            record: dict[str, Any] = {"text": part}
            if path.stem == "chat":
                turns = enumerate(("user", "assistant") * 2)
                record = {"messages": [{"role": x, "content": part[250 * n :][:250]} for n, x in turns]}
            file.write((part if path.suffix == ".txt" else json.dumps(record) + "\n").encode())
            if file.tell() >= megabytes * 1e6:
                return


def time_prepare(path: Path, tokenizer: str, workers: int) -> str:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        wall, cpu = time.perf_counter(), cpu_seconds()
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            prepare(
                [path], tokenizer=tokenizer, out=Path(folder, "c"), workers=workers, chat=path.stem == "chat"
            )
        wall, cpu, size = time.perf_counter() - wall, cpu_seconds() - cpu, path.stat().st_size / 1e6
    peak = max(memory_mb("VmHWM"), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6)
    return (
        f"| {tokenizer} | {size:.0f} MB {path.name} | {workers} | {wall:.1f} | {cpu:.1f} "
        f"| {size / wall:.1f} | {peak:.0f} |"
    )


def write_documents(prefix: Path, count: int) -> None:
    """Documents of four tokens, evicted from the page cache."""
    with CorpusWriter(prefix, 288) as writer:
        for start in range(0, count, 10**6):
            size = min(10**6, count - start)
            writer.add(np.ones(4 * size, np.uint16), np.full(size, 4), np.ones(size, bool))
    for suffix in (".bin", ".idx", ".checksums"):
        with open(f"{prefix}{suffix}", "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_open(prefix: Path, rows: int = 200, seq_len: int = 8192) -> str:
    import megak3.layers.batch  # noqa: F401  (importing torch is not part of the measurement)

    memory, started = memory_mb("RssAnon"), time.perf_counter()
    source = open_train(DataConfig(train=(str(prefix),), seq_len=seq_len), seed=0, vocab_size=288)
    source.row(0)
    report = f"open and read the first row: {time.perf_counter() - started:.2f} s"
    for cache in ("cold", "warm"):
        started, cpu = time.perf_counter(), time.process_time()
        for index in range(1, rows + 1):
            source.row(index)
        report += f"\n{cache} rows of {seq_len}: {(time.perf_counter() - started) / rows * 1e3:.2f} ms each"
        report += f", {(time.process_time() - cpu) / rows * 1e3:.2f} ms of CPU time"
    return f"{report}\nanonymous memory added: {memory_mb('RssAnon') - memory:.1f} MB"


def main(
    tokenizers: tuple[str, ...] = ("bytes",),
    megabytes: int = 20,
    workers: tuple[int, ...] = (1, 2),
    inputs: tuple[Literal["text.jsonl", "chat.jsonl", "text.txt"], ...] = ("text.jsonl", "chat.jsonl"),
    documents: int = 100_000_000,
) -> None:
    """Measure the data path, with scratch files under TMPDIR.

    Args:
        tokenizers: Each is timed on every input. Chats need K3's special tokens, or a chat template.
        megabytes: The smaller input, or half of that for chats; the larger is ten times the smaller.
        workers: The numbers of processes to try.
        inputs: One file of each kind.
        documents: The size of the corpus to open, at 28 bytes of disk each. 0 leaves that part out.
    """
    with tempfile.TemporaryDirectory() as scratch:
        print("| Tokenizer | Input | Workers | Seconds | CPU seconds | MB/s | Largest process, MB |")
        for tokenizer, name, scale in product(tokenizers, inputs, (1, 10)):
            path = Path(scratch, name)
            write_text(path, scale * megabytes / (2 if path.stem == "chat" else 1))
            for count in workers:
                print(in_new_process(time_prepare, path, tokenizer, count), flush=True)
        if documents:
            write_documents(Path(scratch, "many"), documents)
            print(f"\n{documents:,} documents\n{in_new_process(time_open, Path(scratch, 'many'))}")


if __name__ == "__main__":
    tyro.cli(main)
