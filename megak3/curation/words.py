"""Text as hashed words, n-grams and MinHash signatures."""

import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import islice

import numpy as np
import regex
from datatrove.pipeline.dedup.minhash import MinhashConfig, MinhashDedupSignature
from datatrove.utils.word_tokenizers import WordTokenizer
from xxhash import xxh3_64_intdigest

from megak3.data.pictures import IMAGE_MARK

SHINGLE = 5
HASHES = 192
MIX = np.uint64(0x9E3779B97F4A7C15)
_BLOCK = 256  # shingles hashed at a time, so that their permutations stay in the cache

# In scripts that put no spaces between words, each character counts as one.
_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_WORD = rf"[[\p{{L}}\p{{N}}\p{{M}}]--[{_SCRIPTS}]]+|[{_SCRIPTS}]"
_OPERATOR = r"[\p{S}*/%\-]+"  # without them, a + b would be a copy of a - b
_UNSPACED = regex.compile(f"[{_SCRIPTS}]")
_WORDS = regex.compile(_WORD, regex.V1)
_TERMS = regex.compile(f"{_WORD}|{_OPERATOR}", regex.V1)
_SPACED = regex.compile(rf"[{_SCRIPTS}]\p{{P}}*|[^\s{_SCRIPTS}]+")


class Text:
    """A document, and what several steps want to know of it."""

    def __init__(self, raw: str) -> None:
        self.raw = raw

    @cached_property
    def lines(self) -> list[str]:
        return [line for line in map(str.strip, self.raw.splitlines()) if line]

    @cached_property
    def letter_share(self) -> float:
        return sum(map(str.isalpha, self.raw)) / max(1, sum(map(len, self.raw.split())))

    @cached_property
    def unspaced_share(self) -> float:
        return 0.0 if self.raw.isascii() else _UNSPACED.subn("", self.raw)[1] / len(self.raw)

    @property
    def unspaced(self) -> bool:
        return self.unspaced_share > 0.2

    @cached_property
    def _folded(self) -> str:
        """Without soft hyphens, and image marks, which an evaluation item has and a read record has lost."""
        return unicodedata.normalize("NFKC", self.raw.replace("\xad", "").replace(IMAGE_MARK, "")).casefold()

    @cached_property
    def words(self) -> list[str]:
        return _WORDS.findall(self._folded)

    @cached_property
    def grams(self) -> np.ndarray:
        """The hash of each run of five words or operators, or of all there are."""
        terms = hashed(_TERMS.findall(self._folded))
        return next(islice(ngrams(terms), min(SHINGLE, len(terms)) - 1, None)) if len(terms) else terms

    @cached_property
    def shingles(self) -> np.ndarray:
        return distinct(self.grams)


def distinct(values: np.ndarray) -> np.ndarray:
    """Sorted. `np.unique` takes ten times as long on hashes."""
    values = np.sort(values)
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def hashed(words: Sequence[str]) -> np.ndarray:
    return np.fromiter(map(xxh3_64_intdigest, map(str.encode, words)), np.uint64, len(words))


def ngrams(words: np.ndarray) -> Iterator[np.ndarray]:
    """The hashes of all runs of one word, then of two, and so on."""
    grams = words
    for n in range(1, len(words) + 1):
        yield grams
        grams = (grams[:-1] ^ (grams[:-1] >> np.uint64(29))) * MIX + words[n:]


def signature(shingles: np.ndarray) -> np.ndarray:
    """The low 16 bits of each minimum, which is enough to find candidates."""
    column, minhash = shingles[:, None], _minhash()
    blocks = [minhash.get_signature(column[at : at + _BLOCK])[0] for at in range(0, len(column), _BLOCK)]
    return np.array(blocks or [[0] * HASHES], np.uint64).min(axis=0).astype(np.uint16)


@cache
def _minhash() -> MinhashDedupSignature:
    config = MinhashConfig(num_buckets=1, hashes_per_bucket=HASHES)
    return MinhashDedupSignature("memory://", config, SpacedWords())  # it writes only when it is run


class SpacedWords(WordTokenizer):
    """Words as Gopher's rules count them. datatrove's own tokenizers need spaCy, and to know the language."""

    def word_tokenize(self, text: str) -> list[str]:
        return _SPACED.findall(text)

    def sent_tokenize(self, text: str) -> list[str]:
        return [text]

    def span_tokenize(self, text: str) -> list[tuple[int, int]]:
        return [(0, len(text))]
