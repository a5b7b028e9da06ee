import pytest
import torch

from megak3.kernels.router import BINS, route


@pytest.mark.parametrize(
    ("experts", "top_k", "renormalize"),
    [(96, 8, True), (896, 16, True), (12, 3, False), (5, 1, True), (4, 4, True)],
)
def test_weights_and_their_gradient(path, experts, top_k, renormalize):
    logits, bias = path.vector(11, experts), path.vector(experts, scale=0.2)
    expected = (logits.double().sigmoid() + bias).topk(top_k).indices

    def ours(logits):
        ids, weights = route(logits, bias, top_k, renormalize=renormalize, scale=2.5)
        assert ids.dtype == torch.int32 and torch.equal(ids.long(), expected)
        return weights

    def formula(logits):
        scores = logits.sigmoid().gather(1, expected)
        return 2.5 * scores / (scores.sum(1, keepdim=True) if renormalize and top_k > 1 else 1)

    path.check(ours, formula, logits)


def test_ties_go_to_the_lowest_index_and_nan_gives_valid_ids(path):
    logits = path.vector(2, 12).zero_()
    logits[0, 7], logits[1] = 1, float("nan")
    histogram = torch.zeros(12, BINS, dtype=torch.int32, device=path.device)
    ids, weights = route(logits, path.vector(12).zero_(), 3, histogram=histogram)
    assert ids.tolist() == [[7, 0, 1], [0, 1, 2]]
    assert weights[1].isnan().all() and histogram.sum(1).tolist() == [2] * 12


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_histogram_counts_every_token_for_every_expert(path, dtype):
    logits, bias = path.vector(257, 12, scale=3), path.vector(12, scale=0.3)
    logits[100:] = logits[0]  # many tokens in the same bins
    histogram = torch.ones(12, BINS, dtype=dtype, device=path.device)
    route(logits, bias, 3, histogram=histogram)
    scores, bias = logits.double().sigmoid(), bias.double()
    needed = (scores + bias).topk(4).values[:, -1:] - scores
    edges = torch.linspace(bias.min() - 1, bias.max() + 1, BINS + 1, dtype=torch.float64, device=path.device)[
        1:
    ]
    # Rounding may carry a value across an edge that it all but touches.
    fewest, most = ((needed[..., None] < edges + margin).sum(0) for margin in (-1e-6, 1e-6))
    below = (histogram - 1).cumsum(1)
    assert ((fewest <= below) & (below <= most)).all() and (below[:, -1] == 257).all()


def test_choosing_every_expert_leaves_the_histogram_alone(path):
    histogram = torch.zeros(4, BINS, dtype=torch.int32, device=path.device)
    route(path.vector(3, 4), path.vector(4), 4, histogram=histogram)
    assert not histogram.any()


def test_refuses_bad_input():
    logits, bias = torch.zeros(3, 4), torch.zeros(4)
    with pytest.raises(ValueError, match="top_k=5"):
        route(logits, bias, 5)
    with pytest.raises(ValueError, match="histogram"):
        route(logits, bias, 2, histogram=torch.zeros(4, BINS))
