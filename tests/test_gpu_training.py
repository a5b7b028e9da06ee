"""Whole training steps in bfloat16, through the fused kernels. NCCL's ranks share one GPU."""

from dataclasses import replace

import pytest
import torch
import triton

from megak3 import DataConfig, K3Config, Layout, LoraConfig, MemoryConfig, OptimizerConfig
from megak3.engine.trainer import Trainer
from megak3.layers import KDAConfig, MLAConfig, MoEConfig
from megak3.layers.image import Grid, Window
from megak3.layers.vision_positions import Positions
from megak3.model import k3_block
from megak3.parallel import Mesh
from megak3.parallel.init import uniform
from megak3.parallel.sharding import sharding_of
from tests.compare import relative_error
from tests.equivalence import RECIPE, one_process, outcome

pytestmark = pytest.mark.gpu


def pinned_block(config, index, scope):
    """Router biases stay far apart, or rounding would flip routes, and flips swamp all other error."""
    block = k3_block(config, index, scope)
    if config.is_moe(index):
        record = sharding_of(block.ffn.router.bias)
        parts = (replace(record.parts[0], init=uniform(0, 200)),)
        vars(block.ffn.router.bias)["sharding"] = replace(record, parts=parts)
    return block


ON_GPU = replace(
    RECIPE,
    block=pinned_block,
    model=K3Config(
        vocab_size=512,
        hidden_size=256,
        num_layers=5,
        mla_layers=(1, 4),
        dense_width=512,
        attn_res_block=2,
        kda=KDAConfig(num_heads=4),
        mla=MLAConfig(num_heads=4, q_rank=128, kv_rank=128),
        moe=MoEConfig(num_experts=8, top_k=2, expert_width=256, latent_size=256),
    ),
    data=DataConfig(seq_len=512, global_batch=2, micro_batch=1),
    optimizer=OptimizerConfig(lr=1e-3, grad_clip=0.5, qk_clip=6.9, bias_momentum=1),
    dtype="bfloat16",
    device="cuda",
)


def gradient_errors(actual, expected):
    """Of each tensor in the first step, the largest first."""
    names = [name for name in expected if name.startswith("step 1 grad ")]
    found = sorted(((relative_error(actual[name], expected[name]), name) for name in names), reverse=True)
    print(found[:6])
    return {name: error for error, name in found}


def assert_tracks(actual, expected):
    """Plain torch in bfloat16 is up to 4.4% from float32, but 8% in A_log, whose four sums cancel."""
    errors = gradient_errors(actual, expected)
    assert not {name: e for name, e in errors.items() if not e < (0.2 if name.endswith("A_log") else 0.06)}
    for metric, bound in {"loss": 1e-3, "grad_norm": 0.01, "max_attention_logit": 0.01}.items():
        for name in (f"step {step} {metric}" for step in (1, 2, 3)):
            assert relative_error(actual[name], expected[name]) < bound, name


def test_fused_bfloat16_tracks_the_float32_reference():
    assert_tracks(one_process(ON_GPU), one_process(replace(ON_GPU, dtype="float32", device="cpu")))


@pytest.mark.parametrize(
    ("world_size", "layout"),
    [
        (2, Layout()),
        (2, Layout(zero=2)),
        (2, Layout(pp=2, vp=2)),
        (2, Layout(tp=2)),
        (2, Layout(cp=2)),
        (2, Layout(ep=2)),
        (4, Layout(cp=2, tp=2, ep=4, node_size=2, overlap=True)),
        (2, Layout(cp=2, ep=2, dispatch="symmetric", overlap=True)),
        (2, Layout(cp=2, ep=2, dispatch="symmetric")),  # it needs rows of one length on all ranks
        (8, Layout(pp=2, vp=2, tp=2, cp=2, ep=4, zero=2, schedule="deferred")),
    ],
    ids=lambda value: (
        value.flags().replace("--layout.", "").replace(" ", "-") or "dp"
        if isinstance(value, Layout)
        else None
    ),
)
def test_layout_on_nccl_tracks_one_rank(world_size, layout):
    assert_tracks(outcome(replace(ON_GPU, layout=layout), world_size), one_process(ON_GPU))


