"""Runs of tokens and their pictures. Documents are joined from these, so their lengths are exact."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from megak3.data.pictures import Picture, picture_ids
from megak3.data.prepare import encode_piece
from megak3.data.records import Passage
from megak3.data.tokenizer import Tokenizer

_LOOK_BACK = 32  # tokens in which a cut looks for a space


@dataclass(frozen=True)
class Piece:
    tokens: np.ndarray
    pictures: Sequence[tuple[int, int, Picture]] = ()
    """Each after the start and the stop of all the tokens that spell it."""

    def __len__(self) -> int:
        return len(self.tokens)

    def part(self, start: int, stop: int) -> "Piece":
        """Neither end may lie inside a picture."""
        inside = [(a - start, b - start, picture) for a, b, picture in self.pictures if start <= a < stop]
        return Piece(self.tokens[start:stop], inside)


def join(pieces: Sequence[Piece]) -> Piece:
    pictures, at = [], 0
    for piece in pieces:
        pictures += [(at + a, at + b, picture) for a, b, picture in piece.pictures]
        at += len(piece)
    return Piece(np.concatenate([piece.tokens for piece in pieces], dtype=np.int32), pictures)


def fingerprint(picture: Picture) -> str:
    """A clip's holds that of each of its frames."""
    return " ".join(hashlib.sha256(frame).hexdigest() for frame in picture.frames)


class Speller:
    """Makes, cuts and reads the pieces of one tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self._bytes = tokenizer, cache(tokenizer.token_bytes)

    def text(self, text: str) -> Piece:
        return Piece(self.tokenizer.encode_array(text))

    def passage(self, passage: Passage) -> Piece:
        tokens, placed = encode_piece(passage, self.tokenizer)
        pictures = []
        for placeholder, picture in placed:
            ids, first = picture_ids(picture, self.tokenizer)
            pictures.append((placeholder - first, placeholder - first + len(ids), picture))
        return Piece(tokens, pictures)

    def line(self, prompt: str, answer: str) -> tuple[Piece, range]:
        """Tokenised as one text, as it would be elsewhere; and which of its tokens hold the answer."""
        ids, encode = self.tokenizer.encode(f"{prompt}{answer}\n"), self.tokenizer.encode
        asked = encode(prompt)  # its last token may join the answer's first, as a space does
        start = next((n for n, (a, b) in enumerate(zip(ids, asked, strict=False)) if a != b), len(asked))
        stop = min(len(ids), len(encode(prompt + answer)))
        return Piece(np.array(ids, np.int32)), range(start, max(stop, start + 1))

    def cut(self, piece: Piece, limit: int, *, at_space: bool = True) -> tuple[Piece, Piece]:
        """At most `limit` tokens, which may be none, and the rest. No picture or character is divided."""
        at = max(0, min(limit, len(piece)))
        if at < len(piece):
            inside = [a for a, b, _ in piece.pictures if a < at < b]
            floor = max((b for _, b, _ in piece.pictures if b <= at), default=0)
            at = inside[0] if inside else self._boundary(piece.tokens, floor, at, at_space)
        return piece.part(0, at), piece.part(at, len(piece))

    def _boundary(self, tokens: np.ndarray, floor: int, at: int, at_space: bool) -> int:
        def first_byte(index: int) -> bytes:
            return self._bytes(int(tokens[index]))[:1]

        nearby = range(at, max(floor, at - _LOOK_BACK, at // 2), -1) if at_space else ()
        whole = (n for n in range(at, floor, -1) if not b"\x80" <= first_byte(n) < b"\xc0")
        return next((n for n in nearby if first_byte(n).isspace()), 0) or next(whole, floor)

    def texts(self, piece: Piece) -> list[str]:
        """What stands between its pictures, with single spaces for all white space."""
        edges = [0, *(edge for a, b, _ in piece.pictures for edge in (a, b)), len(piece)]
        runs = (piece.tokens[a:b].tolist() for a, b in zip(edges[::2], edges[1::2], strict=True))
        return [" ".join(self.tokenizer.decode(run).split()) for run in runs]

    def content(self, piece: Piece) -> str:
        """In which to look for a quotation, or for a picture's fingerprint."""
        return "\n".join([*self.texts(piece), *(fingerprint(picture) for _, _, picture in piece.pictures)])
