"""Measure allocated memory, on any device. *Marks* divide a step into stretches, each with its peak."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from .._compat import allocation_events, profiler_is_on
from .._watching.allocator import Allocator, device_in_use

_MARK = f"{__name__}.mark"


def measure_peak(step: Callable[[], object], device: torch.device | str | None = None) -> int:
    """Run `step` once, and return the most bytes that it held above what was allocated at its start.

    By default the device is an accelerator that holds tensors, else the CPU. On an accelerator this resets
    torch's peak statistics. On a CPU it uses the profiler, and freeing older tensors earns no credit.
    """
    with MemoryMeter(device_in_use() if device is None else torch.device(device)).running() as meter:
        step()
    return meter.peaks[0]


class MemoryMeter:
    """Measures the peak before the first mark, between each two and after the last, and each mark's level."""

    def __init__(self, device: torch.device) -> None:
        if device.type == "meta":
            raise ValueError("Memory cannot be measured on the meta device, which has none. Use a real one.")
        self._allocator = None if device.type == "cpu" else Allocator(device)
        self.peaks: list[int] = []
        self.levels: list[int] = []

    @contextmanager
    def running(self) -> Iterator["MemoryMeter"]:
        if self._allocator is not None:
            gc.collect()  # else garbage that is freed during the step would hide as much of its peak
            self._allocator.reset_peak()
            self._start = self._allocator.read().allocated
            yield self
            self.mark()
            return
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
        if self._allocator is not None:
            reading = self._allocator.read()
            self.peaks.append(reading.highest - self._start)
            self.levels.append(reading.allocated - self._start)
            self._allocator.reset_peak()
        else:
            with torch.profiler.record_function(_MARK):
                pass
