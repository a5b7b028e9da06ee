"""All that touches lm-eval."""

import json
import logging
import math
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any

from megak3.benchmarks.scorer import Question, Scorer
from megak3.checkpoint.format import some
from megak3.data.agreement import warn
from megak3.errors import ConfigError
from megak3.inference import Sampling

try:
    from lm_eval import simple_evaluate
    from lm_eval.api.model import LM
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.tasks import TaskManager
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError as error:
    raise ConfigError(f"--tasks needs lm-eval ({error}); in the clone, run: pip install '.[eval]'") from error

_UNDERSTOOD = {"until", "max_gen_toks", "do_sample", "temperature", "top_p"}
_NO_EFFECT = {"top_k": (0, -1), "min_p": (0,), "repetition_penalty": (1,), "num_beams": (1,)}


class Tasks(TaskManager):
    """Loaded and checked at once, so that a mistake shows before any weights are read."""

    def __init__(self, names: Sequence[str], seq_len: int, limit: int | None, unsafe_code: bool) -> None:
        self.names, self.limit, self.unsafe_code = list(names), limit, unsafe_code
        files = [Path(name) for name in names if name.endswith((".yaml", ".yml"))]
        groups = [file for file in files if b"group" in file.read_bytes()]  # these name other tasks
        built_in = bool(groups) or len(files) < len(names)
        super().__init__(include_path=[file.parent for file in groups], include_defaults=built_in)
        if unknown := {*names} - {*self.all_tasks} - {x for x in names if Path(x) in files}:
            raise ConfigError(
                f"lm-eval has no task {', '.join(sorted(unknown))}; "
                "give a name from `lm-eval ls tasks`, or a task's .yaml file"
            )
        try:
            with redirect_stdout(sys.stderr):
                self.loaded = super().load(self.names)
        except Exception as error:  # from YAML, a task's own code, the Hub or the datasets package
            reason = f"{type(error).__name__}: {error}"
            raise ConfigError(f"lm-eval cannot load {' '.join(names)}. {reason}") from error
        if len(loaded := [*self.loaded["tasks"], *self.loaded.get("groups", ())]) < len({*names}):
            raise ConfigError(
                f"{' '.join(names)} come to only {', '.join(loaded)}, since a task replaces another of its "
                "name; give each file its own `task`"
            )
        for name, task in self.loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False) and not unsafe_code:
                raise ConfigError(
                    f"{name} runs code that the model writes, here; allow it with --unsafe-code"
                )
            if getattr(task, "MULTIMODAL", False):
                raise ConfigError(f"{name} has images or sound, and --tasks takes text only")
            if task.OUTPUT_TYPE == "generate_until":
                self._check(name, normalize_gen_kwargs(task.config.generation_kwargs or {}), seq_len)

    def load(self, names: Any) -> Any:
        return self.loaded

    def check_flags(self, fewshot: int | None, effort: str | None) -> None:
        tasks = self.loaded["tasks"]
        if effort and (silent := [name for name, x in tasks.items() if x.OUTPUT_TYPE != "generate_until"]):
            warn(f"--effort does nothing for {some(silent)}, where the model writes no answer")
        fixed = [name for name, task in tasks.items() if task.config.num_fewshot == 0]
        if fewshot and fixed:
            warn(f"--fewshot does nothing for {some(fixed)}, since lm-eval keeps a task's `num_fewshot: 0`")
        for name, task in tasks.items():
            if name not in fixed and (count := task.config.num_fewshot if fewshot is None else fewshot):
                _check_examples(name, task, count)

    def _check(self, name: str, settings: dict[str, Any], seq_len: int) -> None:
        for key in settings.keys() - _UNDERSTOOD:
            if settings[key] not in (None, *_NO_EFFECT.get(key, ())):
                raise ConfigError(f"{name} generates with {key}, which megak3 lacks; run a copy without it")
        if settings["max_gen_toks"] >= seq_len:
            raise ConfigError(f"{name} writes up to {settings['max_gen_toks']:,} tokens; raise --seq-len")


def _check_examples(name: str, task: Any, count: int) -> None:
    task.set_fewshot_seed(0)  # lm-eval seeds it again before it chooses
    try:
        for question in islice(task.eval_docs, 1):
            task.fewshot_context(question, count)
    except (ValueError, AssertionError) as error:
        raise ConfigError(f"{name} cannot give {count} examples ({error}); lower --fewshot") from error
    config = task.config
    named = config.fewshot_split or any(getattr(config.fewshot_config, x, None) for x in ("split", "samples"))
    if config.test_split and not (named or task.has_training_docs() or task.has_validation_docs()):
        warn(
            f"{name} takes its examples from its questions, so the model may be shown the very answer. "
            f"Add `fewshot_split: {config.test_split}` to the task, and lm-eval leaves that one out"
        )


def run(tasks: Tasks, scorer: Scorer, fewshot: int | None) -> dict[str, Any]:
    """lm-eval's metrics by task, and what else a reader needs to compare them."""
    with redirect_stdout(sys.stderr):
        report = simple_evaluate(
            model=_Model(scorer),
            tasks=tasks.names,
            task_manager=tasks,
            num_fewshot=fewshot,
            limit=tasks.limit,
            log_samples=False,
            apply_chat_template=scorer.chat,
            fewshot_as_multiturn=scorer.chat,
            confirm_run_unsafe_code=tasks.unsafe_code,
        )
    if scorer.truncated:
        message = "%d context(s) lost their start to fit --seq-len %d; raise it to score them whole"
        logging.getLogger("megak3").warning(message, scorer.truncated, scorer.seq_len)
    results = {
        name: {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in row.items()}
        for name, row in json.loads(json.dumps(report["results"], default=float)).items()
    }
    settings = {"seq_len": scorer.seq_len, "truncated": scorer.truncated, "limit": tasks.limit}
    return {"tasks": results, "fewshot": report["n-shot"], "chat": scorer.chat} | settings


class _Model(LM):
    tokenizer_name = "megak3"

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer = scorer

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return [*map(tuple, self.scorer.lead("score", self.scorer.pairs([x.args for x in requests])))]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        tokenizer, length, first = self.scorer.tokenizer, self.scorer.seq_len, self.scorer.first_token
        documents = [
            [*map(make_disjoint_window, get_rolling_token_windows(ids, first, length, 1))]
            for ids in (tokenizer.encode(request.args[0]) for request in requests)
        ]
        scores = iter(self.scorer.lead("score", [window for windows in documents for window in windows]))
        return [sum(x.log_prob for x in islice(scores, len(windows))) for windows in documents]

    def generate_until(self, requests: list[Any]) -> list[str]:
        questions = []
        for context, given in (request.args for request in requests):
            settings = normalize_gen_kwargs(given)
            temperature = settings.get("temperature", 1.0) if settings["do_sample"] else 0.0
            sampling = Sampling(temperature, settings.get("top_p") or 1.0)
            questions.append(Question(context, settings["until"], settings["max_gen_toks"], sampling))
        return self.scorer.lead("write", questions)

    def apply_chat_template(self, chat_history: list[Any], add_generation_prompt: bool = True) -> str:
        """Left as messages: rendered to text, their markup could not be told from the task's own words."""
        return json.dumps(chat_history)
