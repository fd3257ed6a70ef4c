"""Refuse the wrap orders in which torch.compile would silently compile nothing."""

from typing import Any

from torch import nn

from . import _compat

UNCOMPILABLE = "FSDP1 with use_orig_params=False cannot be compiled. Use use_orig_params=True."
_RIGHT_ORDER = (
    "Checkpoint each block, compile it, and then call shard. To compile the whole model, use "
    'shard(mode="traced").'
)


def guard_the_order(units: list[nn.Module], *, can_compile: bool) -> None:
    if units:
        units[0].register_forward_pre_hook(_OrderGuard(can_compile), prepend=True)


class _OrderGuard:
    def __init__(self, can_compile: bool) -> None:
        self.can_compile = can_compile

    def __call__(self, block: nn.Module, args: Any) -> None:
        _check(block, self.can_compile)


@_compat.never_compiled
def _check(block: nn.Module, can_compile: bool) -> None:
    callers, has_graph = _compat.enclosing_calls(), any(map(_compat.is_compiled, block.modules()))
    if not can_compile and (has_graph or "compile" in callers):
        raise RuntimeError(UNCOMPILABLE)
    if "checkpoint" in callers and "compile" in callers[callers.index("checkpoint") :] and not has_graph:
        raise RuntimeError(
            "A sharded block is called by a checkpoint inside torch.compile. Dynamo cannot trace FSDP's "
            f"hooks there, so the block would run eagerly. {_RIGHT_ORDER}"
        )
