"""`megak3 plan`, `megak3 rehearse` and `megak3 calibrate`."""

import gc
import json
import logging
import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from megak3.cli.plan_rl import show_phases, without_rollouts
from megak3.cli.recipe_flags import flags_between, parse
from megak3.cli.tables import print_table
from megak3.engine.graphs import without_refused_graphs
from megak3.engine.initial import with_initial_weights
from megak3.engine.layouts import check_layout
from megak3.engine.policy import MemoryConfig
from megak3.engine.recipe import Recipe
from megak3.engine.stopwatch import communication, own_seconds
from megak3.engine.watchdog import check_timeout
from megak3.errors import ConfigError
from megak3.layers.config import require, require_positive
from megak3.parallel import Layout
from megak3.planner import calibration, rehearsal
from megak3.planner.cache import cache_room
from megak3.planner.hardware import GIB, Cluster, Network, load_gpu
from megak3.planner.images import ImageLoad
from megak3.planner.measured import load_measured
from megak3.planner.predict import Planner, Prediction
from megak3.planner.profile import layout_name, write_trace
from megak3.planner.rl import RlLoad
from megak3.planner.search import Found, search
from megak3.planner.standin import micro_batches
from megak3.planner.units import skeleton
from megak3.recipes import load_recipe

logger = logging.getLogger("megak3")

VERSION = 1
TOLERANCE = 0.05  # of the experts' balance, in a search across nodes
MOST_GPUS = 1 << 20  # the search and the meshes walk through every rank


@dataclass(frozen=True)
class PlanOptions:
    """Predict memory and speed with no GPU, for the recipe's own layout and for the best others."""

    gpus: int
    gpu: str = "h100"
    """h100, h200, b200, or a file from `megak3 calibrate`."""
    network: Network = field(default_factory=Network)
    headroom: float = 0.1
    """The fraction of GPU memory left: half for the CUDA context and fragmentation, and half for NCCL."""
    top: int = 5
    """How many layouts to find. With 0, only the recipe's own is predicted."""
    allow_fp8: bool = False
    """Also try storing activations in FP8, which rounds the gradients."""
    json: bool = False
    """Print JSON in place of the tables."""
    images: ImageLoad = field(default_factory=ImageLoad)
    network_file: Path | None = None
    """The network that `megak3 doctor` measured. Any --network flags take precedence."""
    out: Path | None = None
    """As for `train`. It only goes into the printed flags: a plan writes nothing."""
    timeout: float | None = None
    """As for `train`. It too only goes into the printed flags."""

    def __post_init__(self) -> None:
        require_positive(self, "", may_be_zero=("top",))
        require(self, "", "gpus", self.gpus <= MOST_GPUS, f"at most {MOST_GPUS:,}")
        check_timeout(self.timeout or 0)

    @property
    def for_train(self) -> list[str]:
        given = {"--out": self.out, "--timeout": self.timeout}
        return [word for flag, value in given.items() if value is not None for word in (flag, str(value))]


def plan(argv: Sequence[str]) -> None:
    recipe, options = parse("plan", PlanOptions, argv)
    cluster = Cluster(load_gpu(options.gpu), options.network, options.headroom)
    cluster, source = _as_measured(cluster, options.network_file, argv)
    given, recipe, default = recipe, with_initial_weights(recipe)[0], load_recipe(argv[0])
    _check_nodes(recipe.layout, options.gpus, cluster.network)
    if recipe.fp8_scaling == "block" and cluster.gpu.architecture != "sm90":  # meta tensors do not say it
        logger.warning(
            "Block-scaled FP8 needs a Hopper GPU. On the %s, plain torch rounds the operands, which is "
            "slower than no FP8; leave out --fp8 and --fp8-scaling",
            cluster.gpu.name,
        )
    recipe, load = without_rollouts(recipe)
    if load and not any(re.match(r"--images\.", word) for word in argv):
        options = replace(options, images=ImageLoad(share=0))
    planner = Planner(recipe, options.gpus, cluster, options.images, load)
    gc.freeze()  # or the collector would walk all of torch again and again, for a tenth of the time
    refusal = planner.refusal(recipe.layout)
    if refusal and (not options.top or recipe.layout != default.layout):
        check_layout(recipe, options.gpus)
    own = None if refusal else planner.predict(recipe.layout, recipe.memory)
    planned, found = planner.recipe, Found([], 0)
    if options.top:
        if (tolerant := _with_tolerance(recipe, options.gpus, cluster, argv)) != recipe:
            planner = Planner(tolerant, options.gpus, cluster, options.images, load)
        found = search(planner, options.top, allow_fp8=options.allow_fp8)
    if not (own or found.arrangements):
        raise ConfigError(f"no layout suits {options.gpus} GPUs. Under the recipe's own, {refusal}")

    def entry(prediction: Prediction) -> dict[str, Any]:
        layout = prediction.layout
        if layout.ep > 1 and cluster.network.node_gpus != Network.node_gpus:  # the launcher's may differ
            layout = _in_nodes(layout, cluster.network)
        chosen = replace(recipe, layout=layout, memory=prediction.memory)
        chosen = without_refused_graphs(chosen, options.gpus, gpu=True)
        chosen = replace(chosen, model=given.model) if recipe.init_from else chosen
        flags = shlex.join([*options.for_train, *flags_between(default, chosen)])
        room = None if load else cache_room(planner.setting(prediction.layout, prediction.memory))
        more = {"cache": room and asdict(room), "flags": flags, "own": prediction is own}
        more |= {"rl": asdict(prediction.rl)} if prediction.rl else {}
        return _entry(prediction, planned, options.gpus) | more

    unique = {(p.layout, p.memory): p for p in [*found.predictions, *([own] if own else [])]}
    text_model = replace(recipe.model, mtp=False, draft=False, vision=None)
    size = skeleton(Recipe(text_model, block=recipe.block)).size
    result = {
        "version": VERSION,
        "recipe": argv[0],
        "parameters": {"total": size.parameters, "active": size.active},
        "gpus": options.gpus,
        "assumptions": asdict(cluster),
        "network_measured_on": source,
        "images": asdict(options.images) if recipe.model.vision else None,
        "arrangements_searched": found.arrangements,
        "own_layout_refused": refusal,
        "layouts": [entry(p) for p in sorted(unique.values(), key=Prediction.merit)],
    }
    print(json.dumps(result, indent=1, default=str)) if options.json else _show(
        result, planned, cluster, load
    )


