"""Time calls on a device."""

import statistics
import time
import warnings
from collections.abc import Callable, Sequence

import torch

from .._common.device import Timer, is_accelerator
from .._settings import GemmWarning, settings

_Call = Callable[[], object]
clock = time.perf_counter


class Stopwatch:
    """Times calls on a device. A `flush` runs before each call, and its own cost is subtracted."""

    def __init__(self, device: torch.device, flush: _Call | None = None) -> None:
        self._device = device
        self._flush = flush
        self._flush_seconds = 0.0
        # A GPU's queue hides the launch of all but the first call, as it does in training.
        self.calls_per_sample = 3 if is_accelerator(device) else 1
        if flush is not None:
            idle = [lambda: None] * self.calls_per_sample
            self._flush_seconds = statistics.median(self.seconds_per_call(idle) for _ in range(9))

    def seconds_per_call(self, calls: Sequence[_Call]) -> float:
        stop = _start(self._device)
        for call in calls:
            if self._flush is not None:
                self._flush()
            call()
        return max(stop() / len(calls) - self._flush_seconds, 0)


def stopwatch_for(device: torch.device) -> Stopwatch:
    if device.type == "cuda" and torch.version.hip and settings.flush_icache:
        try:
            from .._candidates.triton_gemm import instruction_cache_flush

            return Stopwatch(device, instruction_cache_flush(device))
        except Exception as error:  # Triton or its C compiler may be missing.
            warnings.warn(f"The instruction cache is not flushed: {error}", GemmWarning, stacklevel=2)
    return Stopwatch(device)


def _start(device: torch.device) -> Callable[[], float]:
    """Return what stops the clock, and reads it."""
    if not is_accelerator(device):
        start = clock()
        return lambda: clock() - start
    timer = Timer(device)

    def stop() -> float:
        timer.stop()
        return timer.seconds()

    return stop
