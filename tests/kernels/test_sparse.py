import random

import pytest
import torch

from megak3.doctor import kernels as doctor
from megak3.kernels.packing import Packing
from megak3.kernels.paged import Paged
from megak3.kernels.sparse import (
    Index,
    Selection,
    attention,
    indexer,
    indexer_loss,
    kept_mass,
    paged_sparse_attention,
    plan,
    select_keys,
    sparse_attention,
)
from megak3.model import K3_1_PRO
from tests.compare import relative_error
from tests.kernels.paths import Path

SMALL, ODD, K3 = (3, 16, 16, 16, 32), (2, 16, 8, 24, 40), (96, 128, 64, 128, 512)  # heads, Dk, Ds, Dv, rank
# bfloat16 rounds a projection on each side of the softmax, where dense attention's test has rounded inputs.
BOUND = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 1e-2}
PRICES = {"gathered": 0, "both": 2, "masked": 1000}


def visible(row):
    document = torch.arange(len(row.lengths)).repeat_interleave(torch.tensor(row.lengths)).to(row.device)
    return (document[:, None] == document).tril()


def scores_of(index):
    queries, weights, keys = (x.double() for x in index)
    return sum(weights[:, h, None] * (queries[:, h] @ keys.T).relu() for h in range(queries.shape[1]))


def best_by_hand(scores, seen, top_k):
    ids = []
    for values, allowed in zip(scores.tolist(), seen.tolist(), strict=True):
        ranked = sorted((key for key in range(len(values)) if allowed[key]), key=lambda key: -values[key])
        ids.append(sorted(ranked[:top_k]) + [-1] * max(0, top_k - len(ranked)))
    return ids


def mask_of(selection):
    if selection.ids is None:
        return visible(selection.row)[selection.first : selection.stop]
    mask = torch.zeros(
        len(selection.ids), selection.row.tokens + 1, dtype=torch.bool, device=selection.ids.device
    )
    return mask.scatter(1, selection.ids.long() % mask.shape[1], True)[:, :-1]


def by_hand(q, latents, up, mask):
    """The output, the log-sum-exps and the probabilities [heads, queries, keys]."""
    rank = up.shape[2]
    own, kv = q.shape[2] - latents.shape[1] + rank, latents[:, :rank] @ up.mT
    keys = torch.cat([kv[..., :own], latents[:, rank:].expand(len(up), -1, -1)], 2)
    logits = (q.transpose(0, 1) @ keys.mT / q.shape[2] ** 0.5).masked_fill(~mask, -torch.inf)
    return (logits.softmax(2) @ kv[..., own:]).transpose(0, 1), logits.logsumexp(2).T, logits.softmax(2)


def draw(path, row, queries, widths, index_widths=(4, 16), sharp=1.0):
    heads, own, shared, value, rank = widths
    inputs = path.randn(queries, heads, own + shared, scale=sharp), path.randn(row.tokens, rank + shared)
    index = Index(
        path.randn(queries, *index_widths),
        path.vector(queries, index_widths[0], scale=(index_widths[0] * index_widths[1]) ** -0.5),
        path.randn(row.tokens, index_widths[1]),
    )
    return (*inputs, path.randn(heads, own + value, rank, scale=rank**-0.5)), index


def random_selection(row, first, stop, top_k):
    seen = visible(row)[first:stop]
    ranked = torch.rand(seen.shape, device=seen.device).where(seen, -1).topk(top_k)
    ids = ranked.indices.where(ranked.values >= 0, row.tokens).sort().values
    return Selection(row, first, stop, ids.where(ids < row.tokens, -1).int())


@pytest.fixture
def way(request, monkeypatch):
    monkeypatch.setattr(attention, "gather_price", lambda heads: PRICES[request.param])


def few_queries_at_once(monkeypatch, queries):
    pytest.importorskip("triton")
    for module in ("_fused", "_gathered", "paged"):
        monkeypatch.setattr(f"megak3.kernels.sparse.{module}.GATHERED_PAIRS", 512 * queries)