def _in_nodes(layout: Layout, network: Network) -> Layout:
    return replace(layout, node_size=layout.node_size or network.node_gpus)


def _check_nodes(layout: Layout, gpus: int, network: Network) -> None:
    """Collectives stand in for symmetric memory, so nothing else would meet `train`'s refusal."""
    routed, priced = layout.node_size or network.node_gpus, network.node_gpus
    if layout.dispatch == "symmetric" and routed < gpus and routed % layout.ep:
        raise ConfigError(
            f"layout.dispatch=symmetric needs each expert group inside one NVLink domain, but groups of "
            f"layout.ep={layout.ep} ranks span nodes of {routed}; use balanced, or an ep that divides "
            f"{routed}. If NVLink joins several nodes, give its number of ranks as --network.node-gpus"
        )
    if min(routed, gpus) != min(priced, gpus):
        logger.warning(
            "layout.node_size=%d only routes the tokens. The links are those of NVLink domains of %d GPUs, "
            "which --network.node-gpus sets",
            routed,
            priced,
        )


def _with_tolerance(recipe: Recipe, gpus: int, cluster: Cluster, argv: Sequence[str]) -> Recipe:
    """Exact balance would move an expert to every rank in every layer, across the network."""
    layout = recipe.layout
    chosen = layout.balance_tolerance or any(re.match("--layout.balance.tolerance", word) for word in argv)
    if chosen or layout.dispatch != "balanced" or gpus <= cluster.network.node_gpus:
        return recipe
    return replace(recipe, layout=replace(layout, balance_tolerance=TOLERANCE))


def _as_measured(cluster: Cluster, path: Path | None, argv: Sequence[str]) -> tuple[Cluster, str | None]:
    """The cluster with the file's network, and where that was measured."""
    if path is None:
        return cluster, None
    flags = (re.match(r"--network\.([\w-]+)", word) for word in argv)
    measured = load_measured(path)
    if " CPU rank" in str(measured.source):
        logger.warning(
            "%s was measured on CPU ranks, whose links say nothing of NVLink or NCCL. Run `megak3 doctor` on "
            "the GPUs, or leave out --network-file",
            path,
        )
    return measured.applied_to(
        cluster, {flag[1].replace("-", "_") for flag in flags if flag}
    ), measured.source


def _entry(prediction: Prediction, recipe: Recipe, gpus: int) -> dict[str, Any]:
    footprint, timing, layout = prediction.footprint, prediction.timing, prediction.layout
    stages = [
        {kind: round(sizes[rank]) for kind, sizes in footprint.kinds.items()}
        | {"peak": round(footprint.peak[rank]), "nccl": round(footprint.nccl)}
        | {"host": round(footprint.host[rank])}
        for rank in range(layout.pp)
    ]
    entry = {
        "name": layout_name(layout, gpus),
        "layout": asdict(layout) | {"dp": layout.dp(gpus)},
        "memory": asdict(prediction.memory),
        "micro_batches": micro_batches(recipe.data, layout, gpus),
        "fits": prediction.problem is None,
        "reason": prediction.problem,
        "peak_bytes": round(footprint.peak.max()),
        "stage_bytes": stages,
    }
    return entry | (asdict(timing) if timing else {})


