"""The GPUs and the network that a plan assumes."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from importlib import resources
from pathlib import Path

from megak3.engine.hardware import DATA_SHEETS
from megak3.errors import ConfigError

VERSION = 1
GIB = 2**30
FLOPS = (
    "matmul",
    "experts",
    "fp8",
    "block_fp8",
    "attention",
    "attention_backward",
    "long_attention_backward",
    "gathered",
    "gathered_backward",
    "index",
    "kda",
    "kda_backward",
    "newton_schulz",
)
WORK = (*FLOPS, "bytes", "launches")
"""What a kernel's time is made of: its FLOPs, the bytes that it reads and writes, and its launch."""
SIBLINGS = {"fp8": "experts", "block_fp8": "fp8", "long_attention_backward": "attention_backward"}
SIBLINGS |= {"gathered": "attention", "gathered_backward": "attention_backward", "index": "attention"}
"""A file that lacks one of these rates gets it from the other, in the H100's proportion."""

PLANNABLE = {name.lower(): sheet for name, sheet in DATA_SHEETS.items() if sheet.memory_gib}
LINK_EFFICIENCY = 0.8  # of a link's nominal rate, as collectives reach it
SM_COST = 0.01  # of the computation's speed, for each multiprocessor that a transfer holds


@dataclass(frozen=True)
class Gpu:
    name: str
    source: str
    """Where the rates come from."""
    memory_gib: float
    peak_tflops: float
    nvlink_gb_s: float
    rates: Mapping[str, float]
    """Per second: each kind of WORK, and `host_launches`, the rate at which Python issues kernels."""
    architecture: str = "sm90"
    """Its compute capability, which decides the kernels that a plan counts."""

    def seconds(self, work: Mapping[str, float]) -> float:
        return sum(amount / self.rates[kind] for kind, amount in work.items())

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"version": VERSION} | asdict(self), indent=1) + "\n")


def load_gpu(name: str) -> Gpu:
    """A name in PLANNABLE, or a file from `megak3 calibrate`. Only the H100's rates were measured."""
    if name.lower() not in PLANNABLE:
        return _read(Path(name))
    h100 = _parse(resources.files("megak3.planner").joinpath("h100.json").read_bytes())
    if name.lower() == "h100":
        return h100
    (peak, memory, bandwidth, nvlink, architecture), known = PLANNABLE[name.lower()], PLANNABLE["h100"]
    scales = dict.fromkeys(FLOPS, peak / known.tflops) | {"bytes": bandwidth / known.memory_tb_s}
    rates = {kind: rate * scales.get(kind, 1) for kind, rate in h100.rates.items()}
    source = "the H100's rates, scaled by the data sheets"
    return Gpu(name.upper(), source, memory, peak, nvlink, rates, architecture)


def _read(path: Path) -> Gpu:
    try:
        return _parse(path.read_bytes(), load_gpu("h100").rates)
    except OSError as error:
        known = ", ".join(PLANNABLE)
        raise ConfigError(f"--gpu {path} is not one of {known}, nor a file: {error.strerror}") from error
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{path} is not a file like those from `megak3 calibrate`: {error}") from error


def _parse(text: bytes, h100: Mapping[str, float] | None = None) -> Gpu:
    fields = json.loads(text)
    if not isinstance(fields, dict) or fields.pop("version", None) != VERSION:
        raise ValueError(f'it must have "version": {VERSION}')
    gpu = Gpu(**fields)
    rates = dict(gpu.rates)
    for kind, sibling in SIBLINGS.items():
        if h100 and kind not in rates and isinstance(rates.get(sibling), int | float):
            rates[kind] = rates[sibling] * h100[kind] / h100[sibling]
    numbers = vars(gpu) | rates
    for name in ("memory_gib", "peak_tflops", "nvlink_gb_s", *WORK, "host_launches"):
        if not isinstance(numbers.get(name), int | float) or not 0 < numbers[name] < math.inf:
            raise ValueError(f"{name} must be a positive number, not {numbers.get(name)!r}")
    if not re.fullmatch(r"sm\d+", str(gpu.architecture)):
        raise ValueError(f"architecture must be like sm80 or sm100, not {gpu.architecture!r}")
    return replace(gpu, rates=rates)


@dataclass(frozen=True)
class Network:
    node_gpus: int = 8
    """GPUs in one NVLink domain. Consecutive ranks share one."""
    gbit_s: float = 400.0
    """Between nodes, for each GPU and in each direction."""
    latency_us: float = 20.0
    """Of each collective or message."""
    host_gb_s: float = 40.0
    """Between a GPU and host memory, in each direction."""
    host_gib: float = 200.0
    """Host memory that each GPU may offload to."""
    transfer_sms: int = 20
    """Multiprocessors that a transfer holds, and the computation beside it lacks."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 < value < math.inf:
                raise ConfigError(f"network.{name}={value} must be a positive number")


@dataclass(frozen=True)
class Cluster:
    gpu: Gpu
    network: Network = Network()
    headroom: float = 0.1
    """The fraction of a GPU's memory left for the CUDA context, NCCL and fragmentation."""

    def __post_init__(self) -> None:
        if not 0 <= self.headroom < 1:
            raise ConfigError(f"headroom={self.headroom} must be from 0 to below 1")

    @property
    def usable_bytes(self) -> float:
        return self.gpu.memory_gib * GIB * (1 - self.headroom)

    @property
    def interference(self) -> float:
        """The seconds that a transfer adds to the computation, for each second in which it runs beside it."""
        return min(1.0, SM_COST * self.network.transfer_sms)

    def spans_nodes(self, ranks: Sequence[int]) -> bool:
        return len({rank // self.network.node_gpus for rank in ranks}) > 1

    def transfer_seconds(self, sent: float, ranks: Sequence[int], *, ring: bool) -> float:
        """For each of `ranks` to send so many bytes: round a ring, or in equal parts to all the others."""
        if len(ranks) == 1:
            return 0.0
        nvlink = self.gpu.nvlink_gb_s * 1e9 * LINK_EFFICIENCY
        between = self.network.gbit_s / 8 * 1e9 * LINK_EFFICIENCY
        together = min(Counter(rank // self.network.node_gpus for rank in ranks).values())
        if ring:  # one hop in `together` leaves the node, and rings share out the node's network cards
            leaving = 0 if together == len(ranks) else 1 / together
        else:
            leaving = (len(ranks) - together) / (len(ranks) - 1)
        return self.network.latency_us / 1e6 + sent * max(leaving / between, (1 - leaving) / nvlink)
