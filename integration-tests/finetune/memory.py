"""Measure the peak memory of a step, and explain a budget that is too small."""

import contextlib
import importlib
import math
import sys
import threading
from collections.abc import Iterator

import psutil
import torch

from accelerators import allocator_of
from options import Options


class PeakMemory:
    """The allocator's peak, where the device tells it. Else resident memory, sampled every 5 ms."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.mib = 0
        self._allocator = allocator_of(device)
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> "PeakMemory":
        if self._allocator is not None:
            self._allocator.reset_peak_memory_stats(self.device)
        else:
            self._sampler.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._allocator is not None:
            self.mib = self._allocator.max_memory_allocated(self.device) >> 20
        else:
            self._done.set()
            self._sampler.join()

    def _sample(self) -> None:
        process = psutil.Process()
        while True:
            self.mib = max(self.mib, process.memory_info().rss >> 20)
            if self._done.wait(0.005):
                return


@contextlib.contextmanager
def too_little_memory(options: Options) -> Iterator[None]:
    """End the run with a plain message if it cannot fit its budget."""
    refusals = () if options.stock else importlib.import_module("leantrain_sac").BudgetError
    try:
        yield
    except refusals as error:
        leaner = "" if options.qlora else f", or use {'--qlora' if options.lora else '--lora or --qlora'}"
        needed = math.ceil(11 * error.smallest / 2**20) / 10  # with a tenth to spare, for the head's chunk
        given = options.memory_budget
        given = f"{given / 2**20:,.1f} MiB" if isinstance(given, int) else given
        sys.exit(
            f"{error}\nA --memory-budget of {given} is too small. This run needs "
            f"{needed}MiB or more. "
            f"Raise it, lower --batch-size or --max-length{leaner}."
        )
