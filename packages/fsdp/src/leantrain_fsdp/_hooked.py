"""torch's two FSDPs, which gather in hooks outside the compiled graphs."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from . import _compat
from ._layout import Layout
from ._order import UNCOMPILABLE


def refuse_scalars(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.ndim == 0:
            raise ValueError(f"{name} is a scalar, which has no rows to shard. Give it the shape (1,).")


class Fsdp2:
    def __init__(
        self, model: nn.Module, units: list[nn.Module], layout: Layout, use_orig_params: bool
    ) -> None:
        self.model, self.layout = model, layout
        self.fully_shard, self.precision = _compat.fsdp2()
        _compat.refuse_containers([*units, _compat.uncompiled(model)])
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
        _compat.reduce_unused_parameters_too(unit)


class Fsdp1:
    def __init__(
        self, model: nn.Module, units: list[nn.Module], layout: Layout, use_orig_params: bool
    ) -> None:
        if model is not _compat.uncompiled(model):
            raise ValueError("Shard the model first, and then pass the wrapper to torch.compile.")
        self.model, self.layout, self.use_orig_params = model, layout, use_orig_params
        if not use_orig_params and any(map(_compat.is_compiled, model.modules())):
            raise ValueError(UNCOMPILABLE)
        in_blocks = {parameter for unit in units for parameter in unit.parameters()}
        own = [parameter for parameter in model.parameters() if parameter not in in_blocks]
        for parameters in (own, *(list(unit.parameters()) for unit in units)):
            if len({parameter.dtype for parameter in parameters}) > 1:
                raise ValueError('"fsdp1" needs one dtype in each block, and in the rest. Use mode="fsdp2".')
            if not use_orig_params and len({parameter.requires_grad for parameter in parameters}) > 1:
                raise ValueError("Frozen parameters beside trained ones need use_orig_params=True.")

    def shard_block(self, block: nn.Module) -> None:
        places = [
            (parent, name)
            for parent in self.model.modules()
            for name, child in _compat.child_store(parent).items()
            if child is block
        ]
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
        strategies = ["SHARD_GRAD_OP", "FULL_SHARD"], ["_HYBRID_SHARD_ZERO2", "HYBRID_SHARD"]
        precision = MixedPrecision(
            layout.param_dtype, _reduce_dtype(unit, layout), cast_root_forward_inputs=False
        )
        return FullyShardedDataParallel(
            unit,
            device_mesh=layout.mesh,
            device_id=layout.device,
            sharding_strategy=ShardingStrategy[
                strategies[layout.mesh.ndim - 1][layout.reshard_after_forward]
            ],
            mixed_precision=precision,
            use_orig_params=self.use_orig_params,
        )


def wrapper_of(model: nn.Module) -> Any:
    """FSDP1's wrapper around `model`, or else `model`."""
    return vars(model).get("_wrapper", lambda: model)()


def _reduce_dtype(unit: nn.Module, layout: Layout) -> torch.dtype | None:
    if layout.reduce_dtype is not None or layout.param_dtype is None:
        return layout.reduce_dtype
    return next((parameter.dtype for parameter in unit.parameters() if parameter.requires_grad), None)


def _check_averaging(layout: Layout) -> None:
    """Older releases of gloo return the sum when they are asked for the average."""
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