def check_attention(path, selection, widths, wide_output=False, sharp=1.0):
    inputs, _ = draw(path, selection.row, selection.stop - selection.first, widths, sharp=sharp)
    ours, exact = ([x.detach().to(d).requires_grad_() for x in inputs] for d in (path.dtype, torch.float64))
    out, lse = sparse_attention(*ours, selection, wide_output=wide_output)
    wanted, wanted_lse, _ = by_hand(*exact, mask_of(selection))
    upstream = torch.randn_like(out)
    found = out, lse, *torch.autograd.grad(out, ours, upstream)
    expected = wanted, wanted_lse, *torch.autograd.grad(wanted, exact, upstream.double())
    errors = [relative_error(a, b) for a, b in zip(found, expected, strict=True)]
    assert all(x < BOUND[path.dtype] * sharp for x in errors), f"output, lse, then gradients: {errors}"


def check_loss(path, selection, widths, index_widths):
    row = selection.row
    inputs, index = draw(path, row, selection.stop - selection.first, widths, index_widths, sharp=2.0)
    ours, exact = (
        [x.detach().to(d or x.dtype).requires_grad_() for x in index] for d in (None, torch.float64)
    )
    loss = indexer_loss(Index(*ours), *inputs, sparse_attention(*inputs, selection)[1], selection)
    mask = mask_of(selection)
    target = by_hand(*(x.double() for x in inputs), mask)[2].mean(0)
    guess = scores_of(exact).masked_fill(~mask, -torch.inf).log_softmax(1)
    counted = mask & row.real[selection.first : selection.stop, None]
    wanted = (target[counted] * (target[counted].log() - guess[counted])).sum()
    found, expected = ((y, *torch.autograd.grad(3 * y, x)) for y, x in ((loss, ours), (wanted, exact)))
    errors = [relative_error(a, b) for a, b in zip(found, expected, strict=True)]
    assert all(x < BOUND[path.dtype] for x in errors), f"loss, then gradients: {errors}"


def check_mass(path, selection, widths):
    row, inputs = (
        selection.row,
        draw(path, selection.row, selection.stop - selection.first, widths, sharp=2.0)[0],
    )
    seen = visible(row)[selection.first : selection.stop]
    shares = (by_hand(*(x.double() for x in inputs), seen)[2].mean(0) * mask_of(selection)).sum(1)
    own = [x for x in indexer.probes(row, selection.top_k) if selection.first <= x[0] < selection.stop]
    wanted = sum(count * shares[token - selection.first] for token, count in own)
    assert relative_error(kept_mass(*inputs, selection), wanted) < BOUND[path.dtype]


def whole_numbers(path, row, queries, heads, width, spread):
    """Scores that no dtype rounds, with many ties."""
    shapes = (queries, heads, width), (queries, heads), (row.tokens, width)
    q, weights, keys = (torch.randint(-spread, spread + 1, shape, device=path.device) for shape in shapes)
    return Index(q.to(path.dtype), weights.to(path.wide), keys.to(path.dtype))


@pytest.mark.parametrize("spread", [0, 1, 9], ids=["all tie", "many tie", "few tie"])
def test_selection_keeps_the_best_keys_and_the_earlier_of_equals(path, monkeypatch, spread):
    monkeypatch.setattr(indexer, "SCORED_PAIRS", 1)
    row, first, stop = Packing([290, 1, 5, 40], path.device), 280, 318
    index = whole_numbers(path, row, stop - first, 2, 16, spread)
    expected = best_by_hand(scores_of(index), visible(row)[first:stop], 17)
    assert select_keys(index, row, first, 17).ids.tolist() == expected


