"""Error measures shared by the tests."""

from pathlib import Path

FIXTURES = Path(__file__).parent / "fixtures"
GOLDEN = FIXTURES / "golden"


def relative_error(actual, expected):
    """‖actual − expected‖ / ‖expected‖ in float64. NaN compares false against any bound."""
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm().clamp_min(1e-30)).item()
