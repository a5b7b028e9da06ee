import pytest
import torch
import torch.nn.functional as F

from megak3.kernels.activation import Activation, glu


def situ(a, b):
    return 4 * (a / 4).tanh() * a.sigmoid() * 25 * (b / 25).tanh()


@pytest.mark.parametrize("scale", [0.01, 1, 100])
@pytest.mark.parametrize(
    ("activation", "formula"),
    [(Activation(), situ), (Activation(None, None), lambda a, b: F.silu(a) * b)],
    ids=["situ", "swiglu"],
)
def test_matches_the_formula(path, activation, formula, scale):
    hidden = path.randn(5, 2 * 528 + 16, scale=scale)[:, 16:]
    path.check(lambda h: glu(h, activation), lambda h: formula(*h.chunk(2, dim=1)), hidden)


def test_refuses_an_odd_width():
    with pytest.raises(ValueError, match="hidden has shape"):
        glu(torch.zeros(3, 5), Activation())
