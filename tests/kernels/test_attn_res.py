import pytest
import torch

from megak3.kernels.attn_res import accumulate_grad_in_place, attn_res, attn_res_and_residual
from tests.compare import relative_error
from tests.kernels.paths import compilations, rms

EPS = 1e-2


def spelled_out(query, key_weight, norm_weight, *sources):
    weights = torch.stack([rms(s, key_weight, EPS) @ query for s in sources]).softmax(0)
    return rms(sum(p[:, None] * s for p, s in zip(weights, sources, strict=True)), norm_weight, EPS)


def ours(query, key_weight, norm_weight, *sources):
    return attn_res(sources, query, key_weight, norm_weight, EPS)


def vectors(path, width):
    return path.vector(width, scale=width**-0.5), path.vector(width), path.vector(width)


@pytest.mark.parametrize(("count", "tokens", "width"), [(1, 3, 48), (2, 19, 48), (9, 2, 1040), (16, 2, 48)])
def test_matches_the_formula(path, count, tokens, width):
    sources = [path.randn(tokens, width, scale=0.1 + j / 4) for j in range(count)]
    path.check(ours, spelled_out, *vectors(path, width), *sources)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_the_residuals_gradient_joins_the_last_sources(path, count):
    def both(*inputs):
        return attn_res_and_residual(inputs[3:], *inputs[:3], EPS)

    sources = [path.randn(5, 48) for _ in range(count)]
    path.check(both, lambda *inputs: (spelled_out(*inputs), inputs[-1] * 1), *vectors(path, 48), *sources)


def test_large_scores_do_not_overflow(path):
    query, *weights = vectors(path, 48)
    inputs = [query * 300, *weights, *(path.randn(4, 48) for _ in range(3))]
    assert relative_error(ours(*inputs), spelled_out(*(x.double() for x in inputs))) < 10 * path.tolerance


def test_marked_leaves_collect_every_use(path):
    a, b, c = leaves = [path.randn(5, 48).requires_grad_() for _ in range(3)]
    accumulate_grad_in_place(a), accumulate_grad_in_place(b)
    exact = {leaf: leaf.detach().double().requires_grad_() for leaf in leaves}
    for sources in [(a, c), (a, b, c), (c, b, a, a)]:
        weights, upstream = vectors(path, 48), path.randn(5, 48)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
            ours(*weights, *sources).backward(upstream)
        spelled_out(*(w.double() for w in weights), *(exact[s] for s in sources)).backward(upstream.double())
    for leaf in leaves:
        assert relative_error(leaf.grad, exact[leaf].grad) < 2 * path.tolerance


def test_fused_backward_adds_in_place_and_saves_only_the_sources(fused):
    marked, other = (torch.randn(3, 48, device=fused, requires_grad=True) for _ in range(2))
    accumulate_grad_in_place(marked).grad = torch.zeros_like(marked)
    out = ours(*torch.randn(3, 48, device=fused), marked, other)
    assert sum(saved.shape == out.shape for saved in out.grad_fn.saved_tensors) == 2
    returned = torch.autograd.grad(out, [marked, other], torch.randn_like(out), allow_unused=True)
    assert returned[0] is None and returned[1].any() and marked.grad.any()


def test_refuses_bad_input():
    vector, x = torch.zeros(8), torch.zeros(3, 8, requires_grad=True)
    with pytest.raises(ValueError, match="sources"):
        ours(vector, vector, vector, x, x[:2])
    with pytest.raises(ValueError, match="query"):
        ours(vector[None], vector, vector, x, x)
    with pytest.raises(ValueError, match="leaf"):
        accumulate_grad_in_place(x * 2)


@pytest.mark.gpu
def test_one_compilation_serves_every_layer(fused):
    from megak3.kernels._triton.attn_res import _attn_res_backward, _attn_res_forward

    counts = set()
    for count in range(2, 10):
        sources = [torch.randn(4 * count - 7, 48, device=fused, requires_grad=True) for _ in range(count)]
        ours(*torch.randn(3, 48, device=fused), *sources).sum().backward()
        counts.add(compilations(_attn_res_forward, _attn_res_backward))
    assert len(counts) == 1
