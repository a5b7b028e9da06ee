"""Block-scaled FP8: the reference against its definition, and the kernels against the reference."""

import math
from dataclasses import replace
from itertools import accumulate, pairwise, product

import pytest
import torch

from megak3 import DataConfig, Layout
from megak3.errors import ConfigError
from megak3.kernels import blockwise
from megak3.kernels.activation import Activation
from megak3.kernels.backend import report_slow_path
from megak3.kernels.experts import experts_backward, experts_forward
from megak3.kernels.fp8 import enable_fp8, weights_changed
from megak3.kernels.linear import linear, linears
from megak3.kernels.weight import set_grad_sink
from megak3.layers import MoEConfig
from megak3.parallel.sharding import sharding_of
from tests.compare import relative_error
from tests.equivalence import RECIPE, one_process, outcome

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def by_definition(x, height, width):
    out = torch.empty_like(x, dtype=torch.float64, device="cpu")
    for top, left in product(range(0, len(x), height), range(0, x.shape[1], width)):
        block = x.detach()[top : top + height, left : left + width].double().cpu()
        scale = 2.0 ** math.ceil(math.log2(max(block.abs().max().item() / 448, 2**-64)))
        out[top : top + height, left : left + width] = (block / scale).to(
            torch.float8_e4m3fn
        ).double() * scale
    return out


