"""What `eval --positions` and `--retrieval` compute, in bfloat16 through the fused kernels."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from megak3 import DataConfig
from megak3.benchmarks.positions import DocumentRows, loss_by_position
from megak3.benchmarks.retrieval import score_retrieval
from megak3.data import Corpus, CorpusWriter, load_tokenizer
from megak3.engine.feed import validation_batches
from megak3.engine.launch import join_job
from megak3.engine.trainer import Trainer
from megak3.layers import IGNORE, Batch
from megak3.synthesis.probes import Probes
from tests.test_gpu_training import ON_GPU

pytestmark = pytest.mark.gpu

LENGTH, DEPTHS = 203, 3  # a probe may have any length


def rounds(rows, mesh):
    """The last micro-batch has a row of padding alone, if the rows are odd in number."""
    return validation_batches(rows, DataConfig(global_batch=2, micro_batch=2), mesh.dp, None)


@torch.no_grad()
def graded(model, row):
    """One-token answers where the model is surest: its own choices, but for the one at depth 1."""
    best = model(row.tokens[None])[0].topk(2)
    margins, at = (best.values[:, 0] - best.values[:, 1]).topk(DEPTHS)
    assert margins.min() > 0.15  # far more than rounding can undo
    depth, targets = torch.full_like(row.tokens, -1), torch.full_like(row.tokens, IGNORE)
    depth[at], targets[at] = torch.arange(DEPTHS), best.indices[at, torch.tensor([0, 1, 0])]
    return Batch(row.tokens, targets, row.packing, {"depth": depth})


def test_fused_bfloat16_tracks_float64_on_the_cpu(tmp_path):
    chance = np.random.RandomState(0)
    lengths = np.array([300, 5, 70, 130, 33, 200, 18])
    with CorpusWriter(tmp_path / "text", 512) as writer:
        writer.add(chance.randint(256, size=lengths.sum()), lengths, np.ones(len(lengths), bool))
    corpus, results, sure = Corpus(tmp_path / "text"), [], None
    probes = Probes(corpus, load_tokenizer("bytes"), length=LENGTH, seq_len=LENGTH, depths=DEPTHS, rows=3)
    for recipe in (replace(ON_GPU, dtype="float64", device="cpu"), ON_GPU):
        with join_job(recipe.layout, recipe.device) as mesh:
            (trainer := Trainer(recipe, mesh)).initialize()
            model = trainer.model
            sure = sure or graded(model, probes.row(0))
            assert score_retrieval(model, [[sure]], DEPTHS, LENGTH)["accuracy"] == [1, 0, 1]
            positions = loss_by_position(model, rounds(DocumentRows(corpus, 256, 512), mesh), 256)
            retrieval = score_retrieval(model, rounds(probes, mesh), DEPTHS, LENGTH)
            results.append(([*positions["all"], *positions["long"]], retrieval))
    (expected_bins, expected), (bins, actual) = results
    # Over three seeds, plain torch in bfloat16 is up to 0.0024 off in a bin, and 0.012 in an answer's loss.
    assert bins == [pytest.approx(x, abs=0.01) for x in expected_bins]
    assert actual["answer_loss"] == pytest.approx(expected["answer_loss"], abs=0.05)
    assert actual["accuracy"] == expected["accuracy"]
