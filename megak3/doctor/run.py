"""The checks in order: those of a rank by itself come first, since they can explain the later ones."""

import shlex
import time
from pathlib import Path

from megak3.doctor import device, host, kernels, network, training
from megak3.doctor.findings import Findings
from megak3.engine.launch import join_job
from megak3.engine.recipe import Recipe
from megak3.engine.stopwatch import device_name
from megak3.engine.watchdog import watched
from megak3.model import K3Config
from megak3.planner.measured import Measured

NETWORK_FILE = "network.json"
OFFLOAD_SHARE = 0.8  # of a rank's host memory; data, checkpoints in flight and the system need the rest


def examine(recipe: Recipe, out: Path, shapes: K3Config, timeout: float) -> bool:
    """Whether no fault was found. Every rank calls this. Kernels are tried at the widths of `shapes`."""
    start = time.perf_counter()
    with (
        watched(out, timeout) as meter,
        join_job(recipe.layout, recipe.device, timeout=timeout, meter=meter) as mesh,
    ):
        findings, size = Findings(mesh), mesh.world.size
        hosts = len(set(findings.hosts.values()))
        findings.say(f"{size} {mesh.device.type} rank(s) on {hosts} host(s), in nodes of {mesh.node_size}")
        with findings.of("software"):
            host.check_software(findings, recipe)
        with findings.of("limits"):
            host_gib = host.check_limits(findings, recipe)
        with findings.of("folder"):
            writable = host.check_folder(findings, out, recipe)
        with findings.of("data"):
            host.check_data(findings, recipe)
        with findings.of("device"):
            host_gb_s = device.check_devices(findings)
        with findings.of("kernels"):
            kernels.check_kernels(findings, shapes, recipe.fp8_scaling if recipe.fp8 else None)
        with findings.of("axes"):
            axes = network.check_axes(findings, recipe)
        with findings.of("links"):
            links = network.check_links(findings)
        with findings.of("training"):
            training.check_training(findings, recipe)

        source = f"{size} {device_name(mesh.device)} rank(s) on {hosts} host(s)"
        measured = Measured(source, mesh.node_size, OFFLOAD_SHARE * host_gib, host_gb_s, axes, **links)
        if writable:
            with findings.of("folder"):
                findings.attempt(lambda: measured.save(out / NETWORK_FILE) if mesh.rank == 0 else None)
            findings.say(f"\nFor `megak3 plan`: --network-file {shlex.quote(str(out / NETWORK_FILE))}")
        faults, warnings = findings.counts["FAULT"], findings.counts["warning"]
        suspects = f" Look at {findings.names(findings.suspects)}." if findings.suspects else ""
        seconds = time.perf_counter() - start
        findings.say(f"{faults or 'No'} fault(s) and {warnings} warning(s), in {seconds:.0f} s.{suspects}")
        findings.gather(None)  # the launcher ends rank 0 when another leaves with a fault
    return not faults
