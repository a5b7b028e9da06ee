"""Really trains a few steps under each of several layouts, and ranks them."""

import json
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from megak3.engine.hardware import GpuMonitor
from megak3.engine.initial import with_initial_weights
from megak3.engine.launch import join_job, pick_device
from megak3.engine.recipe import Recipe
from megak3.engine.stopwatch import Span, Stopwatch, communication, device_name, own_seconds, peak_bytes
from megak3.engine.trainer import Trainer
from megak3.parallel import Layout
from megak3.planner.jobs import Jobs

Row = dict[str, Any]


def sweep(
    jobs: Jobs,
    load: Callable[[], Recipe],
    layouts: Sequence[Layout],
    *,
    repeats: int,
    timeout: float,
    traces: Path | None = None,
) -> Iterator[Row]:
    """A row for each layout, on the first launched process. Ranks call `load`, since a recipe holds code."""
    device = load().device
    for layout in layouts:
        outcome = jobs.run(partial(_measure, load, layout, repeats), device, timeout)
        if jobs.index:
            continue
        row: Row = {"name": layout_name(layout, jobs.world_size), "layout": asdict(layout)}
        row |= {"status": outcome.status, "error": outcome.error}
        if outcome.results:
            spans = [[Span(*span) for span in result["spans"]] for result in outcome.results]
            row |= _summary(outcome.results) | {"split": _split(spans, layout)}
            transfers = [[Span(*span) for span in result["transfers"]] for result in outcome.results]
            row["communication"] = _mean([communication(*own) for own in zip(spans, transfers, strict=True)])
            row["timeline"] = [_timeline(own, layout) for own in spans[:: jobs.world_size // layout.pp]]
            if traces:
                write_trace(traces / f"{row['name'].replace(' ', '_')}.json", spans, transfers)
        yield row


def ranked(rows: Sequence[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -row.get("tokens_per_s", 0))


def layout_name(layout: Layout, world_size: int) -> str:
    """Such as `dp=2 pp=2 zero=2`: all that differs from a single rank."""
    default, fields = asdict(Layout()) | {"dp": 1}, {"dp": layout.dp(world_size)} | asdict(layout)
    return " ".join(f"{name}={value}" for name, value in fields.items() if value != default[name]) or "dp=1"


def _measure(load: Callable[[], Recipe], layout: Layout, repeats: int) -> Row:
    """One step warms up, `repeats` are timed whole, and a last one is timed in parts."""
    recipe, weights = with_initial_weights(load())
    recipe = replace(recipe, layout=layout, steps=max(recipe.steps, repeats + 2), cuda_graphs=False)
    watch = Stopwatch(pick_device(recipe.device))
    with join_job(layout, recipe.device, meter=watch) as mesh:  # with `train`'s refusals and NUMA binding
        trainer = Trainer(recipe, mesh)
        trainer.initialize(weights)
        return _time_steps(trainer, watch, repeats)


def _time_steps(trainer: Trainer, watch: Stopwatch, repeats: int) -> Row:
    mesh, device = trainer.mesh, trainer.mesh.device

    def together() -> float:
        mesh.world.all_reduce(signal := torch.zeros(1, device=device)).wait()
        signal.item()
        return time.perf_counter()

    with closing(trainer.feed):
        trainer.step(1)
        steps, start = [], together()
        for step in range(2, repeats + 2):
            metrics = {name: value.item() for name, value in trainer.step(step).items()}
            before, start = start, together()
            steps.append(metrics | {"seconds": start - before})
        watch.sent.clear()
        with watch.recording() as spans:
            trainer.step(repeats + 2)
        trainer.zero.await_all_values()
    return {
        "steps": steps,
        "spans": spans,
        "transfers": watch.transfers,
        "sent": dict(watch.sent),
        "peak_bytes": peak_bytes(device),
        "device": device_name(device),
        "peak_flops": GpuMonitor(device).peak_flops if device.type == "cuda" else None,
    }


def _summary(results: Sequence[Row]) -> Row:
    steps, peak = results[0]["steps"], results[0]["peak_flops"]
    rates = [step["tokens"] / step["seconds"] for step in steps]
    flops = statistics.median(step["flops"] / step["seconds"] for step in steps) / len(results)
    imbalance = steps[-1]["expert_imbalance"]
    return {
        "device": results[0]["device"],
        "tokens_per_s": statistics.median(rates),
        "tokens_per_s_range": [min(rates), max(rates)],
        "step_seconds": statistics.median(step["seconds"] for step in steps),
        "tflops_per_rank": flops / 1e12,
        "mfu": flops / peak if peak else None,
        "peak_bytes": max(result["peak_bytes"] for result in results),
        "expert_imbalance": imbalance if imbalance > 0 else None,  # a model may have no experts
        "sent_bytes": {axis: max(r["sent"].get(axis, 0) for r in results) for axis in results[0]["sent"]},
    }


def _part(category: str, name: str, layout: Layout) -> str:
    """A rank that has drained its pipeline waits in the step's first sum over all ranks."""
    if category == "wait":
        return "bubble" if name == "pp" or (name == "world" and layout.pp > 1) else f"wait {name}"
    return category if category in ("optimizer", "other") else f"compute {name}"


def _split(ranks: Sequence[Sequence[Span]], layout: Layout) -> dict[str, float]:
    """The average rank's seconds in each part of the step."""
    parts: Any = Counter()
    for spans in ranks:
        for (category, name), seconds in own_seconds(spans).items():
            parts[_part(category, name, layout)] += seconds / len(ranks)
    return dict(sorted(parts.items()))


def _mean(ranks: Sequence[dict[str, dict[str, float]]]) -> dict[str, dict[str, float]]:
    return {
        axis: {
            key: sum(own[axis][key] for own in ranks if axis in own) / len(ranks)
            for key in ("exposed", "hidden")
        }
        for axis in sorted({axis for own in ranks for axis in own})
    }


def _timeline(spans: Sequence[Span], layout: Layout) -> list[list[Any]]:
    """[pass, start, end] for each run of units. What lies between them is waiting."""
    runs: list[list[Any]] = []
    idle = True
    for span in sorted(spans, key=lambda span: span.start):
        kind = "backward" if span.category == "weights" and layout.schedule != "deferred" else span.category
        if kind in ("wait", "other"):
            idle |= kind == "wait" and bool(runs) and span.start >= runs[-1][2]
        elif not idle and runs[-1][0] == kind:
            runs[-1][2] = span.end
        else:
            runs.append([kind, span.start, span.end])
            idle = False
    return runs


def write_trace(path: Path, ranks: Sequence[Sequence[Span]], transfers: Sequence[Sequence[Span]]) -> None:
    """Chrome's trace format, which Perfetto opens. Each group's transfers have a line of their own."""
    events: list[Row] = []
    for rank, spans in enumerate(ranks):
        lanes = {group: lane for lane, group in enumerate(sorted({s.group for s in transfers[rank]}), 1)}
        events.append({"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}})
        events += [
            {
                "ph": "X",
                "name": f"{s.category} {s.name}",
                "pid": rank,
                "tid": rank + len(ranks) * lanes.get(s.group, 0) * (s.category == "transfer"),
            }
            | {"ts": s.start * 1e6, "dur": (s.end - s.start) * 1e6}
            | {"args": {"unit": s.unit, "micro_batch": s.micro_batch, "group": s.group}}
            for s in sorted([*spans, *transfers[rank]], key=lambda span: (span.start, -span.end))
        ]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"traceEvents": events}))
