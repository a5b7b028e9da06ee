"""`megak3 sweep`, and `megak3 sweep fit`."""

import logging
import math
import shlex
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path

import torch
import tyro

from megak3.cli.guards import explanation, with_paths_checked
from megak3.cli.recipe_flags import parse
from megak3.cli.signals import unwinding_on_sigterm
from megak3.cli.tables import print_table
from megak3.engine.launch import world_size
from megak3.engine.layouts import check_layout
from megak3.engine.recipe import Recipe
from megak3.errors import ConfigError, TrainingError
from megak3.layers.config import require_positive
from megak3.scaling import findings, ladder, report
from megak3.scaling.base import describe, pin_corpora, refuse_changes, repeats, sample_validation
from megak3.scaling.driver import Driver, Runner, claimed
from megak3.scaling.local import Local
from megak3.scaling.plot import plot
from megak3.scaling.record import NAME, Check, Record, read
from megak3.scaling.search import NEIGHBOURS, NEW_PER_MOVE, probes, progress
from megak3.scaling.slurm import Executor, Slurm
from megak3.scaling.space import Schedule, Space

logger = logging.getLogger("megak3")


@dataclass(frozen=True)
class Options:
    """Tune a ladder of models on the recipe's data, and fit a scaling law. The same command again goes on.

    The search starts at --optimizer.lr and --data.global-batch; --data.micro-batch is an upper limit.
    `megak3 sweep fit DIR` fits a finished sweep again.
    """

    out: Path | None = None
    """Default: sweeps/RECIPE."""
    widths: tuple[int, ...] = (128, 256, 384, 512)
    """The rungs to train, by hidden size. Those below 128 are for the CPU."""
    tokens_per_parameter: tuple[float, ...] = (5, 20, 80)
    """Of active parameters. Each rung is trained at each."""
    tune_at: float | None = None
    """Which of those the rate and the batch are tuned at. Default: the middle one."""
    max_flops: float | None = None
    """Leave out runs larger than this."""
    schedules: tuple[Schedule, ...] = ("cosine", "wsd")
    min_lr: float | None = None
    """The rate at which every run ends. Default: --optimizer.lr times --optimizer.final-lr."""
    min_batch: int | None = None
    """Batches are tried in doublings of this. Default: one sequence for each data-parallel rank."""
    seeds: int = 2
    """Runs at the tuned settings, for each rung and length."""
    moves: int = 4
    """How often, on one rung, the search may follow an optimum that lies at its edge."""
    valid_tokens: int = 1 << 20
    """Every run is judged on one sample of --data.valid, of this size."""
    budget: str | None = None
    """Write the recipe for so many FLOPs, as in 1e21, or for a multiple of the largest run's, as in 4x."""
    check: int = 0
    """Train that recipe from so many seeds, and compare with the prediction."""
    jobs: int | None = None
    """Runs at once. Default: one for each GPU, or without any for each core; 64 under Slurm."""
    executor: Executor = field(default_factory=Executor)
    keep_checkpoints: bool = False
    """Of finished runs. Those of --check are always kept."""
    dry_run: bool = False
    """Print the plan, and stop."""

    def __post_init__(self) -> None:
        require_positive(self, "", may_be_zero=("moves", "check"))
        if odd := [width for width in self.widths if width not in ladder.WIDTHS]:
            raise ConfigError(
                f"--widths {odd[0]} is no rung; choose from {' '.join(map(str, ladder.WIDTHS))}"
            )
        if not self.tokens_per_parameter or not all(0 < x < 1e9 for x in self.tokens_per_parameter):
            raise ConfigError("--tokens-per-parameter takes positive numbers, such as 5 20 80")
        if not self.schedules:
            raise ConfigError("--schedules takes cosine, wsd or both")
        if self.seeds < 2:
            raise ConfigError("--seeds must be at least 2: one run cannot show the noise")
        if self.min_lr is not None and not self.min_lr >= 0:
            raise ConfigError(f"--min-lr {self.min_lr} must not be negative")
        if self.max_flops is not None and not 0 < self.max_flops < math.inf:
            raise ConfigError(f"--max-flops {self.max_flops} must be a positive number")
        if self.check and not self.budget:
            raise ConfigError("--check trains the recipe for a budget; add one, such as --budget 4x")


