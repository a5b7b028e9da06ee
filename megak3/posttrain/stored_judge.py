"""A stored model as a tournament's judge, in the trainer's own process."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

import torch

from megak3.data import Tokenizer, load_tokenizer
from megak3.endpoint import Completion, Messages
from megak3.engine.load import load_share
from megak3.engine.recipe import DType
from megak3.errors import ConfigError
from megak3.hf import Weights, open_weights
from megak3.hf.side_files import patch_limit, side_files, stops_of
from megak3.inference import Sample, Sampling, generate
from megak3.model import Model
from megak3.parallel import Mesh
from megak3.posttrain.task import Prompt


@dataclass(frozen=True)
class StoredJudge:
    """The first rank of each model copy loads all of it, at its first verdict. It decodes greedily."""

    path: str | Path
    """A run directory, a checkpoint or a Hugging Face directory, of stock K3."""
    _: KW_ONLY
    max_tokens: int = 4096
    effort: str | None = None
    """With one, it thinks first."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: DType | None = None
    """None is bfloat16 on a GPU, and float32 on the CPU."""
    cache_tokens: int | None = None
    """None makes room for all of a group's comparisons, as far as free memory allows."""

    on_training_thread = True

    def __post_init__(self) -> None:
        if min(self.max_tokens, 1 if self.cache_tokens is None else self.cache_tokens) < 1:
            raise ConfigError("the judge's max_tokens and cache_tokens must be at least 1")
        if self.device not in ("auto", "cpu", "cuda") or self.dtype not in (None, *get_args(DType)):
            raise ConfigError(f"the judge's device must be auto, cpu or cuda, and dtype in {get_args(DType)}")

    def check(self) -> None:
        """What shows without reading the weights."""
        if self.device == "cuda" and not torch.cuda.is_available():
            raise ConfigError("the judge's device is cuda, and there is no GPU")
        Prompt([{"role": "user", "content": "Hi"}], effort=self.effort).encode(self._tokenizer)

    def complete(self, conversations: Sequence[Messages]) -> list[Completion]:
        if not conversations:
            return []
        tokenizer, config = self._tokenizer, self._weights.config
        prompts = [Prompt(x, effort=self.effort) for x in conversations]
        room = min(config.max_positions, self.cache_tokens or config.max_positions)
        most, samples = patch_limit(side_files(self._weights.files_dir)), []
        for prompt in prompts:
            ids, images = prompt.with_images(tokenizer, most)
            if images and not config.vision:
                raise ConfigError(
                    f"the judge {self.path} has no vision tower; set the tournament's images=False"
                )
            samples.append(Sample(ids, min(self.max_tokens, room - len(ids)), images=images))
        generate(
            self._model,
            samples,
            stop={prompts[0].stop(tokenizer), *stops_of(self._weights)},
            sampling=Sampling(0),
            vocabulary=tokenizer.vocab_size,
            cache_tokens=self.cache_tokens,
        )
        return [
            Completion(prompt.read(x.tokens[:-1], tokenizer).content, "stop" if x.stopped else "length")
            if x.tokens
            else Completion(f"its prompt has {len(x.prompt):,} tokens, and it takes {room:,}", "refused")
            for prompt, x in zip(prompts, samples, strict=True)
        ]

    @cached_property
    def _weights(self) -> Weights:
        (weights := open_weights(self.path)).drop_mtp()
        return weights

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        if not self._weights.tokenizer_dir:
            raise ConfigError(f"the judge {self.path} has no tokenizer; put its files beside the weights")
        return load_tokenizer(self._weights.tokenizer_dir)

    @cached_property
    def _model(self) -> Model:
        on_gpu = self.device != "cpu" and torch.cuda.is_available()
        device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        dtype = getattr(torch, self.dtype or ("bfloat16" if on_gpu else "float32"))
        return load_share(self._weights, Mesh(device=device), dtype)
