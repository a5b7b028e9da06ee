"""The three routes that generate: how each reads its request, and how it spells the reply."""

import base64
import io
import json
import math
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from megak3.data.conversation import Call
from megak3.data.order import draw
from megak3.inference import Request
from megak3.serve.choice import Choice, Delta, Token
from megak3.serve.errors import ApiError, too_long
from megak3.serve.prompts import Prompt, chat_prompt, plain_prompt
from megak3.serve.schema import MAX_CHOICES, Body, ChatBody, CompletionBody, Sampling, TokenBody, parse
from megak3.serve.served import Served

Json = dict[str, Any]


class Job(ABC):
    """One HTTP request's choices. `limit` is the engine's longest sequence."""

    route: ClassVar[str]
    prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]
    """The `object` of a whole reply, and of a chunk."""

    def __init__(self, body: Body, sampling: Sampling, served: Served, limit: int) -> None:
        self.body, self.choices = body, list[Choice]()
        self._sampling, self._served, self._limit = sampling, served, limit
        self._id = body.request_id or f"{self.prefix}-{secrets.token_hex(12)}"
        self._created, self._logprobs, self._begun = int(time.time()), False, set[int]()

    def reply(self, deltas: Sequence[Delta], *, usage: bool) -> Json:
        """The whole reply, or a chunk of its stream."""
        reply: Json = {"id": self._id, "object": self.kinds[self.body.stream], "created": self._created}
        reply |= {"model": self._served.name, **self._beside_choices(), "choices": []}
        for delta in deltas:
            choice: Json = {"index": delta.index, "finish_reason": delta.finish}
            choice["stop_reason"] = delta.stop_reason
            choice["logprobs"] = self._spell_logprobs(delta.tokens) if self._logprobs else None
            if self.body.return_token_ids:
                choice["token_ids"] = [token.id for token in delta.tokens]
            reply["choices"].append(choice | self._spell(delta))
            self._begun.add(delta.index)
        return reply | {"usage": self._usage() if usage else None}

    def shows(self, delta: Delta) -> bool:
        """Whether it is worth a chunk."""
        counted = delta.tokens and (self._logprobs or self.body.return_token_ids)
        return bool(delta.content or delta.reasoning or delta.calls or delta.finish or counted)

    @abstractmethod
    def _spell(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _spell_logprobs(self, tokens: Sequence[Token]) -> Json: ...

    def _beside_choices(self) -> Json:
        wanted = self.body.return_token_ids and not self._begun
        return {"prompt_token_ids": self.choices[0].request.prompt} if wanted else {}

    def _ask(
        self,
        prompt: Prompt,
        max_tokens: int | None,
        top: int | None,
        *,
        usual: int | None = None,
        raw: bool = True,
        one_call: bool = False,
        routes_from: int | None = None,
    ) -> None:
        """Add `n` choices. `top` is None if no log-probabilities are wanted."""
        sampling, served, room = self._sampling, self._served, self._limit - len(prompt.ids)
        if max_tokens and max_tokens > room:
            problem = f"the prompt has {len(prompt.ids)}; lower `max_tokens` from {max_tokens} to {room}"
            raise too_long(self._limit, problem, "max_tokens")
        ends = () if sampling.ignore_eos else (served.tokenizer.eos_id, *served.stop_ids, *prompt.stop_ids)
        seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._logprobs = top is not None
        for number in range(sampling.n):
            request = Request(
                prompt.ids,
                max_tokens or min(served.max_tokens or usual or room, room),
                temperature=served.temperature if sampling.temperature is None else sampling.temperature,
                top_p=sampling.top_p or served.top_p,
                top_k=max(0, served.top_k if sampling.top_k is None else sampling.top_k),
                stop_ids=frozenset([*ends, *sampling.stop_token_ids]),
                seed=draw(seed, number),
                top_logprobs=top or 0,
                images=prompt.images,
                raw_logprobs=raw and self._logprobs,
                routes_from=routes_from,
                cache_salt=self.body.cache_salt,
            )
            self.choices.append(
                Choice(len(self.choices), request, prompt.reader(), sampling.stop, one_call=one_call)
            )

    def _usage(self) -> Json:
        """A prompt counts once, whatever `n` is."""
        firsts, written = self.choices[:: self._sampling.n], sum(x.tokens for x in self.choices)
        read = sum(len(x.request.prompt) for x in firsts)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(x.cached_tokens for x in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(x.reasoning_tokens for x in self.choices)},
        }


