"""Read the statistics of an accelerator's allocator, or say what the device lacks."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._common.device import (
    available_accelerator,
    devices_of,
    has_generic_api,
    module_of,
    with_index,
)
from .._compat import generic_allocator_statistics


class Reading(NamedTuple):
    """Holds bytes, and a count."""

    allocated: int
    highest: int
    refusals: int = 0  # how often the device has run out


class Allocator:
    """Stands for the caching allocator of one device. Nothing here waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self._module = module_of(device.type)
        getattr(self._module, "init", int)()  # CUDA and XPU have no statistics until they have started.
        self.device = with_index(device)
        self._api, self._statistics = self._find_the_statistics()

    def read(self) -> Reading:
        statistics = self._statistics(self.device.index)
        allocated = statistics["allocated_bytes"]["all"]
        return Reading(allocated["current"], allocated["peak"], statistics.get("num_ooms", 0))

    def reset_peak(self) -> None:
        self._api.reset_peak_memory_stats(self.device.index)

    def room_and_total(self) -> tuple[int, int] | None:
        """Return the most bytes that the allocator could reserve at present, and the device's size."""
        reserved = self._statistics(self.device.index)["reserved_bytes"]["all"]["current"]
        # torch tells of the cap from `set_per_process_memory_fraction` from version 2.6.
        fraction = getattr(self._module, "get_per_process_memory_fraction", lambda _: 1.0)(self.device.index)
        for owner, name in ((self._api, "get_memory_info"), (self._module, "mem_get_info")):
            with contextlib.suppress(AttributeError, RuntimeError):  # Some of Intel's drivers cannot tell.
                free, total = getattr(owner, name)(self.device.index)
                return int(min(free + reserved, fraction * total)), total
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
