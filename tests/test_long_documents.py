"""Documents stay whole in their rows, and long ones are shown more often."""

import json
import logging
import random
from collections import Counter
from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
from PIL import Image

from megak3 import DataConfig, Layout, Stage, train
from megak3.cli.pack import pack
from megak3.data import Corpus, best_fit, open_train, open_valid
from megak3.engine.record import settings_of
from megak3.errors import ConfigError
from megak3.layers import IGNORE
from megak3.parallel import Mesh
from tests.micro_recipe import recipe
from tests.ranks import run_ranks
from tests.runs import assert_same_run, record
from tests.test_data import VOCAB, numbered, write_megatron
from tests.test_images import TOWER, write
from tests.test_places import documents, feed_of, numbered_chats, rows_of, tokens_of


@pytest.fixture(params=["in memory", "stored"])
def anywhere(request, monkeypatch):
    monkeypatch.setattr(best_fit, "_AT_ONCE", 7)
    monkeypatch.setattr(best_fit, "STORED_FROM", 0 if request.param == "stored" else 10**9)


def texts(lengths, first=0):
    return [tuple(range(a, b)) for a, b in pairwise(accumulate(lengths, initial=first))]


def cut(texts, seq_len):
    return Counter(text[at : at + seq_len] for text in texts for at in range(0, len(text), seq_len))


def pieces(rows):
    return Counter(tuple(piece) for row in rows for piece in documents(row))


def epoch(data, number=0, seed=0):
    mix = open_train(data, seed=seed, vocab_size=VOCAB)
    return [mix.row(number * mix.sources[0].rows + index) for index in range(mix.sources[0].rows)]


def until(feed, first, expected):
    """The pieces from step `first` on, until there are as many as expected. A step is one row."""
    found = Counter()
    while found.total() < expected.total():
        found, first = found + pieces(feed.train(first)), first + 1
    return found, first


@pytest.mark.parametrize("seed", range(8))
def test_an_epoch_shows_each_token_once_and_cuts_only_what_does_not_fit(tmp_path, anywhere, seed):
    rng = random.Random(seed)
    seq_len = rng.choice([1, 5, 16])
    lengths = [rng.choice([0, 1, 2, 3, seq_len, 2 * seq_len, rng.randint(1, 40)]) for _ in range(30)]
    whole = texts(lengths)
    prefix = write_megatron(tmp_path / "c", [[text[:2], text[2:]] for text in whole])
    data, lasts = DataConfig(prefix, prefix, seq_len, whole_documents=True), {x[-1] for x in whole if x}
    valid = open_valid(replace(data, long_weight=3, long_from=2), vocab_size=VOCAB)
    orders = [epoch(data, 0, seed), epoch(data, 1, seed), [*map(valid.row, range(valid.rows + 1))]]
    for rows in orders:
        assert pieces(rows) == cut(whole, seq_len)
        for row in rows:
            targets = [IGNORE if t in lasts else t + 1 for piece in documents(row) for t in piece]
            assert row.targets.tolist() == targets + [IGNORE] * (seq_len - len(targets))
    assert [*map(documents, orders[0])] != [*map(documents, orders[1])]


@pytest.mark.parametrize("weight", [2, 1.5, 3.3])
@pytest.mark.parametrize("writer", [numbered, numbered_chats])
def test_long_documents_are_shown_as_many_times_as_their_weight(tmp_path, anywhere, writer, weight):
    lengths = random.Random(0).choices(range(2, 45 if writer is numbered else 33), k=120)
    data = DataConfig(writer(tmp_path / "c", lengths), seq_len=32, long_weight=weight, long_from=20)
    found, whole = pieces(epoch(data)), texts(lengths)
    times = {text: found[text[:32]] for text in whole}
    assert found == cut(Counter(times).elements(), 32)
    assert {times[text] for text in whole if len(text) < 20} == {1}
    long = [times[text] for text in whole if len(text) >= 20]
    assert all(abs(n - weight) < 1 for n in long) and abs(sum(long) - weight * len(long)) <= 0.5


def test_a_mix_by_size_upsamples_across_corpora_and_given_weights_hold(tmp_path, caplog):
    caplog.set_level(logging.INFO, "megak3")
    short, long = numbered(tmp_path / "a", [4] * 20), numbered(tmp_path / "b", [12] * 5, 1000)
    data = DataConfig((short, long), seq_len=8, global_batch=33, long_weight=3, long_from=12)
    assert pieces(rows_of(feed_of(data), [1])) == cut(texts([4] * 20) + 3 * texts([12] * 5, 1000), 8)
    assert "no effect" not in caplog.text
    rows = tokens_of(feed_of(replace(data, train=(f"{short}:2", f"{long}:1"))), [1])
    assert sum(row[0] >= 1000 for row in rows) == 11 and "data.long_weight has no effect" in caplog.text


