"""Reach the profiler's events, the allocator's statistics and the optimizers' hooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def allocation_events(mark: str) -> Iterator[list[tuple[int, int] | None]]:
    """Profile the body, and then fill the list with what it did to the CPU's memory.

    That is the address and size of each allocation, a negative size for each release, and None for each
    profiler range named `mark`.
    """
    ordered: list[tuple[int, int] | None] = []
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        # This digest of all operators takes longer than the step, and nothing here reads it.
        profile._parse_kineto_results = lambda *_, **__: []
        yield ordered
    assert profile.kineto_results is not None
    events: list[tuple[int, tuple[int, int] | None]] = []
    nodes = profile.kineto_results.experimental_event_tree()
    for node in nodes:
        nodes += node.children
        if node.name == mark:
            events.append((node.start_time_ns, None))
        elif node.name == "[memory]":
            fields: Any = node.extra_fields
            if fields.device.type == "cpu":
                events.append((node.start_time_ns, (fields.ptr, fields.alloc_size)))
    ordered += [event for _, event in sorted(events, key=lambda event: event[0])]


def after_optimizer_steps(hook: Callable[..., None]) -> Any:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    return register_optimizer_step_post_hook(hook)


def generic_allocator_statistics() -> Callable[[int], Any] | None:
    """Return what `torch.accelerator.memory_stats` calls, before it spends most of its time on sorting."""
    return getattr(torch._C, "_accelerator_getDeviceStats", None)  # This exists from torch 2.9.


def has_foreach_kernels(device: torch.device) -> bool:
    """Tell whether torch's optimizers step all parameters at once there, by default."""
    from torch.utils._foreach_utils import _get_foreach_kernels_supported_devices

    return device.type in _get_foreach_kernels_supported_devices()


def profiler_is_on() -> bool:
    return torch._C._autograd._profiler_enabled()


def has_later_step_hooks(optimizer: Any, hook: Any) -> bool:
    return bool(max(optimizer._optimizer_step_pre_hooks) > hook.id)
