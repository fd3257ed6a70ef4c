"""Look inside modules, their hooks and their wrappers."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

BatchNorm = _BatchNorm


def remove_global_hooks_of(owner: object) -> None:
    """Remove the hooks for all modules that are methods of `owner`, even if their handles have been lost."""
    shared = torch.nn.modules.module
    for table in (shared._global_forward_pre_hooks, shared._global_forward_hooks):
        for key in [key for key, hook in table.items() if getattr(hook, "__self__", table) is owner]:
            del table[key]
            shared._global_forward_hooks_always_called.pop(key, None)


# What transformers and diffusers, and torch's checkpoint_wrapper, call with a block and its inputs.
CHECKPOINT_FUNCTIONS = ("_gradient_checkpointing_func", "checkpoint_fn")


def without_checkpoint_wrapper(module: torch.nn.Module) -> torch.nn.Module:
    return (
        module._modules.get("_checkpoint_wrapped_module") or module
        if "checkpoint_fn" in vars(module)
        else module
    )


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Return what `torch.compile` or FSDP1 wraps."""
    inner = module._modules.get("_orig_mod", module._modules.get("_fsdp_wrapped_module"))
    return module if inner is None else unwrapped(inner)


def has_hooks(module: torch.nn.Module) -> bool:
    """Tell whether a module has hooks that would notice being called on a tile, or twice."""
    return not all([is_inert(hook) for table in hook_tables(vars(module)) for hook in table.values()])


def hook_tables(attributes: dict[str, Any]) -> list[dict[int, Any]]:
    """Return the tables of hooks among a module's attributes."""
    return [attributes[f"_{way}{kind}_hooks"] for way in ("forward", "backward") for kind in ("_pre", "")]


def is_inert(hook: object) -> bool:
    """Tell whether another of our packages has marked a hook so; see docs/architecture.md."""
    return hasattr(getattr(hook, "__self__", hook), "_leantrain_inert")


def compiled_call_of(module: torch.nn.Module) -> Callable[..., Any]:
    return vars(module).get("_compiled_call_impl") or module.forward


def without_members() -> dict[str, Any]:
    """Return the attributes of a module that has no children, parameters or buffers."""
    return {"_modules": {}, "_parameters": {}, "_buffers": {}}
