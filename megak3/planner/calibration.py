"""Measures a GPU's kernel rates: time real steps, trace the same steps, and fit the one to the other."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from megak3.data import DataConfig
from megak3.engine.hardware import rated_tflops
from megak3.engine.recipe import Recipe
from megak3.engine.stopwatch import own_seconds
from megak3.engine.trainer import Trainer
from megak3.errors import ConfigError
from megak3.kernels.backend import chip
from megak3.model import K3_3B, K3_SLICE
from megak3.parallel import Layout
from megak3.planner.hardware import GIB, WORK, Cluster, Gpu, load_gpu
from megak3.planner.rehearsal import give_survey, rehearse
from megak3.planner.standin import alone
from megak3.planner.trace import Tracer

logger = logging.getLogger("megak3")

RANKS = 8  # the runs rehearse one data-parallel rank of these, which keeps their optimizer state small
NOISE = 2e-3  # seconds. Spans shorter than this say little, and count for less.
PULL = 0.03  # towards the starting rates, for those that the runs hardly tell apart

Measurement = tuple[Mapping[str, float], float]  # work, and the seconds that it took


def calibration_runs() -> list[Recipe]:
    """FP8, then two widths with short and long sequences. In the last, only Python's time counts."""
    wide, narrow = replace(K3_SLICE, num_layers=2, num_dense_layers=1), replace(K3_3B, num_layers=4)
    runs = [
        (wide, 2048, 3, 1),
        (wide, 12288, 1, 1),
        (narrow, 4096, 6, 1),
        (narrow, 24576, 1, 4),
        (narrow, 65536, 1, 1),
        (narrow, 128, 1, 1),
    ]
    recipes = [
        Recipe(
            model,
            DataConfig(seq_len=length, global_batch=4 * rows * RANKS, micro_batch=rows),
            layout=Layout(ep=ep),
        )
        for model, length, rows, ep in runs
    ]
    return [replace(recipes[0], fp8=True), *recipes]


def calibrate(peak_tflops: float | None = None, nvlink_gb_s: float = 450.0) -> Gpu:
    if not torch.cuda.is_available():
        raise ConfigError(
            "calibrating needs a CUDA GPU, and torch finds none; `plan --gpu h100` needs no GPU"
        )
    properties, start = torch.cuda.get_device_properties(0), load_gpu("h100")
    start = replace(start, architecture=chip(torch.device("cuda", 0)).architecture)
    peak = peak_tflops or rated_tflops(properties.name)
    if peak is None:
        raise ConfigError(f"the peak bf16 rate of {properties.name} is not known; give it with --peak-tflops")

    *runs, tiny = calibration_runs()
    samples: list[Measurement] = []
    for index, recipe in enumerate(runs):
        logger.info("Run %d of %d", index + 1, len(runs) + 1)
        seconds = own_seconds(rehearse(recipe, RANKS, 0, warm_ups=3).spans)
        samples += [
            (work, seconds[span]) for span, work in dry_run(recipe, RANKS, 0, Cluster(start)).work.items()
        ]
    launches = dry_run(tiny, RANKS, 0, Cluster(start)).launches
    rates = fit(samples, start.rates) | {"host_launches": launches / rehearse(tiny, RANKS, 0).compute_seconds}
    rates["block_fp8"] = rates["fp8"] * start.rates["block_fp8"] / start.rates["fp8"]  # no run has it

    source = f"`megak3 calibrate` on {properties.name}, torch {torch.__version__}"
    rates = {kind: float(f"{rate:.4g}") for kind, rate in rates.items()}
    memory = round(properties.total_memory / GIB, 1)
    gpu = Gpu(properties.name, source, memory, peak, nvlink_gb_s, rates, start.architecture)
    error = sum(abs(gpu.seconds(work) - seconds) for work, seconds in samples) / sum(s for _, s in samples)
    logger.info("The rates explain these runs' spans to within %.1f%%", 100 * error)
    return gpu


def dry_run(recipe: Recipe, world_size: int, rank: int, cluster: Cluster) -> Tracer:
    """Trace a whole step of one rank. This is too slow to search with, but takes no short cuts."""
    tracer, recipe = Tracer(cluster), alone(recipe)
    trainer = Trainer(recipe, tracer.mesh(recipe.layout, world_size, rank))
    give_survey(trainer)
    with tracer.tracing():
        trainer.step(1)
    return tracer


def fit(samples: Sequence[Measurement], start: Mapping[str, float]) -> dict[str, float]:
    """Least squares on relative errors, for the factor by which each starting rate is off."""
    seconds = np.array([seconds for _, seconds in samples])
    parts = np.array([[work.get(kind, 0) / start[kind] for kind in WORK] for work, _ in samples])
    overall = seconds.sum() / parts.sum()
    weights = 1 / (seconds + NOISE)
    matrix = np.vstack([overall * parts * weights[:, None], PULL * np.eye(len(WORK))])
    factors = np.linalg.lstsq(matrix, np.r_[seconds * weights, np.full(len(WORK), PULL)], rcond=None)[0]
    return {
        kind: start[kind] / (overall * max(f, 0.1)) for kind, f in zip(WORK, factors.tolist(), strict=True)
    }
