"""Progress for a person: a live panel on a terminal, plain lines anywhere else."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich import progress
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from megak3.engine.metrics import Metrics, Sink

PLAIN_INTERVAL = 5.0  # seconds between plain lines
RECENT_STEPS = 500  # whose pace, with their saves and validations, gives the ETA

_FORMATS = {
    "batch": "batch {:.0f}",
    "grad_norm": "grad norm {:.3g}",
    "lr": "lr {:.2e}",
    "tokens_per_s": "{:,.0f} tokens/s",
    "mfu": "MFU {:.1%}",
    "expert_imbalance": "expert imbalance {:.2f}",
    "max_attention_logit": "max logit {:.1f}",
    "gpu_peak_gib": "{:.1f} GiB",
    "gpu_reserved_gib": "{:.1f} GiB reserved",
    "gpu_watts": "{:.0f} W",
    "total_tokens": "{:,.0f} tokens so far",
}
_HIDDEN = ("step", "tokens", "seconds", "gpu_used_gib")


def describe(metrics: Metrics) -> str:
    """The objective's own terms, then the engine's figures."""
    flags = [name for name in metrics if name == "skipped" or name.startswith("gpu_throttled")]
    terms = [name for name in metrics if name not in (*_FORMATS, *_HIDDEN, *flags)]
    terms = [name for name in terms if not name.startswith("source_loss/")]
    return " | ".join(
        [f"{name.replace('_', ' ')} {_number(metrics[name])}" for name in terms]
        + [form.format(metrics[name]) for name, form in _FORMATS.items() if name in metrics]
        + [name.removeprefix("gpu_").replace("_", " ") for name in flags if metrics[name]]
    )


def _number(value: float) -> str:
    return f"{value:.2e}" if 0 < abs(value) < 0.001 else f"{value:.4f}"


@contextmanager
def progress_display(steps_done: int, last_step: int) -> Iterator[Sink]:
    console = Console()
    columns = (progress.BarColumn(None), progress.MofNCompleteColumn(), progress.TimeRemainingColumn())
    bar = progress.Progress("step", *columns, console=console, expand=True)
    task = bar.add_task("", total=last_step, completed=steps_done)
    live, printed = Live(bar, console=console, transient=True), -PLAIN_INTERVAL
    moments: deque[float] = deque(maxlen=RECENT_STEPS + 1)  # at which steps ended: the first one compiles

    def show(metrics: Metrics) -> None:
        nonlocal printed
        step, text = int(metrics["step"]), describe(metrics)
        moments.append(time.monotonic())
        bar.update(task, completed=step)
        live.update(Group(bar, Text(text)))
        notable = step == last_step or any(name.startswith("valid_") for name in metrics)
        if notable or (not console.is_terminal and time.monotonic() - printed >= PLAIN_INTERVAL):
            line = f"step {step}/{last_step} | {text} | {time.strftime('%F %T')}"
            if len(moments) > 1 and step < last_step:
                pace = (moments[-1] - moments[0]) / (len(moments) - 1)
                line += f" | ETA {timedelta(seconds=round(pace * (last_step - step)))}"
            console.out(line, highlight=False)
            printed = time.monotonic()

    with live if console.is_terminal else nullcontext():
        yield show
