"""The one place that decides how a tokenizer's conversations are written: for training, and as prompts."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

from megak3.data.chat import END, Encoded, Segment, Xtml
from megak3.data.conversation import Conversation
from megak3.data.reply import MARKUP, Reply, ReplyReader
from megak3.data.tokenizer import Tokenizer
from megak3.errors import DataError


class ChatFormat(Protocol):
    tokenizer: Tokenizer
    stop: int
    """The token that ends the assistant's turn."""

    @property
    def call_stop(self) -> int:
        """The token that ends a turn in which it calls tools."""

    def render(self, conversation: Conversation, notes: list[str], *, prompt: bool = False) -> list[Segment]:
        """With `prompt`, it ends in an open assistant turn. What the user should know is added to `notes`."""

    def alike(self, pair: Sequence[Conversation]) -> Sequence[Conversation]:
        """These conversations, set so that their common messages are rendered alike."""

    def encode(self, segments: Sequence[Segment]) -> Encoded: ...

    def read(self, ids: Sequence[int], *, thinking: bool) -> Reply:
        """What the model wrote after a prompt."""

    def reader(self, prompt: Sequence[Segment], *, tools: bool) -> ReplyReader:
        """For the reply to this prompt. `tools` says that the model may call some."""


def writes_xtml(tokenizer: Tokenizer) -> bool:
    template = tokenizer.chat_templates.get("default")
    return all(x in tokenizer.specials and (template is None or x in template) for x in MARKUP)


@lru_cache(maxsize=4)
def chat_format(tokenizer: Tokenizer) -> ChatFormat:
    """The tokenizer's own chat template, unless that only spells out XTML."""
    if writes_xtml(tokenizer):
        return Xtml(tokenizer)
    if "default" not in tokenizer.chat_templates:
        raise DataError(
            f"the tokenizer has neither a default chat template nor K3's special token {END.name}; "
            "put a chat_template.jinja into its folder, or take an instruction-tuned model's tokenizer"
        )
    from megak3.data.template import Template

    return Template(tokenizer)
