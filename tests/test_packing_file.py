"""A packing is made once and kept, gives the rows that the release gave, and is never trusted blindly."""

import errno
import fcntl
import os
import random
import shutil
import sys
import threading
import time
from pathlib import Path
from subprocess import PIPE, Popen

import numpy as np
import pytest

from megak3 import DataConfig, Stage, progress
from megak3.data import Corpus, best_fit, files, open_train, packing_file
from megak3.data.chat_rows import ChatRows
from megak3.data.order import draw, shuffled, shuffled_first
from megak3.data.packing_file import StoredWords
from megak3.data.records import find_files
from tests.test_data import VOCAB, numbered
from tests.test_places import documents, feed_of, numbered_chats, rows_of, tokens_of


@pytest.fixture(autouse=True)
def always_stored(monkeypatch, tmp_path):
    monkeypatch.setattr(best_fit, "STORED_FROM", 0)
    monkeypatch.setattr(best_fit, "_AT_ONCE", 100)
    monkeypatch.setattr(files, "RETRY_SECONDS", (0.001,))
    monkeypatch.setattr(packing_file, "_POLL", 0.01)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def packs(monkeypatch):
    """The row length of each packing that is made."""
    made, pack = [], best_fit.pack
    monkeypatch.setattr(best_fit, "pack", lambda lengths, size: made.append(size) or pack(lengths, size))
    return made


def released_rows(lengths, chosen, size):
    """The release's rule: in a fixed random order, each takes the tightest of the 256 widest gaps."""
    rows, gaps = [], []
    for number in (chosen[n] for n in np.random.RandomState(0).permutation(len(chosen))):
        if lengths[number] > size:
            continue
        if not any(free >= lengths[number] for free, _ in gaps):
            gaps.append((size, len(rows)))
            rows.append([])
        free, row = min(gap for gap in gaps if gap[0] >= lengths[number])
        gaps.remove((free, row))
        rows[row].append(number)
        gaps = sorted([*gaps, (free - lengths[number], row)])[-256:]
    return [sorted(row) for row in rows]


def chats(prefix, seed=0, count=2000):
    lengths = random.Random(seed).choices(range(2, 24), k=count)
    return numbered_chats(prefix, lengths), lengths


def all_rows(prefix, seq_len=24):
    source = ChatRows(Corpus(prefix), seq_len=seq_len, vocab_size=VOCAB)
    return [source._members(index) for index in range(source.rows)]


def stored(folder):
    return sorted(folder.glob("*.v1"))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("stored_from", [0, 10**9])
def test_rows_are_the_releases_through_changes_of_length(tmp_path, monkeypatch, seed, stored_from):
    monkeypatch.setattr(best_fit, "STORED_FROM", stored_from)
    prefix, lengths = chats(tmp_path / "c", seed, 900)
    sizes, key = random.Random(seed).sample([16, 20, 24, 31], 3), draw(draw(seed, 0), 0)
    left, expected = list(range(900)), []
    for size in sizes:
        rows = released_rows(lengths, left, size)
        expected += [rows[shuffled(index, len(rows), key)] for index in range(40)]
        left = sorted(set(left).difference(*expected))
    starts = np.cumsum([0, *lengths])
    data, stages = DataConfig(prefix, seq_len=sizes[0], global_batch=40), map(Stage, (1, 2), sizes[1:])
    found = rows_of(feed_of(data, *stages, seed=seed), [1, 2, 3])
    assert list(map(documents, found)) == [[[*range(*starts[n : n + 2])] for n in row] for row in expected]
    assert (tmp_path / ".c.packing").exists() == (stored_from == 0)


@pytest.mark.parametrize("size", [1, 2, 5, 16, 17, 1000])
def test_many_are_shuffled_as_one_is(size):
    assert shuffled_first(size, size, 7).tolist() == [shuffled(n, size, 7) for n in range(size)]


def test_later_starts_and_copies_pack_nothing_but_other_places_do(tmp_path, packs):
    def run(folder, after=2, seed=0):
        data = DataConfig(str(tmp_path / folder / "c"), seq_len=24, global_batch=3)
        return tokens_of(feed_of(data, Stage(after, 32), Stage(4, 40), seed=seed), range(1, 7))

    (tmp_path / "here").mkdir()
    chats(tmp_path / "here/c")
    first = run("here")
    assert packs == [24, 32, 32, 40, 40]
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    assert run("here") == run("there") == first and len(packs) == 5
    run("here", after=3), run("here", seed=1)
    assert packs[5:] == [32, 40, 32, 40]


