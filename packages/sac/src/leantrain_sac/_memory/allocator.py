"""Read the statistics of an accelerator's allocator, or say what the device lacks."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._common.device import (
    available_accelerator,
    devices_of,
    has_generic_api,
    module_of,
    shares_the_hosts_memory,
    with_index,
)
from .._compat import generic_allocator_statistics
from .._offloading.host import host_memory


class Reading(NamedTuple):
    """Holds bytes, and a count."""

    allocated: int
    highest: int
    refusals: int = 0  # This counts how often the device has run out.


class Capacity(NamedTuple):
    """Holds bytes."""

    room: int  # The allocator could hold so much at present.
    total: int
    unmapped: int = 0  # It counts these as its own, though they take no memory.


class Allocator:
    """Stands for the caching allocator of one device. Nothing here waits for the device."""

    is_exact = True
    noise = 0

    def __init__(self, device: torch.device) -> None:
        self._module = module_of(device.type)
        getattr(self._module, "init", int)()  # CUDA and XPU have no statistics until they have started.
        self.device = with_index(device)
        self._api, self._statistics = self._find_the_statistics()

    def read(self) -> Reading:
        statistics = self._statistics(self.device.index)
        allocated = statistics["allocated_bytes"]["all"]
        return Reading(allocated["current"], allocated["peak"], statistics.get("num_ooms", 0))

    def padding(self) -> float:
        """Return the share by which blocks have been larger than their tensors, on average.

        A cached block is handed out whole if the rest would be small, which on CUDA is up to 1 MiB.
        """
        statistics = self._statistics(self.device.index)
        # Not every allocator counts the bytes that were asked for.
        requested = statistics.get("requested_bytes", {}).get("all", {}).get("allocated")
        return statistics["allocated_bytes"]["all"]["allocated"] / requested - 1 if requested else 0

    def is_due(self) -> bool:
        return True

    def peak_shows_need(self) -> bool:
        """While cuDNN searches for a kernel, it takes the largest workspace that fits, and needs none of it.

        https://github.com/pytorch/pytorch/issues/124326
        """
        return not torch.backends.cudnn.benchmark

    def reset_peak(self) -> None:
        self._api.reset_peak_memory_stats(self.device.index)

    def capacity(self) -> Capacity | None:
        """Return what the device has for this process, or None if its driver cannot tell."""
        if (known := self._free_and_total()) is None:
            return None
        free, total = known
        reserved = self._statistics(self.device.index)["reserved_bytes"]["all"]["current"]
        # A sleeping vLLM unmaps its memory behind the allocator's back, which goes on counting it,
        # https://github.com/vllm-project/vllm/issues/17117.
        unmapped = max(0, reserved - (total - free))
        if self._is_integrated:
            # The driver counts the host's page cache as used, though the kernel would give that up.
            with contextlib.suppress(ValueError):
                free = max(free, host_memory()[0])
        # torch tells of the cap from `set_per_process_memory_fraction` from version 2.6.
        fraction = getattr(self._module, "get_per_process_memory_fraction", lambda _: 1.0)(self.device.index)
        return Capacity(int(min(free + reserved - unmapped, fraction * total)), total, unmapped)

    @functools.cached_property
    def _is_integrated(self) -> bool:
        return shares_the_hosts_memory(self.device) and self.device.type != "mps"

    def _free_and_total(self) -> tuple[int, int] | None:
        for owner, name in ((self._api, "get_memory_info"), (self._module, "mem_get_info")):
            with contextlib.suppress(AttributeError, RuntimeError):  # Some of Intel's drivers cannot tell.
                free, total = getattr(owner, name)(self.device.index)
                return free, total
        return None

    def _find_the_statistics(self) -> tuple[Any, Callable[[int], Any]]:
        # A plug-in's allocator may predate the generic API, and then only its own module knows of it.
        sources = [(self._module, getattr(self._module, "memory_stats_as_nested_dict", None))]
        if has_generic_api(self.device.type):
            sources.insert(0, (torch.accelerator, generic_allocator_statistics()))
        for api, statistics in sources:
            with contextlib.suppress(KeyError, RuntimeError):
                if (
                    statistics is not None
                    and "peak" in statistics(self.device.index)["allocated_bytes"]["all"]
                ):
                    return api, statistics
        raise ValueError(
            f"Memory cannot be measured on {self.device}, whose allocator reports no allocated and peak "
            f"bytes in torch {torch.__version__}. Use a newer torch (2.13 for MPS) or its default allocator, "
            "or choose what to recompute with apply_policy."
        )


def device_in_use() -> torch.device:
    """Return an accelerator that holds tensors, preferably the current one, or else the CPU."""
    kind = available_accelerator()
    if kind is not None and getattr(module_of(kind), "is_initialized", lambda: True)():
        for device in (torch.device(kind), *devices_of(kind)):
            # An older MPS has only this figure. Measuring there then says what it lacks.
            allocated = getattr(module_of(kind), "current_allocated_memory", None)
            if allocated() if allocated else Allocator(device).read().allocated:
                return device
    return torch.device("cpu")
