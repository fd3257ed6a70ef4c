"""Make the calls to the GPU that offloading needs. Nothing here decides anything."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_MEASURED_BYTES = 2**25


class Link:
    """Copies between one GPU and the host on a side stream, in the order of the calls."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._stream = device, torch.cuda.Stream(device)

    def host_memory(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> Any:
        """Copy each pair's second tensor to its first, after the compute that is queued. Return an event."""
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def wait(self, event: Any) -> None:
        """Let the compute wait. The host does not."""
        torch.cuda.current_stream(self.device).wait_event(event)

    @functools.cached_property
    def bytes_per_second(self) -> float:
        host = self.host_memory(_MEASURED_BYTES)
        there = torch.empty_like(host, device=self.device)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self.copy([(host, there)])
        start.record(self._stream)
        self.copy([(host, there), (there, host)])
        end.record(self._stream)
        end.synchronize()
        return float(2 * _MEASURED_BYTES / (start.elapsed_time(end) / 1000))


links: dict[torch.device, Link] = {}


def link_for(device: torch.device) -> Link | None:
    if device.type == "cuda" and device not in links:
        links[device] = Link(device)
    return links.get(device)
