"""The decoding kernels, against attention and the recurrence over whole texts."""

import pytest
import torch

from megak3.kernels import mxfp4
from megak3.kernels.activation import Activation, glu_reference
from megak3.kernels.backend import Chip
from megak3.kernels.conv import short_conv_reference
from megak3.kernels.conv_step import conv_decode, keep_tails
from megak3.kernels.few_experts import few_experts
from megak3.kernels.kda import kda
from megak3.kernels.kda.step import deferred, kda_decode
from megak3.kernels.lora_experts import Stack
from megak3.kernels.packing import Packing
from megak3.kernels.paged import Paged, paged_attention, paged_attention_reference
from megak3.kernels.qat import RoundedActivation, round_input
from megak3.kernels.sampling import pick, tempered
from tests.compare import relative_error


@pytest.mark.parametrize(
    ("starts", "counts", "shared"), [([0, 70, 23], [1, 1, 1], 16), ([31, 0, 60], [9, 2, 1], 0)]
)
@pytest.mark.parametrize("split", [False, True])
def test_paged_attention_equals_plain_attention(starts, counts, shared, split, fused, poisoned, monkeypatch):
    torch.manual_seed(0)
    on_gpu, size, heads = fused.type == "cuda", 24, 3
    rank, shared, dtype = (512, 4 * shared, torch.bfloat16) if on_gpu else (16, shared, torch.float32)
    monkeypatch.setattr("megak3.kernels._triton.paged.SPLIT_KEYS", 16 if split else 1000)
    if not on_gpu:
        monkeypatch.setattr("megak3.kernels._triton.paged.chip", lambda device: Chip("cpu", 16, 0))
    pool = torch.full((9, size + 2, rank + shared), torch.nan, dtype=dtype, device=fused)[:, :size]
    table, expected = torch.randperm(9).view(3, 3), []
    q = torch.randn(sum(counts), heads, rank + shared).to(dtype)
    for pages, start, queries in zip(table, starts, q.double().split(counts), strict=True):
        at = torch.arange(start + len(queries))
        keys = torch.randn(len(at), rank + shared).to(dtype)
        pool[pages[at // size], at % size] = keys.to(fused)
        for n, query in enumerate(queries, start + 1):
            expected.append((query @ keys[:n].double().T * 0.1).softmax(1) @ keys[:n, :rank].double())
    latents = Paged(pool, table.to(fused), torch.tensor(starts, device=fused), 72)
    out = paged_attention(q.to(fused), latents, Packing(counts, fused), rank, 0.1)
    assert relative_error(out.cpu(), torch.stack(expected)) < (5e-3 if on_gpu else 1e-5)


@pytest.mark.gpu
def test_paged_attention_of_a_long_piece():
    torch.manual_seed(0)
    pool, q = torch.randn(8, 64, 320).bfloat16().cuda(), torch.randn(50, 16, 320).bfloat16().cuda()
    latents = Paged(pool, torch.randperm(8)[None].cuda(), torch.tensor([401]).cuda(), 512)
    row, exact = Packing([50], "cuda"), latents._replace(pool=pool.double())
    expected = paged_attention_reference(q.double(), exact, row, 256, 0.1)
    assert relative_error(paged_attention(q, latents, row, 256, 0.1), expected) < 5e-3


@pytest.mark.parametrize(("tokens", "packed"), [(1, False), (3, True), (35, False)])
def test_few_experts_equal_a_sum_over_each_tokens_own(tokens, packed, fused, poisoned):
    torch.manual_seed(0)
    dtype, experts = torch.bfloat16 if fused.type == "cuda" else torch.float32, 4 if tokens > 3 else 10
    x, weights = torch.randn(tokens, 96).to(dtype), torch.rand(tokens, 2)
    ids = torch.rand(tokens, experts).index_fill_(1, torch.tensor(3), -1).argsort()[:, :2].int()
    encoded = [mxfp4.quantize(torch.randn(experts, *shape) / 8) for shape in ((64, 96), (96, 32))]
    gate_up, down = (mxfp4.decode(*each) for each in encoded)
    stacks = encoded if packed else [[gate_up.to(dtype)], [down.to(dtype)]]
    stacks = [Stack(*(t.to(fused) for t in each)) for each in stacks]
    out = few_experts(x.to(fused), ids.to(fused), weights.to(fused), *stacks, Activation())
    inner = glu_reference(torch.einsum("skil,sl->ski", gate_up[ids].double(), x.double()), Activation())
    expected = torch.einsum("skli,ski,sk->sl", down[ids].double(), inner, weights.double())
    assert relative_error(out, expected) < (6e-3 if fused.type == "cuda" else 1e-5)


@pytest.mark.parametrize(
    ("tokens", "packed", "rank", "shared"), [(1, False, 16, False), (3, True, 5, True), (35, True, 64, False)]
)
def test_few_experts_merge_their_adapters(tokens, packed, rank, shared, fused, poisoned):
    torch.manual_seed(0)
    dtype, experts = torch.bfloat16 if fused.type == "cuda" else torch.float32, 4
    x, weights = torch.randn(tokens, 96).to(dtype), torch.rand(tokens, 2)
    ids, stacks, merged = torch.rand(tokens, experts).argsort()[:, :2].int(), [], []
    for parts, rows, columns in (2, 32, 96), (1, 96, 32):
        encoded = mxfp4.quantize(torch.randn(experts, parts * rows, columns) / 8)
        base = mxfp4.decode(*encoded).to(fused, dtype)
        a, b = (  # the factor on the latent's side may be shared
            (torch.randn(1 if shared and 96 in shape else experts, *shape) * rank**-0.25 / 2)
            .to(fused, dtype)
            .expand(experts, -1, -1)
            for shape in ((parts * rank, columns), (parts * rows, rank))
        )
        stacks.append(Stack(*((t.to(fused) for t in encoded) if packed else (base, None)), a, b))
        update = b.double().unflatten(1, (parts, -1)) @ a.double().unflatten(1, (parts, -1))
        merged.append((base + 0.5 * update.flatten(1, 2)).to(dtype).double().cpu())
    out = few_experts(x.to(fused), ids.to(fused), weights.to(fused), *stacks, Activation(), 0.5)
    inner = glu_reference(torch.einsum("skil,sl->ski", merged[0][ids], x.double()), Activation())
    expected = torch.einsum("skli,ski,sk->sl", merged[1][ids], inner, weights.double())
    assert relative_error(out, expected) < (6e-3 if fused.type == "cuda" else 1e-5)


def test_few_experts_round_the_second_gemms_input_under_qat(fused):
    torch.manual_seed(0)
    x, weights, ids = torch.randn(3, 32), torch.rand(3, 2), torch.rand(3, 4).argsort()[:, :2].int()
    gate_up, down = torch.randn(4, 128, 32) / 8, torch.randn(4, 32, 64) / 8
    stacks = [Stack(each.to(fused)) for each in (gate_up, down)]
    out = few_experts(x.to(fused), ids.to(fused), weights.to(fused), *stacks, RoundedActivation())
    inner = glu_reference(torch.einsum("skil,sl->ski", gate_up[ids].double(), x.double()), Activation())
    inner *= weights[..., None]
    plain, rounded = (
        torch.einsum("skli,ski->sl", down[ids].double(), y) for y in (inner, round_input(inner))
    )
    assert relative_error(out, rounded) < 1e-5 < 1e-2 < relative_error(plain, rounded)


@pytest.mark.parametrize("counts", [None, [1, 4]])
def test_the_convolution_goes_on_from_tails_in_pages(counts, path):
    texts, weight, pages = path.randn(2, 8, 48), path.vector(48, 4), torch.tensor([2, 0], device=path.device)
    pool = path.randn(3, 4, 48)
    pool[pages, :3], x = texts[:, :3], texts[:, 3:]
    expected = pool.clone()
    outputs = conv_decode(x, weight, pool[:, :3], pages, 3, tentative=bool(counts))
    if counts:
        assert pool.equal(expected)
        keep_tails(x, pool[:, :3], pages, torch.tensor(counts, device=path.device))
    for text, page, count in zip(texts, pages, counts or [5, 5], strict=True):
        expected[page, :3] = text[count : count + 3]
    (whole,) = short_conv_reference(texts.flatten(0, 1).double(), weight, Packing([8, 8], path.device))
    assert relative_error(torch.cat(outputs, 1), whole.view(2, 8, 48)[:, 3:].flatten(0, 1)) < path.tolerance
    assert pool.equal(expected)


def test_sampling_follows_the_softmax_and_its_running_sum(fused, poisoned, monkeypatch):
    torch.manual_seed(0)
    size = 20_001 if fused.type == "cuda" else 41
    if fused.type != "cuda":
        monkeypatch.setattr("megak3.kernels._triton.sampling.BLOCK", 16)
    logits, temperature = (
        3 * torch.randn(4, 2, size + 7),
        torch.tensor([1, 0.3, 0, 1e300], dtype=torch.float64),
    )
    logits[2, :, [20, 33]] = 50
    p = tempered(logits.to(fused)[..., :size], temperature.to(fused))
    expected = (logits[..., :size] / temperature[:, None, None]).softmax(2)
    expected[2] = torch.arange(size) == 20
    torch.testing.assert_close(p.cpu().double(), expected, rtol=1e-4, atol=1e-12)

    weights = p.flatten(0, 1).where(torch.arange(size, device=fused) % 20 % 3 == 0, 0).repeat(3, 1)
    uniform = torch.rand(24, dtype=torch.float64)
    uniform[:8] = 0
    running = weights.cpu().double().cumsum(1)
    wanted = (running <= uniform[:, None] * running[:, -1:]).sum(1)
    assert pick(weights, uniform.to(fused)).tolist() == wanted.tolist()
    last = pick(weights[:8], torch.full((8,), 1 - 2**-53, dtype=torch.float64, device=fused))
    assert (weights[range(8), last] > 0).all()
    assert 0 <= pick(weights[:1] * torch.nan, uniform[:1].to(fused)) < size


@pytest.mark.parametrize("bound", [-5.0, None])
@pytest.mark.parametrize("tentative", [False, True])
def test_one_pass_replays_the_kept_tokens_and_runs_the_next(tentative, bound, fused, monkeypatch, caplog):
    torch.manual_seed(0)
    dim, kept, pages = 128 if fused.type == "cuda" else 16, torch.tensor([0, 2]), torch.tensor([2, 0])
    inputs, gates = (
        [*torch.randn(4, 2, 5, 2, dim), torch.randn(2, 5, 2)],
        (torch.randn(2), torch.randn(2 * dim)),
    )
    before = torch.randn(3, 3, dim, dim)
    states, rows = before.to(fused, copy=True)[:, :2], deferred(*(x[:, :3] for x in inputs[1:]))
    counted = torch.arange(5) < kept[:, None]
    rows[~counted[:, :3]] = torch.nan
    out = kda_decode(
        [x[:, 3:].to(fused) for x in inputs],
        *(x.to(fused) for x in gates),
        *(states, pages.to(fused), bound),
        replay=(rows.to(fused), kept.to(fused)),
        tentative=tentative,
    )
    monkeypatch.setenv("MEGAK3_KERNELS", "reference")

    def chunked(used, first):
        row = Packing(used.sum(1)[used.any(1)].tolist())
        own = (x[used] for x in inputs)
        return kda(*own, *gates, row, lower_bound=bound, initial_state=first, return_state=True)

    expected = before[:, :2].clone()
    outputs, after = chunked(counted | (torch.arange(5) >= 3), expected[pages])
    if tentative:
        expected[:1] = chunked(counted, expected[:1])[1]
    else:
        expected[pages] = after
    actual = out.cpu().flatten(0, 1), states.cpu()
    torch.testing.assert_close(actual, (outputs[[0, 1, 4, 5]], expected), rtol=1e-4, atol=1e-5)
    assert "slow path" not in caplog.text
