"""Tile the calls of a part that prove fit, and let parts that follow one another share a backward."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from .. import _compat
from .loop import Stage
from .ops import ResultKind, Tiled, stages_of, ticket_for
from .probe import Call, examine, examining
from .registry import (
    Tileable,
    autocast_of,
    device_to_probe,
    finding_for,
    is_distributed,
    is_too_short,
    key_for,
    run_as_one_operator,
    stage_for,
)
from .replicas import replica_of, state_of, tensor_at, tensor_names

_origins: WeakTensorKeyDictionary = WeakTensorKeyDictionary()  # Each result has its `_Origin` here.


class _Origin(NamedTuple):
    """Says how a part made a result.

    A part that takes that result runs both in its backward. Else the first would run a third time and at
    full size, only to give the second its input.
    """

    ticket: Tensor
    source: Tensor
    tensors: list[Tensor]
    needs: tuple[bool, ...]
    writes: tuple[int, int]  # These are the write counts of the result and of the source.
    # Each tells whether one result on the way has been hooked since.
    passed_by: tuple[Callable[[], bool], ...]

    def still_made(self, result: Tensor) -> bool:
        """Tell whether nobody has written to the result, or waits for the gradient that would pass it by."""
        writes = _compat.write_count(result), _compat.write_count(self.source)
        return writes == self.writes and not _compat.watch_for_hooks(result)()


class TiledPart(Tileable):
    """This mixin tiles a module that maps each token to another."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._tiles or kwargs or len(args) != 1 or not _is_tokens(args[0]) or is_too_short(args[0]):
            return super().forward(*args, **kwargs)
        inputs = args[0]
        part = _compat.unguarded(self)
        names = _tensor_names(part)
        tensors = [tensor_at(self, name) for name in names]
        autocast = autocast_of(inputs.device)
        if any([is_distributed(type(each)) for each in tensors]):
            return super().forward(inputs)
        width = operator.index(inputs.shape[-1])
        kinds = tuple([(t.dtype, t.requires_grad) for t in tensors])
        found = _look_up(part, inputs.ndim, width, inputs.dtype, inputs.device, autocast, kinds)
        if found is None:
            return super().forward(inputs)
        key, result, reached = found
        tensors = [each if flag else each.detach() for each, flag in zip(tensors, reached, strict=True)]
        if not torch.compiler.is_compiling():
            return _run_eagerly(self, key, result, inputs, tensors)
        # Nothing reads this, so it leaves the graph again. But Dynamo now guards what the part reads.
        super().forward(inputs.new_zeros(*[1] * (inputs.ndim - 1), inputs.shape[-1]))
        return run_as_one_operator(self, key, result, inputs, tensors)


def may_be_a_part(module: nn.Module) -> bool:
    """Tell whether a module has weights and takes one argument. torch's own layers are lean already."""
    is_a_layer = type(module).forward.__module__.startswith("torch.") and not list(module.children())
    if is_a_layer or "forward" in vars(module) or type(module).forward is nn.Module.forward:
        return False
    parameters = inspect.signature(module.forward).parameters.values()
    required = [
        p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    return len(required) <= 1 and len(tensor_names(module)) > 0


def _is_tokens(item: object) -> bool:
    if not isinstance(item, Tensor) or is_distributed(type(item)) or item.is_nested:
        return False
    return item.ndim > 1 and item.is_floating_point()


@_compat.at_trace_time
def _tensor_names(unguarded: nn.Module | None) -> tuple[str, ...]:
    return tensor_names(_compat.module_behind(unguarded))


@_compat.at_trace_time
def _look_up(unguarded: nn.Module | None, *fields: Any) -> tuple[str, ResultKind, tuple[bool, ...]] | None:
    """Return a key for the finding, the kind of the result, and the tensors that get a gradient."""
    part = _compat.module_behind(unguarded)
    names = tensor_names(part)
    call = Call(*fields)
    checked = call._replace(device=device_to_probe(call.device))
    situation = state_of(part), tuple(tensor_at(part, name).shape for name in names), checked
    finding = finding_for(
        part, situation, lambda: examining(functools.partial(examine, part, names, checked))
    )
    if finding is None:
        return None
    traced = finding.traced

    def make(part: nn.Module, tiles: int) -> Stage:
        return Stage(replica_of(part, dict.fromkeys(names)), names, call.autocast, tiles, traced.idle_gemms)

    return (
        key_for((names, call, finding), make),
        (traced.width, traced.dtype, not traced.gemms),
        finding.reached,
    )


def _run_eagerly(
    part: TiledPart,
    key: str,
    result: ResultKind,
    inputs: Tensor,
    tensors: list[Tensor],
) -> Tensor:
    needs = tuple([each.requires_grad for each in (inputs, *tensors)])
    stages = [stage_for(part, key)]
    source = None
    passed_by: tuple[Callable[[], bool], ...] = ()
    origin = _origins.get(inputs)
    if origin is not None and origin.still_made(inputs) and not _compat.has_hooks(part):
        passed_by = *origin.passed_by, _compat.watch_for_hooks(inputs)
        stages = [*stages_of(origin.ticket), *stages]
        source = origin.source
        inputs = inputs.detach()
        tensors = origin.tensors + tensors
        needs = origin.needs + needs[1:]
    with _compat.without_modes():
        ticket = ticket_for(stages, inputs)
    values: Tensor = Tiled.apply(ticket, result, needs, inputs, source, *tensors)
    if passed_by and values.grad_fn is not None:
        values.grad_fn.register_prehook(functools.partial(_refuse_late_hooks, passed_by))
    if values.requires_grad and not _compat.has_hooks(part):
        first = inputs if source is None else source
        writes = _compat.write_count(values), _compat.write_count(first)
        _origins[values] = _Origin(ticket, first, tensors, needs, writes, passed_by)
    return values


def _refuse_late_hooks(passed_by: tuple[Callable[[], bool], ...], _: object) -> None:
    if any(is_hooked() for is_hooked in passed_by):
        raise RuntimeError(
            "A tensor between two tiled parts was hooked after the second had run, and its gradient never "
            "exists. Hook it before that, or use a policy without `tiles`."
        )
