"""Make the calls to an accelerator that offloading needs. Nothing here decides anything."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .._common.device import (
    Event,
    Stream,
    Timer,
    current_stream,
    has_streams,
    new_stream,
    on_stream,
    record_event,
)

_MEASURED_BYTES = 2**25


class Link:
    """Copies between one device and the host on a side stream, in the order of the calls.

    The *compute stream* is the one on which a block has run, and to which its memory belongs.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = new_stream(device)

    def compute_stream(self) -> Stream:
        return current_stream(self.device)

    def host_memory(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def device_memory(self, size: int, compute: Stream) -> Tensor:
        with on_stream(compute):
            return torch.empty(size, dtype=torch.uint8, device=self.device)

    def copy(self, pairs: Sequence[tuple[Tensor, Tensor]], compute: Stream) -> Event:
        """Copy each pair's second tensor to its first, after the work that is queued on `compute`."""
        self._stream.wait_stream(compute)
        with on_stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return record_event(self._stream)

    def wait(self, copy: Event, compute: Stream) -> None:
        """Make the compute stream wait for a copy. The host goes on."""
        compute.wait_event(copy)

    @functools.cached_property
    def bytes_per_second(self) -> float:
        host = self.host_memory(_MEASURED_BYTES)
        there = torch.empty_like(host, device=self.device)
        host.copy_(there, non_blocking=True)  # The first copy is slow, and keeps the device busy meanwhile.
        timer = Timer(self.device)
        host.copy_(there, non_blocking=True)
        there.copy_(host, non_blocking=True)
        timer.stop()
        return 2 * _MEASURED_BYTES / timer.seconds()


links: dict[torch.device, Link] = {}


def link_for(device: torch.device) -> Link | None:
    if device not in links and has_streams(device):
        links[device] = Link(device)
    return links.get(device)
