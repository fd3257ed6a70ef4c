"""Read what a device says of its own memory, without waiting for it or changing its statistics."""

import ctypes
import functools
import sys
import time
from collections.abc import Callable

import torch

from .allocator import Allocator, Reading

_READING_SHARE = 0.003  # of the run's time


class AllocatorGauge(Allocator):
    """Reads an accelerator's allocator, which knows every tensor and nothing else."""

    is_exact, noise = True, 0

    def is_due(self) -> bool:
        return True


class HeapGauge:
    """Reads the process's heap, which holds more than tensors. It can only raise a suspicion."""

    is_exact, noise = False, 2**18

    def __init__(self) -> None:
        self._next_reading = 0.0

    def is_due(self) -> bool:
        """Tell whether enough time has passed. A reading walks through the heap's free lists."""
        return time.monotonic() >= self._next_reading

    def read(self) -> Reading:
        start, heap = time.monotonic(), _mallinfo2()()
        self._next_reading = start + 2 * (time.monotonic() - start) / _READING_SHARE  # a pass takes two
        return Reading(heap.mapped + heap.in_use, _most_resident_memory())


Gauge = AllocatorGauge | HeapGauge


def gauge_of(device: torch.device) -> Gauge:
    if device.type == "meta":
        raise ValueError(
            "limit_memory measures real steps, but the model is on the meta device. Load it first."
        )
    return HeapGauge() if device.type == "cpu" else AllocatorGauge(device)


class _Heap(ctypes.Structure):
    """This is glibc's `struct mallinfo2`."""

    _NAMES = "arena", "chunks", "fast_chunks", "maps", "mapped", "unused", "fast", "in_use", "free", "top"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _NAMES)


@functools.cache
def _mallinfo2() -> Callable[[], _Heap]:
    function = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if function is None:  # before glibc 2.33, and elsewhere
        return _Heap
    function.restype = _Heap
    return function  # type: ignore[no-any-return]


def _most_resident_memory() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
