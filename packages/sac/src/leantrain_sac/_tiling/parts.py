"""Join the *candidates* of a block, its submodules that could be parts, and tile the calls that prove fit."""

import functools
import hashlib
import inspect
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.weak import WeakTensorKeyDictionary

from .. import _compat
from .._common.joining import Mixin, join, leave
from .._common.prediction import autocast_kind, prediction_for
from .loop import Stage
from .ops import ResultKind, Tiled, stages_of, ticket_for
from .probe import Call, Finding, examine
from .replicas import OWN_STATE, replica_of, state_of, tensor_at, tensor_names

TILES = 16  # Plans and limits take so many. More would save little, and cost the host time.
_MOST_FINDINGS = 1024
_findings: dict[Hashable, Finding | str] = {}
_by_key: dict[str, tuple[tuple[str, ...], Call, Finding]] = {}  # Graphs refer to findings by these keys.
_latest: "WeakKeyDictionary[nn.Module, Finding | str]" = WeakKeyDictionary()
# Blocks share a graph, so the part that is running goes in as a tensor: its *handle*.
_parts: "WeakKeyDictionary[UntypedStorage, ref[nn.Module]]" = WeakKeyDictionary()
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


class TiledPart(Mixin):
    """This mixin runs a candidate in tiles, while its block's policy asks for that."""

    _tiles = 0
    _handle: Tensor

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._tiles or kwargs or len(args) != 1 or not _is_tokens(args[0]):
            return super().forward(*args, **kwargs)
        inputs = args[0]
        part = _compat.unguarded(self)
        names = _tensor_names(part)
        tensors = [tensor_at(self, name) for name in names]
        kind = autocast_kind(inputs.device)
        autocast = torch.get_autocast_dtype(kind) if kind and torch.is_autocast_enabled(kind) else None
        if any([_is_distributed(type(each)) for each in tensors]):
            return super().forward(inputs)
        width = operator.index(inputs.shape[-1])
        kinds = tuple([(t.dtype, t.requires_grad) for t in tensors])
        found = _look_up(part, inputs.ndim, width, inputs.dtype, inputs.device, autocast, kinds)
        if found is None:
            return super().forward(inputs)
        key, result, reached = found
        tensors = [each if flag else each.detach() for each, flag in zip(tensors, reached, strict=True)]
        needs = tuple([each.requires_grad for each in (inputs, *tensors)])
        if not torch.compiler.is_compiling():
            return _run_eagerly(self, key, result, inputs, tensors, needs)
        # Nothing reads this, so it leaves the graph again. But Dynamo now guards what the part reads.
        super().forward(inputs.new_zeros(*[1] * (inputs.ndim - 1), inputs.shape[-1]))
        return Tiled.apply(_TICKET(self._handle, key, self._tiles), result, needs, inputs, None, *tensors)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_handle" in state:
            _give_a_handle(self)


def set_tiles(block: nn.Module, tiles: int) -> None:
    """Let the block's candidates take so many tiles, or none. They stay joined until `leave_candidates`."""
    for module in block.modules():
        if tiles and module is not block and "_handle" not in vars(module) and _is_candidate(module):
            join(module, TiledPart)
            _give_a_handle(module)
        if isinstance(module, TiledPart):
            vars(module)["_tiles"] = tiles


def leave_candidates(block: nn.Module) -> None:
    for module in block.modules():
        if isinstance(module, TiledPart):
            for name in OWN_STATE:
                vars(module).pop(name, None)
            leave(module, TiledPart)


def findings_in(block: nn.Module) -> dict[str, Finding | str]:
    """Return, by path, what the latest call of each candidate found."""
    return {path: _latest[module] for path, module in block.named_modules() if module in _latest}


def expansion_of(block: nn.Module) -> float:
    """Estimate how many times the bytes of their inputs the block's tiled parts would need without tiles."""
    found = [each.traced for each in findings_in(block).values() if isinstance(each, Finding)]
    return sum(each.saved for each in found) + 2 * max((each.largest for each in found), default=0)


def _is_candidate(module: nn.Module) -> bool:
    """Tell whether a module has weights and takes one argument. torch's own layers are lean already."""
    is_a_layer = type(module).forward.__module__.startswith("torch.") and not list(module.children())
    if is_a_layer or "forward" in vars(module) or type(module).forward is nn.Module.forward:
        return False
    parameters = inspect.signature(module.forward).parameters.values()
    required = [
        p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    return len(required) <= 1 and len(tensor_names(module)) > 0


def _give_a_handle(part: nn.Module) -> None:
    with _compat.without_modes():
        handle = vars(part)["_handle"] = torch.empty(1, dtype=torch.uint8, device="cpu")
    _parts[handle.untyped_storage()] = ref(part)


@_compat.at_trace_time
def _is_distributed(kind: type) -> bool:
    return hasattr(kind, "placements")


def _is_tokens(item: object) -> bool:
    if not isinstance(item, Tensor) or _is_distributed(type(item)) or item.is_nested:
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
    # A prediction has no numbers to check, so what it finds must not serve a real step.
    checked = call if prediction_for(call.device) is None else call._replace(device=torch.device("meta"))
    situation = state_of(part), tuple(tensor_at(part, name).shape for name in names), checked
    if situation not in _findings:
        if len(_findings) >= _MOST_FINDINGS:
            _findings.clear()
        _findings[situation] = examine(part, names, checked)
    finding = _latest[part] = _findings[situation]
    if isinstance(finding, str):
        return None
    key = hashlib.sha256(repr((names, call, finding)).encode()).hexdigest()[:16]
    _by_key[key] = names, call, finding
    return key, (finding.traced.width, finding.traced.dtype, not finding.traced.gemms), finding.reached


def _stage(part: nn.Module, key: str, tiles: int) -> Stage:
    names, call, finding = _by_key[key]
    return Stage(
        replica_of(part, dict.fromkeys(names)), names, call.autocast, tiles, finding.traced.idle_gemms
    )


def _run_eagerly(
    part: TiledPart,
    key: str,
    result: ResultKind,
    inputs: Tensor,
    tensors: list[Tensor],
    needs: tuple[bool, ...],
) -> Tensor:
    stages = [_stage(part, key, part._tiles)]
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


def _ticket(handle: Tensor, key: str, tiles: int) -> Tensor:
    part = _parts[handle.untyped_storage()]()
    assert part is not None
    return ticket_for([_stage(part, key, tiles)], handle)


_TICKET = _compat.define_op(
    "ticket(Tensor handle, str key, int tiles) -> Tensor",
    _ticket,
    lambda handle, *_: torch.empty_like(handle),
)
