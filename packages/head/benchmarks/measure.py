"""Time steps side by side, and find their peak memory."""

import platform
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from leantrain_head._compat import peak_bytes

Step = Callable[[], object]


class Timing(NamedTuple):
    low: float  # the first quartile, in milliseconds
    median: float
    high: float

    def __str__(self) -> str:
        digits = 1 if self.median < 200 else 0
        return f"{self.median:,.{digits}f} ({self.low:,.{digits}f} to {self.high:,.{digits}f})"


def time_side_by_side(steps: dict[str, Step], rounds: int, device: torch.device) -> dict[str, Timing]:
    """Each round runs every step once, in a new order, so that drift and heat reach all alike."""
    for step in steps.values():
        step()
    shuffler, samples = random.Random(0), {name: [] for name in steps}
    for _ in range(rounds):
        for name in shuffler.sample(list(steps), len(steps)):
            samples[name].append(milliseconds(steps[name], device))
    return {
        name: Timing(*statistics.quantiles(times, n=4, method="inclusive")) for name, times in samples.items()
    }


def milliseconds(step: Step, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    step()
    synchronize()
    return 1000 * (time.perf_counter() - start)


def peak_mib(step: Step, device: torch.device) -> float:
    """Above what is live when the step starts."""
    if device.type == "cpu":
        return peak_bytes(step, device) / 2**20
    module = torch.get_device_module(device)
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    step()
    return (module.max_memory_allocated() - before) / 2**20


def hardware(device: torch.device) -> str:
    if device.type != "cpu":
        return f"{torch.get_device_module(device).get_device_name()}, torch {torch.__version__}"
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def print_table(*rows: tuple[object, ...]) -> None:
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)
