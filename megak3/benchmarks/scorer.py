"""Answers lm-eval's requests. Rank 0 gets them, and the other ranks follow it."""

import json
import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megak3.data import Tokenizer
from megak3.engine.display import PLAIN_INTERVAL
from megak3.errors import ConfigError
from megak3.inference import Sample, Sampling, generate
from megak3.inference.checks import check_generation
from megak3.inference.scoring import Score, extend_uncached, score
from megak3.inference.stages import peers
from megak3.kernels.backend import report_slow_path
from megak3.model import Model
from megak3.posttrain import Prompt

SAMPLES_AT_ONCE = 16  # on a rank, for each of `micro_batch`: every one holds KDA's states
LOOK_EVERY = 4  # tokens between searches for the stop strings

logger = logging.getLogger("megak3")


class Question(NamedTuple):
    """What a task asks the model to write."""

    context: str
    until: Sequence[str]
    limit: int
    sampling: Sampling


@dataclass
class Scorer:
    model: Model
    tokenizer: Tokenizer
    seq_len: int
    micro_batch: int = 1
    stop: Collection[int] = ()
    chat: bool = False
    """Contexts are conversations, as JSON."""
    effort: str | None = None
    truncated: int = 0
    """How many contexts lost their start."""
    _printed: float = field(default_factory=time.monotonic)

    @property
    def first_token(self) -> int:
        """It stands for an empty context, as in lm-eval's own models."""
        return self.tokenizer.specials.get(
            self.tokenizer.named_tokens.get("bos_token", ""), self.tokenizer.eos_id
        )

    def lead(self, method: str | None, *arguments: Any) -> Any:
        """On rank 0: call a method on all ranks. None lets the others go."""
        self._broadcast([method, arguments])
        return method and getattr(self, method)(*arguments)

    def follow(self) -> None:
        while (order := self._broadcast([None, None]))[0]:
            getattr(self, order[0])(*order[1])

    def pairs(self, requests: Sequence[tuple[str, str]]) -> list[tuple[list[int], list[int]]]:
        """Token ids of each context and continuation, cut as lm-eval's own models cut them."""
        found, encode = [], self.tokenizer.encode
        for context, continuation in requests:
            if self.chat and context:
                prompt, begun = self._prompt(context, None)
                before, context = prompt.encode(self.tokenizer), begun
            else:
                before = []
            own = encode(context.rstrip())  # a trailing space belongs to the next word's token
            after = encode(context + continuation)[len(own) :]
            if len(after) > self.seq_len:
                raise ConfigError(f"a task scores an answer of {len(after):,} tokens; raise --seq-len")
            found.append((self._last(before + own, self.seq_len + 1 - len(after)), after))
        return found

    def score(self, pairs: Sequence[tuple[Sequence[int], Sequence[int]]]) -> list[Score]:
        return score(self.model, pairs, self.seq_len * self.micro_batch, self._progress)

    def write(self, questions: Sequence[Question]) -> list[str]:
        prompts, samples = [], []
        for key, (context, _, limit, _) in enumerate(questions):
            prompt, begun = self._prompt(context, self.effort) if self.chat else (Prompt(context), "")
            ids = prompt.encode(self.tokenizer) + self.tokenizer.encode(begun)
            prompts.append(prompt)
            samples.append(Sample(self._last(ids, self.seq_len - limit), limit, key))
        stop = {*self.stop, prompts[0].stop(self.tokenizer)}
        specials = {} if self.chat else self.tokenizer.specials  # a reply is read by its markup
        hidden = {token for name, token in specials.items() if name not in self.tokenizer.words}

        def text(sample: Sample) -> tuple[str, bool]:
            """Up to the first stop string, and whether there is one."""
            tokens = sample.tokens[:-1] if sample.tokens and sample.tokens[-1] in stop else sample.tokens
            tokens = [token for token in tokens if token not in hidden]
            if self.chat:
                whole = prompts[sample.key].read(tokens, self.tokenizer).content
            else:  # without its prompt, as lm-eval decodes it, though that may drop a first space
                whole = self.tokenizer.decode(tokens)
            ends = [whole.index(x) for x in questions[sample.key].until if x and x in whole]
            return whole[: min(ends, default=None)], bool(ends)

        def busy(some: Sequence[Sample]) -> list[Sample]:
            for sample in some:
                if not sample.done and sample.tokens and len(sample.tokens) % LOOK_EVERY == 0:
                    sample.stopped = text(sample)[1]
            return [sample for sample in some if not sample.done]

        try:
            check_generation(self.model)
            run = self._cached
        except ConfigError as error:
            if self.model.mesh.rank == 0:
                report_slow_path("eval", f"it reads each text anew for every token, since {error}")
            run = self._uncached
        for sampling in dict.fromkeys(question.sampling for question in questions):
            run([x for x in samples if questions[x.key].sampling == sampling], stop, sampling, busy)
        return [text(sample)[0] for sample in samples]

    Busy = Callable[[Sequence[Sample]], list[Sample]]

    def _uncached(self, samples: list[Sample], stop: set[int], sampling: Sampling, busy: Busy) -> None:
        left = samples
        while left := busy(left):
            row_tokens = self.seq_len * self.micro_batch
            extend_uncached(self.model, left, row_tokens, stop, sampling, self.tokenizer.vocab_size)
            self._progress(len(samples) - len(left), len(samples))

    def _cached(self, samples: list[Sample], stop: set[int], sampling: Sampling, busy: Busy) -> None:
        mesh, groups, known = self.model.mesh, list(self._groups(samples)), self.tokenizer.vocab_size
        for first in range(0, len(groups), mesh.dp.size):
            together = groups[first : first + mesh.dp.size]
            own = together[mesh.dp.index] if mesh.dp.index < len(together) else []

            def all_done(own: list[Sample] = own) -> bool:
                count = torch.tensor([len(busy(own))], device=mesh.device)
                peers(mesh).all_reduce(count).wait()
                return not count.item()

            generate(self.model, own, stop=stop, sampling=sampling, until=all_done, vocabulary=known)
            if mesh.world.size > 1:
                written: list[Any] = [None] * mesh.world.size
                dist.all_gather_object(written, [sample.tokens for sample in own])
                for group, rank in zip(together, mesh.dp.ranks, strict=False):
                    for sample, tokens in zip(group, written[rank], strict=True):
                        sample.tokens = tokens
            self._progress(first + len(together), len(groups))

    def _groups(self, samples: list[Sample]) -> Iterator[list[Sample]]:
        """As many as one rank prefills at once."""
        group: list[Sample] = []
        for sample in sorted(samples, key=lambda sample: -len(sample.prompt)):
            tokens = sum(len(x.prompt) for x in (*group, sample))
            if tokens > self.seq_len * self.micro_batch or len(group) == SAMPLES_AT_ONCE * self.micro_batch:
                yield group
                group = []
            group.append(sample)
        yield group

    def _prompt(self, context: str, effort: str | None) -> tuple[Prompt, str]:
        """A conversation, and the words with which the task has begun the reply."""
        messages = json.loads(context)
        begun = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
        if begun and effort:
            raise ConfigError("a task begins the reply itself, so the model cannot think; leave out --effort")
        return Prompt(messages, effort=effort), begun

    def _last(self, ids: list[int], count: int) -> list[int]:
        self.truncated += len(ids) > count
        return ids[-count:] or [self.first_token]

    def _broadcast(self, order: list[Any]) -> list[Any]:
        if self.model.mesh.world.size > 1:
            dist.broadcast_object_list(order, 0, device=self.model.mesh.device)
        return order

    def _progress(self, done: int, total: int) -> None:
        if time.monotonic() - self._printed >= PLAIN_INTERVAL and done < total:
            logger.info("%s of %s done", f"{done:,}", f"{total:,}")
            self._printed = time.monotonic()
