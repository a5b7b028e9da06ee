"""The GPUs' data sheets, and what a GPU says about itself through nvidia-ml-py."""

import functools
import logging
import math
import time
from typing import NamedTuple

import pynvml
import torch

warn_once = functools.cache(logging.getLogger("megak3").warning)


class DataSheet(NamedTuple):
    """The rate alone gives MFU. The planner offers the GPUs that have the other figures too."""

    tflops: float
    """Dense bf16."""
    memory_gib: float = 0
    memory_tb_s: float = 0
    nvlink_gb_s: float = 0
    """In one direction."""
    architecture: str = "sm90"


# The first name found in the GPU's own name counts.
DATA_SHEETS = {
    "H100 PCIe": DataSheet(756),
    "H100 NVL": DataSheet(835),
    "H100": DataSheet(989, 79.1, 3.35, 450),
    "H200": DataSheet(989, 139.8, 4.8, 450),
    "H800": DataSheet(989),
    "B200": DataSheet(2250, 178.3, 8.0, 900, "sm100"),
    "A100": DataSheet(312, architecture="sm80"),
}

THROTTLES = {
    "power": pynvml.nvmlClocksThrottleReasonSwPowerCap | pynvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown,
    "heat": pynvml.nvmlClocksThrottleReasonSwThermalSlowdown
    | pynvml.nvmlClocksThrottleReasonHwThermalSlowdown,
}
GAUGES = (
    *("gpu_peak_gib", "gpu_reserved_gib", "gpu_used_gib", "gpu_watts"),
    *(f"gpu_throttled_by_{cause}" for cause in THROTTLES),
)


def rated_tflops(gpu_name: str) -> float | None:
    """The dense bf16 peak of the GPU that calls itself so, if it is known.

    >>> [rated_tflops(name) for name in ("NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "Tesla T4")]
    [989, 756, None]
    """
    return next((sheet.tflops for name, sheet in DATA_SHEETS.items() if name in gpu_name), None)


class GpuMonitor:
    def __init__(self, device: torch.device) -> None:
        self.device, properties = device, torch.cuda.get_device_properties(device)
        tflops = rated_tflops(properties.name)
        self.peak_flops = None if tflops is None else tflops * 1e12
        if self.peak_flops is None:
            warn_once(f"MFU is not reported: the peak rate of {properties.name} is not known")
        pynvml.nvmlInit()
        self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}")
        self._asked, self._driver = -math.inf, dict[str, float]()

    def read(self) -> dict[str, float]:
        """GAUGES. The first two are torch's peaks since the last reading: in tensors, and with its cache."""
        memory = torch.cuda.memory_stats_as_nested_dict(self.device)
        readings = {
            "gpu_peak_gib": memory["allocated_bytes"]["all"]["peak"] / 2**30,
            "gpu_reserved_gib": memory["reserved_bytes"]["all"]["peak"] / 2**30,
        }
        torch.cuda.reset_peak_memory_stats(self.device)
        if time.monotonic() - self._asked >= 1:  # the driver is slow to answer
            self._asked, self._driver = time.monotonic(), self._ask_driver()
        return readings | self._driver

    def _ask_driver(self) -> dict[str, float]:
        readings = {}
        try:
            readings["gpu_used_gib"] = pynvml.nvmlDeviceGetMemoryInfo(self._handle).used / 2**30
            readings["gpu_watts"] = pynvml.nvmlDeviceGetPowerUsage(self._handle) / 1000
            reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._handle)
        except pynvml.NVMLError as error:  # a gauge must never end a run
            warn_once(f"some GPU readings are left out of the metrics: {error}")
            return readings
        return readings | {
            f"gpu_throttled_by_{name}": int(bool(reasons & mask)) for name, mask in THROTTLES.items()
        }
