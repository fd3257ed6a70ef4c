"""Look inside modules, hooks and torch's distributed wrappers."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def process_group_named(name: str) -> "ProcessGroup":
    from torch.distributed.distributed_c10d import _resolve_process_group  # type: ignore[attr-defined]

    return _resolve_process_group(name)  # type: ignore[arg-type]


def is_fsdp_hook(hook: Callable[..., Any]) -> bool:
    return _defining_module(hook).startswith("torch.distributed.")


def is_observer_hook(hook: Callable[..., Any]) -> bool:
    """Tell whether a hook is one by which FLOP counters and memory trackers follow backward."""
    return _defining_module(hook) in ("torch.autograd.graph", "torch.utils.module_tracker")


def is_inert_ddp_sink(grad_fn: Any) -> bool:
    """Tell whether a node is DDP's and can be bypassed.

    DDP passes outputs through an autograd function, which does nothing unless the graph is static.
    """
    return type(grad_fn).__name__ == "_DDPSinkBackward" and not grad_fn.ddp_weakref().static_graph


def _defining_module(hook: Callable[..., Any]) -> str:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return getattr(inspect.getmodule(function), "__name__", "")


def remove_forward_hooks(module: torch.nn.Module, hook: Callable[..., Any]) -> None:
    """Remove a hook without its handle, which a copy of the module does not have."""
    for key in [key for key, each in module._forward_hooks.items() if each is hook]:
        del module._forward_hooks[key]


def is_fsdp_unit(module: torch.nn.Module) -> bool:
    # By a method of `FSDPModule`, which has moved between modules and is slow to import.
    return hasattr(type(module), "_get_fsdp_state")
