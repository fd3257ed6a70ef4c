"""Shard such that the collectives are part of `forward`, and so of the compiled graph.

Parameters are DTensor *shards*. For the time of a unit's `forward`, gathered plain tensors take their
*places*.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from .._joining import Mixin, join
from .._layout import Layout, is_dtensor, replace_tensors
from .gather import Bucket, Gather, Unpack, always_recomputed
from .units import refuse_scalars

_Place = tuple[str, str]  # a module's path in the unit, and a name in that module


class TracedSharder:
    """Replaces the parameters of each unit by shards, and joins it with `GatheringUnit`."""

    def __init__(
        self, model: nn.Module, units: list[nn.Module], layout: Layout, use_orig_params: bool
    ) -> None:
        _compat.require_traced_sharding()
        refuse_scalars(model)
        self.model, self.root, self.layout = model, _compat.uncompiled(model), layout
        self.units = [_compat.unwrapped(unit) for unit in units]
        for unit in (*self.units, self.root):
            if "forward" in vars(unit) and not _compat.is_compiled(unit):
                raise ValueError(
                    f"The forward of a {type(unit).__name__} was replaced on the instance. Shard first."
                )

    def shard_block(self, block: nn.Module) -> None:
        self._shard(_compat.unwrapped(block), self.layout.reshard_after_forward)

    def shard_root(self) -> nn.Module:
        self._shard(self.root, False)  # its backward comes straight after its forward
        layers = [
            part
            for part in self.root.modules()
            if isinstance(part, nn.ModuleList) or _compat.is_checkpoint_wrapper(part)
        ]
        for part in {inner for outer in (*layers, *self.units) for inner in outer.modules()}:
            if not isinstance(part, GatheringUnit) and (places := _places(part)):
                hooks = _GatherOnRecompute(_GatherSettings(self.layout), places)
                _compat.hook_around(part, hooks.gather, hooks.restore)
        _compat.repair_random_replay()
        return self.model

    def _shard(self, unit: nn.Module, regathers: bool) -> None:
        places = _places(unit)
        whole = [_store(unit, path)[name] for (path, name), *_ in places]
        replace_tensors(unit, {parameter: self._shard_of(parameter) for parameter in whole})
        join(unit, GatheringUnit)
        vars(unit).update(
            _gather_settings=_GatherSettings(self.layout),
            _places=places,
            _regathers=regathers,
            _unreduced=None,
        )

    def _shard_of(self, parameter: Tensor) -> nn.Parameter:
        mesh, group = self.layout.mesh, self.layout.shard_group
        rows = -(-len(parameter) // group.size())
        local = parameter.detach()[group.rank() * rows :][:rows]
        local = local.to(self.layout.device, memory_format=torch.contiguous_format, copy=True)
        return nn.Parameter(_rows_as_dtensor(local, mesh, parameter.shape), parameter.requires_grad)


class _GatherSettings:
    """Holds what a gather needs of the layout, as constants for Dynamo."""

    def __init__(self, layout: Layout) -> None:
        *replicated, sharded = layout.groups
        self.shards, self.shard_group = sharded.size(), sharded.group_name
        self.replicas, self.replica_group = next(((g.size(), g.group_name) for g in replicated), (1, ""))
        self.param_dtype, self.reduce_dtype = layout.param_dtype, layout.reduce_dtype

    def bucket(self, parameters: Sequence[Tensor]) -> Bucket:
        dtype = parameters[0].dtype
        param_dtype = self.param_dtype if self.param_dtype is not None and dtype.is_floating_point else dtype
        reduce_dtype = dtype if self.reduce_dtype is None else self.reduce_dtype
        shapes = tuple([tuple(parameter.shape) for parameter in parameters])
        return Bucket(
            shapes,
            self.shards,
            self.shard_group,
            self.replicas,
            self.replica_group,
            dtype,
            param_dtype,
            reduce_dtype,
        )


class GatheringUnit(Mixin):
    """This mixin gathers a unit's parameters around its `forward`. Sharding is never undone."""

    _gather_settings: _GatherSettings
    _places: list[list[_Place]]  # of each parameter; several if it is tied
    _regathers: bool
    _unreduced: dict[torch.dtype, Tensor] | None  # under no_sync: leaves whose gradients are the packed sums

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        shards = _read(self, self._places)
        _write(self, self._places, _gathered(self._gather_settings, shards, self._unreduced, self._regathers))
        try:
            return super().forward(*args, **kwargs)
        finally:
            _write(self, self._places, shards)


