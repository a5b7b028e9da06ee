"""Times an op against its peers, and checks that they compute the same thing.

A benchmark module imports `Case` and `randn` from `.harness`, and yields its cases one at a time.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from triton import Config
from triton.runtime.autotuner import Autotuner
from triton.testing import do_bench

__all__ = ["DOCUMENTS", "OURS", "Case", "Op", "Row", "measure", "randn", "speed_up_autotuning", "table"]

OURS = "megak3"
DOCUMENTS = (1300, 547, 2048, 963, 271, 3063)  # a packed row of 8,192 tokens

Op = Callable[..., Tensor]


@dataclass(frozen=True)
class Case:
    """Every implementation is called as `op(*inputs)` and returns one tensor."""

    name: str
    inputs: Sequence[Tensor]  # gradients are taken for those that require them
    ours: Op
    # Each value imports its peer and returns the op, so that a missing package costs only its own row.
    peers: Mapping[str, Callable[[], Op]] = field(default_factory=dict)
    backward: bool = True
    tolerance: float = 2e-2  # on the relative difference, for the output and for each gradient
    reference: Op | None = None  # judges ours and the peers; without one, the peers are compared with ours


@dataclass
class Row:
    case: str
    implementation: str
    status: str = "ok"  # or "disagrees", "not installed", "failed"
    detail: str = ""
    forward_ms: float | None = None
    forward_backward_ms: float | None = None
    kept_mib: float | None = None  # held for backward, beyond the inputs and the output
    difference: float | None = None  # the largest of those that `Case.tolerance` bounds
    judged: bool = False  # by a reference, so that a disagreement is this implementation's own

    @property
    def against_us(self) -> bool:
        if self.implementation == OURS:
            return self.status != "ok"
        return self.status == "disagrees" and not self.judged


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1.0) -> Tensor:
    """A random input on the GPU that requires a gradient."""
    return (torch.randn(shape, device="cuda", dtype=dtype) * scale).requires_grad_()


def measure(case: Case, *, peers: bool, repeat_ms: int | None) -> Iterator[Row]:
    """Our row, then one for each peer. With `repeat_ms` None, each runs once and is not timed."""
    expected = [] if case.reference is None else _results(case, case.reference)[0]
    for name, build in {OURS: lambda: case.ours, **(case.peers if peers else {})}.items():
        row = Row(case.name, name, judged=case.reference is not None)
        try:
            _fill(row, case, build(), expected, repeat_ms)
        except ModuleNotFoundError as error:
            row.status, row.detail = "not installed", str(error)
        except Exception as error:
            row.status, row.detail = "failed", f"{type(error).__name__}: {error}"
        yield row


def _forward(case: Case, op: Op) -> Tensor:
    with torch.set_grad_enabled(case.backward):
        return op(*case.inputs)


def _gradients(case: Case, out: Tensor, upstream: Tensor) -> Sequence[Tensor]:
    leaves = [x for x in case.inputs if x.requires_grad]
    # Waking autograd's own thread for every call would be timed along with the kernels.
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(out, leaves, upstream) if case.backward else ()


def _results(case: Case, op: Op) -> tuple[list[Tensor], Tensor]:
    """The output and the gradients, and the gradient from upstream that they answer."""
    out = _forward(case, op)
    seeded = torch.Generator(out.device).manual_seed(0)
    upstream = torch.randn(out.shape, generator=seeded, device=out.device, dtype=out.dtype)
    return [out.detach(), *_gradients(case, out, upstream)], upstream


def _fill(row: Row, case: Case, op: Op, expected: list[Tensor], repeat_ms: int | None) -> None:
    """The results are compared with `expected`. Our own go into it if there is no reference."""
    results, upstream = _results(case, op)
    if row.implementation == OURS and not row.judged:
        expected.extend(results)
    if expected:  # even ours with itself, which shows a NaN
        differences = torch.stack([_difference(a, b) for a, b in zip(results, expected, strict=True)])
        row.difference = differences.max().item()
        if not row.difference <= case.tolerance:
            row.status = "disagrees"
            row.detail = "output, then gradients: " + " ".join(f"{d:.1e}" for d in differences.tolist())
    del results
    if repeat_ms is None:
        return

    def median_ms(run: Callable[[], object]) -> float:
        return do_bench(run, warmup=repeat_ms / 4, rep=repeat_ms, return_mode="median")

    row.forward_ms = median_ms(lambda: _forward(case, op))
    if case.backward:
        row.forward_backward_ms = median_ms(lambda: _gradients(case, _forward(case, op), upstream))
        before = torch.cuda.memory_allocated()
        out = _forward(case, op)
        row.kept_mib = (torch.cuda.memory_allocated() - before - out.nbytes) / 2**20


def _difference(actual: Tensor, expected: Tensor) -> Tensor:
    gap = torch.linalg.vector_norm(actual.reshape(expected.shape) - expected, dtype=torch.float32)
    return gap / torch.linalg.vector_norm(expected, dtype=torch.float32).clamp_min(1e-30)


def table(rows: Sequence[Row]) -> str:
    """Markdown. The ratio is a peer's time over ours, with backward where there is one."""

    def total(row: Row) -> float | None:
        return row.forward_backward_ms or row.forward_ms

    def cell(value: float | None, spec: str) -> str:
        return "" if value is None else format(value, spec)

    ours = {row.case: total(row) for row in rows if row.implementation == OURS}
    lines = [["Case", "Kernel", "Forward ms", "Both ms", "Ratio", "Kept MiB", "Difference", "Status"]]
    for row in rows:
        mine, base, is_ours = total(row), ours[row.case], row.implementation == OURS
        lines.append(
            [
                row.case if is_ours else "",
                row.implementation,
                cell(row.forward_ms, ".3f"),
                cell(row.forward_backward_ms, ".3f"),
                cell(mine / base if mine and base else None, ".2f"),
                cell(row.kept_mib, ".0f"),
                cell(None if is_ours and not row.judged else row.difference, ".1e"),
                row.status,
            ]
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def speed_up_autotuning(cache: Path, deadline_s: float) -> None:
    """Patch Triton's autotuner, which the peers use, to compile in parallel and to remember its choices.

    A candidate that has not compiled within `deadline_s` is left out. Processes may share `cache`.
    """
    candidates_of = Autotuner.prune_configs

    def remembered() -> dict[str, str]:
        return json.loads(cache.read_text()) if cache.exists() else {}

    def choose(tuner: Autotuner, kwargs: dict[str, Any]) -> list[Config]:
        candidates = {str(config): config for config in candidates_of(tuner, kwargs)}
        key = _tuning_key(tuner, tuner.nargs | kwargs)
        winner = remembered().get(key)
        if winner not in candidates:
            winner = str(_race(tuner, list(candidates.values()), kwargs, deadline_s))
            cache.parent.mkdir(parents=True, exist_ok=True)
            draft = cache.with_name(f"{cache.name}.{os.getpid()}")
            draft.write_text(json.dumps(remembered() | {key: winner}, indent=1, sort_keys=True))
            draft.replace(cache)
        return [candidates[winner]]

    Autotuner.prune_configs = choose


def _tuning_key(tuner: Autotuner, arguments: dict[str, Any]) -> str:
    sizes = [str(arguments.get(name)) for name in tuner.keys]
    dtypes = [str(x.dtype).removeprefix("torch.")[0] for x in arguments.values() if hasattr(x, "dtype")]
    return "|".join([torch.cuda.get_device_name(), tuner.base_fn.__name__, str(sizes), "".join(dtypes)])


def _race(tuner: Autotuner, configs: list[Config], kwargs: dict[str, Any], deadline_s: float) -> Config:
    args = tuple(tuner.nargs.values())

    def compiled(config: Config) -> Config:
        tuner.fn.run(*args, **kwargs | config.all_kwargs() | {"warmup": True})
        return config

    threads = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    finished, _ = wait([threads.submit(compiled, config) for config in configs], deadline_s)
    threads.shutdown(wait=False, cancel_futures=True)
    runners = [job.result() for job in finished if job.exception() is None] or configs
    print(f"tuning {tuner.base_fn.__name__}: {len(runners)} of {len(configs)} candidates", flush=True)
    return min(runners, key=lambda config: tuner._bench(*args, config=config, **kwargs))
