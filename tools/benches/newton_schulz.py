"""Muon's five Newton-Schulz steps, on the matrices of K3 and of k3-3b."""

from collections.abc import Iterator

from megak3.kernels.newton_schulz import newton_schulz, newton_schulz_reference

from .harness import Case, randn

SHAPES = [
    (28, 3072, 3584),
    (96, 128, 7168),
    (1, 7168, 12288),
    (150, 768, 1024),
    (150, 1024, 768),
    (8, 2048, 2048),
]


def cases() -> Iterator[Case]:
    for count, *sides in SHAPES:
        inputs, peers = [randn(count, *sides).detach()], {"cuBLAS": lambda: newton_schulz_reference}
        yield Case(
            f"Newton-Schulz, {count} × {sides}", inputs, newton_schulz, peers, backward=False, tolerance=4e-2
        )
