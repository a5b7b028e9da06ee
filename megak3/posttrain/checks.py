"""Whether a task, its recipe and the starting model belong together."""

from pathlib import Path

from torch import nn

from megak3.data import DataConfig, Tokenizer, load_tokenizer
from megak3.data.agreement import difference_of, refuse_unless, warn
from megak3.engine.recipe import Recipe
from megak3.errors import DataError
from megak3.model import Model
from megak3.posttrain.problems import quoted
from megak3.posttrain.task import Task

_OF_CORPORA = ("valid", "valid_sets", "whole_documents", "long_weight", "long_from")


def folder_like(tokenizer: Tokenizer, spec: str | Path, recipe: Recipe) -> Path | None:
    """The model's tokenizer, which must agree with the task's `bytes`, file, run or Hub name.

    The trainer and the teachers compare only folders.
    """
    try:
        difference = (stored := recipe.tokenizer_dir) and difference_of(load_tokenizer(stored), tokenizer)
    except DataError:  # which is a reason to name another
        return None
    if difference:
        both, advice = f"{stored} and the task's {spec}", "leave the task's tokenizer out to take the model's"
        refuse_unless(recipe.data.any_tokenizer, both, difference, advice, "--data.any-tokenizer")
    return stored


def warn_of_dropout(model: Model) -> None:
    if any(isinstance(x, nn.Dropout) and x.p for unit in model.units for x in unit.modules()):
        warn("Dropout acts on the policy, but not on its sampler or reference, so it skews ratios; set p=0")


def warn_of_mistakes(task: Task, recipe: Recipe) -> None:
    """Those that training would never show."""
    prompts = (*task.prompts, *task.held_out)
    if task.multiples and not task.measure and all(prompt.budget is None for prompt in prompts):
        warn("The task's multiples limit nothing; give its prompts a `budget`, or set `measure`")
    if idle := [x for x in _OF_CORPORA if getattr(recipe.data, x) != getattr(DataConfig, x)]:
        names = ", ".join(f"data.{name}" for name in idle)
        warn(f"A task reads no corpus, and validates on its `held_out`, so these do nothing: {names}")
    used = {task.teacher(prompt) for prompt in prompts} if task.teachers else set()
    if unused := [key for key, path in dict(task.teachers or {}).items() if path not in used]:
        warn(
            f"The task's teachers for {unused} teach nothing, since no prompt's domain and effort choose them"
        )
    if not task.environment:  # whose first observation may follow a reply
        lasts = [(x, last) for x in prompts if not isinstance(x.text, str) for last in list(x.text)[-1:]]
        answered = [x for x, last in lasts if last.get("role") == "assistant"]
        if answered:
            warn(
                f"{len(answered):,} prompt(s) end with a reply, such as {quoted(answered[0])}, which the "
                "model reads before it writes its own. If that is the answer, make it the Prompt's `answer`"
            )
