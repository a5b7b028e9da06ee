"""RL with verifiers 0.4 as the harness: its agent loop, its MCP tool and its reward, on this machine.

pip install '.[serve]' 'verifiers==0.4.*' uv
MCP_PORT=8765 python recipes/verifiers_lookup.py &
megak3 train recipes/with_verifiers.py:rl        after recipes/lookup.py:base
"""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import renderers
import verifiers.v1 as vf
from renderers.base import ParsedToolCall
from renderers.configs import BaseRendererConfig, CustomRendererConfig

from megak3 import DataConfig, EvalConfig, OptimizerConfig, Recipe
from megak3.data import load_tokenizer
from megak3.data.conversation import Json
from megak3.hf import open_weights
from megak3.posttrain import Harness, Prompt, Task, reinforcement
from megak3.posttrain.dialogue import Dialogue
from megak3.posttrain.outside import OutsideHarness

sys.path.append(os.path.dirname(os.path.abspath(__file__)))
import lookup
from verifiers_lookup import LookupConfig, LookupData, LookupTask

HERE = Path(__file__).resolve()


class Renderer:
    """verifiers turns messages into tokens itself, and has no renderer for K3. This one is megak3's."""

    config_class = BaseRendererConfig
    is_prefix_stable = False

    def __init__(self, tokenizer: Any, config: BaseRendererConfig) -> None:
        self.tokenizer = load_tokenizer(tokenizer.name_or_path)
        self.dialogue = Dialogue(Prompt([]), Harness(), self.tokenizer)

    def get_stop_token_ids(self) -> list[int]:
        return sorted({self.dialogue.prompt.stop(self.tokenizer), *self.dialogue.stops([{}])})

    def render(self, messages: list[Json], *, tools: list[Json] | None, **_: Any) -> Any:
        return _tokens(self.dialogue.opening(messages, tools or ()).ids)

    def parse_response(self, token_ids: list[int], *, tools: list[Json] | None, **_: Any) -> Any:
        turn = self._read(token_ids, tools)
        calls = [ParsedToolCall("", call.name, call.arguments) for call in turn.calls]
        return renderers.ParsedResponse(turn.content, turn.reasoning or None, calls)

    def bridge_to_next_turn(
        self, prompt: list[int], written: list[int], messages: list[Json], *, tools: list[Json] | None
    ) -> Any:
        """Keeps the sampled tokens, so that the episode stays one document."""
        if not (turn := self._read(written, tools)).stopped:
            return None
        return _tokens([*prompt, *written, *self.dialogue.after(turn, messages, tools or ()).ids])

    def _read(self, written: list[int], tools: list[Json] | None) -> Any:
        return self.dialogue.read(written, (), written[-1] in self.get_stop_token_ids(), tools or ())


def _tokens(ids: Sequence[int]) -> renderers.RenderedTokens:
    return renderers.RenderedTokens(list(ids), [-1] * len(ids))


class Verifiers(OutsideHarness):
    def __init__(self, prompt: Prompt, tokenizer: Path, tools: str) -> None:
        super().__init__(prompt)
        self.tokenizer, self.config = tokenizer, LookupConfig(tools=vf.ToolsetConfig(url=tools))

    async def run(self, url: str) -> float:
        # Left out, the client and the runtime would be a cloud service's, and the harness would have a shell.
        client = vf.TrainClientConfig(
            base_url=f"{url}/v1",
            api_key_var="MEGAK3_NO_KEY",
            renderer=CustomRendererConfig(import_path=f"{HERE}:Renderer"),
            renderer_model_name=str(self.tokenizer),
        )
        settings = {"client": client, "runtime": vf.SubprocessConfig(), "harness": {"id": "null"}}
        agent = vf.make_agent(vf.AgentConfig(model="policy", max_turns=3, **settings))
        data = LookupData(prompt=self.prompt.text, key=self.prompt.answer)
        trace = await agent.run(LookupTask(data, self.config))
        if not trace.ok:
            raise RuntimeError(trace.last_error.message[-400:] if trace.last_error else trace.stop_condition)
        return trace.reward


def task(tokenizer: Path, tools: str = "http://127.0.0.1:8765/mcp") -> Task:
    prompts = [Prompt(f"What is the code of {x.answer}?", x.answer) for x in lookup.TASK.prompts]
    return Task(prompts, samples=4, environment=partial(Verifiers, tokenizer=tokenizer, tools=tools))


def rl() -> Recipe:
    recipe = replace(
        lookup.base(),
        init_from=(base := Path("runs/lookup-base")),
        data=DataConfig(seq_len=384, global_batch=8, micro_batch=8),
        optimizer=OptimizerConfig(lr=1.5e-3, weight_decay=0.0, bias_momentum=1.0),
        eval=EvalConfig(every=0),
        steps=20,
    )
    return reinforcement(recipe, task(open_weights(base).tokenizer_dir))
