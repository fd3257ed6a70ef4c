"""Shard with torch's two FSDPs, which gather in hooks outside the compiled graphs.

Dynamo cannot trace those hooks, so an *order guard* refuses the orders of wrapping that would run eagerly.
"""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .. import _compat
from .._layout import Layout
from .units import refuse_scalars


class Fsdp2Sharder:
    """Shards each unit with torch's `fully_shard`."""

    def __init__(
        self, model: nn.Module, units: list[nn.Module], layout: Layout, use_orig_params: bool
    ) -> None:
        self.model, self.layout = model, layout
        self.fully_shard, self.precision = _compat.fsdp2()
        _refuse_containers([*units, _compat.uncompiled(model)])
        refuse_scalars(model)
        _check_averaging(layout)

    def shard_block(self, block: nn.Module) -> None:
        self._shard(block, self.layout.reshard_after_forward)

    def shard_root(self) -> nn.Module:
        self._shard(_compat.uncompiled(self.model), False)  # its backward comes straight after its forward
        return self.model

    def _shard(self, unit: nn.Module, reshard: bool) -> None:
        precision = self.precision(
            self.layout.param_dtype, _reduce_dtype(unit, self.layout), cast_forward_inputs=False
        )
        self.fully_shard(unit, mesh=self.layout.mesh, reshard_after_forward=reshard, mp_policy=precision)
        _compat.before_each_reduction(unit, _give_zero_gradients)


class Fsdp1Sharder:
    """Wraps each unit in torch's `FullyShardedDataParallel`."""

    def __init__(
        self, model: nn.Module, units: list[nn.Module], layout: Layout, use_orig_params: bool
    ) -> None:
        if model is not _compat.uncompiled(model):
            raise ValueError("Shard the model first, and then pass the wrapper to torch.compile.")
        self.model, self.layout, self.use_orig_params = model, layout, use_orig_params
        if not use_orig_params and any(map(_compat.is_compiled, model.modules())):
            raise ValueError(_UNCOMPILABLE)
        in_blocks = {parameter for unit in units for parameter in unit.parameters()}
        own = [parameter for parameter in model.parameters() if parameter not in in_blocks]
        for parameters in (own, *(list(unit.parameters()) for unit in units)):
            if len({parameter.dtype for parameter in parameters}) > 1:
                raise ValueError('"fsdp1" needs one dtype in each block, and in the rest. Use mode="fsdp2".')
            if not use_orig_params and len({parameter.requires_grad for parameter in parameters}) > 1:
                raise ValueError("Frozen parameters beside trained ones need use_orig_params=True.")

    def shard_block(self, block: nn.Module) -> None:
        modules = self.model.named_modules(remove_duplicate=False)
        paths = [path.rpartition(".") for path, module in modules if module is block]
        places = [(self.model.get_submodule(parent), name) for parent, _, name in paths]
        wrapper = self._wrap(block)
        for parent, name in places:
            setattr(parent, name, wrapper)

    def shard_root(self) -> nn.Module:
        wrapper = self._wrap(self.model)
        vars(self.model)["_wrapper"] = weakref.ref(wrapper)
        return wrapper

    def _wrap(self, unit: nn.Module) -> nn.Module:
        from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy

        layout = self.layout
        strategy = _compat.FSDP1_STRATEGIES[layout.mesh.ndim - 1][layout.reshard_after_forward]
        precision = MixedPrecision(
            layout.param_dtype, _reduce_dtype(unit, layout), cast_root_forward_inputs=False
        )
        return FullyShardedDataParallel(
            unit,
            device_mesh=layout.mesh,
            device_id=layout.device,
            sharding_strategy=ShardingStrategy[strategy],
            mixed_precision=precision,
            use_orig_params=self.use_orig_params,
        )


def _refuse_containers(units: list[nn.Module]) -> None:
    """Raise now, since `fully_shard` would only on reaching one, when the blocks before it are sharded."""
    for unit in units:
        if isinstance(unit, nn.ModuleList | nn.ModuleDict) and not _compat.FSDP2_TAKES_CONTAINERS:
            feature = f'"fsdp2" on {type(unit).__name__}, which is a ModuleList or ModuleDict,'
            raise _compat.too_old_for(feature, "2.12")


def _give_zero_gradients(parameters: list[torch.Tensor]) -> None:
    # Workaround (no fix up to torch 2.16): ranks with different experts would exchange buffers of different
    # sizes, https://github.com/pytorch/pytorch/issues/158719. torch's own switch for that leaves gradients
    # of two dtypes after accumulating in mixed precision, https://github.com/pytorch/pytorch/issues/196996.
    for parameter in parameters:
        if parameter.requires_grad and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)


def _reduce_dtype(unit: nn.Module, layout: Layout) -> torch.dtype | None:
    if layout.reduce_dtype is not None or layout.param_dtype is None:
        return layout.reduce_dtype
    return next((parameter.dtype for parameter in unit.parameters() if parameter.requires_grad), None)


def _check_averaging(layout: Layout) -> None:
    """Refuse a gloo that returns the sum when it is asked for the average."""
    # Workaround (drop with torch 2.9): gloo cannot average, https://github.com/pytorch/pytorch/issues/162338.
    group = layout.shard_group
    if layout.device.type != "cpu" or dist.get_backend(group) == "fake":
        return
    try:
        _compat.reduce_scatter(result := torch.zeros(1), torch.ones(group.size()), dist.ReduceOp.AVG, group)
    except RuntimeError as error:
        if "AVG" not in str(error):
            raise
    if not 0.99 < result.item() < 1.01:
        raise RuntimeError(
            f'"fsdp2" on a CPU needs a gloo that can average, as from torch 2.9; found {torch.__version__}. '
            'Use mode="fsdp1".'
        )


_UNCOMPILABLE = "FSDP1 with use_orig_params=False cannot be compiled. Use use_orig_params=True."


_RIGHT_ORDER = (
    "Checkpoint each block, compile it, and then call shard. To compile the whole model, use "
    'shard(mode="traced").'
)


def guard_the_order(units: list[nn.Module], *, can_compile: bool) -> None:
    """Have the first block refuse the orders of wrapping in which torch.compile would compile nothing."""
    if units:
        units[0].register_forward_pre_hook(_OrderGuard(can_compile), prepend=True)


class _OrderGuard:
    def __init__(self, can_compile: bool) -> None:
        self.can_compile = can_compile

    def __call__(self, block: nn.Module, args: Any) -> None:
        _check_order(block, self.can_compile)


@_compat.never_compiled
def _check_order(block: nn.Module, can_compile: bool) -> None:
    callers, has_graph = _compat.enclosing_calls(), any(map(_compat.is_compiled, block.modules()))
    if not can_compile and (has_graph or "compile" in callers):
        raise RuntimeError(_UNCOMPILABLE)
    if "checkpoint" in callers and "compile" in callers[callers.index("checkpoint") :] and not has_graph:
        raise RuntimeError(
            "A sharded block is called by a checkpoint inside torch.compile. Dynamo cannot trace FSDP's "
            f"hooks there, so the block would run eagerly. {_RIGHT_ORDER}"
        )