def sweep(argv: Sequence[str]) -> None:
    if argv and argv[0] == "fit":
        return tyro.cli(with_paths_checked(fit), args=argv[1:], prog="megak3 sweep fit")
    base, options = parse("sweep", Options, argv)
    if world_size() > 1:
        raise ConfigError("a sweep starts its own runs; start it once, without torchrun or srun")
    out = options.out or Path("sweeps", Path(argv[0].replace(".py:", "-")).stem)
    record = describe(argv[0], base, _space(base, options), out, options.valid_tokens)
    budget = _flops(options.budget, record.space)
    _take_over(record, out)
    _show_plan(record, base, options, budget)
    if options.dry_run:
        return None

    runner = _runner(base, options, out)
    with claimed(out), unwinding_on_sigterm(), closing(runner):
        _take_over(record, out)  # again, now that nobody else can add to it
        pin_corpora(out, record.identity)
        record.save(out)
        sample_validation(base, out, options.valid_tokens)
        driver, space, keep = Driver(record, base, out, runner), record.space, options.keep_checkpoints
        driver.complete(lambda: probes(space), keep_checkpoints=False)
        driver.complete(
            lambda: [x for name in space.schedules for x in progress(space, name, record.losses).wanted],
            keep_checkpoints=keep,
        )
        fits, choice = _conclude(record, out, budget)
        if choice:
            _warn_of_repeats(base, space.tokens(choice.trial), "the recipe")
        if choice and options.check:
            trials = [replace(choice.trial, seed=choice.trial.seed + n) for n in range(options.check)]
            # The first prediction stands: a later fit may have been shaped by the answer.
            if not (check := next((x for x in record.checks if x.trials[0] == trials[0]), None)):
                record.checks.append(check := Check([], choice.loss))
            check.trials = max(check.trials, trials, key=len)
            record.save(out)
            driver.complete(lambda: trials, keep_checkpoints=True)
    return _finish(record, fits, choice, out)


def fit(path: tyro.conf.Positional[Path], *, budget: str | None = None, out: Path | None = None) -> None:
    """Fit a sweep again, plot it, and write a recipe. This needs only its sweep.json.

    Args:
        path: The sweep's folder, or that file.
        budget: Write the recipe for so many FLOPs, or for a multiple of the largest run's, as in 4x.
        out: The folder to write to. Default: the file's.
    """
    path = path / NAME if path.is_dir() else path
    record, out = read(path), out or path.parent
    _finish(record, *_conclude(record, out, _flops(budget, record.space)), out)


def _space(base: Recipe, options: Options) -> Space:
    ranks, optimizer = options.executor.ranks, base.optimizer
    replicas = max(1, base.layout.dp(ranks))
    space = Space(
        ladder=tuple(ladder.measure(base, width) for width in ladder.WIDTHS),
        widths=tuple(sorted(set(options.widths))),
        ratios=tuple(sorted(set(map(float, options.tokens_per_parameter)))),
        schedules=tuple(sorted(set(options.schedules))),
        seq_len=base.data.seq_len,
        lr=optimizer.lr,
        batch=base.data.global_batch,
        min_lr=float(f"{optimizer.lr * optimizer.final_lr:.6g}")
        if options.min_lr is None
        else options.min_lr,
        min_batch=options.min_batch or replicas,
        replicas=replicas,
        seed=base.seed,
        **{name: getattr(options, name) for name in ("tune_at", "max_flops", "seeds", "moves")},
    )
    space.check()
    smallest = replace(base.data, global_batch=space.min_batch, micro_batch=1)
    for width in space.widths:
        try:
            check_layout(replace(base, model=ladder.shaped(base.model, width), data=smallest), ranks)
        except ConfigError as error:
            raise ConfigError(f"at width {width} and a --min-batch of {space.min_batch}: {error}") from None
    return space


def _flops(budget: str | None, space: Space) -> float | None:
    if budget is None:
        return None
    try:
        unit = max(map(space.flops, space.cells)) if budget.endswith("x") else 1
        flops = float(budget.removesuffix("x")) * unit
    except ValueError:
        flops = math.nan
    if not (least := min(map(space.flops, space.cells))) <= flops < 1e40:
        raise ConfigError(
            f"--budget {budget} must be a number of FLOPs, from the smallest run's {least:.3g} on, "
            "or a multiple of the largest run's, such as 4x"
        )
    return flops


