"""Perceptual hashes of images and of a clip's frames."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from megak3.data.pictures import _decode, _opaque

_SIDE, _LOW, _COLOURS = 64, 16, 8
_MOST_BITS = 32  # of 256, in which two copies differ
_MOST_SHADES = 24  # of 255, by which any cell of their thumbnails differs
_BANDS, _BAND_BITS = 32, 24
_DCT = np.cos(np.pi / _SIDE * np.outer(np.arange(1, _LOW + 1), np.arange(_SIDE) + 0.5)) * 2 / _SIDE
_ONES = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).sum(axis=1, dtype=np.uint8)

FRAME = np.dtype([("bits", np.uint8, _LOW**2 // 8), ("thumbnail", np.uint8, _SIDE**2 + 3 * _COLOURS**2)])


def frame_hash(data: bytes) -> np.ndarray:
    """pHash's signs of the low frequencies, and thumbnails, since those miss a colour or a changed digit."""
    image = Image.fromarray(_opaque(np.asarray(_decode(data))))
    small = image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    grey, colours = np.asarray(small.convert("L")), np.asarray(small.reduce(_SIDE // _COLOURS))
    # A plain or symmetric picture has many zeros, whose signs would be those of the codec's noise.
    bits = np.packbits(_DCT @ grey @ _DCT.T > 0.25)
    return np.array((bits, np.append(grey, colours)), FRAME)


def frame_bands(bits: np.ndarray) -> list[np.ndarray]:
    """Samples of each hash's bits. Copies very likely agree in one of them."""
    chosen = np.random.RandomState(0).rand(_BANDS, _LOW * _LOW).argsort(axis=1)[:, :_BAND_BITS]
    return [np.packbits(bits[:, x // 8] >> (x % 8).astype(np.uint8) & 1, axis=1) for x in chosen]


def seen_in(frames: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which of `frames` have a copy among `others`."""

    def seen() -> Iterator[bool]:
        for bits, thumbnail in zip(frames["bits"], frames["thumbnail"], strict=True):
            near = others["thumbnail"][_ONES[others["bits"] ^ bits].sum(axis=1) <= _MOST_BITS]
            yield bool((abs(near.astype(np.int16) - thumbnail).max(axis=1) <= _MOST_SHADES).any())

    return np.fromiter(seen(), bool, len(frames))
