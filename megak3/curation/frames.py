"""Perceptual hashes of images and of a clip's frames."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from megak3.data.pictures import _decode, _opaque

_SIDE, _LOW = 64, 16
_MOST_BITS = 32  # of 256, in which two copies differ
_MOST_SHADES = 16  # of 255, by which a cell of their thumbnails differs
_BANDS, _BAND_BITS = 32, 24
_DCT = np.cos(np.pi / _SIDE * np.outer(np.arange(1, _LOW + 1), np.arange(_SIDE) + 0.5)) * 2 / _SIDE
_ONES = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).sum(axis=1, dtype=np.uint8)

FRAME = np.dtype([("bits", np.uint8, _LOW * _LOW // 8), ("thumbnail", np.uint8, _LOW * _LOW * 3)])


def frame_hash(data: bytes) -> np.ndarray:
    """pHash's signs of the low frequencies, and a thumbnail, since they are blind to colour."""
    small = Image.fromarray(_opaque(np.asarray(_decode(data)))).resize(
        (_SIDE, _SIDE), Image.Resampling.LANCZOS
    )
    amplitudes = _DCT @ np.asarray(small.convert("L"), np.float64) @ _DCT.T
    # A plain or symmetric picture has many zeros, whose signs would be those of the codec's noise.
    bits = np.packbits(amplitudes > 0.25)
    thumbnail = np.asarray(small.resize((_LOW, _LOW), Image.Resampling.BILINEAR))
    return np.array((bits, thumbnail.ravel()), FRAME)


def frame_bands(frames: np.ndarray) -> list[np.ndarray]:
    """Samples of each hash's bits. Copies very likely agree in one of them."""
    chosen = np.random.RandomState(0).rand(_BANDS, _LOW * _LOW).argsort(axis=1)[:, :_BAND_BITS]
    return [np.packbits(frames["bits"][:, x // 8] >> (x % 8).astype(np.uint8) & 1, axis=1) for x in chosen]


def seen_in(frames: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which of `frames` have a copy among `others`."""

    def seen() -> Iterator[bool]:
        for bits, thumbnail in zip(frames["bits"], frames["thumbnail"], strict=True):
            near = others["thumbnail"][_ONES[others["bits"] ^ bits].sum(axis=1) <= _MOST_BITS]
            yield bool((abs(near.astype(np.int16) - thumbnail).max(axis=1) <= _MOST_SHADES).any())

    return np.fromiter(seen(), bool, len(frames))