@pytest.mark.parametrize("checksums", [True, False])
def test_a_corpus_with_the_same_sizes_and_ends_does_not_get_the_old_packing(tmp_path, checksums):
    seen, foreign = [], tmp_path / ".c.packing/notes.txt"
    foreign.parent.mkdir()
    foreign.touch()
    for lengths in ([3, 9, 5, 7], [9, 3, 7, 5]):
        time.sleep(0.02)  # the clock of file times ticks more slowly than this loop
        prefix = numbered_chats(tmp_path / "c", lengths)
        if not checksums:
            os.remove(f"{prefix}.checksums")
        seen.append(Corpus(prefix).fingerprint)
        assert [size for _, size, _ in all_rows(prefix)[0]] == lengths
    assert seen[0] == seen[1] and len(stored(tmp_path / ".c.packing")) == 1 and foreign.exists()


def flip(at):
    return lambda data, other: data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


DAMAGE = {
    "empty": lambda data, other: b"",
    "cut": lambda data, other: data[:-1],
    "version": flip(8),
    "facts": flip(41),
    "piece": flip(35_000),
    "checksum": flip(-2),
    "another length's": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named_and_made_again(tmp_path, caplog, damage):
    prefix, _ = chats(tmp_path / "c")
    expected, (path,) = all_rows(prefix), stored(tmp_path / ".c.packing")
    all_rows(prefix, 25)
    (other,), whole = set(stored(path.parent)) - {path}, path.read_bytes()
    path.write_bytes(DAMAGE[damage](whole, other.read_bytes()))
    assert all_rows(prefix) == expected
    assert f"{path} is damaged" in caplog.text and path.read_bytes() == whole


def test_a_file_that_is_deleted_during_a_run_is_made_again(tmp_path, caplog):
    prefix, _ = chats(tmp_path / "c")
    expected, source = all_rows(prefix), ChatRows(Corpus(prefix), seq_len=24, vocab_size=VOCAB)
    shutil.rmtree(tmp_path / ".c.packing")
    files._opened.cache_clear()
    assert [source._members(index) for index in range(source.rows)] == expected
    assert "made again" in caplog.text


def test_a_folder_that_cannot_be_written_is_said_once(tmp_path, caplog, packs):
    prefix, lengths = chats(tmp_path / "c", count=50)
    (tmp_path / ".c.packing").touch()  # stops root too, as permissions would not
    expected = all_rows(prefix)
    assert [[n for *_, n in row] for row in expected] == released_rows(lengths, range(50), 24)
    assert all_rows(prefix) == expected and packs == [24]
    assert caplog.text.count(f"is kept in {tmp_path}/cache/megak3/packing-") == 1
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert all_rows(prefix) == expected and "every rank packs" in caplog.text


def test_a_full_disk_leaves_no_partial_file_and_packs_once(tmp_path, monkeypatch, caplog, packs):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    prefix, _ = chats(tmp_path / "c", count=50)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        found = all_rows(prefix)
    assert "No space left" in caplog.text and packs == [24]
    assert {path.suffix for path in (tmp_path / ".c.packing").iterdir()} == {".lock"}
    assert all_rows(prefix) == found and stored(tmp_path / ".c.packing")


def test_a_file_system_without_locks_is_said(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", refuse)
    assert all_rows(chats(tmp_path / "c", count=50)[0]) and stored(tmp_path / ".c.packing")
    assert "takes no locks" in caplog.text


HOLDER = """
import sys
import numpy as np
from megak3 import progress
from megak3.data import Corpus, packing_file

def build():
    print(flush=True)
    while sys.stdin.readline():
        progress.advance()
    return [np.arange(5)]

packing_file._POLL = 0.01
packing_file.StoredWords(Corpus(sys.argv[1]), "key", build)
"""


@pytest.mark.parametrize("killed", [False, True])
def test_one_process_packs_while_another_waits_and_shares_its_progress(tmp_path, killed):
    prefix, found = numbered(tmp_path / "c", [5]), []

    def wait():
        found.extend(StoredWords(Corpus(prefix), "key", lambda: [np.arange(5) + 10])[:].tolist())

    root = Path(__file__).parents[1]
    with Popen(
        [sys.executable, "-c", HOLDER, prefix], stdin=PIPE, stdout=PIPE, bufsize=0, cwd=root
    ) as holder:
        assert holder.stdout.readline()
        before = progress.count()
        (waiter := threading.Thread(target=wait, daemon=True)).start()
        while progress.count() == before:
            time.sleep(0.01)
        time.sleep(0.1)
        assert progress.count() == before + 1  # a holder that hangs is no progress
        for _ in range(3000):
            if progress.count() < before + 4:
                holder.stdin.write(b"\n")
                time.sleep(0.02)
        assert progress.count() >= before + 4 and not found
        if killed:
            holder.kill()
    waiter.join(60)
    assert found == ([10, 11, 12, 13, 14] if killed else [0, 1, 2, 3, 4])


def test_prepare_does_not_take_a_packing_for_input(tmp_path):
    open_train(DataConfig(chats(tmp_path / "c", count=50)[0], seq_len=24), seed=0, vocab_size=VOCAB)
    (tmp_path / "a.txt").write_text("text")
    assert stored(tmp_path / ".c.packing") and find_files([tmp_path], "*") == [tmp_path / "a.txt"]
