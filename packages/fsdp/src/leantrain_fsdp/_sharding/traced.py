"""Shard such that the collectives are part of `forward`, and so of the compiled graph.

Parameters are DTensor *shards*. For the time of a unit's `forward`, gathered plain tensors take their
*places*.
"""

import functools
import math
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from .._common.joining import Mixin, join
from .._layout import Layout, is_dtensor, replace_tensors
from .gather import Bucket, Gather, NoteUse, Unpack, always_recomputed
from .gradient_sync import GradientSync, retire
from .placeholders import Placeholders
from .units import refuse_scalars

_Place = tuple[str, str]  # This is a module's path in the unit, and a name in that module.
_Indices = tuple[int, ...]  # These are the positions of a bucket's parameters among those of its unit.


class TracedSharder:
    """Replaces the parameters of each unit by shards, and joins it with `GatheringUnit`."""

    def __init__(
        self, model: nn.Module, units: list[nn.Module], layout: Layout, use_orig_params: bool
    ) -> None:
        _compat.require_traced_sharding()
        refuse_scalars(model)
        self.model = model
        self.root = _compat.uncompiled(model)
        self.layout = layout
        self.units = [_compat.unwrapped(unit) for unit in units]
        for unit in (*self.units, self.root):
            if "forward" in vars(unit) and not _compat.is_compiled(unit):
                raise ValueError(
                    f"The forward of a {type(unit).__name__} was replaced on the instance. Shard first."
                )

    def shard_block(self, block: nn.Module) -> None:
        self._shard(_compat.unwrapped(block), self.layout.reshard_after_forward)

    def shard_root(self) -> nn.Module:
        self._shard(self.root, False)  # Its backward comes straight after its forward.
        gradient_sync = _keep_a_gradient_sync(self.root)
        layers = [
            part
            for part in self.root.modules()
            if isinstance(part, nn.ModuleList) or _compat.is_checkpoint_wrapper(part)
        ]
        for part in {inner for outer in (*layers, *self.units) for inner in outer.modules()}:
            if not isinstance(part, GatheringUnit) and (places := _places(part)):
                hooks = _GatherOnRecompute(
                    _GatherSettings(self.layout), places, gradient_sync.markers_of(_read(part, places))
                )
                _compat.hook_around(part, hooks.gather, hooks.restore)
        _compat.repair_random_replay()
        return self.model

    def _shard(self, unit: nn.Module, regathers: bool) -> None:
        places = _places(unit)
        whole = [_store(unit, path)[name] for (path, name), *_ in places]
        replace_tensors(unit, {parameter: self._shard_of(parameter) for parameter in whole})
        retire(whole)
        join(unit, GatheringUnit)
        vars(unit).update(
            _gather_settings=_GatherSettings(self.layout),
            _places=places,
            _regathers=regathers,
            _unreduced=None,
            _markers=[
                torch.empty(0, dtype=torch.float32, device=self.layout.device, requires_grad=True)
                for _ in places
            ],
        )

    def _shard_of(self, parameter: Tensor) -> nn.Parameter:
        mesh = self.layout.mesh
        group = self.layout.shard_group
        rows = -(-len(parameter) // group.size())
        local = parameter.detach()[group.rank() * rows :][:rows]
        local = local.to(self.layout.device, memory_format=torch.contiguous_format, copy=True)
        return nn.Parameter(_rows_as_dtensor(local, mesh, parameter.shape), parameter.requires_grad)


class _GatherSettings:
    """Holds what a gather needs of the layout, as constants for Dynamo."""

    def __init__(self, layout: Layout) -> None:
        *replicated, sharded = layout.groups
        self.shards = sharded.size()
        self.shard_group = sharded.group_name
        self.replicas, self.replica_group = next(((g.size(), g.group_name) for g in replicated), (1, ""))
        self.param_dtype = layout.param_dtype
        self.reduce_dtype = layout.reduce_dtype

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
    _places: list[list[_Place]]  # A tied parameter has several places.
    _regathers: bool
    # Under no_sync, the gradients of these leaves are the packed sums.
    _unreduced: dict[_Indices, Tensor] | None
    _markers: list[Tensor]  # Each parameter has one. `NoteUse` explains them.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        shards = _read(self, self._places)
        whole = _gathered(self._gather_settings, shards, self._markers, self._unreduced, self._regathers)
        _write(self, self._places, whole)
        try:
            return super().forward(*args, **kwargs)
        finally:
            _write(self, self._places, shards)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_unreduced": None})
        if "_gradient_sync" in state:
            _keep_a_gradient_sync(self)


def _keep_a_gradient_sync(root: nn.Module) -> "_TracedGradientSync":
    units = [unit for unit in root.modules() if isinstance(unit, GatheringUnit)]
    gradient_sync = vars(root)["_gradient_sync"] = _TracedGradientSync(vars(root)["_layout"], units)
    return gradient_sync


class _TracedGradientSync(GradientSync):
    """Under `no_sync` the gradients of a bucket go to a *leaf* of their own, whole and packed."""

    def __init__(self, layout: Layout, units: list[GatheringUnit]) -> None:
        self._units = units
        self._markers = {
            shard: marker
            for unit in units
            for shard, marker in zip(_read(unit, unit._places), unit._markers, strict=True)
        }
        super().__init__(layout, self._markers)  # type: ignore[arg-type]
        self._placeholders = Placeholders(self._drop)
        self._leaves: dict[GatheringUnit, dict[_Indices, Tensor]] = {unit: {} for unit in units}
        self._sums: list[tuple[Tensor, Bucket, list[Any]]] = []
        self._is_holding = False
        for parameter in filter(Tensor.is_floating_point, self.parameters):
            trains = parameter.requires_grad
            parameter.requires_grad_().register_hook(functools.partial(self._arrives, weakref.ref(parameter)))
            parameter.requires_grad_(trains)
            # A `zero_grad` since forward concerns the earlier uses, and not this one.
            self._markers[parameter].register_hook(lambda _, own=(parameter,): self._placeholders.review(own))

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """Leave it to the copy of the root to make its own, once that has parameters."""

    def markers_of(self, shards: list[Tensor]) -> list[Tensor]:
        return [self._markers[shard] for shard in shards]

    def no_sync(self) -> Any:
        for unit, leaves in self._leaves.items():
            shards = _read(unit, unit._places)
            for (_, trains), indices in _groups(shards).items():
                if trains and (key := tuple(indices)) not in leaves:
                    leaves[key] = self._new_leaf(unit._gather_settings, [shards[index] for index in indices])
            unit._unreduced = leaves
        self._is_holding = True
        return nullcontext()

    def held_back(self) -> list[Tensor]:
        return self._placeholders.outstanding()

    def _new_leaf(self, settings: _GatherSettings, parameters: list[Tensor]) -> Tensor:
        bucket = settings.bucket(parameters)
        zero = torch.zeros((), dtype=bucket.reduce_dtype, device=parameters[0].device)
        leaf = zero.expand(bucket.shards * sum(bucket.sizes())).requires_grad_()

        def arrives(_: Tensor) -> None:
            self._placeholders.review(parameters)
            self._placeholders.hand_out(parameters)
            if self.syncs:
                self._is_holding = True
                _compat.after_this_backward(self._reduce_all)

        leaf.register_hook(arrives)
        self._sums.append((leaf, bucket, parameters))
        return leaf

    def _arrives(self, reference: "weakref.ref[Tensor]", _: Tensor) -> None:
        parameter = reference()
        assert parameter is not None
        if self._is_holding:  # This happens when other parameters have been unfrozen since.
            self._placeholders.take_back([parameter])
            hand_out = functools.partial(self._placeholders.hand_out, [parameter])
            _compat.after_this_backward(self._reduce_all if self.syncs else hand_out)
        if parameter.grad is None:
            self.filled.add(parameter)
        _compat.after_this_backward(functools.partial(self._note_use, parameter))

    def _note_use(self, parameter: Tensor) -> None:
        if (marker := self._markers[parameter]).grad is not None:
            marker.grad = None
            self.filled.discard(parameter)

    def _reduce_all(self) -> None:
        """Reduce after backward, since after a compiled one the leaves' hooks run in any order."""
        if not self._is_holding:
            return
        self._placeholders.take_back()
        self._is_holding = False
        for unit in self._units:
            unit._unreduced = None
        for leaf, bucket, parameters in self._sums:
            if leaf.grad is not None:
                with torch.enable_grad():
                    local = [parameter.to_local() for parameter in parameters]
                gradient = leaf.grad
                leaf.grad = None
                pairs = zip(local, bucket.average(gradient, list(map(len, local))), strict=True)
                if trained := [pair for pair in pairs if pair[0].requires_grad]:
                    torch.autograd.backward(*zip(*trained, strict=True))

    def _drop(self, parameter: Tensor, to_none: bool, was_placeholder: bool) -> None:
        marker = self._markers.get(parameter)  # There is none if the parameter has been replaced.
        if marker is not None and to_none:
            marker.grad = None
        elif marker is not None and was_placeholder and marker.grad is None:
            self.filled.add(parameter)
        for leaf, bucket, parameters in self._sums:
            for index, each in enumerate(parameters if leaf.grad is not None else ()):
                if each is parameter:
                    leaf.grad.view(bucket.shards, -1).split(bucket.sizes(), 1)[index].zero_()  # type: ignore[union-attr]


class _GatherOnRecompute:
    """These hooks gather for a part of a unit.

    A checkpoint inside a unit calls its part again in backward, when the unit holds only shards.
    """

    _leantrain_inert = True

    def __init__(self, settings: _GatherSettings, places: list[list[_Place]], markers: list[Tensor]) -> None:
        self.settings = settings
        self.places = places
        self.markers = markers
        self.shards: list[list[Tensor] | None] = []

    def gather(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not torch.compiler.is_compiling():
            path, name = self.places[0][0]
            shards = _read(module, self.places) if is_dtensor(_store(module, path)[name]) else None
            self.shards.append(shards)
            if shards is not None:
                _write(module, self.places, _gathered(self.settings, shards, self.markers, None, False))

    def restore(self, module: nn.Module, args: tuple[Any, ...], output: object) -> None:
        if not torch.compiler.is_compiling() and self.shards and (shards := self.shards.pop()) is not None:
            _write(module, self.places, shards)


def _gathered(
    settings: _GatherSettings,
    shards: list[Any],
    markers: list[Tensor],
    unreduced: dict[_Indices, Tensor] | None,
    regathers: bool,
) -> list[Tensor]:
    whole = list(shards)
    for (_, trains), indices in _groups(shards).items():
        parameters = [shards[index] for index in indices]
        sums = unreduced.get(tuple(indices)) if trains and unreduced is not None else None
        tensors = _gather_bucket(settings.bucket(parameters), parameters, sums, regathers)
        for index, tensor in zip(indices, tensors, strict=True):
            whole[index] = NoteUse.apply(tensor, markers[index]) if tensor.requires_grad else tensor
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
