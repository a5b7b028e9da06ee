"""The decoding kernels, against attention and the recurrence over whole texts."""

import pytest
import torch

from megak3.kernels.backend import Chip
from megak3.kernels.kda import kda
from megak3.kernels.kda.step import deferred, kda_decode
from megak3.kernels.packing import Packing
from megak3.kernels.paged import Paged, paged_attention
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


@pytest.mark.parametrize("tentative", [False, True])
def test_one_pass_replays_the_kept_tokens_and_runs_the_next(tentative, fused, monkeypatch):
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
        *(states, pages.to(fused), -5.0),
        replay=(rows.to(fused), kept.to(fused)),
        tentative=tentative,
    )
    monkeypatch.setenv("MEGAK3_KERNELS", "reference")

    def chunked(used, first):
        row = Packing(used.sum(1)[used.any(1)].tolist())
        return kda(*(x[used] for x in inputs), *gates, row, initial_state=first, return_state=True)

    expected = before[:, :2].clone()
    outputs, after = chunked(counted | (torch.arange(5) >= 3), expected[pages])
    if tentative:
        expected[:1] = chunked(counted, expected[:1])[1]
    else:
        expected[pages] = after
    actual = out.cpu().flatten(0, 1), states.cpu()
    torch.testing.assert_close(actual, (outputs[[0, 1, 4, 5]], expected), rtol=1e-4, atol=1e-5)
