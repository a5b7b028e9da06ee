"""What decides the fate of a document."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from megak3.errors import ConfigError

RuleSet = Literal["general", "web", "code", "none"]
LEAST_SIMILARITY = 0.3  # below it, MinHash would offer nearly every pair as a candidate


class Removal(NamedTuple):
    step: str
    rule: str
    detail: str = ""


@dataclass(frozen=True)
class Classifier:
    """A Hugging Face sequence classifier, which reads the start of each document."""

    model: str | None = None
    """A Hub name or a folder, with safetensors weights. Its own code is never run."""
    label: str | None = None
    """The label of the documents to keep. A model with one output needs none."""
    threshold: float = 0.5
    """The least probability of that label, or the least value of the one output."""
    device: str = "cpu"


@dataclass(frozen=True)
class Evals:
    """Evaluation sets, whose items must not be trained on."""

    files: tuple[Path, ...] = ()
    """JSONL, JSON, CSV or Parquet files, text files with an item on each line, or folders of them."""
    fields: tuple[str, ...] = ()
    """The keys or columns to look for. Default: the question, and any other string of 8 words or more."""
    ngram: int = 13
    """A document goes if it shares this many words in a row with an item, or holds all of a shorter one."""


@dataclass(frozen=True)
class Filters:
    """The settings that judge a document by itself."""

    rules: RuleSet = "general"
    skip_rules: tuple[str, ...] = ()
    classifier: Classifier = Classifier()
    evals: Evals = Evals()

    def __post_init__(self) -> None:
        if self.evals.ngram < 4:
            raise ConfigError(f"--evals.ngram {self.evals.ngram} must be at least 4; try 13")
        if self.evals.fields and not self.evals.files:
            raise ConfigError("--evals.fields needs --evals.files")
        if self.classifier.model is None and self.classifier != Classifier():
            raise ConfigError("the other --classifier flags need --classifier.model")


@dataclass(frozen=True)
class Matching:
    """The settings that compare documents."""

    dedup: Literal["near", "exact"] = "near"
    similarity: float = 0.8
    repeated_images: Literal["keep", "remove"] = "keep"
    valid_fraction: float = 0.0
    valid_similarity: float = 0.5

    def __post_init__(self) -> None:
        for flag, value in (("similarity", self.similarity), ("valid-similarity", self.valid_similarity)):
            if not LEAST_SIMILARITY <= value <= 1:
                raise ConfigError(f"--{flag} {value} must be from {LEAST_SIMILARITY} to 1")
        if not 0 <= self.valid_fraction < 1:
            raise ConfigError(
                f"--valid-fraction {self.valid_fraction} must be at least 0 and below 1; try 0.01"
            )
        if self.valid_fraction and self.valid_similarity > self.similarity:
            raise ConfigError(
                f"--valid-similarity {self.valid_similarity} must not exceed --similarity {self.similarity}"
            )
