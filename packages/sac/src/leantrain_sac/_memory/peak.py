"""Measure the peak of allocated memory exactly, on any device."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import torch

from .._compat import allocation_events, profiler_is_on
from .allocator import Allocator, device_in_use

_MARK = f"{__name__}.mark"


class Interval(NamedTuple):
    """Holds the bytes that were allocated between two marks."""

    start: int
    peak: int
    bound: int  # This is the peak, plus an estimate of whatever the meter cannot see.


class Meter(Protocol):
    """Divides a step into intervals. They are complete once the meter has stopped."""

    intervals: list[Interval]
    is_exact: bool

    def mark(self) -> int:
        """End an interval, and return the index of the one that begins."""


def measure_peak(step: Callable[[], object], device: torch.device | str | None = None) -> int:
    """Run `step` once, and return the most bytes that it held above what was allocated at its start.

    On an accelerator this resets torch's peak statistics. On a CPU it uses the profiler, whose lines
    ``KINETO_LOG_LEVEL=6`` silences, and freeing older tensors earns no credit.

    Args:
        device: by default an accelerator that holds tensors, else the CPU.

    Raises:
        RuntimeError: on a CPU, another profiler is running.
    """
    with PeakMeter(device_in_use() if device is None else torch.device(device)).running() as meter:
        step()
    return meter.intervals[0].peak


class PeakMeter:
    """A `Meter` that sees every allocation, and counts from what is allocated when it starts."""

    is_exact = True

    def __init__(self, device: torch.device) -> None:
        if device.type == "meta":
            raise ValueError(
                "Memory cannot be measured on the meta device, which has none. Use predict_peak."
            )
        self._allocator = None if device.type == "cpu" else Allocator(device)
        self.intervals: list[Interval] = []
        self._marks = 0
        self._origin = 0
        self._start = 0

    @contextmanager
    def running(self) -> Iterator["PeakMeter"]:
        if self._allocator is not None:
            gc.collect()  # Garbage that is freed during the step would hide as much of its peak.
            self._allocator.reset_peak()
            self._origin = self._allocator.read().allocated
            yield self
            self.mark()
            return
        if profiler_is_on():
            raise RuntimeError("Measuring memory on a CPU needs the profiler. Leave the running one first.")
        with allocation_events(_MARK) as events:
            yield self
        self.intervals = list(_intervals_of([*events, None]))

    def mark(self) -> int:
        if self._allocator is not None:
            reading = self._allocator.read()
            peak = reading.highest - self._origin
            self.intervals.append(Interval(self._start, peak, peak))
            self._start = reading.allocated - self._origin
            self._allocator.reset_peak()
        else:
            with torch.profiler.record_function(_MARK):
                pass
        self._marks += 1
        return self._marks


def _intervals_of(events: list[tuple[int, int] | None]) -> Iterator[Interval]:
    sizes: dict[int, int] = {}
    start = 0
    level = 0
    peak = 0
    for event in events:
        if event is None:
            yield Interval(start, peak, peak)
            start = peak = level
        else:
            address, size = event
            level += max(size, 0) - sizes.pop(address, 0)
            sizes[address] = max(size, 0)
            peak = max(peak, level)