class Completion(Job):
    route, prefix, kinds = "/v1/completions", "cmpl", ("text_completion", "text_completion")

    def __init__(self, data: bytes, served: Served, limit: int) -> None:
        body = parse(CompletionBody, data, limit)
        super().__init__(body, body, served, limit)
        if len(body.prompt) * body.n > MAX_CHOICES:
            raise ApiError(f"the prompts times `n` must be at most {MAX_CHOICES}; split the request", "n")
        for given in body.prompt:
            prompt = plain_prompt(given, served.tokenizer, limit, "prompt")
            self._ask(prompt, body.max_tokens, body.logprobs, usual=16)

    def _beside_choices(self) -> Json:
        return {}

    def _spell(self, delta: Delta) -> Json:
        wanted = self.body.return_token_ids and delta.index not in self._begun
        prompt = {"prompt_token_ids": self.choices[delta.index].request.prompt} if wanted else {}
        return {"text": delta.content, **prompt}

    def _spell_logprobs(self, tokens: Sequence[Token]) -> Json:
        def name(token: int) -> str:
            """Parts of characters get OpenAI's spelling, so that they stay distinct as keys."""
            data = self._served.tokenizer.token_bytes(token)
            try:
                return data.decode()
            except UnicodeDecodeError:
                return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

        return {
            "tokens": [name(x.id) for x in tokens],
            "token_logprobs": [x.logprob for x in tokens],
            "top_logprobs": [{name(n): p for n, p in (*_possible(x), (x.id, x.logprob))} for x in tokens],
            "text_offset": [x.offset for x in tokens],
        }


class Chat(Job):
    route, prefix, kinds = "/v1/chat/completions", "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, data: bytes, served: Served, limit: int) -> None:
        body = parse(ChatBody, data, limit)
        super().__init__(body, body, served, limit)
        if body.top_logprobs and not body.logprobs:
            raise ApiError("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        max_tokens = body.max_completion_tokens or body.max_tokens
        if body.max_tokens not in (None, max_tokens):
            raise ApiError("`max_tokens` and `max_completion_tokens` differ; send one", "max_tokens")
        top = body.top_logprobs if body.logprobs else None
        self._ask(chat_prompt(body, served, limit), max_tokens, top, one_call=not body.parallel_tool_calls)

    def _spell(self, delta: Delta) -> Json:
        message: Json = {} if delta.index in self._begun else {"role": "assistant", "content": ""}
        if delta.content or (delta.calls and not self.body.stream):
            message["content"] = delta.content or None
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [self._spell_call(*numbered) for numbered in delta.calls]
        return {"delta" if self.body.stream else "message": message}

    def _spell_call(self, number: int, call: Call) -> Json:
        arguments = call.arguments
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return {
            **({"index": number} if self.body.stream else {}),
            "id": call.id or secrets.token_hex(5)[:9],  # some templates take no other length
            "type": "function",
            "function": {"name": call.name, "arguments": text},
        }

    def _spell_logprobs(self, tokens: Sequence[Token]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            data = self._served.tokenizer.token_bytes(token)
            return {"token": data.decode(errors="replace"), "bytes": list(data), "logprob": logprob}

        tops = ({"top_logprobs": [entry(*pair) for pair in _possible(x)]} for x in tokens)
        return {"content": [entry(x.id, x.logprob) | top for x, top in zip(tokens, tops, strict=True)]}


class Tokens(Job):
    """vLLM's token-in, token-out route. RL needs the log-probabilities that the tokens were sampled with."""

    route, prefix, kinds = "/inference/v1/generate", "gen", ("generate", "generate.chunk")

    def __init__(self, data: bytes, served: Served, limit: int) -> None:
        body = parse(TokenBody, data, limit)
        sampling, self._echo = body.sampling_params, body.return_token_ids
        super().__init__(body.model_copy(update={"return_token_ids": True}), sampling, served, limit)
        prompt = plain_prompt(body.token_ids, served.tokenizer, limit, "token_ids")
        prompt = prompt if sampling.stop else prompt._replace(reader=lambda: None)
        start = sampling.routed_experts_prompt_start if served.routed_layers else None
        if start is not None and sampling.stop:
            problem = "a reply that ends at a `stop` string has no `routed_experts`; use `stop_token_ids`"
            raise ApiError(problem, "sampling_params.stop")
        if start and start > len(prompt.ids):
            param = "sampling_params.routed_experts_prompt_start"
            raise ApiError(f"`{param}` must be at most the prompt's {len(prompt.ids)} tokens", param)
        self._ask(prompt, sampling.max_tokens, sampling.logprobs, raw=False, routes_from=start)

    def _beside_choices(self) -> Json:
        return {"request_id": self._id, **(super()._beside_choices() if self._echo else {})}

    def _spell(self, delta: Delta) -> Json:
        """As in vLLM: an .npy file in base64, in which dense layers have zeros."""
        if (routes := delta.routes) is None:
            return {}
        layers = np.array(self._served.routed_layers)
        whole = np.zeros((len(routes), len(layers), routes.shape[2]), np.uint16)
        whole[:, layers] = routes
        np.save(file := io.BytesIO(), whole)
        return {"routed_experts": base64.b64encode(file.getvalue()).decode()}

    def _spell_logprobs(self, tokens: Sequence[Token]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            """vLLM 0.36 writes `token_id`, and verifiers 0.4 reads `token`."""
            return {"token": f"token_id:{token}", "token_id": token, "logprob": logprob}

        tops = ({"top_logprobs": [entry(*pair) for pair in _possible(x)]} for x in tokens)
        return {"content": [entry(x.id, x.logprob) | top for x, top in zip(tokens, tops, strict=True)]}


def _possible(token: Token) -> list[tuple[int, float]]:
    """Without those that sampling ruled out, since JSON has no infinity."""
    return [(other, logprob) for other, logprob in token.top if logprob != -math.inf]


DIALECTS = (Completion, Chat, Tokens)
