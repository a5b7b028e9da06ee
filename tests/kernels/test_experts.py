from itertools import accumulate

import pytest
import torch

from megak3.kernels.activation import Activation
from megak3.kernels.experts import combine_rows, experts_backward, experts_forward, gather_rows, sort_rows
from megak3.kernels.fp8 import enable_fp8
from tests.compare import relative_error

SITU, SWIGLU = Activation(), Activation(None, None)
UNEVEN = ([0, 70, 1, 0], [64, 5])  # the rows of each expert, in two stacks


def by_definition(rows, weights, sizes, gate_up, down, activation):
    """One expert at a time, with the router weight applied last."""
    outs = []
    for x, first, second in zip(rows.split(sizes), gate_up, down, strict=True):
        gate, up = (x @ first.T).chunk(2, dim=1)
        sigmoid = gate.sigmoid()
        if activation == SITU:
            gate, up = 4 * torch.tanh(gate / 4), 25 * torch.tanh(up / 25)
        outs.append((gate * sigmoid * up) @ second.T)
    return torch.cat(outs) * weights[:, None]


def errors(stacks, latent, width, dtype, device, *, activation=SITU, gathered=False, spare=9, fp8=None):
    """The relative errors of the output and of every gradient. The spare rows hold NaN."""
    torch.manual_seed(0)
    sizes, counts = [size for stack in stacks for size in stack], [len(stack) for stack in stacks]
    used, wide = sum(sizes), torch.promote_types(dtype, torch.float32)
    rows, grad_out = torch.randn(2, used + spare, latent, dtype=dtype, device=device)
    weights = torch.rand(used + spare, dtype=wide, device=device)
    rows[used:] = grad_out[used:] = weights[used:] = torch.nan
    gate_up = torch.randn(len(sizes), 2 * width, latent, dtype=dtype, device=device) * 3 / latent**0.5
    down = torch.randn(len(sizes), latent, width, dtype=dtype, device=device) / width**0.5
    ends = torch.tensor(list(accumulate(sizes)), dtype=torch.int32, device=device)
    tokens = torch.randint(used, (used + spare,), device=device) if gathered else None
    matrices = gate_up.split(counts), down.split(counts)
    if fp8:
        enable_fp8(matrices[0][0], fp8), enable_fp8(matrices[1][0], fp8)

    out, hidden = experts_forward(rows, weights, ends, *matrices, activation, tokens=tokens)
    hidden[used:] = torch.nan
    grad_rows, grad_weights, *adds = experts_backward(
        grad_out, rows, hidden, weights, ends, *matrices, activation, tokens=tokens
    )
    buffers = [torch.ones_like(matrix, dtype=wide) for matrix in (gate_up, down)]
    for add, buffer in zip(adds, buffers, strict=True):
        for stack, part in enumerate(buffer.split(counts)):
            add(stack, part)
        assert (buffer[torch.tensor(sizes) == 0] == 1).all()

    pick = tokens[:used] if gathered else slice(used)
    leaves = [x.double().requires_grad_() for x in (rows[pick], weights[:used], gate_up, down)]
    expected = by_definition(*leaves[:2], sizes, *leaves[2:], activation)
    expected = expected, *torch.autograd.grad(expected, leaves, grad_out[pick].double())
    actual = out[:used], grad_rows[:used], grad_weights[:used], buffers[0] - 1, buffers[1] - 1
    return torch.tensor([relative_error(a, b) for a, b in zip(actual, expected, strict=True)])


@pytest.mark.parametrize(("activation", "gathered"), [(SITU, False), (SWIGLU, True)])
def test_reference_matches_the_definition(activation, gathered):
    assert (
        errors(UNEVEN, 12, 10, torch.float64, "cpu", activation=activation, gathered=gathered).max() < 1e-13
    )


@pytest.mark.parametrize("stacks", [UNEVEN, ([130], [])])
def test_triton_matches_the_definition(fused, poisoned, stacks):
    assert errors(stacks, 72, 40, torch.float32, fused).max() < 1e-5


def test_tritons_large_tiles_match_the_definition(fused, poisoned):
    """Two tiles across, and more than a band of them down."""
    from megak3.kernels._triton.grouped import add_outer, product

    torch.manual_seed(0)
    x, dy, stack = (
        torch.randn(shape, device=fused).half() for shape in [(900, 48), (900, 272), (3, 48, 272)]
    )
    sizes, ends = [800, 0, 100], torch.tensor([800, 800, 900], dtype=torch.int32, device=fused)
    product(x, stack, out := torch.empty_like(dy), ends, range(3))
    add_outer(buffer := torch.ones(3, 48, 272, device=fused), x, dy, ends, range(3))
    parts = x.double().split(sizes)
    assert relative_error(out, torch.cat([a @ b for a, b in zip(parts, stack.double(), strict=True)])) < 1e-3
    outers = [a.T @ b for a, b in zip(parts, dy.double().split(sizes), strict=True)]
    assert relative_error(buffer, 1 + torch.stack(outers)) < 1e-5