def uneven(*shape, spread=3, height=1, device="cpu"):
    """bfloat16 values whose columns and blocks have sizes of their own, so that a misplaced scale shows."""
    *stack, rows, columns = shape

    def sizes(*shape):
        return 2.0 ** torch.randint(-spread, spread + 1, shape, device=device)

    blocks = sizes(*stack, -(-rows // height), -(-columns // 128))
    blocks = blocks.repeat_interleave(height, -2).repeat_interleave(128, -1)[..., :rows, :columns]
    return (torch.randn(shape, device=device) * blocks * sizes(columns)).bfloat16()


def restored(values, exponents):
    return values.float() * (exponents.int() << 23).view(torch.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_reference_matches_the_definition():
    x = uneven(200, 192, spread=12)
    x[3], x[4, :128], x[5, :128] = 0, x[4, :128].clamp(-448, 448), x[5, :128].clamp(-450, 450)
    rows = by_definition(x, 1, 128)
    columns = torch.cat([by_definition(part, 128, 1) for part in rows.split([50, 150])])
    assert torch.equal(blockwise.round_rows(x).double(), rows) and not torch.equal(columns, rows)
    assert torch.equal(blockwise.round_columns(x, torch.tensor([50, 50, 200])).double(), columns)
    assert torch.equal(blockwise.round_weight(x[None])[0].double(), by_definition(x, 128, 128))


def test_the_kernels_give_the_references_values(fused):
    dtype = torch.bfloat16 if fused.type == "cuda" else torch.float32
    source, bounds = uneven(90, 192, spread=12).to(fused, dtype), [0, 3, 3, 135, 140]
    source[7], source[89] = 0, torch.nan
    tokens = torch.cat([torch.randint(89, (140,)), torch.full((10,), 89)]).to(fused)
    x, ends = source[tokens], torch.tensor(bounds[1:], dtype=torch.int32, device=fused)
    both, alone = blockwise.both_ways(source, ends, tokens), blockwise.by_rows(x, ends)
    for values, scales, _ in (both[0], alone):
        found = restored(values, scales.T.repeat_interleave(128, 1)[:, :192])
        assert torch.equal(found[:140], blockwise.round_rows(x[:140]).float())
    expected, rounded = torch.zeros(5 * 128, 192, device=fused), blockwise.round_columns(x, ends)
    for group, (start, end) in enumerate(pairwise(bounds)):
        expected[(start // 128 + group) * 128 :][: end - start] = rounded[start:end]
    for values, scales, _ in (both[1], blockwise.by_columns(alone, ends), blockwise.by_columns(x, ends)):
        assert torch.equal(restored(values, scales[..., None]).mT.flatten(0, 1), expected)

    stack = uneven(2, 192, 320, spread=12, height=128).to(fused, dtype)
    for transposed, matrices in [(False, stack), (True, stack.mT)]:
        values, scales, _ = blockwise.quantise_weight(stack, transposed=transposed)
        scales = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
        found = restored(values, scales[:, : matrices.shape[1], : matrices.shape[2]])
        assert torch.equal(found, blockwise.round_weight(matrices).float())


def projected(x, weights, grads):
    """The outputs, x's gradient, and the weights' float32 gradients."""
    x, buffers = x.detach().requires_grad_(), [torch.zeros_like(w, dtype=torch.float32) for w in weights]
    for weight, buffer in zip(weights, buffers, strict=True):
        enable_fp8(weight.requires_grad_(), "block")
        set_grad_sink(weight, lambda add_into, now, buffer=buffer: add_into(buffer))
    torch.autograd.backward(outs := linears(x, *weights), grads)
    return *outs, x.grad, *buffers


@pytest.mark.parametrize("device", DEVICES)
def test_all_three_products_match_the_definition(poisoned, device):
    x = uneven(150, 192, device=device)
    weights = [uneven(n, 192, height=128, device=device) for n in (320, 64)]
    grads = [uneven(150, len(weight), device=device) for weight in weights]
    x[:128, 3] = x[128:, 70] = x[128:, 130] = 0  # the least scale, before and after another
    x8, *grads8 = (by_definition(each, 1, 128) for each in (x, *grads))
    weights8 = [by_definition(weight, 128, 128) for weight in weights]
    expected = [x8 @ w.T for w in weights8] + [sum(map(torch.matmul, grads8, weights8))]
    expected += [by_definition(dy, 128, 1).T @ by_definition(x8, 128, 1) for dy in grads8]
    errors = [relative_error(a.cpu(), b) for a, b in zip(projected(x, weights, grads), expected, strict=True)]
    assert max(errors[:3]) < 4e-3 and max(errors[3:]) < 5e-4, errors


@pytest.mark.gpu
def test_long_sums_keep_their_precision(poisoned):
    """With all terms positive, the tensor cores' own sums would lose several percent."""
    x, grad = (uneven(40001, n, spread=1, device="cuda").abs() for n in (2112, 4160))
    weight = uneven(4160, 2112, spread=1, height=128, device="cuda").abs()
    x8, grad8, weight8 = blockwise.round_rows(x), blockwise.round_rows(grad), blockwise.round_weight(weight)
    columns = blockwise.round_columns(grad).double(), blockwise.round_columns(x).double()
    expected = x8.double() @ weight8.double().T, grad8.double() @ weight8.double(), columns[0].T @ columns[1]
    errors = list(map(relative_error, projected(x, [weight], [grad]), expected))
    assert max(errors[:2]) < 4e-3 and errors[2] < 1e-3, errors


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_gradient_that_is_not_finite_stays_so(device, value):
    x, weight, grad = (uneven(128, 128, device=device) / 1024 for _ in range(3))
    grad[5, 9] = value
    _, grad_x, grad_weight = projected(x, [weight], [grad])
    assert grad_x.isnan().all(1).nonzero().tolist() == [[5]] and grad_weight[9].isnan().all()


@pytest.mark.parametrize("device", DEVICES)
def test_no_tokens_frozen_weights_and_new_values(device):
    x, weight = uneven(9, 128, device=device).requires_grad_(), uneven(128, 128, device=device)
    assert not projected(x[:0], [weight.clone()], [x.detach()[:0]])[2].any()
    enable_fp8(weight, "block")
    for _ in range(2):
        (grad,) = torch.autograd.grad(linear(x, weight), x, x)
        assert relative_error(grad.cpu(), by_definition(x, 1, 128) @ by_definition(weight, 128, 128)) < 4e-3
        weight.neg_()
        weights_changed(weight)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("stacks", "latent", "width"),
    [(([0, 70, 1, 0], [64, 5]), 384, 384), (([3000, 0, 129], [1, 4700]), 3584, 3072), (([0], [0]), 128, 128)],
)
def test_the_experts_match_the_reference(monkeypatch, poisoned, stacks, latent, width):
    """The two differ by bfloat16's rounding, which sends one value in fifty to the next E4M3 number."""
    sizes, counts = [size for stack in stacks for size in stack], list(map(len, stacks))
    ends = torch.tensor(list(accumulate(sizes)), dtype=torch.int32, device="cuda")
    used = sum(sizes)
    x, grad = (uneven(used + 9, latent, spread=1, device="cuda") for _ in range(2))
    x[used:] = grad[used:] = torch.nan
    shapes = (len(sizes), 2 * width, latent), (len(sizes), latent, width)
    whole = [uneven(*shape, spread=1, height=128, device="cuda") / (2 * shape[2] ** 0.5) for shape in shapes]
    rest = torch.rand(len(x), device="cuda"), ends, *(matrices.split(counts) for matrices in whole)
    enable_fp8(rest[2][0], "block"), enable_fp8(rest[3][0], "block")

    def run():
        out, hidden = experts_forward(x, *rest, Activation())
        *grads, add_gate_up, add_down = experts_backward(grad, x, hidden, *rest, Activation())
        buffers = [torch.zeros_like(matrices, dtype=torch.float32) for matrices in whole]
        for (add, buffer), stack in product(zip((add_gate_up, add_down), buffers, strict=True), range(2)):
            add(stack, buffer.split(counts)[stack])
        return *(each[:used] for each in (hidden, out, *grads)), *buffers

    found = run()
    monkeypatch.setenv("MEGAK3_KERNELS", "reference")
    errors = list(map(relative_error, found, run()))
    assert errors[0] < 4e-3 and all(error < 0.02 for error in errors), errors


def test_a_gpu_without_the_kernels_says_so_once(fused, monkeypatch, caplog):
    monkeypatch.setenv("MEGAK3_KERNELS", "portable")
    report_slow_path.cache_clear()
    x, weight = uneven(3, 128, device=fused), uneven(128, 128, device=fused)
    enable_fp8(weight, "block")
    for _ in range(2):
        expected = by_definition(x, 1, 128) @ by_definition(weight, 128, 128).T
        assert relative_error(linear(x, weight).cpu(), expected) < 4e-3
    assert caplog.text.count("Hopper GPU; plain torch rounds") == 1


def in_blocks(model):
    """What `--fp8-scaling block` does, for a model that is too narrow for it, and in float64."""
    for weight in model.parameters():
        if sharding_of(weight).rule == "muon" and not any(side % 128 for side in weight.shape[-2:]):
            enable_fp8(weight, "block")


def test_a_layout_changes_only_values_that_underflow():
    """Ranks group the tokens differently, and so the blocks that a weight's gradient sums over."""
    sizes = {"hidden_size": 128, "num_layers": 2, "mla_layers": (1,), "dense_width": 256, "init_std": 0.05}
    model = replace(RECIPE.model, moe=MoEConfig(4, 2, 128, latent_size=128, num_shared=2), **sizes)
    plain = replace(RECIPE, model=model, data=DataConfig(seq_len=16, global_batch=2, micro_batch=1), steps=1)
    recipe = replace(plain, adapt=in_blocks)
    alone, spread = one_process(recipe), outcome(replace(recipe, layout=Layout(tp=2, ep=4, zero=2)), 4)

    def error(found):
        return max(relative_error(found[x], alone[x]) for x in alone if x.startswith("step 1 grad "))

    assert error(spread) < 1e-5 < 0.05 < error(one_process(plain))


def test_the_recipe_refuses_a_scaling_that_would_do_nothing():
    with pytest.raises(ConfigError, match="add --fp8"):
        replace(RECIPE, fp8_scaling="block")
    with pytest.raises(ConfigError, match="'rows' must be tensor or block"):
        replace(RECIPE, dtype="bfloat16", fp8=True, fp8_scaling="rows")


def test_a_weight_has_one_known_scaling():
    with pytest.raises(ConfigError, match="tensor or block, not 'rows'"):
        enable_fp8(weight := torch.zeros(1), "rows")
    enable_fp8(weight)
    with pytest.raises(ConfigError, match="both Fp8 and BlockFp8"):
        enable_fp8(weight, "block")
