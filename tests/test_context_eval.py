"""`eval --positions` and `--retrieval`, against a model's own logits for one document at a time."""

import contextlib
import importlib.util
import io
import json
import random
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import megak3
from megak3.benchmarks.positions import DocumentRows
from megak3.benchmarks.retrieval import score_retrieval, wilson_interval
from megak3.cli import main
from megak3.cli.evaluate import evaluate
from megak3.cli.prepare import prepare
from megak3.cli.synthesize import synthesize
from megak3.data import Corpus, load_tokenizer
from megak3.engine.launch import join_job
from megak3.engine.load import load_share
from megak3.errors import ConfigError
from megak3.hf import export_hf, open_weights
from megak3.kernels.packing import Packing
from megak3.layers import IGNORE, Batch, VisionConfig
from megak3.parallel import Layout
from megak3.synthesis.names import is_held_out
from megak3.synthesis.probes import Probes
from tests import micro_recipe
from tests.ranks import run_ranks

SIZES = [3, 20, 9, 70, 1, 31, 40, 33, 14, 26, 29, 45, 27, 5, 25]
FLAGS = {"seq_len": 40, "positions": True, "retrieval": (91, 77), "depths": 2, "probes": 3, "micro_batch": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("context"), random.Random(0)
    texts = ["".join(rng.choices("abc d", k=size)) for size in SIZES]
    (folder / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    prepare([folder / "a.jsonl"], tokenizer="bytes", out=folder / "data")
    base = micro_recipe.quick()
    megak3.train(
        replace(base, data=replace(base.data, train=(str(folder / "data"),)), steps=1), folder / "run"
    )
    return folder


def report(folder, **flags):
    with contextlib.redirect_stdout(out := io.StringIO()):
        evaluate(
            folder / "run", **{"data": str(folder / "data"), "dtype": "float64", "device": "cpu"} | flags
        )
    return json.loads(out.getvalue() or "null")


@pytest.fixture(scope="module")
def alone(folder):
    return report(folder, **FLAGS)


@pytest.fixture(scope="module")
def model(folder):
    return megak3.load_model(folder / "run", dtype="float64")


@torch.no_grad()
def losses_of(model, ids):
    ids = torch.tensor(ids)
    return F.cross_entropy(model(ids[None, :-1])[0], ids[1:], reduction="none").numpy()


def test_loss_by_position_is_that_of_each_document_alone(folder, alone, model):
    texts = [json.loads(line)["text"] for line in (folder / "a.jsonl").read_text().splitlines()]
    documents = [losses_of(model, [*text.encode(), 257][:41]) for text in texts]
    edges = [0, 8, 12, 16, 24, 32, 40]
    # Four documents reach the last bin, which are too few to stand for the long ones; nine reach 24.
    for name, chosen, bins in [("all", documents, 6), ("long", [x for x in documents if len(x) > 24], 5)]:
        assert len(alone["positions"][name]) == bins
        for found, start, stop in zip(alone["positions"][name], edges, edges[1:], strict=False):
            parts = [x[start:stop] for x in chosen if len(x) > start]
            every, n = np.concatenate(parts), len(parts)
            stderr = np.sqrt(sum((x - every.mean()).sum() ** 2 for x in parts) * n / (n - 1)) / len(every)
            expected = {"start": start, "stop": stop, "loss": every.mean(), "stderr": stderr}
            assert found == pytest.approx(expected | {"tokens": len(every), "documents": n}, rel=1e-8)


@pytest.mark.parametrize("seq_len", [1, 4, 21, 32, 71, 500])
def test_rows_hold_each_documents_beginning_once(folder, seq_len):
    corpus = Corpus(folder / "data")
    rows, seen = DocumentRows(corpus, seq_len, 288), []
    for row in map(rows.row, range(rows.rows + 1)):
        seen += [x.tolist() for x in row.tokens.split(row.packing.lengths)][: len(row.packing.real_lengths)]
    assert seen == [x[:seq_len].tolist() for x in np.split(corpus.tokens, np.cumsum(np.add(SIZES, 1))[:-1])]


@pytest.mark.parametrize(("length", "depths"), [(40, 1), (168, 5), (333, 4), (1000, 7)])
def test_each_probe_asks_for_one_held_out_key_at_every_depth(folder, length, depths):
    shape = {"length": length, "seq_len": length + 3, "depths": depths}
    probes = Probes(Corpus(folder / "data"), load_tokenizer("bytes"), **shape, rows=10)
    for row in map(probes.row, range(10)):
        assert row.packing.real_lengths == (length,)
        body, questions = bytes(row.tokens[:length].tolist()).decode().split("\nValues\n")
        needles = {x[1]: x for x in re.finditer(r"\n([A-Z]{4})=(\d{4})\n", body)}
        assert len({x[2] for x in needles.values()}) == 2 * depths
        assert all(map(is_held_out, needles))
        asked = [needles[line[:4]] for line in questions.splitlines()]
        scored = row.targets != IGNORE
        assert bytes(row.targets[scored].tolist()).decode() == "".join(x[2] for x in asked)
        assert torch.equal(row.targets[scored], row.tokens[scored.roll(1)])
        stretches = [(x.start() + 5) * depths // len(body) for x in asked]
        assert row.extras["depth"][scored].tolist() == np.repeat(stretches, 4).tolist()
        assert sorted(stretches) == list(range(depths))
    assert (probes.row(10).targets == IGNORE).all()


def test_chance_is_what_guessing_among_the_depths_not_yet_asked_gets(folder):
    shape = {"length": 200, "seq_len": 200, "depths": 3, "rows": 600}
    probes, right = Probes(Corpus(folder / "data"), load_tokenizer("bytes"), **shape), []
    for row in map(probes.row, range(600)):
        body, questions = bytes(row.tokens.tolist()).decode().split("\nValues\n")
        left = re.findall(r"=(\d+)", body)
        for answer in re.findall(r"=(\d+)", questions):
            right.append(left[-1] == answer)
            first = left.index(answer) // 2 * 2
            del left[first : first + 2]
    assert np.mean(right) == pytest.approx(probes.chance, abs=0.03)  # 2.8 standard errors


def test_the_answers_loss_is_the_models_own(folder, alone, model):
    assert [x["length"] for x in alone["retrieval"]["lengths"]] == [77, 91]
    probes = Probes(Corpus(folder / "data"), load_tokenizer("bytes"), length=91, seq_len=91, depths=2, rows=3)
    expected = np.zeros(2)
    for row in map(probes.row, range(3)):
        losses = losses_of(model, row.tokens.tolist())
        expected += [losses[row.extras["depth"][:-1] == depth].sum() / 3 for depth in range(2)]
    assert alone["retrieval"]["lengths"][1]["answer_loss"] == pytest.approx(expected, rel=1e-8)


@pytest.fixture(scope="module")
def graded(model):
    """The answers are the model's own choices, but for one of the four at depth 0, and three at depth 1."""
    rows = []
    for number in range(4):
        tokens = torch.randint(288, (12,), generator=torch.Generator().manual_seed(number))
        depth = torch.tensor([-1, 1, 1, -1, -1, 0, 0, 0, -1, -1, 2, -1])
        targets = model(tokens[None])[0].argmax(1)
        for at in [[7], [1], [2], [1, 2]][number]:
            targets[at] = (targets[at] + 144) % 288
        rows.append((tokens, targets.where(depth >= 0, IGNORE), depth))
    return rows


def accuracy(folder, graded, layout):
    rows = [Batch(tokens, targets, Packing([12]), {"depth": depth}) for tokens, targets, depth in graded]
    with join_job(layout, "cpu") as mesh:
        share = load_share(open_weights(folder / "run"), mesh, torch.float64)
        batches = [Batch.join(rows[:2]), Batch.join(rows[2:])][mesh.dp.index :: mesh.dp.size]
        return score_retrieval(share, [batches], 3, 12)["accuracy"]


def test_an_answer_is_right_only_if_all_its_tokens_are(folder, graded):
    assert accuracy(folder, graded, Layout()) == [0.75, 0.25, 1]


@pytest.mark.parametrize(("right", "count"), [(0, 20), (7, 20), (20, 20), (1, 1)])
def test_an_interval_holds_the_rates_that_a_score_test_would_accept(right, count):
    rates = np.linspace(0, 1, 100_001)
    accepted = rates[(right / count - rates) ** 2 <= 1.96**2 * rates * (1 - rates) / count]
    assert wilson_interval(right, count) == pytest.approx([accepted[0], accepted[-1]], abs=2e-5)


def both(folder, graded, layout):
    return accuracy(folder, graded, layout), report(folder, **FLAGS, layout=layout)


def leaves(value):
    if isinstance(value, dict | list):
        return [x for item in (value.items() if isinstance(value, dict) else value) for x in leaves(item)]
    return [value[0], *leaves(value[1])] if isinstance(value, tuple) else [value]


@pytest.mark.parametrize("layout", [Layout(cp=2, tp=2), Layout(pp=2, ep=2)], ids=["cp tp", "pp dp ep"])
def test_a_layout_changes_no_result(folder, alone, graded, layout):
    results = run_ranks(4, both, folder, graded, layout)
    assert [found for found, _ in results] == [[0.75, 0.25, 1]] * 4
    for found, expected in zip(leaves(results[0][1]), leaves(alone), strict=True):
        assert found == (pytest.approx(expected, rel=1e-8) if isinstance(expected, float) else expected)
    assert [printed for _, printed in results[1:]] == [None] * 3


def test_synthetic_images_train_and_are_left_out_of_the_positions(tmp_path):
    for n in range(6):
        Image.new("RGB", (56, 28), (40 * n, 0, 0)).save(tmp_path / f"{n}.png")
    records = [{"text": "a shade of red " * 4, "images": [f"{n}.png"]} for n in range(6)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    shape = {"length": 200, "count": 2, "questions": 1, "kinds": ("images",)}
    synthesize([tmp_path / "a.jsonl"], tokenizer="bytes", out=tmp_path / "data", **shape)
    base, tower = micro_recipe.quick(), VisionConfig(1, 8, 8, 1, 8, position_grid=(2, 2), placeholder_id=266)
    data = replace(base.data, train=(str(tmp_path / "data"),), seq_len=200)
    model = replace(base.model, vision=tower, mtp=True)
    megak3.train(replace(base, model=model, data=data, steps=1), tmp_path / "run")
    found, tokens = report(tmp_path, **FLAGS | {"seq_len": 200}), Corpus(tmp_path / "data").tokens
    assert sum(x["tokens"] for x in found["positions"]["all"]) == (tokens != 266).sum() - 2
    assert all(x > 0 for row in found["retrieval"]["lengths"] for x in row["answer_loss"])


def test_a_synthetic_corpus_is_scored_in_whole_documents_or_with_a_warning(folder, model, tmp_path, caplog):
    synthesize(
        [folder / "a.jsonl"], tokenizer="bytes", out=tmp_path / "o", length=90, count=3, kinds=("keys",)
    )
    documents = np.split(corpus := Corpus(tmp_path / "o").tokens, np.flatnonzero(corpus == 257)[:-1] + 1)
    expected = np.concatenate([losses_of(model, x.tolist()) for x in documents]).mean()
    assert report(folder, data=str(tmp_path / "o"), seq_len=100)["loss"] == pytest.approx(expected, rel=1e-8)
    assert "parts questions" not in caplog.text
    report(folder, data=str(tmp_path / "o"), seq_len=80)
    assert "parts questions" in caplog.text


def test_the_other_results_stay_and_the_picture_is_drawn(folder, alone, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    plain = report(folder, seq_len=40, micro_batch=2)
    assert plain == {key: alone[key] for key in ("loss", "perplexity", "data", "seq_len")}
    flags = f"--sets a={folder}/data b={folder}/data --seq-len 40 --batches 2 --positions --retrieval 200"
    main(["eval", str(folder / "run"), *flags.split(), "--probes", "1", "--plot", str(tmp_path / "a.png")])
    found = json.loads(capsys.readouterr().out)
    assert found["sets"]["a"]["positions"] == found["sets"]["b"]["positions"]
    assert len(found["retrieval"]["lengths"][0]["accuracy"]) == 5
    assert Image.open(tmp_path / "a.png").size == (1344, 936)  # three panels


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"plot": "a.png"}, "--plot needs --positions"),
        ({"plot": "a.txt", "positions": True}, r"ends in one of \.png"),
        ({"plot": "absent/a.png", "positions": True}, "cannot be written|needs matplotlib"),
        ({"probes": 20}, "need --retrieval"),
        ({"retrieval": (0,)}, "positive"),
        ({"retrieval": (500, 167)}, "--retrieval 167 is too short for --depths 5.* 168 tokens"),
        ({"retrieval": (10**15,)}, "does not fit"),
        ({"positions": True, "tasks": ("piqa",), "data": None}, "--tasks goes without --positions"),
    ],
)
def test_bad_flags_are_refused_before_the_model_loads(folder, tmp_path, monkeypatch, flags, message):
    monkeypatch.delattr("megak3.cli.evaluate.load_share")
    with pytest.raises(ConfigError, match=message):
        report(folder, **flags | ({"plot": tmp_path / flags["plot"]} if "plot" in flags else {}))


def test_what_is_missing_is_named(folder, tmp_path, monkeypatch):
    export_hf(folder / "run", tmp_path / "hf")
    shutil.copytree(tmp_path / "hf", tmp_path / "run", ignore=shutil.ignore_patterns("tokenizer*"))
    for suffix in (".bin", ".idx"):
        shutil.copy(folder / f"data{suffix}", tmp_path)
    with pytest.raises(ConfigError, match="must spell its keys"):
        report(tmp_path, retrieval=(200,))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"pip install 'megak3\[plot\]'"):
        report(folder, positions=True, plot=tmp_path / "a.png")
