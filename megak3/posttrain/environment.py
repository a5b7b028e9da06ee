"""The world of one episode, and what passes between it and the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from PIL import Image

from megak3.data.conversation import Call, Json
from megak3.data.reply import Reply
from megak3.posttrain.tools import ToolLike

if TYPE_CHECKING:
    from megak3.posttrain.task import Prompt

Observation = str | Image.Image | Sequence[str | Image.Image]
"""It carries no loss, and its text never becomes a special token. Any other value is shown as JSON."""

Ending = Literal["stop", "length", "turns", "error"]


@dataclass(frozen=True)
class Context:
    """From a harness that writes its own prompts: all the token ids that the model is to continue.

    The episode ends when that harness does, so a turn that reaches `max_tokens` goes to `step` too.
    """

    tokens: Sequence[int]
    max_tokens: int | None = None
    stop_ids: Sequence[int] = ()
    """Besides the task's own."""


@dataclass(frozen=True)
class Turn:
    """What the model wrote, up to a stop token."""

    reasoning: str
    content: str
    calls: Sequence[Call] = ()
    tokens: Sequence[int] = ()
    log_probs: Sequence[float] = ()
    stopped: bool = True


@dataclass(frozen=True)
class Trajectory:
    """A whole episode, as rewards and judges see it."""

    prompt: "Prompt"
    messages: Sequence[Json]
    """In OpenAI's form, from the system prompt on, with all that compaction took from the model's view."""
    tools: Sequence[Json] = ()
    length: int = 0
    """The tokens that the model wrote."""

    @property
    def reply(self) -> Reply:
        """The model's last."""
        last: Json = next((x for x in reversed(self.messages) if x["role"] == "assistant"), {})
        return Reply(last.get("reasoning_content", ""), last.get("content", ""))


class Environment:
    """One is made for each episode, from its prompt. Any method but the constructor may be async.

    Methods run beside generation, on other threads. One that raises or outlasts the harness's timeout costs
    this episode only. The constructor is also called before training starts: it should refuse what cannot
    work, and acquire nothing.
    """

    def __init__(self, prompt: "Prompt") -> None:
        self.prompt = prompt

    def tools(self) -> Sequence[ToolLike]:
        """Besides the harness's. It is asked after `reset`, and after `resume`."""
        return ()

    def reset(self) -> Observation | Context | None:
        """Start the episode. An observation follows the prompt."""
        return None

    def step(self, turn: Turn) -> Observation | Context | None:
        """Answer, as the user, a turn that calls no tool. None ends the episode."""
        return None

    def reward(self, trajectory: Trajectory) -> float:
        """It is added to the task's own. ToolError gives −1, as does a cut-off, without asking."""
        return 0.0

    def pause(self, folder: Path) -> Any:
        """JSON from which `resume` goes on, on any rank. `folder` is empty, and stays as long as that does.

        Only a task whose `finish` is below 1 needs it. `close` follows.
        """
        raise NotImplementedError

    def resume(self, state: Any, folder: Path) -> None:
        """In place of `reset`. One state may be resumed several times, so leave it and `folder` unchanged."""
        raise NotImplementedError

    def discard(self, state: Any) -> None:
        """No checkpoint needs this state any more. Delete what it holds outside its folder."""

    def close(self) -> None:
        """Free what `reset` or `resume` took, even if they failed, or another method still runs."""
