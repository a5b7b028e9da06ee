"""One trajectory as plain data, and what each event does to it. All ranks of a model copy keep the same."""

import base64
import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import numpy as np

from megak3.data.conversation import Json
from megak3.data.order import draw
from megak3.data.pictures import Picture
from megak3.data.text_stream import Detokenizer
from megak3.posttrain.dialogue import Dialogue, Piece, message_of
from megak3.posttrain.environment import Ending, Trajectory, Turn
from megak3.posttrain.task import Prompt

CUT_OFF = -1.0
_STRIDE = 256  # tokens
_ROUNDING = 3e-7  # of a reward that was added up in float32
_NOTHING = 1e-12  # what is left of float64 terms that cancel
_TRANSIENT = {"transient": True}


@dataclass
class Segment:
    """One context, which is one document in training. Compaction begins another."""

    tokens: list[int] = field(default_factory=list)
    turns: list[tuple[int, list[float]]] = field(default_factory=list)
    """Where each of the model's begins, and its tokens' log-probabilities."""
    pictures: list[tuple[int, Picture]] = field(default_factory=list)
    routes: list[np.ndarray] = field(default_factory=list)
    """The experts that the sampler chose, turn by turn. They are not stored: other weights choose others."""

    def stored(self) -> list[Any]:
        pictures = [
            [at, [base64.b64encode(frame).decode() for frame in x.frames], x.original, x.size]
            for at, x in self.pictures
        ]
        return [self.tokens, self.turns, pictures]

    @staticmethod
    def opened(stored: list[Any]) -> "Segment":
        tokens, turns, pictures = stored
        pictures = [
            (at, Picture(tuple(map(base64.b64decode, frames)), tuple(original), tuple(size)))
            for at, frames, original, size in pictures
        ]
        return Segment(tokens, list(map(tuple, turns)), pictures)


@dataclass
class Episode:
    key: int
    """Its random numbers depend on this, the turn and the position alone."""
    phase: Literal["new", "writing", "asking", "ended", "done"] = "new"
    """While `asking` it awaits the environment's answer, and once `ended`, its reward."""
    segments: list[Segment] = field(default_factory=list)
    messages: list[Json] = field(default_factory=list)
    """All that followed the prompt."""
    view: list[Json] = field(default_factory=list)
    """Those of the present context. Its first `kept` came from `reset`, and outlast compaction."""
    kept: int = 0
    tools: list[Json] = field(default_factory=list)
    turns: int = 0
    """How many the model has finished."""
    spent: int = 0
    """The tokens of those that count against its budget."""
    summarizing: bool = False
    outside: tuple[int | None, list[int]] | None = None
    """`max_tokens` and `stop_ids` of this turn, if a harness wrote its `Context`."""
    ending: Ending | None = None
    reward: float | None = None
    error: str = ""
    calls: int = 0
    tool_errors: int = 0
    paused: tuple[Any, str] | None = None
    """Its environment's state and folder."""
    stopped: bool = False
    """The turn in progress has its stop token."""
    clock: int = field(default=0, metadata=_TRANSIENT)
    """The tokens that it has sampled in this step."""
    turn: Turn = field(default=Turn("", ""), metadata=_TRANSIENT)
    """The last that it finished."""

    @property
    def written(self) -> list[int]:
        """Of the turn in progress."""
        segment = self.segments[-1]
        return segment.tokens[segment.turns[-1][0] :]

    @property
    def seed(self) -> int:
        return draw(self.key, self.turns) if self.turns else self.key

    @property
    def length(self) -> int:
        return sum(len(log_probs) for segment in self.segments for _, log_probs in segment.turns)

    def add(self, tokens: Sequence[int], log_probs: Sequence[float]) -> None:
        segment = self.segments[-1]
        segment.tokens += tokens
        segment.turns[-1][1].extend(log_probs)
        self.clock += len(tokens)

    def rewind(self, clock: int) -> None:
        """Forget what the turn in progress sampled after that time."""
        if (extra := self.clock - clock) > 0:
            segment = self.segments[-1]
            del segment.tokens[-extra:], segment.turns[-1][1][-extra:]
            self.clock, self.stopped = clock, False

    def fail(self, reason: str) -> None:
        self.phase, self.ending, self.reward, self.error = "done", "error", None, reason

    def cut_off(self, ending: Ending) -> None:
        self.phase, self.ending, self.reward = "done", ending, CUT_OFF

    def stored(self) -> dict[str, Any]:
        """JSON, without what has its default."""
        blank, names = Episode(0), [x.name for x in fields(self) if not x.metadata]
        own = {name: x for name in names if (x := getattr(self, name)) != getattr(blank, name)}
        return own | {"key": self.key, "segments": [segment.stored() for segment in self.segments]}

    @staticmethod
    def opened(stored: dict[str, Any]) -> "Episode":
        return replace(Episode(**stored), segments=list(map(Segment.opened, stored["segments"])))


