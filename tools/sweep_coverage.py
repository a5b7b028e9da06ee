"""How often `megak3 sweep`'s 90% intervals hold the truth, over many sweeps of a planted law."""

import argparse
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout's megak3, installed or not

from tests.planted import SPACE, Planted, covered

CASES = {
    "1% noise": Planted(),
    "4% noise": Planted(noise=0.04),
    "1% noise, 2% misfit": Planted(misfit=0.02),
    "1% noise, 3 rungs": Planted(replace(SPACE, widths=SPACE.widths[:3])),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=100)
    sweeps = parser.parse_args().sweeps
    for name, planted in CASES.items():
        hits: dict[str, int] = defaultdict(int)
        for world in range(sweeps):
            for what, hit in covered(replace(planted, world=world)).items():
                hits[what] += hit
        print(
            f"{name}: " + ", ".join(f"{what} {count / sweeps:.0%}" for what, count in hits.items()),
            flush=True,
        )


if __name__ == "__main__":
    main()
