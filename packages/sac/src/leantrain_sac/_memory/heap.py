"""Read the size of the process's heap, which is the nearest thing on a CPU to an allocator's statistics."""

import ctypes
import functools
import sys
import time
from collections.abc import Callable

from .allocator import Reading

_SHARE_OF_TIME = 0.003


class Heap:
    """The heap holds more than tensors, so a reading can only suggest that they should be counted again."""

    is_exact = False
    noise = 2**18

    def __init__(self) -> None:
        self._next_reading = 0.0

    def padding(self) -> float:
        """On a CPU a budget counts the tensors' own bytes."""
        return 0

    def is_due(self) -> bool:
        """Tell whether a reading is affordable again. Each one walks through the heap's free lists."""
        return time.monotonic() >= self._next_reading

    def read(self) -> Reading:
        start = time.monotonic()
        heap = _mallinfo2()()
        # Readings come in pairs, one before a forward pass and one after it.
        self._next_reading = start + 2 * (time.monotonic() - start) / _SHARE_OF_TIME
        return Reading(heap.mapped + heap.in_use, _most_resident_memory())


class _MallocInfo(ctypes.Structure):
    """This is glibc's `struct mallinfo2`."""

    _NAMES = "arena", "chunks", "fast_chunks", "maps", "mapped", "unused", "fast", "in_use", "free", "top"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _NAMES)


@functools.cache
def _mallinfo2() -> Callable[[], _MallocInfo]:
    """Return glibc's function. Before glibc 2.33, and on other systems, the heap reads as empty."""
    function = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if function is None:
        return _MallocInfo
    function.restype = _MallocInfo
    return function  # type: ignore[no-any-return]


def _most_resident_memory() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
