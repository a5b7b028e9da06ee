import pytest
import torch

from megak3.kernels import update
from megak3.kernels.update import adamw_step, muon_apply, muon_direction
from tests.compare import relative_error

SIZE = 1500
ADAMW = {"lr": 0.1, "betas": (0.9, 0.95), "eps": 1e-3, "weight_decay": 0.2}


@pytest.fixture(autouse=True)
def several_pieces(monkeypatch):
    monkeypatch.setattr(update, "PIECE", 1000)


def scalar(path, value):
    return torch.tensor(value, dtype=path.wide, device=path.device)


def state_tolerance(path):
    return min(path.tolerance, 1e-6)


def test_adamw_follows_torch(path):
    master, param = path.vector(SIZE), path.randn(SIZE)
    moments = torch.zeros_like(master), torch.zeros_like(master)
    exact = master.to(torch.float64, copy=True)
    optimizer = torch.optim.AdamW([exact], **ADAMW)
    for step, scale in enumerate([1.0, 0.3, 0.0, 1.0], start=1):
        grad = path.vector(SIZE)
        adamw_step(master, grad, *moments, param, scalar(path, scale), step=step, **ADAMW)
        exact.grad = grad.double() * scale
        optimizer.step()
    state = optimizer.state[exact]
    for ours, theirs in zip((master, *moments), (exact, state["exp_avg"], state["exp_avg_sq"]), strict=True):
        assert relative_error(ours, theirs) < state_tolerance(path)
    assert torch.equal(param, master.to(path.dtype))


def test_muon_steps(path):
    master, grad, momentum, param = path.vector(SIZE), path.vector(SIZE), path.vector(SIZE), path.randn(SIZE)
    expected = 0.95 * momentum.double() + 0.5 * grad
    muon_direction(grad, momentum, param, scalar(path, 0.5), beta=0.95)
    assert relative_error(momentum, expected) < state_tolerance(path)
    assert relative_error(param, 0.5 * grad + 0.95 * expected) < path.tolerance
    expected = master.double() * (1 - 0.1 * 0.2) - 0.1 * param.double()
    muon_apply(master, param, scalar(path, 0.5), lr=0.1, weight_decay=0.2)
    assert relative_error(master, expected) < state_tolerance(path)
    assert torch.equal(param, master.to(path.dtype))


def test_a_nan_scale_skips_the_step(path):
    nan, param = scalar(path, float("nan")), path.randn(SIZE)
    master, first, second = state = [path.vector(SIZE) for _ in range(3)]
    before, grad = [t.clone() for t in state], master * nan
    adamw_step(master, grad, first, second, param, nan, step=1, **ADAMW)
    assert torch.equal(param, master.to(path.dtype))
    muon_direction(grad, first, param, nan, beta=0.95)
    assert not param.any()
    muon_apply(master, param.fill_(float("nan")), nan, lr=0.1, weight_decay=0.2)
    assert torch.equal(param, master.to(path.dtype))
    assert all(map(torch.equal, state, before))


def test_refuses_unequal_buffers():
    with pytest.raises(ValueError, match="equally long"):
        muon_apply(torch.zeros(4), torch.zeros(5), torch.ones(()), lr=0.1, weight_decay=0)