def test_the_full_recipes_layout_on_nccl():
    layout = Layout(pp=2, vp=2, tp=2, ep=2, schedule="deferred", overlap=True, balance_tolerance=0.05)
    recipe = replace(ON_GPU, layout=layout, memory=MemoryConfig(offload=("all",), offload_window=4))
    assert_tracks(outcome(recipe, 4), one_process(ON_GPU))


@pytest.mark.parametrize(
    "memory",
    [
        MemoryConfig(rebuild=False),
        MemoryConfig(recompute=("kda", "moe"), offload=("all",), offload_grads=True),
    ],
    ids=["keep", "recompute-offload"],
)
def test_exact_memory_policies(memory):
    errors = gradient_errors(outcome(replace(ON_GPU, memory=memory), 1), one_process(ON_GPU))
    assert all(error < 1e-3 for error in errors.values())


@pytest.mark.parametrize("scaling", ["tensor", "block"])
def test_fp8_gemms_reach_experts_on_other_ranks(scaling):
    plain = replace(ON_GPU, model=replace(ON_GPU.model, moe=MoEConfig(8, 2, 512, latent_size=512)), steps=1)
    fp8 = replace(plain, fp8=True, fp8_scaling=scaling)
    alone, spread, name = one_process(fp8), outcome(replace(fp8, layout=Layout(ep=2)), 2), "step 1 loss"
    rounding = abs(alone[name] - one_process(plain)[name])
    assert abs(spread[name] - alone[name]) < rounding / 10


# With so large an eps, B follows its gradient and not that gradient's signs, so A's can be compared too.
LORA = replace(
    ON_GPU,
    lora=LoraConfig(16, expert_rank=8, share_latent=True, packed=True),
    optimizer=replace(ON_GPU.optimizer, eps=1.0),
)


@pytest.mark.parametrize("dispatch", [None, "balanced", "symmetric"])
def test_lora_on_packed_experts_tracks_the_float32_reference(dispatch):
    expected = one_process(replace(LORA, dtype="float32", device="cpu"))
    layout = Layout(cp=2, ep=2, dispatch=dispatch) if dispatch else Layout()
    actual = outcome(replace(LORA, layout=layout), layout.ep)
    errors = {name: relative_error(actual[name], x) for name, x in expected.items() if "3 grad " in name}
    assert sum(bool(expected[name].any()) for name in errors) > len(errors) / 2
    print(sorted(errors.values())[-6:])
    assert not {name: e for name, e in errors.items() if not e < 0.1}  # plain torch in bfloat16: 0.06
    assert relative_error(actual["step 3 loss"], expected["step 3 loss"]) < 1e-3


def test_offloaded_optimizer_and_fp8_storage():
    memory = MemoryConfig(fp8=("mlp",), offload_optimizer=True)
    assert_tracks(outcome(replace(ON_GPU, memory=memory), 1), one_process(ON_GPU))


def test_steps_neither_wait_for_the_gpu_nor_compile(monkeypatch):
    trainer = Trainer(ON_GPU, Mesh(device="cuda"))
    trainer.initialize()
    trainer.step(1)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **job: compiled.append(job["repr"]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [trainer.step(step)["loss"] for step in range(2, 22)]  # all with other document lengths
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not compiled
    assert torch.stack(losses).isfinite().all()


@pytest.mark.parametrize("vocabulary", [288, 4096])
def test_gradients_repeat_bit_for_bit_with_many_repeated_tokens(vocabulary):
    model = replace(ON_GPU.model, vocab_size=vocabulary, num_layers=2, mla_layers=(1,))
    data = DataConfig(seq_len=4096, global_batch=8, micro_batch=8)
    first, second = (outcome(replace(ON_GPU, model=model, data=data, steps=1), 1) for _ in range(2))
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def test_the_towers_position_table_gets_the_same_gradient_every_time():
    table = torch.randn(8, 8, 256, device="cuda", requires_grad=True)
    grid = Grid(1, 128, 128)
    positions = Positions([Window(grid, range(grid.cells))] * 4, torch.float32, table.device)
    grad = torch.randn(4 * grid.patches, 256, device="cuda")
    grads = [torch.autograd.grad(positions.embedding(table), table, grad)[0] for _ in range(5)]
    assert all(torch.equal(each, grads[0]) for each in grads)
