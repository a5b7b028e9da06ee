"""Runs an op on each of its paths against a float64 oracle."""

import pytest
import torch

from tests.compare import relative_error

TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 4e-3}


class Path:
    """A device and a dtype. The reference runs in float64; the kernels in float32 and, on a GPU, bfloat16."""

    def __init__(self, device, dtype):
        self.device, self.dtype, self.tolerance = device, dtype, TOLERANCE[dtype]
        self.wide = torch.promote_types(dtype, torch.float32)

    def randn(self, *shape, scale=1.0):
        return (torch.randn(shape, device=self.device) * scale).to(self.dtype)

    def vector(self, *shape, scale=1.0):
        return (torch.randn(shape, device=self.device) * scale).to(self.wide)

    def check(self, op, oracle, *inputs, slack=1):
        """Outputs and every input's gradient. Both functions return a tensor or a tuple."""
        ours, exact = (
            [x.detach().to(d or x.dtype).requires_grad_() for x in inputs] for d in (None, torch.float64)
        )
        outs, expected = (y if isinstance(y, tuple) else (y,) for y in (op(*ours), oracle(*exact)))
        upstream = [torch.randn_like(y) for y in outs]
        grads = torch.autograd.grad(outs, ours, upstream, materialize_grads=True)
        wanted = torch.autograd.grad(expected, exact, [u.double() for u in upstream], materialize_grads=True)
        errors = [relative_error(a, b) for a, b in zip((*outs, *grads), (*expected, *wanted), strict=True)]
        assert all(error < self.tolerance * slack for error in errors), errors
        return outs


@pytest.fixture(params=["reference", "fused", pytest.param("fused-bfloat16", marks=pytest.mark.gpu)])
def path(request, poisoned):
    torch.manual_seed(0)
    if request.param == "reference":
        return Path(torch.device("cpu"), torch.float64)
    return Path(
        request.getfixturevalue("fused"), torch.float32 if request.param == "fused" else torch.bfloat16
    )


def rms(x, weight, eps):
    return weight * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def compilations(*kernels):
    """How many variants of these Triton kernels the process holds."""
    return sum(len(cache[0]) for kernel in kernels for cache in kernel.device_caches.values())