@pytest.mark.parametrize("spare", [0, 5])
def test_no_rows(fused, spare):
    assert errors(([0, 0], [0]), 64, 64, torch.float32, fused, spare=spare).max() == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("stacks", "latent", "width", "options"),
    [
        (UNEVEN, 64, 64, {}),
        (UNEVEN, 96, 32, {}),
        (UNEVEN, 320, 192, {"activation": SWIGLU, "gathered": True}),
        (([3000, 0, 129, 5000, 17], []), 1024, 768, {"gathered": True}),
        (([9000], [1, 4700]), 3584, 3072, {"spare": 0}),
        (([0, 0], [0]), 64, 64, {"spare": 0}),
        (([0, 0], [0]), 64, 64, {}),
    ],
)
def test_bfloat16_matches_the_definition(poisoned, stacks, latent, width, options):
    assert errors(stacks, latent, width, torch.bfloat16, "cuda", **options).max() < 6e-3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("stacks", "latent", "width", "gathered"),
    [
        (UNEVEN, 576, 704, False),
        (([3000, 0, 129], []), 1024, 768, True),
        (([9000], [1, 4700]), 3584, 3072, False),
    ],
)
def test_fp8_is_within_its_rounding(poisoned, stacks, latent, width, gathered):
    """Rounding to E4M3 costs 2.7% for each operand, and a result depends on six or so."""
    found = errors(stacks, latent, width, torch.bfloat16, "cuda", gathered=gathered, fp8="tensor")
    assert found.min() > 0.02 and found.max() < 0.09


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_block_fp8_is_within_its_rounding(poisoned, device):
    found = errors(UNEVEN, 256, 128, torch.bfloat16, device, gathered=True, fp8="block")
    assert found.min() > 0.02 and found.max() < 0.09


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("stacks", "latent", "width"), [(UNEVEN, 96, 40), (([3000, 0, 129], [700]), 1024, 768)]
)
def test_other_gpus_path_matches_the_definition(monkeypatch, poisoned, stacks, latent, width):
    monkeypatch.setenv("MEGAK3_KERNELS", "portable")
    assert errors(stacks, latent, width, torch.bfloat16, "cuda", gathered=True).max() < 6e-3


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [None, "tensor", "block"])
def test_repeats_exactly_and_never_waits_for_the_gpu(fp8):
    ids = torch.randint(8, (20000, 1), device="cuda")
    shapes = (20000, 512), (8, 1024, 512), (8, 512, 512)
    x, gate_up, down = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) / 4 for shape in shapes)
    if fp8:
        enable_fp8(gate_up, fp8), enable_fp8(down, fp8)

    def run():
        tokens, position, counts = sort_rows(ids, 8)
        rest = x[:, 0].float(), counts.cumsum(0, dtype=torch.int32), [gate_up], [down], SITU
        out, hidden = experts_forward(x, *rest, tokens=tokens)
        grad_rows, grad_weights, add_gate_up, _ = experts_backward(x, x, hidden, *rest, tokens=tokens)
        add_gate_up(0, buffer := torch.zeros_like(gate_up, dtype=torch.float32))
        return combine_rows(out, position), grad_rows, grad_weights, buffer

    torch.cuda.set_sync_debug_mode("error")
    try:
        first, second = run(), run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))


def test_sorted_rows_come_back_to_their_tokens(fused):
    torch.manual_seed(0)
    ids, x = torch.randint(1, 6, (11, 3), device=fused), torch.randn(11, 520, device=fused)
    order, position, counts = sort_rows(ids, 7)
    flat = ids.flatten().tolist()
    assert order.tolist() == sorted(range(33), key=flat.__getitem__)
    assert counts.tolist() == [flat.count(expert) for expert in range(7)] and counts.dtype == torch.int32
    rows = gather_rows(x, order // 3) * ids.flatten()[order, None]
    assert relative_error(combine_rows(rows, position), x * ids.sum(1, keepdim=True)) < 1e-6


def test_mismatched_shapes_are_refused():
    rows, weights, ends = torch.zeros(3, 8), torch.zeros(3), torch.tensor([1, 3], dtype=torch.int32)
    with pytest.raises(ValueError, match="gate_up and down"):
        experts_forward(rows, weights, ends, [torch.zeros(2, 4, 8)], [torch.zeros(2, 8, 4)], SITU)
    with pytest.raises(ValueError, match="one int32 for each expert"):
        experts_forward(rows, weights, ends[:1], [torch.zeros(2, 8, 8)], [torch.zeros(2, 8, 4)], SITU)