def test_selection_is_valid_whatever_the_scores(path):
    row = Packing([40], path.device)
    index = whole_numbers(path, row, 4, 2, 16, 3)
    index.weights[:3, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    ids = select_keys(index, row, 36, 8).ids
    assert (ids.diff() > 0).all() and (ids >= 0).all() and (ids[:, -1].cpu() <= torch.arange(36, 40)).all()


@pytest.mark.parametrize("way", PRICES, indirect=True)
@pytest.mark.parametrize("first", [0, 9], ids=["whole row", "a rank's piece"])
def test_attention(path, way, first, monkeypatch):
    few_queries_at_once(monkeypatch, 16)
    check_attention(path, random_selection(Packing([37, 1, 5, 14], path.device), first, 55, 6), SMALL)


@pytest.mark.parametrize("way", ["gathered", "masked"], indirect=True)
def test_attention_to_all_keys(path, way):
    check_attention(path, Selection(Packing([75, 3], path.device), 68, 78), SMALL, wide_output=True)


def test_odd_widths_are_gathered(path):
    check_attention(path, random_selection(Packing([50], path.device), 44, 50, 40), ODD)


def test_tiles_whose_logits_lie_far_apart(path):
    check_attention(path, random_selection(Packing([300], path.device), 297, 300, 270), ODD, sharp=30.0)


@pytest.mark.parametrize("top_k", [None, 6])
def test_indexer_loss(path, top_k, monkeypatch):
    few_queries_at_once(monkeypatch, 16)
    row = Packing([40, 7, 1, 3], path.device, padding=[3])
    check_loss(
        path, random_selection(row, 33, 51, top_k) if top_k else Selection(row, 33, 51), SMALL, (4, 16)
    )


def test_kept_mass(path, monkeypatch):
    few_queries_at_once(monkeypatch, 8)
    check_mass(path, random_selection(Packing([150, 9, 12], path.device, padding=[2]), 130, 171, 6), SMALL)


def check_paged(path, widths, index_widths, starts, counts, top_k, page):
    row = Packing([a + b for a, b in zip(starts, counts, strict=True)], path.device)
    (q, latents, up), _ = draw(path, row, row.tokens, widths)
    index = whole_numbers(path, row, row.tokens, *index_widths, 2)
    per_sequence = -(-max(row.lengths) // page)
    table = torch.randperm(len(starts) * per_sequence, device=path.device).view(len(starts), -1)
    sequences = torch.repeat_interleave(torch.tensor(row.lengths)).to(path.device)
    positions = torch.cat([torch.arange(n) for n in row.lengths]).to(path.device)

    def paged(rows):
        pool = rows.new_full((table.numel(), 2, page, rows.shape[1]), torch.nan)[:, 1]
        pool[table[sequences, positions // page], positions % page] = rows
        return Paged(pool, table, torch.tensor(starts, device=path.device), per_sequence * page)

    new = positions >= torch.tensor(starts, device=path.device)[sequences]
    own, places = (index.queries[new], index.weights[new]), (sequences[new], positions[new])
    out = paged_sparse_attention(q[new], up, own, (paged(latents), paged(index.keys)), places, top_k)
    ids = best_by_hand(scores_of((*own, index.keys)), visible(row)[new], top_k)
    mask = mask_of(Selection(row, 0, 0, torch.tensor(ids, device=path.device)))
    expected = by_hand(q[new].double(), latents.double(), up.double(), mask)[0]
    assert relative_error(out, expected) < BOUND[path.dtype]


@pytest.mark.parametrize("top_k", [9, 100])
def test_pages(path, top_k, monkeypatch):
    few_queries_at_once(monkeypatch, 4)
    check_paged(path, SMALL, (3, 16), [37, 2, 16], [1, 3, 2], top_k, 8)


def test_segments_cover_the_queries_once_and_bound_each_call(monkeypatch):
    monkeypatch.setattr(plan, "MOST_MASKED", 100)
    rng = random.Random(0)
    for _ in range(300):
        row = Packing(rng.randint(1, rng.choice([9, 300])) for _ in range(rng.randint(1, 9)))
        first, stop = sorted(rng.sample(range(row.tokens + 1), 2))
        selection = Selection(row, first, stop, torch.empty(stop - first, top_k := rng.randint(1, 20)))
        found = plan.segments(selection, rng.choice([0, 1.5, 7, 1000]))
        assert [t for x in found for t in range(x.queries.first, x.queries.stop)] == [*range(first, stop)]
        for queries, origin in (x for x in found if x.origin is not None):
            assert origin == max(x for x in row.bounds if x <= queries.first)
            assert queries.stop - origin <= 100 and queries.first in (origin, first)
        assert selection.pairs() == visible(row)[first:stop].sum(1).clamp_max(top_k).sum()


def test_probes_stand_for_each_query_that_drops_keys():
    row = Packing([1000, 10, 11, 75, 500], padding=[4])
    found = indexer.probes(row, 10)
    assert sum(count for _, count in found) == 990 + 1 + 65
    assert len(found) <= 3 * indexer.PROBES and (visible(row).sum(1)[[t for t, _ in found]] > 10).all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_doctors_case_passes_at_k3_widths(device):
    case = doctor.cases(K3_1_PRO, torch.device(device), None)["sparse_attention"]
    assert doctor._try(case, torch.device(device))[0] <= 1


@pytest.fixture
def hopper(poisoned):
    torch.manual_seed(0)
    return Path(torch.device("cuda"), torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("way", PRICES, indirect=True)
@pytest.mark.parametrize("wide_output", [False, True])
def test_k3_widths(hopper, way, wide_output):
    row = Packing([900, 1, 129, 400], "cuda")
    check_attention(hopper, random_selection(row, 70 * wide_output, 1400, 300), K3, wide_output)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["both"], indirect=True)
def test_k3_widths_on_the_portable_path(hopper, way, monkeypatch):
    monkeypatch.setenv("MEGAK3_KERNELS", "portable")
    check_attention(hopper, random_selection(Packing([500, 129], "cuda"), 0, 629, 150), K3)


@pytest.mark.gpu
def test_k3_widths_in_the_indexers_ops(hopper):
    row = Packing([2500, 300], "cuda")
    selection = random_selection(row, 2200, 2800, 2048)
    check_loss(hopper, selection, K3, (32, 128))
    check_loss(hopper, selection._replace(ids=None), K3, (32, 128))
    check_mass(hopper, selection, K3)
    check_paged(hopper, K3, (32, 128), [2300, 5, 3000], [1, 2, 70], 2048, 64)


@pytest.mark.gpu
@pytest.mark.parametrize("spread", [0, 1, 5])
def test_k3_widths_select_among_many_keys(hopper, spread):
    row, first = Packing([70_000, 3000], "cuda"), 69_800
    index = whole_numbers(hopper, row, 3200, 32, 128, spread)
    keys, tokens = (
        torch.arange(row.tokens, device="cuda"),
        torch.arange(first, row.tokens, device="cuda")[:, None],
    )
    seen = (keys <= tokens) & ((keys < 70_000) == (tokens < 70_000))
    ranked = scores_of(index).add(0.0).masked_fill(~seen, -torch.inf).sort(descending=True, stable=True)
    expected = torch.zeros_like(seen).scatter(1, ranked.indices[:, :2048], True) & seen
    assert torch.equal(mask_of(select_keys(index, row, first, 2048)), expected)


@pytest.mark.gpu
def test_k3_widths_repeat_bit_for_bit(hopper, monkeypatch):
    monkeypatch.setattr(attention, "gather_price", lambda heads: 2)
    row = Packing([7000, 2500], "cuda")
    inputs, index = draw(hopper, row, row.tokens, K3, (32, 128))
    leaves, upstream = [x.requires_grad_() for x in (*inputs, *index)], hopper.randn(row.tokens, 96, 128)

    def results():
        selection = select_keys(index, row, 0, 2048)
        out, lse = sparse_attention(*inputs, selection)
        loss = indexer_loss(index, *inputs, lse, selection)
        return selection.ids, out, loss, *torch.autograd.grad([out, loss], leaves, [upstream, None])

    first = results()
    for _ in range(3):
        torch.testing.assert_close(results(), first, rtol=0, atol=0)