def _take_over(record: Record, out: Path) -> None:
    if (out / NAME).exists():
        earlier = read(out / NAME)
        refuse_changes(out, earlier.identity, record.identity)
        record.losses, record.checks = earlier.losses, earlier.checks


def _show_plan(record: Record, base: Recipe, options: Options, budget: float | None) -> None:
    space, rows, cells = record.space, [], record.space.cells
    fewest, most = len(NEIGHBOURS), len(NEIGHBOURS) + NEW_PER_MOVE * space.moves
    for cell in cells:
        rung, tokens = space.rung(cell.width), space.sequences(cell) * space.seq_len
        counts = (f"{x:,}" for x in (rung.layers, rung.parameters, rung.active, tokens))
        runs = f"{space.seeds}" + (f" + {fewest} to {most} to tune" if cell in space.tuned else "")
        rows.append([str(cell.width), *counts, f"{cell.ratio:g}", f"{space.flops(cell):.2e}", runs])
    print_table(["width", "layers", "parameters", "active", "tokens", "each", "FLOPs", "runs"], rows)
    law, tuning, times = (
        sum(map(space.flops, cells)),
        sum(map(space.flops, space.tuned)),
        len(space.schedules),
    )
    runs_in_all = [times * (space.seeds * len(cells) + n * len(space.tuned)) for n in (fewest, most)]
    checks = options.check * (budget or 0)
    flops = [times * (space.seeds * law + n * tuning) + checks for n in (fewest, most)]
    print(
        f"For {' and '.join(space.schedules)}, ending at a rate of {space.min_lr:g}: about "
        f"{runs_in_all[0] + options.check} to {runs_in_all[1] + options.check} runs, and {flops[0]:.2e} to "
        f"{flops[1]:.2e} FLOPs in all. {len(record.losses)} runs have ended.",
        flush=True,
    )
    _warn_of_repeats(base, max(map(space.sequences, cells)) * space.seq_len, "the longest run")
    if _on_gpus(base, options) and space.widths[0] < ladder.FUSED:
        logger.warning("Warning: rungs narrower than %d take slow paths on a GPU", ladder.FUSED)


def _warn_of_repeats(base: Recipe, tokens: int, what: str) -> None:
    for prefix, epochs in repeats(base, tokens):
        message = "Warning: %s reads %s %.2f times, and the law holds only for new tokens; add data"
        logger.warning(message, what, prefix, epochs)


def _on_gpus(base: Recipe, options: Options) -> bool:
    return base.device != "cpu" and (options.executor.kind == "slurm" or torch.cuda.device_count() > 0)


def _runner(base: Recipe, options: Options, out: Path) -> Runner:
    on_gpus = _on_gpus(base, options)
    if options.executor.kind == "slurm":
        return Slurm(options.executor, options.jobs, out, on_gpus=on_gpus)
    return Local(options.jobs, torch.cuda.device_count() if on_gpus else 0, explanation)


def _conclude(
    record: Record, out: Path, budget: float | None
) -> tuple[list[findings.Laws], findings.Choice | None]:
    fits, problems = [], []
    for schedule in record.space.schedules:
        try:
            fits.append(findings.fit(record.space, schedule, record.losses))
        except TrainingError as error:
            problems.append(str(error))
    if not fits:
        raise TrainingError("; ".join(problems))
    for laws in fits:
        print("", *report.about_laws(record, laws), sep="\n")
    for problem in problems:
        print(f"\nWarning: {problem}")
    if len(fits) > 1:
        print(f"\n{report.about_schedules(record, *fits)}")
    choice = None
    if budget:
        choice = findings.choose(record.space, findings.better(fits, record.losses), budget)
        path = report.write_recipe(record, choice, budget, out)
        print("", *report.about_choice(record, choice), sep="\n")
        print(f"To train it: {shlex.join(['megak3', 'train', str(path)])}", flush=True)
    report.write_fit(record, fits, choice, out / "fit.json")
    return fits, choice


def _finish(record: Record, fits: list[findings.Laws], choice: findings.Choice | None, out: Path) -> None:
    print("", *report.about_checks(record), sep="\n")
    if find_spec("matplotlib"):
        plot(record, fits, choice, out / "sweep.png")
        print(f"The plot is {out / 'sweep.png'}")
    else:
        again = shlex.join(["megak3", "sweep", "fit", str(out)])
        print(f"No plot, since matplotlib is missing: pip install 'megak3[plot]', and then {again}")
