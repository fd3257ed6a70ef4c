"""A link for the CPU whose copies are as late as a side stream's may be, and whose host is not measured."""

import ctypes

import numpy as np
import torch

from leantrain_sac._offloading import courier, link


class LazyLink:
    """A copy runs only once somebody waits for it, so a missing wait gives wrong numbers."""

    device, bytes_per_second = torch.device("cpu"), 1e12

    def __init__(self):
        self.log, self.slabs, self._queue, self._done = [], 0, [], 0

    def host_memory(self, size):
        self.slabs += 1
        return np.full(size, 255, np.uint8)

    def copy(self, pairs):
        is_out = isinstance(pairs[0][0], np.ndarray)
        self.log.append(("out" if is_out else "in", len(self._queue)))
        # By address, since a stream keeps no tensor alive.
        self._queue.append([(address(target), address(source), source.nbytes) for target, source in pairs])
        return len(self._queue) - 1

    def wait(self, event):
        self.log.append(("wait", event))
        for copies in self._queue[self._done : event + 1]:
            for target, source, size in copies:
                ctypes.memmove(target, source, size)
        self._done = max(self._done, event + 1)


def address(memory):
    return memory.ctypes.data if isinstance(memory, np.ndarray) else memory.data_ptr()


def install(monkeypatch, slab_bytes=2**12):
    lazy = LazyLink()
    monkeypatch.setitem(link.links, lazy.device, lazy)
    monkeypatch.setattr(courier, "couriers", {})
    monkeypatch.setattr(courier, "SLAB_BYTES", slab_bytes)
    monkeypatch.setattr(courier, "FEWEST_BYTES", 2**10)
    return lazy
