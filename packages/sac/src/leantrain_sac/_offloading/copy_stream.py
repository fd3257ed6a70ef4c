"""Make the calls to an accelerator that offloading needs. Nothing here decides anything."""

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
    shares_the_hosts_memory,
)

_MOST_MEASURED_BYTES = 2**25


class CopyStream:
    """Copies between one device and the host on a side stream, in the order of the calls.

    The *compute stream* is the one on which a block has run, and to which its memory belongs.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = new_stream(device)
        self._seconds_per_byte: float | None = None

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

    def seconds_to_copy(self, size: int) -> float:
        """Predict the time of a copy in one direction. The first call measures it, on no more bytes."""
        if self._seconds_per_byte is None:
            host = self.host_memory(min(size, _MOST_MEASURED_BYTES))
            there = torch.empty_like(host, device=self.device)
            host.copy_(
                there, non_blocking=True
            )  # The first copy is slow, and keeps the device busy meanwhile.
            timer = Timer(self.device)
            host.copy_(there, non_blocking=True)
            there.copy_(host, non_blocking=True)
            timer.stop()
            self._seconds_per_byte = timer.seconds() / (2 * len(host))
        return size * self._seconds_per_byte


copy_streams: dict[torch.device, CopyStream] = {}


def copy_stream_for(device: torch.device) -> CopyStream | None:
    if device not in copy_streams and has_streams(device) and not shares_the_hosts_memory(device):
        copy_streams[device] = CopyStream(device)
    return copy_streams.get(device)