def _show(result: dict[str, Any], recipe: Recipe, cluster: Cluster, load: RlLoad | None) -> None:
    size, data, network, entries = result["parameters"], recipe.data, cluster.network, result["layouts"]
    print(
        f"{result['recipe']}: {size['total']:,} parameters ({size['active']:,} active), "
        f"{data.global_batch:,} sequences of {data.seq_len:,} tokens in a step.\n"
        f"Predictions for {result['gpus']:,} × {cluster.gpu.name} with "
        f"{cluster.usable_bytes / GIB:.1f} GiB usable, "
        f"{network.node_gpus} in a node, {network.gbit_s:.4g} Gbit/s each between nodes.\n"
        f"Kernel rates: {cluster.gpu.source}.\n"
        + (f"Network: measured on {source}.\n" if (source := result["network_measured_on"]) else "")
    )
    if result["images"]:
        print(_images(ImageLoad(**result["images"])))
    if fitting := [entry for entry in entries if entry["fits"]]:
        columns = (
            "#",
            "Layout",
            "Memory policy",
            "Peak GiB",
            "Step s",
            "Tokens/s",
            "MFU",
            "Bubble",
            "Waiting",
        )
        print_table(columns, [_cells(place, entry) for place, entry in enumerate(fitting, 1)])
    for entry in (entry for entry in entries if not entry["fits"]):
        print(f"Does not fit: {_name(entry)}, memory policy {_policy(entry)}\n  {entry['reason']}\n")
    if result["own_layout_refused"]:
        print(f"The recipe's own layout cannot run: {result['own_layout_refused']}\n")
    if result["arrangements_searched"] and not fitting:
        print(
            f"None of {result['arrangements_searched']} arrangements fits. Try more GPUs, or larger ones.\n"
        )

    shown = next((entry for entry in entries if entry["own"] and recipe.layout != Layout()), entries[0])
    print(f"GiB on each pipeline rank under {shown['name']}:")
    stages = [
        [str(rank), *(f"{n / GIB:,.2f}" for n in s.values())] for rank, s in enumerate(shown["stage_bytes"])
    ]
    print_table(("rank", *shown["stage_bytes"][0]), stages)
    if load:
        show_phases(shown["rl"], load, data.seq_len)
    if (cache := shown["cache"]) and cache["tokens"]:
        print(
            f"For generation, each copy of the model has room for {cache['tokens']:,} tokens of cache, or "
            f"{cache['tokens_in_training']:,} beside the training state. A sequence's state takes the room "
            f"of {cache['state_tokens']:,}."
        )
    if shown["fits"]:
        sent = ", ".join(
            f"{axis} {count / 1e9:,.3g}" if count < 1e12 else f"{axis} {count / 1e9:,.0f}"
            for axis, count in shown["traffic"].items()
            if count
        )
        print(f"GB that rank {shown['rank']} sends in a step: {sent or 'none'}")
        if (tower := shown["vision"]) and tower["images"]:
            print(
                f"The vision tower takes {tower['seconds']:.3f} s on the average GPU, and adds "
                f"{tower['exposed_seconds']:.3f} s to the step: {tower['hidden']:.0%} is hidden in bubbles."
            )
        print(f"To train with it: {_command(result, shown)}")
    if entries[0]["fits"] and entries[0] is not shown:
        print(f"To train with the fastest: {_command(result, entries[0])}")


def _command(result: dict[str, Any], entry: dict[str, Any]) -> str:
    return f"megak3 train {shlex.quote(result['recipe'])} {entry['flags']}".rstrip()


def _images(images: ImageLoad) -> str:
    return (
        f"The data is not read. This assumes that {100 * images.share:g}% of the tokens are visual, "
        f"in images of {images.grid.patches:,} patches (--images.share, --images.patches).\n"
    )


def _name(entry: dict[str, Any]) -> str:
    return entry["name"] + " (the recipe's)" * entry["own"]


def _policy(entry: dict[str, Any]) -> str:
    memory = entry["memory"]
    words = [f"{name}={','.join(memory[name])}" for name in ("recompute", "fp8", "offload") if memory[name]]
    switches = "offload_grads", "offload_optimizer", "offload_to_stages", "offload_for_generation"
    words += [name for name in switches if memory[name]]
    words += [f"offload_window={memory['offload_window']}"] * (
        memory["offload_window"] != MemoryConfig.offload_window
    )
    words += [f"no-{name}" for name in ("rebuild", "offload_teachers") if not memory[name]]
    return " ".join(words).replace("_", "-") or "default"