def test_the_run_says_what_is_cut_padded_and_upsampled(tmp_path, caplog):
    caplog.set_level(logging.INFO, "megak3")
    lengths = [7, 7, 7, 9, 25]
    data = DataConfig(numbered(tmp_path / "c", lengths), seq_len=10, long_weight=2, long_from=9)
    rows = epoch(data)
    rows_of(feed_of(data), [1, 2])
    (line,) = caplog.messages
    assert line.startswith("From step 1, 1 of 5 documents are longer than a row of 10")
    assert f"{1 - 89 / (10 * len(rows)):.1%} of the rows is padding" in line
    assert f"hold {34 / 55:.1%} of the corpora's tokens, and {68 / 89:.1%} of those trained on" in line
    feed_of(replace(data, long_weight=1))
    assert "data.long_from has no effect" in caplog.text


@pytest.mark.parametrize("seed", range(10))
def test_a_stage_goes_on_with_the_documents_that_have_not_begun(tmp_path, anywhere, seed):
    """From rows that cut anywhere, or from whole documents; and then through one more stage."""
    rng = random.Random(seed)
    lengths = rng.choices(range(1, 30), k=60)
    lengths[0] += -sum(lengths) % 8  # or a last row would show some tokens twice
    whole, prefix = texts(lengths), numbered(tmp_path / "c", lengths)
    data = DataConfig(prefix, seq_len=4, global_batch=1, whole_documents=seed % 2 == 1)
    first, second = Stage(rng.randint(1, 9), 8), Stage(rng.randint(10, 50), 16, long_weight=3, long_from=20)
    third = Stage(second.after + 5, 32, long_weight=6)
    feed = feed_of(data, first, second, third, seed=seed)

    def show(steps):
        for row in rows_of_open(feed, steps):
            yield from (token for piece in documents(row) for token in piece)

    begun = set(show(range(1, second.after + 1)))
    left = Counter({x: 3 if len(x) >= 20 else 1 for x in whole if x[0] not in begun})
    starts = Counter(show(range(second.after + 1, third.after + 1)))
    left = Counter({x: (n - starts[x[0]]) * (2 if len(x) >= 20 else 1) for x, n in left.items()})
    assert min(left.values()) >= 0
    found, step = until(feed, third.after + 1, expected := cut(left.elements(), 32))
    assert found == expected
    expected = cut([x for x in whole for _ in range(6 if len(x) >= 20 else 1)], 32)
    assert until(feed, step, expected)[0] == expected
    feed.close()


def rows_of_open(feed, steps):
    return [row for step in steps for row in feed.train(step)]


def test_stages_may_start_a_new_epoch_or_cut_anywhere_again(tmp_path, caplog):
    data = DataConfig(numbered(tmp_path / "c", [5] * 16), seq_len=8, global_batch=1)
    stages = Stage(3, whole_documents=True, new_epoch=True), Stage(22, whole_documents=False)
    rows = rows_of(feed_of(data, *stages), range(1, 33))
    assert pieces(rows[3:19]) == Counter(texts([5] * 16))
    assert sorted(token for row in rows[22:] for token in row.tokens.tolist()) == list(range(80))
    assert "starts a new epoch" in caplog.text


def test_each_cell_of_each_image_is_shown_once_whole_or_cut(tmp_path):
    for n in range(1, 7):
        Image.new("RGB", (84, 56), (n, n, n)).save(tmp_path / f"{n}.png")
    prefix = write(
        tmp_path, [{"text": "a" * 3 * n + "<image>e", "images": [f"{n}.png"]} for n in range(1, 7)]
    )
    for seq_len in (7, 90):
        mix = open_train(
            DataConfig(prefix, None, seq_len, whole_documents=True), seed=0, vocab_size=288, vision=TOWER
        )
        rows, cells = [*map(mix.row, range(mix.sources[0].rows))], []
        for row in rows:
            places = [x.start + n for x in row.images for n in range(len(x.shown.cells))]
            assert places == (row.tokens == TOWER.placeholder_id).nonzero().flatten().tolist()
            assert TOWER.placeholder_id not in row.targets
            cells += [(float(x.patches.flatten()[0]), cell) for x in row.images for cell in x.shown.cells]
        assert len(cells) == len(set(cells)) == 6 * 6
        assert sum(len(piece) for row in rows for piece in documents(row)) == len(Corpus(prefix))