@dataclass(frozen=True)
class Rules:
    """What moves the episodes of one prompt along."""

    dialogue: Dialogue
    seq_len: int
    allowance: float = math.inf
    """The most tokens that may count against the budget."""
    counts_content: bool = True
    sees_images: bool = False

    @property
    def prompt(self) -> Prompt:
        return self.dialogue.prompt

    def trajectory(self, episode: Episode) -> Trajectory:
        """A copy, for the recipe's code."""
        messages = [*self.dialogue.given(), *episode.messages]
        return Trajectory(self.prompt, deepcopy(messages), deepcopy(episode.tools), episode.length)

    def begin(self, episode: Episode, messages: Sequence[Json] = (), tools: Sequence[Json] = ()) -> None:
        episode.messages, episode.view, episode.kept = list(messages), list(messages), len(messages)
        episode.tools = list(tools)
        self._give(episode, self.dialogue.opening(episode.view, episode.tools), anew=True)

    def room(self, episode: Episode) -> int:
        """How many tokens to sample before asking again. 0 ends its turn."""
        return min(self._own_room(episode), self._outside_room(episode))

    def end_turn(self, episode: Episode) -> None:
        """Its turn has a stop token, or no room. It is then `asking`, unless it is cut off or compacted."""
        episode.turn = turn = self._read(episode)
        if episode.summarizing:  # nobody answers calls in its notes
            turn = Turn(turn.reasoning, turn.content)
        cut = not episode.stopped and self._outside_room(episode) > 0
        episode.spent += self._counted(episode)
        self._note(episode, [message_of(turn, episode.turns)])
        episode.turns, episode.stopped, episode.phase = episode.turns + 1, False, "asking"
        if cut or episode.spent > self.allowance:
            episode.cut_off("length")
        elif episode.summarizing:
            self._compact(episode)

    def observe(self, episode: Episode, messages: Sequence[Json]) -> None:
        compaction = self.dialogue.harness.compaction
        self._note(episode, messages)
        piece = self.dialogue.after(episode.turn, messages, episode.tools)
        if not compaction or len(episode.segments[-1].tokens) + len(piece.ids) <= compaction.tokens:
            self._give(episode, piece)
        elif compaction.request is None:
            self._compact(episode)
        else:
            self._note(episode, request := [{"role": "user", "content": compaction.request}])
            episode.summarizing = True
            self._give(episode, self.dialogue.after(episode.turn, [*messages, *request], episode.tools))

    def take_context(
        self, episode: Episode, tokens: list[int], most: int | None, stop_ids: list[int]
    ) -> None:
        """It goes on in the same document if the harness kept all tokens so far."""
        known = episode.segments[-1].tokens if episode.segments else []
        shared = len(known) if tokens[: len(known)] == known else 0
        added = Detokenizer(self.dialogue.tokenizer, tokens[:shared]).flush(tokens[shared:])
        self._note(episode, [{"role": "user", "content": added}])
        episode.outside = most, stop_ids
        self._give(episode, Piece(tokens[shared:]), anew=not shared)

    def _note(self, episode: Episode, messages: Sequence[Json]) -> None:
        episode.messages += messages
        episode.view += messages

    def _compact(self, episode: Episode) -> None:
        compaction, old = self.dialogue.harness.compaction, episode.view[episode.kept :]
        assert compaction
        new = list(compaction.keep(old))
        episode.messages += [message for message in new if message not in old]
        episode.view[episode.kept :], episode.summarizing = new, False
        self._give(episode, self.dialogue.opening(episode.view, episode.tools), anew=True)

    def _give(self, episode: Episode, piece: Piece, *, anew: bool = False) -> None:
        segment = Segment() if anew else episode.segments[-1]
        if piece.pictures and not self.sees_images:
            return episode.fail("it was shown an image, and the model has no vision tower")
        if not episode.segments and len(piece.ids) >= self.seq_len:  # no fault of the model's
            return episode.fail(
                f"with its tools and first observation, its prompt has {len(piece.ids)} tokens; "
                "raise data.seq_len"
            )
        if episode.turns >= self.dialogue.harness.max_turns:
            return episode.cut_off("turns")
        if len(segment.tokens) + len(piece.ids) >= self.seq_len or episode.spent + 1 > self.allowance:
            return episode.cut_off("length")
        episode.segments += [segment] * anew
        segment.pictures += [(len(segment.tokens) + at, picture) for at, picture in piece.pictures]
        segment.tokens += piece.ids
        segment.turns.append((len(segment.tokens), []))
        episode.phase = "writing"

    def _own_room(self, episode: Episode) -> int:
        left = self.allowance - episode.spent - self._counted(episode)
        if left >= 1 and not self.counts_content:  # a long answer must not be sampled token by token
            left = max(left, _STRIDE)
        return int(min(left, self.seq_len - len(episode.segments[-1].tokens)))

    def _outside_room(self, episode: Episode) -> int:
        most = episode.outside and episode.outside[0]
        return most - len(episode.written) if most else self.seq_len

    def _counted(self, episode: Episode) -> int:
        written = episode.written
        if self.counts_content or not written:
            return len(written)
        return max(0, len(written) - len(self.dialogue.tokenizer.encode(self._read(episode).content)))

    def _read(self, episode: Episode) -> Turn:
        log_probs = list(episode.segments[-1].turns[-1][1])
        return self.dialogue.read(episode.written, log_probs, episode.stopped, episode.tools)


@dataclass
class Group:
    """The episodes of one prompt."""

    number: int
    rules: Rules
    episodes: list[Episode]
    born: int = 0
    """The step that began it, whose budget it keeps."""
    judged: bool = False
    """It has all its rewards."""

    def stored(self) -> dict[str, Any]:
        episodes = [episode.stored() for episode in self.episodes]
        return {"number": self.number, "born": self.born, "judged": self.judged, "episodes": episodes}

    def advantages(self) -> list[float | None]:
        """None for an episode that is left out."""
        rewards = [episode.reward for episode in self.episodes if episode.reward is not None]
        # The optimizer would scale a difference that is only rounding up to a whole step.
        if not rewards or math.isclose(min(rewards), max(rewards), rel_tol=_ROUNDING, abs_tol=_NOTHING):
            return [None if episode.reward is None else 0.0 for episode in self.episodes]
        mean = sum(rewards) / len(rewards)
        return [None if episode.reward is None else episode.reward - mean for episode in self.episodes]
