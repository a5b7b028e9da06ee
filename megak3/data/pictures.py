"""Picture files to pixels, by the released processor's steps."""

import base64
import io
import math
import warnings
import zlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from megak3.data.tokenizer import Tokenizer
from megak3.errors import DataError

PATCH = 14
MAX_PATCHES = 65536
CLIP_FRAMES = 4  # a longer clip becomes several, since the tower pools all the frames of one
MAX_PIXELS = 100_000_000
MAX_BYTES = 256_000_000
IMAGE_MARK = "<image>"

_CELL_SIDE = 2 * PATCH
_MAX_SIDE = 512 * PATCH
# Pillow knows more formats, but hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_UPRIGHT = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

before_reading: ContextVar[Callable[[Path], None] | None] = ContextVar("before_reading", default=None)
"""Is told of each picture file, so that `prepare` can tell later whether its work is stale."""


class Picture(NamedTuple):
    """An image, or a clip of up to four frames, as its files' bytes."""

    frames: tuple[bytes, ...]
    original: tuple[int, int]
    """Width and height, upright."""
    size: tuple[int, int]
    """Width and height after shrinking, before padding."""

    @property
    def tokens(self) -> int:
        return math.prod(-(-side // _CELL_SIDE) for side in self.size)


def read_pictures(paths: Path | Sequence[Path], max_patches: int = MAX_PATCHES) -> list[Picture]:
    """One image, or a clip's frames in order. Each file is decoded here, so that a bad one shows now."""
    if isinstance(paths, Path):
        paths = [paths]
    else:
        max_patches = max(1, max_patches // CLIP_FRAMES)
    files, sizes = zip(*map(_read, paths), strict=True)
    for path, (width, height) in zip(paths, sizes, strict=True):
        if (width, height) != sizes[0]:
            raise DataError(f"frame {path} is {width}x{height}, but {paths[0]} of the same clip is not")
    size = shrunk_size(sizes[0], max_patches)
    return [Picture(files[n : n + CLIP_FRAMES], sizes[0], size) for n in range(0, len(files), CLIP_FRAMES)]


def picture_of(source: Any, folder: Path, max_patches: int = MAX_PATCHES) -> Picture:
    """From a path, a base64 `data:` URL or a file's bytes; or from an object with one, as tables have."""
    if isinstance(source, dict):
        source = source.get("bytes") or source.get("url") or source.get("path") or source
    if isinstance(source, bytes) or (isinstance(source, str) and source.startswith("data:")):
        return _inline_picture(source, max_patches)
    if not isinstance(source, str) or "://" in source:
        raise DataError(f"the image {source!r:.60} must be a path or a data: URL; nothing is downloaded")
    return read_pictures(folder / source, max_patches)[0]


def declared_pixels(url: str) -> int:
    """From the header alone of the image in a `data:` URL, or 0 if it has none that can be read."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return math.prod(Image.open(io.BytesIO(_inline_bytes(url)), formats=_FORMATS).size)
    except Exception:  # decoding it will say what is wrong
        return 0


def _inline_bytes(url: str) -> bytes:
    return base64.b64decode(url.partition(";base64,")[2])


def _inline_picture(source: str | bytes, max_patches: int) -> Picture:
    try:
        data = source if isinstance(source, bytes) else _inline_bytes(source)
        with warnings.catch_warnings(action="ignore"):
            size = _decode(data).size
    except ValueError as problem:
        raise DataError(f"the image inside it cannot be used: {problem}") from None
    return Picture((data,), size, shrunk_size(size, max_patches))


def shrunk_size(size: tuple[int, int], max_patches: int = MAX_PATCHES) -> tuple[int, int]:
    width, height = size
    patches = max(1, width // PATCH) * max(1, height // PATCH)
    scale = min(1, math.sqrt(max_patches / patches), _MAX_SIDE / width, _MAX_SIDE / height)
    return max(1, int(width * scale)), max(1, int(height * scale))


def picture_ids(picture: Picture, tokenizer: Tokenizer) -> tuple[list[int], int]:
    """The ids that stand for a picture in a document, and the index of the first placeholder among them."""
    try:
        begin, content, pad, end = (
            tokenizer.special(f"<|media_{x}|>") for x in ("begin", "content", "pad", "end")
        )
    except DataError as error:
        raise DataError(f"{error}. Images need K3's; --image-field None leaves them out") from None
    kind, (width, height) = "image" if len(picture.frames) == 1 else "video", picture.original
    head = [begin, *tokenizer.encode(f"{kind} {width}x{height}"), content]
    return [*head, *[pad] * picture.tokens, end], len(head)


def patches(frames: Sequence[bytes], size: tuple[int, int]) -> np.ndarray:
    """[frames, rows, columns, 3, 14, 14] uint8. The tower maps 0 to −1 and 255 to 1."""
    width, height = size
    padded = np.zeros((len(frames), height + -height % _CELL_SIDE, width + -width % _CELL_SIDE, 3), np.uint8)
    for canvas, frame in zip(padded, frames, strict=True):
        canvas[:height, :width] = _opaque(np.asarray(_decode(frame).resize(size, Image.Resampling.BICUBIC)))
    return padded.reshape(len(frames), -1, PATCH, padded.shape[2] // PATCH, PATCH, 3).transpose(
        0, 1, 3, 5, 2, 4
    )


def _read(path: Path) -> tuple[bytes, tuple[int, int]]:
    if tell := before_reading.get():
        tell(path)
    try:
        if not path.is_file():
            raise DataError("is not a regular file" if path.exists() else "does not exist")
        if path.stat().st_size > MAX_BYTES:
            raise DataError(f"is larger than {MAX_BYTES:,} bytes; shrink it")
        data = path.read_bytes()
        with warnings.catch_warnings(action="ignore"):  # of sizes that we check, and of odd metadata
            return data, _decode(data).size
    except OSError as error:
        raise DataError(f"image {path} cannot be read: {error.strerror}") from None
    except DataError as problem:
        raise DataError(f"image {path} {problem}") from None


def _decode(data: bytes) -> Image.Image:
    """Upright, as RGB or RGBA. An animation gives its first frame."""
    try:
        try:
            image = _upright(data)
        except Exception:
            if (bare := _without_metadata(data)) == data:
                raise
            image = _upright(bare)
        return _in_colour(image)
    except Image.DecompressionBombError:
        raise DataError(f"has more than {MAX_PIXELS:,} pixels; shrink it") from None
    except Image.UnidentifiedImageError:
        raise DataError(f"is damaged, or is none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many types
        raise DataError(f"is damaged ({error})") from None


def _upright(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return _turned(image)


def as_png(image: Image.Image) -> bytes:
    """A file that gives the same picture as the one that `image` was opened from."""
    _in_colour(_turned(image)).save(file := io.BytesIO(), "PNG", exif=b"")
    return file.getvalue()


def _in_colour(image: Image.Image) -> Image.Image:
    """Pillow would clip deep values, and not scale them. Nor does it invert them where zero is white."""
    tags = getattr(image, "tag_v2", {}) if image.mode in ("I;16", "F") else {}
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):  # these have no range of their own
        values = np.nan_to_num(np.asarray(image, np.float64))
        low, high = min(0, values.min()), values.max()
        if low < 0 or high > 255 or (image.mode == "F" and high <= 1):
            image = Image.fromarray(((values - low) * 255 / max(1, high - low)).astype(np.uint8))
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:
        image = ImageOps.invert(image.convert("L"))
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


def _turned(image: Image.Image) -> Image.Image:
    image.load()  # first, since a TIFF turns itself as it loads
    try:
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers, too, show such an image as it is stored
        turn = None
    return image if turn is None else image.transpose(turn)


def _without_metadata(data: bytes) -> bytes:
    """A PNG or JPEG without the comments and profiles, which Pillow refuses if they are large or broken."""
    if data.startswith(b"\x89PNG"):
        kept, at = [data[:8]], 8
        while chunk := data[at : at + 12 + int.from_bytes(data[at : at + 4])]:
            kind, at = chunk[4:8], at + len(chunk)
            turns = kind == b"eXIf" and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
            if not (kind.isalpha() and kind[:1].islower()) or kind == b"tRNS" or turns:
                kept.append(chunk)
        return b"".join(kept)
    kept, at = [data[:2]], 2
    while data.startswith(b"\xff\xd8") and b"\xff\xe0" <= data[at : at + 2] <= b"\xff\xef":
        segment = data[at : at + 2 + int.from_bytes(data[at + 2 : at + 4])]
        if segment[4:].startswith((b"Exif", b"Adobe")):  # the orientation, and the colour transform
            kept.append(segment)
        at += len(segment)
    return b"".join(kept) + data[at:]


def _opaque(pixels: np.ndarray) -> np.ndarray:
    """Blend any transparency over a chessboard."""
    if pixels.shape[2] == 3:
        return pixels
    rows, columns = np.indices(pixels.shape[:2], sparse=True)
    board = np.where((rows // 8 + columns // 8) % 2, np.float32(180), np.float32(255))[..., None]
    alpha = pixels[..., 3:].astype(np.float32) / 255
    return (alpha * pixels[..., :3] + (1 - alpha) * board).astype(np.uint8)