def hold_gradients_back(root: nn.Module, syncs: Callable[[], bool]) -> None:
    """From now on, sum gradients locally. The first backward for which `syncs()` is true reduces them."""
    units = [unit for unit in root.modules() if isinstance(unit, GatheringUnit) and unit._unreduced is None]
    sums: list[tuple[Tensor, Bucket, list[Any]]] = []

    # Not in each leaf's hook: after a compiled backward, those run in another order on each rank.
    def reduce_all() -> None:
        for leaf, bucket, parameters in sums:
            if leaf.grad is not None:
                with torch.enable_grad():
                    local = [parameter.to_local() for parameter in parameters]
                gradient, leaf.grad = leaf.grad, None
                torch.autograd.backward(local, bucket.average(gradient, list(map(len, local))))
        for unit in units:
            unit._unreduced = None

    for unit in units:
        shards, unit._unreduced = _read(unit, unit._places), {}
        for (dtype, trains), indices in _groups(shards).items():
            if trains:
                bucket = unit._gather_settings.bucket(parameters := [shards[index] for index in indices])
                zero = torch.zeros((), dtype=bucket.reduce_dtype, device=parameters[0].device)
                leaf = unit._unreduced[dtype] = zero.expand(
                    bucket.shards * sum(bucket.sizes())
                ).requires_grad_()
                leaf.register_hook(lambda _: _compat.after_backward(reduce_all) if syncs() else None)
                sums.append((leaf, bucket, parameters))


class _GatherOnRecompute:
    """These hooks gather for a part of a unit.

    A checkpoint inside a unit calls its part again in backward, when the unit holds only shards.
    """

    def __init__(self, settings: _GatherSettings, places: list[list[_Place]]) -> None:
        self.settings, self.places = settings, places
        self.shards: list[list[Tensor] | None] = []

    def gather(self, module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling():
            path, name = self.places[0][0]
            shards = _read(module, self.places) if is_dtensor(_store(module, path)[name]) else None
            self.shards.append(shards)
            if shards is not None:
                _write(module, self.places, _gathered(self.settings, shards, None, False))

    def restore(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and self.shards and (shards := self.shards.pop()) is not None:
            _write(module, self.places, shards)


def _gathered(
    settings: _GatherSettings, shards: list[Any], unreduced: dict[torch.dtype, Tensor] | None, regathers: bool
) -> list[Tensor]:
    whole = list(shards)
    for (dtype, trains), indices in _groups(shards).items():
        parameters = [shards[index] for index in indices]
        sums = unreduced[dtype] if trains and unreduced is not None else None
        tensors = _gather_bucket(settings.bucket(parameters), parameters, sums, regathers)
        for index, tensor in zip(indices, tensors, strict=True):
            whole[index] = tensor
    return whole


def _gather_bucket(bucket: Bucket, parameters: list[Any], sums: Tensor | None, regathers: bool) -> Any:
    def region() -> Any:
        local = [(p if sums is None else p.detach()).to_local() for p in parameters]
        if not (parameters[0].requires_grad and torch.is_grad_enabled()):
            return bucket.unpack(bucket.gather(local))
        return Unpack.apply(bucket, Gather.apply(bucket, sums, *local))

    if regathers and torch.compiler.is_compiling() and torch.is_grad_enabled():
        return always_recomputed(region)
    return region()


def _groups(shards: list[Tensor]) -> dict[tuple[torch.dtype, bool], list[int]]:
    groups: dict[tuple[torch.dtype, bool], list[int]] = {}
    for index, shard in enumerate(shards):
        if is_dtensor(shard):
            groups.setdefault((shard.dtype, shard.requires_grad), []).append(index)
    return groups


def _places(unit: nn.Module) -> list[list[_Place]]:
    """Return the places of the parameters that no unit inside this one has."""
    inner = {
        p
        for part in unit.modules()
        if part is not unit and isinstance(part, GatheringUnit)
        for p in part.parameters()
    }
    places: dict[Tensor, list[_Place]] = {}
    for path, module in nn.Module.named_modules(unit):
        for name, parameter in _compat.tensor_stores(module)[0].items():
            if parameter is not None and parameter not in inner:
                places.setdefault(parameter, []).append((path, name))
    return list(places.values())


def _store(module: nn.Module, path: str) -> dict[str, Any]:
    for name in path.split(".") if path else []:
        module = getattr(module, name)
    return _compat.tensor_stores(module)[0]


def _read(unit: nn.Module, places: list[list[_Place]]) -> list[Tensor]:
    return [_store(unit, tied[0][0])[tied[0][1]] for tied in places]


def _write(unit: nn.Module, places: list[list[_Place]], tensors: list[Tensor]) -> None:
    for tied, tensor in zip(places, tensors, strict=True):
        for path, name in tied:
            _compat.set_for_a_while(_store(unit, path), name, tensor)


def _rows_as_dtensor(local: Tensor, mesh: Any, shape: torch.Size) -> Tensor:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    placements = [Replicate(), Shard(0)][-mesh.ndim :]
    stride = tuple(math.prod(shape[index + 1 :]) for index in range(len(shape)))
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=shape, stride=stride)
