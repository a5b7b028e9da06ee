"""What a server knows of its model, beside the engine."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from megak3.data.chat_format import chat_format
from megak3.data.conversation import prompt_of
from megak3.data.tokenizer import Tokenizer
from megak3.errors import CheckpointError, ConfigError
from megak3.hf import Weights
from megak3.hf.side_files import GENERATION, patch_limit, sampling_in, side_files, stops_of
from megak3.serve.errors import ApiError
from megak3.serve.schema import Sampling, checked


@dataclass(frozen=True)
class Served:
    """A model's name and tokenizer, and the defaults for what a request leaves out."""

    tokenizer: Tokenizer
    name: str = "megak3"
    stop_ids: Collection[int] = ()
    """They end any reply. So do the tokenizer's end of a document and, in a chat, the end of a turn."""
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    max_tokens: int | None = None
    """None is 16 for a completion, as OpenAI has it, and elsewhere all that fits."""
    effort: str | None = None
    """The reasoning effort of a chat that says nothing about thinking."""
    max_patches: int = 0
    """Images shrink to about this many patches. 0 is for a model without a vision tower."""
    routed_layers: tuple[bool, ...] = ()
    """Which decoder layers have experts. `Server` sets this if its engine keeps routes."""

    def __post_init__(self) -> None:
        if self.effort:
            conversation, _ = prompt_of([{"role": "user", "content": "Hi"}], reasoning_effort=self.effort)
            chat_format(self.tokenizer).render(conversation, notes := list[str](), prompt=True)
            if notes:
                raise ConfigError(f"{notes[0]}; leave out --effort")

    @classmethod
    def of(cls, weights: Weights, tokenizer: Tokenizer, **settings: Any) -> "Served":
        """With the defaults in the model's own files, under any `settings` that are not None."""
        files, settings = side_files(weights.files_dir), {k: x for k, x in settings.items() if x is not None}
        own: dict[str, Any] = _sampling(sampling_in(files)) | {"stop_ids": stops_of(weights)}
        if weights.config.vision:
            own["max_patches"] = patch_limit(files)
        elif "max_patches" in settings:
            raise ConfigError("--max-patches needs a model with a vision tower")
        return cls(tokenizer, **own | settings)


def _sampling(config: dict[str, Any]) -> dict[str, Any]:
    given = {key: config.get(key) for key in ("temperature", "top_p", "top_k")}
    given |= {"temperature": 0} if config.get("do_sample") is False else {}
    try:
        sampling = checked(Sampling, given | {"max_tokens": config.get("max_new_tokens")})
    except ApiError as error:
        problem = str(error).replace("max_tokens", "max_new_tokens")
        raise CheckpointError(f"the model's {GENERATION} needs repair: {problem}") from None
    return sampling.model_dump(exclude_unset=True)
