"""Reach inside torch's `fully_shard`."""

import importlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._common.torch_internals import never_compiled
from .basics import too_old_for


def fsdp2() -> tuple[Any, Any]:
    fsdp = importlib.import_module("torch.distributed.fsdp")
    if not hasattr(fsdp, "fully_shard"):
        raise too_old_for('"fsdp2"', "2.6")
    return fsdp.fully_shard, fsdp.MixedPrecisionPolicy


# Workaround (drop with torch 2.12): FSDP2 refuses a subclass of `ModuleList` or `ModuleDict`,
# https://github.com/pytorch/pytorch/issues/167856.
FSDP2_TAKES_CONTAINERS = torch.__version__ >= "2.12"


# FSDP1's strategies: for one mesh dimension and for two, each without and with resharding after forward.
FSDP1_STRATEGIES = ("SHARD_GRAD_OP", "FULL_SHARD"), ("_HYBRID_SHARD_ZERO2", "HYBRID_SHARD")


def is_fsdp2_unit(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")  # `FSDPModule` itself is slow to import


def fsdp2_groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return list(filter(None, groups))


def call_before(owner: nn.Module, method: str, prepare: Callable[[Any], bool | None]) -> None:
    """Have one object's method begin with ``prepare(owner)``, and end there if that is true."""
    original = getattr(owner, method)

    def prepared(*args: Any, **kwargs: Any) -> Any:
        return None if prepare(owner) else original(*args, **kwargs)

    setattr(owner, method, never_compiled(prepared))


def end_fsdp2_backward(unit: Any, _: object) -> None:
    # Workaround (no fix up to torch 2.16): a unit would stay in its backward, and not be gathered and reduced
    # for a second reentrant checkpoint around it.
    state = unit._get_fsdp_state()
    state._training_state = type(state._training_state).IDLE


def refresh_fsdp2_dtypes(group: Any) -> None:
    # Workaround (no fix up to torch 2.16): they are read once, from the parameters that are then trained,
    # https://github.com/pytorch/pytorch/issues/186998.
    group._init_mp_dtypes()


def widen_fsdp2_backward_hooks(unit: Any, others: Callable[[Any], list[Tensor]]) -> None:
    """Have a unit gather for backward at ``others(outputs)`` too."""
    state = unit._get_fsdp_state()
    original = state._register_pre_backward_hook

    def register(outputs: object) -> Any:
        if not (more := others(outputs)):
            return original(outputs)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
            return original((outputs, more))[0]

    state._register_pre_backward_hook = register


def reduce_scatter(result: Tensor, whole: Tensor, op: Any, group: "dist.ProcessGroup") -> None:
    getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(result, whole, op, group)