def _cells(place: int, entry: dict[str, Any]) -> list[str]:
    return [
        *(str(place), _name(entry), _policy(entry), f"{entry['peak_bytes'] / GIB:.2f}"),
        *(f"{entry['step_seconds']:.2f}", f"{entry['tokens_per_s']:,.0f}"),
        *(f"{entry[name]:.1%}" for name in ("mfu", "bubble", "waiting")),
    ]


@dataclass(frozen=True)
class RehearseOptions:
    """Run one rank of a large job here, with stand-ins for the others, and compare with the plan."""

    gpus: int
    """In the whole job."""
    rank: int = 0
    micro_batches: int | None = None
    """In the measured step. Default: as few as bring this rank to its peak memory."""
    gpu: str = "h100"
    """What the plan assumes: h100, h200, b200, or a file from `megak3 calibrate`."""
    wire: bool = False
    """Give transfers the network's time, on their own streams, holding multiprocessors as NCCL does."""
    network: Network = field(default_factory=Network)
    trace: Path | None = None
    """Write the step's spans and transfers to this file, for Perfetto."""
    images: ImageLoad = field(default_factory=ImageLoad)
    network_file: Path | None = None
    """The network that `megak3 doctor` measured. Any --network flags take precedence."""

    def __post_init__(self) -> None:
        require_positive(self, "", may_be_zero=("rank",))
        require(self, "", "gpus", self.gpus <= MOST_GPUS, f"at most {MOST_GPUS:,}")
        if self.trace and (self.trace.is_dir() or not self.trace.parent.is_dir()):
            raise ConfigError(f"--trace {self.trace} must name a file in a directory that exists")


def rehearse(argv: Sequence[str]) -> None:
    recipe, options = parse("rehearse", RehearseOptions, argv)
    cluster, _ = _as_measured(Cluster(load_gpu(options.gpu), options.network), options.network_file, argv)
    gpus, rank = options.gpus, options.rank
    recipe = without_rollouts(with_initial_weights(recipe)[0])[0]
    recipe = rehearsal.shortened(recipe, gpus, rank, options.micro_batches)
    _check_nodes(recipe.layout, gpus, cluster.network)
    peak, seconds = Planner(recipe, gpus, cluster, options.images).of_rank(rank, wire=options.wire)
    count = micro_batches(recipe.data, recipe.layout, gpus)
    print(
        f"Rank {rank} of {layout_name(recipe.layout, gpus)}: one step of {count} micro-batch(es)\n",
        flush=True,
    )
    if recipe.model.vision:
        print(_images(options.images), flush=True)
    recipe = replace(recipe, layout=_in_nodes(recipe.layout, cluster.network))  # as in the prediction
    measured = rehearsal.rehearse(
        recipe, gpus, rank, wire=cluster if options.wire else None, images=options.images
    )
    if options.trace:
        write_trace(options.trace, [measured.spans], [measured.transfers])
    parts = sorted(own_seconds(measured.spans).items())
    print_table(("Part", "Seconds"), [(" ".join(part), f"{s:.3f}") for part, s in parts if part[0] != "wait"])
    if options.wire:
        axes = communication(measured.spans, measured.transfers)
        cells = [(axis, *(f"{s:.3f}" for s in each.values())) for axis, each in axes.items() if axis != "pp"]
        print_table(("Axis", "Exposed s", "Hidden s"), cells)
    name, taken = ("Busy", measured.busy_seconds) if options.wire else ("Compute", measured.compute_seconds)
    rows = [
        ("Peak GiB", f"{measured.peak_bytes / GIB:.2f}", f"{peak / GIB:.2f}"),
        (f"{name} seconds", f"{taken:.3f}", f"{seconds:.3f}"),
    ]
    print_table(("", f"Measured on {measured.device}", f"Predicted for {cluster.gpu.name}"), rows)


def calibrate(out: Path, /, peak_tflops: float | None = None, nvlink_gb_s: float = 450.0) -> None:
    """Measure this GPU's kernel rates, for `plan --gpu OUT`. It needs about 32 GiB of GPU memory.

    Args:
        out: The JSON file to write.
        peak_tflops: The dense bf16 rate on the data sheet, for MFU. Common GPUs are known.
        nvlink_gb_s: Between the GPUs of a node, in each direction. It is recorded, not measured.
    """
    if out.is_dir() or not out.parent.is_dir():
        raise ConfigError(f"{out} must name a file in a directory that exists")
    if not all(0 < rate < math.inf for rate in (nvlink_gb_s, peak_tflops) if rate is not None):
        raise ConfigError("--peak-tflops and --nvlink-gb-s must be positive and finite")
    calibration.calibrate(peak_tflops, nvlink_gb_s).save(out)
    print(f"Wrote {out}; use it with `megak3 plan RECIPE --gpu {shlex.quote(str(out))}`")
