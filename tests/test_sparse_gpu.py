"""A small sparse model in bfloat16, through the fused kernels, both masked and gathered."""

from dataclasses import replace

import pytest
import torch
import triton

from megak3 import DataConfig, Layout
from megak3.engine.trainer import Trainer
from megak3.engine.warmup import warm_up
from megak3.inference import Request
from megak3.layers import IndexerConfig, MLAConfig
from megak3.parallel import Mesh
from tests.compare import relative_error
from tests.equivalence import one_process, outcome
from tests.test_engine import engine_of, finish, uncached_logits
from tests.test_gpu_training import ON_GPU, gradient_errors

pytestmark = pytest.mark.gpu

# Only the first layer is sparse: in later ones, rounding would flip selections, which swamps other error.
SPARSE = replace(
    ON_GPU,
    model=replace(
        ON_GPU.model,
        num_layers=2,
        mla_layers=(0, 1),
        mla=MLAConfig(num_heads=16, q_rank=128, kv_rank=256),
        indexer=IndexerConfig(top_k=64, num_heads=8, head_dim=64, layers=(0,)),
    ),
    data=DataConfig(seq_len=2048, global_batch=2, micro_batch=1),
    steps=2,
)


def test_steps_neither_wait_nor_compile_and_repeat_bit_for_bit(monkeypatch, caplog):
    mesh, compiled, found = Mesh(device=SPARSE.device), [], []
    warm_up(SPARSE, mesh)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **job: compiled.append(job["repr"]))
    for _ in range(2):
        (trainer := Trainer(replace(SPARSE, steps=8), mesh)).initialize()
        trainer.step(1)
        torch.cuda.set_sync_debug_mode("error")
        try:
            steps = [trainer.step(step) for step in range(2, 9)]  # all with other document lengths
        finally:
            torch.cuda.set_sync_debug_mode("default")
        found.append((steps, [piece.data for piece in trainer.zero.pieces("weight")]))
    torch.testing.assert_close(found[0], found[1], rtol=0, atol=0)
    assert all(x["indexer_loss"] > 0 and 0 < x["attention_kept"] < 1 for x in steps)
    assert not compiled and "slow path" not in caplog.text and "could not warm up" not in caplog.text


def test_context_parallelism_on_nccl_tracks_one_rank():
    actual, expected = outcome(replace(SPARSE, layout=Layout(cp=2)), 2), one_process(SPARSE)
    assert not {name: e for name, e in gradient_errors(actual, expected).items() if not e < 0.06}
    for metric in ("loss", "indexer_loss", "attention_kept", "grad_norm"):
        for name in (f"step {step} {metric}" for step in (1, 2)):
            assert relative_error(actual[name], expected[name]) < 0.01, name


def test_graphs_give_the_eager_steps_tokens(caplog):
    (trainer := Trainer(SPARSE, Mesh(device=SPARSE.device))).initialize()
    prompts = [torch.randint(512, (n,), generator=torch.Generator().manual_seed(n)) for n in (3, 60, 700)]
    requests, found = [Request(x.tolist(), 12, seed=len(x)) for x in prompts], []
    for captured in (False, True):
        engine = engine_of(trainer.model, cache_tokens=20_000, block=64, piece=256)
        graphs = engine.runner.graphs
        if not captured:  # the same shapes, launched from Python
            engine.runner.graphs = lambda key, function, table: function(table.to(SPARSE.device))
        found.append([(x.tokens, x.logprobs) for x in finish(engine, *requests)])
        assert bool(graphs._captured) == captured
    assert found[0] == found[1] and "slow path" not in caplog.text
    for request, (tokens, logprobs) in zip(requests, found[1], strict=True):
        uncached = uncached_logits(trainer.model, request, tokens).log_softmax(1)[range(12), tokens]
        assert (uncached - torch.tensor(logprobs)).abs().mean() < 0.1
