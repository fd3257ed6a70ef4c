"""Hold what torch's two FSDPs have in common. Both gather in hooks outside the compiled graphs.

Dynamo cannot trace those hooks, so an *order guard* refuses the orders of wrapping that would run eagerly.
"""

from typing import Any

import torch
from torch import nn

from .. import _compat
from .._layout import Layout


def reduce_dtype_of(unit: nn.Module, layout: Layout) -> torch.dtype | None:
    if layout.reduce_dtype is not None or layout.param_dtype is None:
        return layout.reduce_dtype
    floats = [parameter for parameter in unit.parameters() if parameter.is_floating_point()]
    return next((each.dtype for each in floats if each.requires_grad), floats[0].dtype) if floats else None


def bases_of(outputs: object) -> list[torch.Tensor]:
    """Return the tensors of which a unit's outputs are views, for FSDP to hook as well."""
    # Workaround (no fix up to torch 2.16): a view that is edited in place loses its hooks, and the unit's
    # backward then runs on freed weights, https://github.com/pytorch/pytorch/issues/181832.
    bases = map(_compat.base_of, _compat.tensors_in(outputs))
    return [base for base in bases if base is not None and base.grad_fn is not None]


UNCOMPILABLE = "FSDP1 with use_orig_params=False cannot be compiled. Use use_orig_params=True."


_RIGHT_ORDER = (
    "Checkpoint each block, compile it, and then call shard. To compile the whole model, use "
    'shard(mode="traced").'
)


def guard_the_order(units: list[nn.Module], *, can_compile: bool) -> None:
    """Have the first block refuse the orders of wrapping in which torch.compile would compile nothing."""
    if units:
        units[0].register_forward_pre_hook(_OrderGuard(can_compile), prepend=True)


class _OrderGuard:
    _leantrain_inert = True

    def __init__(self, can_compile: bool) -> None:
        self.can_compile = can_compile

    def __call__(self, block: nn.Module, args: tuple[Any, ...]) -> None:
        _check_order(block, self.can_compile)


@_compat.never_compiled
def _check_order(block: nn.Module, can_compile: bool) -> None:
    callers = _compat.enclosing_calls()
    has_graph = any(map(_compat.is_compiled, block.modules()))
    if not can_compile and (has_graph or "compile" in callers):
        raise RuntimeError(UNCOMPILABLE)
    if "checkpoint" in callers and "compile" in callers[callers.index("checkpoint") :] and not has_graph:
        raise RuntimeError(
            "A sharded block is called by a checkpoint inside torch.compile. Dynamo cannot trace FSDP's "
            f"hooks there, so the block would run eagerly. {_RIGHT_ORDER}"
        )