def test_a_resume_names_changed_settings_and_lets_later_stages_change(tmp_path):
    plain = DataConfig(numbered(tmp_path / "c", [3, 9] * 20), seq_len=8, global_batch=2)
    data, stage = replace(plain, long_weight=2, long_from=9), Stage(1, long_weight=4)

    def resume(old, new):
        rows_of(before := feed_of(*old), [2])
        identity, state = json.loads(json.dumps([before.identity, before.state()]))
        (feed := feed_of(*new)).check_resume(identity, state)
        feed.restore(state)
        return tokens_of(feed, [3])

    for old, new, message in [
        ([plain], [replace(plain, whole_documents=True)], "data.whole_documents was False and is now True"),
        ([data], [plain], "data.long_weight was 2 and is now 1"),
        ([data], [replace(data, long_from=4)], "data.long_from was 9 and is now 4"),
        (
            [data, stage],
            [data, Stage(1, long_weight=3)],
            r"curriculum\[0\] was .*'long_weight': 4.* now .*: 3",
        ),
        ([plain, Stage(1, whole_documents=True)], [plain], r"curriculum\[0\] was .*whole_documents"),
    ]:
        with pytest.raises(ConfigError, match=message):
            resume(old, new)
    later = [plain, Stage(2, long_weight=2, long_from=9)]
    assert resume([plain], later) == tokens_of(feed_of(*later), [3])
    assert set(feed_of(plain).identity["data.train"]) == {"sources", "weights"}
    (recorded,) = settings_of(replace(recipe(), curriculum=(Stage(1, 8),)))["curriculum"]
    assert set(recorded) == {"after", "seq_len", "train", "global_batch", "micro_batch", "new_epoch"}


@pytest.mark.parametrize(
    ("settings", "stage", "message"),
    [
        ({"long_weight": 2}, {}, "needs data.long_from"),
        ({"long_weight": 0.5, "long_from": 8}, {}, "long_weight=0.5 must be from 1"),
        ({"long_weight": float("nan"), "long_from": 8}, {}, "long_weight=nan"),
        ({"long_from": -1}, {}, "long_from=-1"),
        ({}, {"long_weight": 2}, r"curriculum\[0\]: .*needs data.long_from"),
        ({"long_weight": 2, "long_from": 8}, {"whole_documents": False}, "needs long_weight=1"),
    ],
)
def test_bad_settings_are_refused(settings, stage, message):
    with pytest.raises(ConfigError, match=message):
        replace(recipe(), data=DataConfig(**settings), curriculum=(Stage(1, **stage),))


def test_a_run_that_is_packed_ahead_resumes_under_cp_and_tp(tmp_path, capsys):
    rng = random.Random(0)
    lengths = rng.choices([3, 7, 11, 40], k=2500)
    prefix = write_megatron(tmp_path / "c", [[rng.choices(range(256), k=n)] for n in lengths])
    flags = ["--data.long-weight", "4", "--data.long-from", "11", "--data.seq-len", "16"]
    pack(["k3-tiny", "--data.train", prefix, "--out", str(tmp_path / "parts"), *flags])
    assert f"{lengths.count(40)} of 2,500 documents" in capsys.readouterr().out
    (ahead,) = (tmp_path / ".c.packing").glob("*.v1")
    written = ahead.stat().st_mtime_ns

    data = DataConfig(prefix, prefix, 16, 2, long_weight=4, long_from=11)
    run = replace(recipe(), data=data, curriculum=(Stage(2, 48, long_weight=5),), steps=3)
    train(replace(run, stop_at=1), tmp_path / "parts")
    run_ranks(4, train, replace(run, layout=Layout(cp=2, tp=2)), tmp_path / "parts")
    train(run, tmp_path / "whole")
    assert_same_run(tmp_path / "parts", tmp_path / "whole", 1e-8)
    settings = record(tmp_path / "parts")["settings"]
    assert (settings["data"]["long_weight"], settings["curriculum"][0]["long_weight"]) == (4, 5)
    assert ahead.stat().st_mtime_ns == written


def test_ranks_share_out_the_same_rows(tmp_path, anywhere):
    data = DataConfig(numbered(tmp_path / "c", [3, 9, 20] * 9), seq_len=8, global_batch=4)
    run = data, Stage(2, 16, long_weight=2.5, long_from=9)
    ranks = [tokens_of(feed_of(*run, mesh=Mesh(Layout(), 2, rank)), [7]) for rank in range(2)]
    assert ranks[0] + ranks[1] == tokens_of(feed_of(*run), range(1, 8))[-4:]
