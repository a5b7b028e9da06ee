import pytest
import torch

from megak3.kernels.backend import report_slow_path
from megak3.kernels.fp8 import enable_fp8, weights_changed
from megak3.kernels.linear import linear, linears, shared_input
from megak3.kernels.weight import set_grad_sink
from tests.compare import relative_error

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def leaves(tokens, width, outs, dtype, device):
    torch.manual_seed(0)
    return [torch.randn(n, width, dtype=dtype, device=device, requires_grad=True) for n in (tokens, *outs)]


def errors(x, *weights):
    """Of the outputs, x's gradient and the weights' gradients, against float64."""
    outs = linears(x, *weights)
    grads = [torch.randn_like(out) for out in outs]
    exact = [leaf.detach().double().requires_grad_() for leaf in (x, *weights)]
    expected = [exact[0] @ weight.T for weight in exact[1:]]
    expected += torch.autograd.grad(expected, exact, [grad.double() for grad in grads])
    actual = *outs, *torch.autograd.grad(outs, (x, *weights), grads)
    return torch.tensor([relative_error(a, b) for a, b in zip(actual, expected, strict=True)])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float64, 1e-14), (torch.bfloat16, 4e-3)])
@pytest.mark.parametrize("tokens", [0, 37])
def test_outputs_and_gradients(device, dtype, bound, tokens):
    assert errors(*leaves(tokens, 24, [16, 5, 8], dtype, device)).max() < bound


@pytest.mark.parametrize("device", DEVICES)
def test_deferred_gradient_is_added_unrounded(device):
    x, weight = leaves(37, 24, [16], torch.bfloat16, device)
    deferred, buffer = [], torch.ones(16, 24, device=device)
    set_grad_sink(weight, lambda add_into, now: deferred.append(add_into))
    out = linear(x, weight)
    grad = torch.randn_like(out)
    out.backward(grad)
    deferred.pop()(buffer)
    assert weight.grad is None
    assert relative_error(buffer, 1 + grad.double().T @ x.double()) < 1e-6


@pytest.mark.parametrize("device", DEVICES)
def test_wide_output_is_unrounded(device):
    x, weight = leaves(37, 24, [16], torch.bfloat16, device)
    out = linear(x, weight, wide_output=True)
    assert out.dtype == torch.float32 and relative_error(out, x.double() @ weight.double().T) < 1e-6
    out.sum().backward()
    assert relative_error(weight.grad, x.double().sum(0).expand(16, 24)) < 4e-3


def test_frozen_weight_saves_nothing():
    x, weight = leaves(3, 4, [5], torch.float64, "cpu")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        linear(x, weight.requires_grad_(False)).sum().backward()
    assert not saved and relative_error(x.grad, weight.sum(0).expand(3, 4)) < 1e-14


def test_mismatched_shapes_are_refused():
    with pytest.raises(ValueError, match=r"\(3, 4\) and weight \(5, 6\)"):
        linear(torch.zeros(3, 4), torch.zeros(5, 6))


def test_fp8_without_a_gpu_says_so_once(caplog):
    report_slow_path.cache_clear()
    x, weight = leaves(3, 4, [5], torch.float64, "cpu")
    enable_fp8(weight)
    assert errors(x, weight).max() < 1e-14 and errors(x, weight).max() < 1e-14
    assert caplog.text.count("Hopper") == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "width"), [(333, 576), (8192, 7168)])
def test_fp8_is_within_its_rounding(poisoned, tokens, width):
    """Rounding two operands to E4M3 costs 3.8%. The narrow weight stays in bfloat16."""
    x, *weights = leaves(tokens, width, [4160, 96, 512], torch.bfloat16, "cuda")
    for weight in weights:
        enable_fp8(weight)
    for _ in range(2):
        found = errors(x, *weights)
        assert found[[0, 2, 3, 4, 6]].min() > 0.02 and found.max() < 0.042 and found[[1, 5]].max() < 4e-3
        weights[0].data.normal_(std=1e-3)
        weights_changed(weights[0])


def test_separate_projections_of_a_shared_input_sum_its_gradient(fused):
    x, *weights = leaves(5, 8, (3, 4, 6), torch.float32, fused)

    def loss(x, a, b, c):
        return sum(y.square().sum() for y in (linear(x, a, wide_output=True), x, *linears(x, b, c)))

    exact = [leaf.detach().double().cpu().requires_grad_() for leaf in (x, *weights)]
    plain = sum(y.square().sum() for y in (exact[0], *(exact[0] @ w.T for w in exact[1:])))
    shared = shared_input(x)
    total = loss(shared, *weights)
    (beside,) = torch.autograd.grad(total, shared, retain_graph=True)
    assert torch.equal(beside, 2 * x)  # the projections' part goes straight to x
    torch.autograd.grad(total, weights, retain_graph=True)  # this pass stops short of x
    pairs = zip(torch.autograd.grad(total, (x, *weights)), torch.autograd.grad(plain, exact), strict=True)
    assert all(relative_error(actual.cpu(), expected) < 1e-6 for actual, expected in pairs)
