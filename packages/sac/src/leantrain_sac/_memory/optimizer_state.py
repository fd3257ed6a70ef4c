"""Find out what optimizers will need before they allocate it, by stepping them on the meta device."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _compat
from .._common.snapshot import local_part
from .._policy.operators import tensors_in
from .storages import StorageCounter, bytes_on
from .tracker import MemoryTracker


class OptimizerNeeds(NamedTuple):
    """Holds bytes."""

    state: int = 0
    state_to_come: int = 0
    temporaries: int = 0


_trials: dict[tuple[object, ...], OptimizerNeeds] = {}


def is_torchs_own(optimizer: Optimizer) -> bool:
    """Only those are known to change nothing but their parameters and their state when they step."""
    return type(optimizer).__module__.startswith("torch.optim.")


def state_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return tensors_in([list(each.state.values()) for each in optimizers if not _is_a_wrapper(each)])


def needs_of(
    optimizers: Iterable[Optimizer], parameters: Iterable[Tensor], device: torch.device
) -> OptimizerNeeds:
    own = [each for each in optimizers if not _is_a_wrapper(each)]
    # An optimizer that has not stepped may never do so, unless some of the model's parameters have no other.
    owners = Counter(p for each in own for group in each.param_groups for p in group["params"])
    with_one_owner = {parameter for parameter in parameters if owners[parameter] == 1}
    to_come = 0
    temporaries = 0
    for optimizer in filter(is_torchs_own, own):
        for group in optimizer.param_groups:
            stepped = [p for p in group["params"] if optimizer.state or p in with_one_owner]
            kinds = [
                (local_part(p).shape, p.dtype) for p in stepped if p.requires_grad and p.device == device
            ]
            needs = _needs_of_a_group(optimizer, group, kinds, device)
            to_come += 0 if optimizer.state else needs.state
            temporaries = max(temporaries, needs.temporaries)
    return OptimizerNeeds(bytes_on(device, state_of(own)), to_come, temporaries)


def _is_a_wrapper(optimizer: Optimizer) -> bool:
    return not {"state", "param_groups"} <= vars(optimizer).keys()


def _needs_of_a_group(
    optimizer: Optimizer,
    group: dict[str, Any],
    kinds: list[tuple[torch.Size, torch.dtype]],
    device: torch.device,
) -> OptimizerNeeds:
    alone = {kind: _trial_step(optimizer, group, *kind, count=1) for kind in set(kinds)}
    state = sum(alone[kind].state for kind in kinds)
    if group.get("fused"):
        return OptimizerNeeds(state)
    if group.get("foreach") or (group.get("foreach", False) is None and _compat.has_foreach_kernels(device)):
        # All parameters step at once, each with one temporary where a step by itself has several.
        sizes = (
            min(alone[shape, dtype].temporaries, shape.numel() * dtype.itemsize) for shape, dtype in kinds
        )
        return OptimizerNeeds(state, temporaries=sum(sizes))
    # They step one after another, and a temporary of one may last into the turn of the next.
    pairs = {kind: _trial_step(optimizer, group, *kind, count=2) for kind in alone}
    left_over = [0, *(max(0, pairs[kind].temporaries - alone[kind].temporaries) for kind in kinds)]
    peaks = (alone[kind].temporaries + more for kind, more in zip(kinds, left_over, strict=False))
    return OptimizerNeeds(state, temporaries=max(peaks, default=0))


def _trial_step(
    optimizer: Optimizer, group: dict[str, Any], shape: torch.Size, dtype: torch.dtype, count: int
) -> OptimizerNeeds:
    """Step a copy of the optimizer on `count` equal parameters. One that needs their values yields zeros."""
    # The learning rate and the like change nothing here, but whether there is any momentum does.
    options = tuple((name, value) for name, value in group.items() if isinstance(value, bool | None))
    options += tuple((name, value != 0) for name, value in group.items() if type(value) in (int, float))
    key = type(optimizer), options, shape, dtype, count
    if key not in _trials:
        _trials[key] = _step_on_the_meta_device(optimizer, group, shape, dtype, count)
    return _trials[key]


def _step_on_the_meta_device(
    optimizer: Optimizer, group: dict[str, Any], shape: torch.Size, dtype: torch.dtype, count: int
) -> OptimizerNeeds:
    storages = StorageCounter(torch.device("meta"))
    tracker = MemoryTracker(storages, lambda: storages.total)
    copy = object.__new__(type(optimizer))
    with _compat.without_modes(), torch.no_grad():
        parameters = [torch.empty(shape, dtype=dtype, device="meta") for _ in range(count)]
        for parameter in parameters:
            parameter.grad = torch.empty_like(parameter)
        plain = {name: False for name in ("foreach", "fused", "capturable") if name in group}
        vars(copy).update(vars(optimizer), state=defaultdict(dict))
        copy.param_groups = [group | plain | {"params": parameters}]
        try:
            with _compat.modes_restored_on_error(), tracker:
                inspect.unwrap(type(optimizer).step)(copy)  # This passes by the user's hooks.
        except (RuntimeError, TypeError):
            return OptimizerNeeds()
    tracker.mark()
    return OptimizerNeeds(storages.total, temporaries=tracker.intervals[0].peak - storages.total)
