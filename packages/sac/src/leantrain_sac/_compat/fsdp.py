"""Look into FSDP2, so that its units can run forward and backward several times inside one backward pass."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from .._common.patching import replaced


def fsdp_units_in(module: nn.Module) -> list[Any]:
    """Return the states of the FSDP2 units inside a module. Its own unit's hooks lie outside its forward."""
    inner = (each for each in module.modules() if each is not module)
    states = (each._get_fsdp_state() for each in inner if hasattr(type(each), "_get_fsdp_state"))  # type: ignore[operator]
    return list(dict.fromkeys(states))


def is_whole_or_under_fsdp2(module: nn.Module) -> bool:
    """Tell whether all sharding inside a module is FSDP2's, in units that do not reach beyond it."""
    inside = set(module.modules())
    units = fsdp_units_in(module)
    is_fsdp1 = any("_fsdp_wrapped_module" in each._modules for each in inside)
    has_shards = any(hasattr(parameter, "placements") for parameter in module.parameters())
    return not is_fsdp1 and (bool(units) or not has_shards) and all(inside >= set(u._modules) for u in units)


def fsdp_meshes_of(units: list[Any]) -> list[Any]:
    return list(dict.fromkeys(group.mesh_info.mesh for unit in units for group in _parameter_groups(unit)))


def fsdp_compute_dtype(module: nn.Module) -> torch.dtype | None:
    return next((unit._mp_policy.param_dtype for unit in fsdp_units_in(module)), None)


@contextmanager
def as_a_new_forward(units: list[Any]) -> Iterator[None]:
    """Let FSDP2 take a forward pass inside backward for an ordinary one.

    It would take it for the replay of a checkpoint, and then neither free the weights nor reduce gradients.
    """
    for unit in units:
        unit._training_state = type(unit._training_state).IDLE
    groups = [group for unit in units for group in _parameter_groups(unit)]
    home = sys.modules[type(groups[0]).__module__] if groups else None
    with replaced(home, "is_bw", lambda: False) if hasattr(home, "is_bw") else nullcontext():
        yield


def _parameter_groups(unit: Any) -> list[Any]:
    # Newer releases allow several.
    return list(filter(None, getattr(unit, "_fsdp_param_groups", None) or [unit._fsdp_param_group]))
