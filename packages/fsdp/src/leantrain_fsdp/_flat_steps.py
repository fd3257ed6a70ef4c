"""Step a flat parameter piece by piece, so that the optimizer passes over the pieces that no rank has used.

With ``use_orig_params=False`` the optimizer sees one tensor for each unit, and keeps one *counter* of each
kind for it, such as Adam's `step`. Once a piece has been passed over, each piece needs counters of its own.
"""

import inspect
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import _compat

State = dict[str, Any]
# For each piece, its counters, or None if it has never been stepped.
_counters: "WeakKeyDictionary[Optimizer, dict[Tensor, list[State | None]]]" = WeakKeyDictionary()


def is_in_pieces(optimizer: Optimizer, flat: Tensor) -> bool:
    return flat in _counters.get(optimizer, ())


@torch.no_grad()
def step_in_pieces(optimizer: Optimizer, flat: Tensor, used: list[bool]) -> None:
    if not type(optimizer).__module__.startswith("torch.optim."):
        raise RuntimeError(
            f"No rank has used some of a block's parameters, and {type(optimizer).__name__} would still move "
            "them, since it sees the block as one tensor. Pass use_orig_params=True to shard()."
        )
    assert flat.grad is not None
    places = _compat.places_in_the_shard(flat)
    state = optimizer.state[flat]
    shared = {name: value for name, value in state.items() if not _is_per_element(value)}
    counters = _counters.setdefault(optimizer, {}).setdefault(
        flat, [_copied(shared) if state else None for _ in places]
    )
    # A double of the optimizer takes the pieces for its parameters, and runs no hooks.
    double = object.__new__(type(optimizer))
    pieces = {}
    vars(double).update(vars(optimizer), state=type(optimizer.state)(dict))
    for index, place in enumerate(places):
        if used[index]:
            piece = pieces[index] = flat.detach()[place]
            piece.grad = flat.grad[place]
            if (own := counters[index]) is not None:
                views = {name: value[place] for name, value in state.items() if _is_per_element(value)}
                double.state[piece] = own | views
    group = next(group for group in optimizer.param_groups if any(each is flat for each in group["params"]))
    double.param_groups = [group | {"params": list(pieces.values())}]
    inspect.unwrap(type(optimizer).step)(double)

    for index, piece in pieces.items():
        counters[index] = own = {}
        for name, value in double.state[piece].items():
            if _is_per_element(value):
                if name not in state:
                    state[name] = value.new_zeros(flat.shape)
                state[name][places[index]] = value
            else:
                own[name] = value
                state.setdefault(name, value)


def _is_per_element(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _copied(counters: State, device: torch.device | None = None) -> State:
    return {k: v.to(device, copy=True) if isinstance(v, Tensor) else v for k, v in counters.items()}


def add_own_counters(model: nn.Module, optimizer: Optimizer, states: dict[str, State]) -> None:
    """Correct an optimizer's state by parameter name, in which FSDP1 has repeated each unit's counters."""
    for flat, counters in _counters.get(optimizer, {}).items():
        for name, own in zip(_compat.pieces_of(flat, model), counters, strict=True):
            if own is None:
                states.pop(name, None)
            elif name in states:
                states[name] = states[name] | own


def take_own_counters(model: nn.Module, optimizer: Optimizer, states: dict[str, State]) -> None:
    """Keep the counters of a state that is to be loaded, and make them alike, since FSDP1 demands that."""
    _counters.pop(optimizer, None)
    for flat in [
        each for group in optimizer.param_groups for each in group["params"] if _compat.is_flat(each)
    ]:
        shapes = _compat.pieces_of(flat, model)
        found = [states.get(name) or None for name in shapes]
        counters = [each and {k: v for k, v in each.items() if not _is_per_element(v)} for each in found]
        if any(each != counters[0] for each in counters):
            first = next(each for each in found if each is not None)
            for name, shape in shapes.items():
                own = states.get(name) or {}
                states[name] = {
                    key: own.get(key, torch.zeros(shape, dtype=value.dtype))
                    if _is_per_element(value)
                    else value
                    for key, value in first.items()
                }
            # Fused optimizers count on the device.
            is_fused = any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)
            moved = [each and _copied(each, flat.device if is_fused else None) for each in counters]
            _counters.setdefault(optimizer, {})[flat] = moved
