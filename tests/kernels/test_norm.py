import pytest
import torch

from megak3.kernels.norm import gated_norm, rms_norm, sigmoid_gate
from tests.kernels.paths import rms

EPS = 1e-2


@pytest.mark.parametrize("shape", [(1, 8), (300, 48), (21, 2100), (2, 3, 5, 16)], ids=str)
def test_rms_norm_of_a_column_slice(path, shape):
    x = path.randn(*shape[:-1], shape[-1] + 16)[..., :-16]
    path.check(lambda x, w: rms_norm(x, w, EPS), lambda x, w: rms(x, w, EPS), x, path.vector(shape[-1]))


@pytest.mark.parametrize("shape", [(37, 3, 128), (5, 2, 24)], ids=str)
def test_gated_norm(path, shape):
    tokens, heads, width = shape
    path.check(
        lambda x, gate, w: gated_norm(x, gate, w, EPS),
        lambda x, gate, w: rms(x, w, EPS) * gate.sigmoid(),
        path.randn(heads, tokens, width).transpose(0, 1),
        path.randn(tokens, 2 * heads, width, scale=3)[:, heads:],
        path.vector(width),
    )


@pytest.mark.parametrize("shape", [(19, 384), (7, 3, 20)], ids=str)
def test_sigmoid_gate(path, shape):
    x = path.randn(*shape[:-1], shape[-1] + 64)[..., :-64]
    path.check(sigmoid_gate, lambda x, gate: x * gate.sigmoid(), x, path.randn(*shape, scale=30))


def test_refuses_wrong_shapes():
    x = torch.zeros(4, 2, 8)
    with pytest.raises(ValueError, match="weight has shape"):
        rms_norm(x, torch.zeros(16), EPS)
    with pytest.raises(ValueError, match="gate has shape"):
        gated_norm(x, x.flatten(1), torch.zeros(8), EPS)
