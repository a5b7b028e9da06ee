import pytest
import torch

from megak3.kernels.newton_schulz import newton_schulz, newton_schulz_reference
from tests.compare import relative_error


def by_singular_values(x):
    u, s, v = torch.linalg.svd(x, full_matrices=False)
    s = s / s.norm(dim=1, keepdim=True)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return u * s[:, None] @ v


def spectra(rows, columns, device="cpu"):
    """A random matrix, a tiny one whose singular values fall off steeply, and a huge one of rank one."""
    torch.manual_seed(0)
    x, u, v = (torch.randn(rows, n, device=device) for n in (columns, rows, columns))
    falling = torch.arange(1.0, rows + 1, device=device) ** -2
    return torch.stack([x, u * 1e-5 * falling @ v, u[:, :1] * 1e8 @ v[:1]])


@pytest.mark.parametrize("shape", [(5, 9), (9, 5), (1, 4)])
def test_reference_acts_on_the_singular_values(shape):
    x = spectra(*shape).double()
    assert relative_error(newton_schulz(x, scale=3.0), 3 * by_singular_values(x)) < 1e-12


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(136, 200), (1408, 1536), (1024, 768), (128, 7168), (2304, 2304), (72, 16)]
)
def test_fused_is_closer_to_float64_than_plain_bfloat16(poisoned, shape):
    x = spectra(*shape, "cuda").bfloat16()
    ours, plain = newton_schulz(x, scale=3.0), newton_schulz_reference(x, 3.0)
    assert ours.dtype == torch.bfloat16
    for mine, other, exact in zip(ours, plain, newton_schulz_reference(x.double(), 3.0), strict=True):
        assert relative_error(mine, exact) < relative_error(other, exact)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_zero_stays_zero(fused, dtype):
    assert not newton_schulz(torch.zeros(1, 8, 16, dtype=dtype, device=fused)).any()


@pytest.mark.gpu
def test_launches_on_two_streams_do_not_share_their_counters():
    x = torch.randn(48, 512, 1024, device="cuda").bfloat16()
    expected, results = newton_schulz(x), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 4:
        with torch.cuda.stream(stream):
            results.append(newton_schulz(x))
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)
