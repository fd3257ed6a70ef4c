"""Measure allocated memory, on a CPU or a GPU. *Marks* divide a step into stretches, each with its peak."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from .._compat import allocation_events, profiler_is_on

_MARK = f"{__name__}.mark"


def measure_peak(step: Callable[[], object], device: torch.device | str | None = None) -> int:
    """Run `step` once, and return the most bytes that it held above what was allocated at its start.

    By default the device is the current GPU if the process uses one, else the CPU. On a GPU this resets
    torch's peak statistics. On a CPU it uses the profiler, and freeing older tensors earns no credit.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_initialized() and torch.cuda.memory_allocated() else "cpu"
    with MemoryMeter(torch.device(device)).running() as meter:
        step()
    return meter.peaks[0]


class MemoryMeter:
    """Measures the peak before the first mark, between each two and after the last, and each mark's level."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.peaks: list[int] = []
        self.levels: list[int] = []

    @contextmanager
    def running(self) -> Iterator["MemoryMeter"]:
        if self.device.type == "cuda":
            gc.collect()  # else garbage that is freed during the step would hide as much of its peak
            torch.cuda.reset_peak_memory_stats(self.device)
            self._start = torch.cuda.memory_allocated(self.device)
            yield self
            self.mark()
            return
        if self.device.type != "cpu":
            raise ValueError(f"Memory can be measured on a CPU, CUDA or ROCm, but not on {self.device}.")
        if profiler_is_on():
            raise RuntimeError("Measuring memory on a CPU needs the profiler. Leave the running one first.")
        with allocation_events(_MARK) as events:
            yield self
        live: dict[int, int] = {}
        level, self.peaks = 0, [0]
        for event in events:
            if event is None:
                self.peaks.append(level)
                self.levels.append(level)
                continue
            address, size = event
            level += max(size, 0) - live.pop(address, 0)
            live[address] = max(size, 0)
            self.peaks[-1] = max(self.peaks[-1], level)

    def mark(self) -> None:
        if self.device.type == "cuda":
            self.peaks.append(torch.cuda.max_memory_allocated(self.device) - self._start)
            self.levels.append(torch.cuda.memory_allocated(self.device) - self._start)
            torch.cuda.reset_peak_memory_stats(self.device)
        else:
            with torch.profiler.record_function(_MARK):
                pass
