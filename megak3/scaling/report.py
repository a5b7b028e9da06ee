"""A sweep's findings as sentences, as fit.json and as a recipe."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import NormalDist
from typing import Any

from megak3.scaling.findings import Choice, Laws, compare, reach
from megak3.scaling.law import LARGEST_EXPONENT
from megak3.scaling.recipe_file import source
from megak3.scaling.record import Record, write
from megak3.scaling.tuning import EXPONENTS, LEVEL, PowerLaw

VERSION = 1
FAR = 30  # times the largest compute, from which a prediction gets a warning
_SLIGHT = 0.002  # a misfit that the rounding of rates and batches can cause
_NAMES = {"lr": "learning rate", "batch": "batch"}


def span(estimate: Sequence[float], form: str = ".3g") -> str:
    value, low, high = estimate
    return f"{value:{form}} " + (f"[{low:{form}}, {high:{form}}]" if math.isfinite(high) else "[not located]")


def about_laws(record: Record, laws: Laws) -> Iterator[str]:
    terms, runs = laws.loss.terms, sum(map(len, laws.cells.values()))
    yield f"{laws.schedule}, with {LEVEL:.0%} intervals:"
    for name, label in _NAMES.items():
        law: PowerLaw = getattr(laws.rule, name)
        value, exponent = (law.value, *law.interval(law.flops)), (law.exponent, *law.exponents)
        yield f"  best {label} = {span(value)} × (FLOPs / {law.flops:.2g})^{span(exponent, '.2f')}"
    yield f"  loss = E + A / N^alpha + B / D^beta, from {runs} runs:"
    yield "    " + ", ".join(f"{name} {span(terms[name])}" for name in ("E", "A", "B", "alpha", "beta"))
    yield f"  seed noise {span(terms['seed_noise'], '.2%')}, the law's misfit {span(terms['misfit'], '.2%')}"
    margin = NormalDist().inv_cdf((1 + LEVEL) / 2) * math.sqrt(2) * terms["seed_noise"][0]
    for walk in laws.walks:
        best, losses = walk.best, record.losses
        ties = [x for x in walk.trials if x != best and math.log(losses[x] / losses[best]) < margin]
        diverged = sum(math.isinf(losses[x]) for x in walk.trials)
        yield (
            f"  width {best.width}: the best of {len(walk.trials)} runs ({diverged} diverged) had rate "
            f"{best.lr:g} and batch {best.batch}"
            + (f"; the data cannot tell it from {len(ties)} other(s)" if ties else "")
        )
    yield from (f"  Warning: {doubt}" for doubt in doubts(laws))


def doubts(laws: Laws) -> Iterator[str]:
    for edge in dict.fromkeys(edge for walk in laws.walks for edge in walk.edges):
        widths = ", ".join(str(walk.cell.width) for walk in laws.walks if edge in walk.edges)
        yield f"at width {widths}, the optimum lies at the edge of the search, at {edge}"
    for name, label in _NAMES.items():
        law: PowerLaw = getattr(laws.rule, name)
        if law.draws is None:
            yield f"the runs do not locate the best {label}, so its law is only a line through the best runs"
        if law.held:
            least, most = EXPONENTS[name]
            yield f"the exponent of the best {label} is beyond {least:g} to {most:g}, and is held to it"
    if laws.rule.lr.lowered:
        yield "the best learning rate lies near one that diverged, so its law is lowered to half of that"
    if laws.diverged:
        yield (
            f"{len(laws.diverged)} run(s) diverged at the tuned settings, such as {laws.diverged[0].name}. "
            "The law describes those that did not, and its recipe may diverge too"
        )
    terms = laws.loss.terms
    sizes = {"alpha": "add to --widths", "beta": "add to --tokens-per-parameter"}
    for (name, more), (least, most) in zip(sizes.items(), laws.loss.slopes, strict=True):
        if least < most / 8:
            what = "parameters" if name == "alpha" else "tokens"
            yield f"the runs hardly show that the loss falls with more {what}; {more}, or raise --seeds"
        elif terms[name][2] - terms[name][1] > LARGEST_EXPONENT / 4:
            yield f"the runs do not determine {name}; {more}, or raise --seeds"
    if terms["misfit"][1] > max(terms["seed_noise"][2], _SLIGHT):
        yield "the runs miss the law by more than their noise, so its predictions deserve less trust"


def about_schedules(record: Record, first: Laws, second: Laws) -> str:
    gap = compare(first, second, record.losses)
    winner = first if gap[1] > 0 else second if gap[2] < 0 else None
    verdict = f"{winner.schedule} is better" if winner else "the data cannot tell the two schedules apart"
    return f"{second.schedule}'s loss differs from {first.schedule}'s by {span(gap, '+.2%')}: {verdict}."


def about_choice(record: Record, choice: Choice) -> Iterator[str]:
    space, trial, rule = record.space, choice.trial, choice.laws.rule
    rung, tokens, flops = space.rung(trial.width), space.tokens(trial), space.flops(trial)
    beyond = reach(space, choice.laws, trial)
    yield (
        f"For {flops:.3g} FLOPs: width {rung.width}, {rung.parameters:,} parameters "
        f"({rung.active:,} active), {tokens:,} tokens ({tokens / rung.active:.3g} each)."
    )
    lr, batch = span((trial.lr, *rule.lr.interval(flops))), rule.batch.interval(flops)
    yield f"Schedule {trial.schedule}, rate {lr}, batch {span((trial.batch, *batch), '.0f')}."
    yield f"Predicted validation loss of one run: {span(choice.loss, '.4f')}, a {LEVEL:.0%} interval."
    yield "That is " + ", ".join(f"{x:.3g}× the {name}" for name, x in beyond.items()) + " of any fitted run."
    if choice.rivals:
        yield f"The data cannot tell this width from {' or '.join(map(str, choice.rivals))}."
    if choice.edge:
        yield f"Warning: {choice.edge}."
    if trial.lr < 2 * space.min_lr:
        yield f"Warning: the rate can hardly decay, to a --min-lr of {space.min_lr:g}; lower that."
    if beyond["compute"] > FAR:
        yield "Warning: the interval assumes that the law's form holds so far out. --check a smaller budget."


def about_checks(record: Record) -> Iterator[str]:
    for check in record.checks:
        predicted, low, high = check.predicted
        for trial in (trial for trial in check.trials if trial in record.losses):
            loss = record.losses[trial]
            found = "diverged" if math.isinf(loss) else f"loss {loss:.4f} ({loss / predicted - 1:+.1%})"
            place = "inside" if low <= loss <= high else "OUTSIDE"
            yield f"Held out: {trial.name}: {found}, {place} the predicted {span(check.predicted, '.4f')}"


def write_recipe(record: Record, choice: Choice, budget: float, out: Path) -> Path:
    path = out / f"recipe-{budget:.3g}.py".replace("+", "")
    note = "\n".join(["Written by `megak3 sweep`.\n", *about_choice(record, choice), ""])
    write(path, source(record, choice.trial, note, validations=10))
    return path


def write_fit(record: Record, fits: Sequence[Laws], choice: Choice | None, path: Path) -> None:
    """An estimate is its value and its interval's ends, of which an open one is null."""
    result: dict[str, Any] = {"version": VERSION, "level": LEVEL, "schedules": {}}
    for laws in fits:
        entry = result["schedules"][laws.schedule] = {"loss": laws.loss.terms, "warnings": list(doubts(laws))}
        for name, law in vars(laws.rule).items():
            value, exponent = (law.value, *law.interval(law.flops)), (law.exponent, *law.exponents)
            entry[name] = {"flops": law.flops, "value": value, "exponent": exponent}
    if len(fits) > 1:
        result[f"{fits[1].schedule}_over_{fits[0].schedule}"] = compare(fits[0], fits[1], record.losses)
    if choice:
        beyond = reach(record.space, choice.laws, choice.trial)
        result["recipe"] = asdict(choice.trial) | {"loss": choice.loss, "reach": beyond, "edge": choice.edge}
    write(path, json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None), indent=1))
