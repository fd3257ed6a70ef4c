"""Find out what optimizers need before they allocate it, by a step on the meta device."""

import inspect
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch

from .. import _compat
from .._policy.operators import tensors_in
from .._snapshot import local_part
from .ledger import Ledger
from .watch import Watch


class OptimizerNeeds(NamedTuple):
    """Holds bytes."""

    state: int = 0
    state_to_come: int = 0
    temporaries: int = 0


def can_be_rehearsed(optimizer: Any) -> bool:
    """Only torch's own are known to change nothing but their parameters and their state."""
    return type(optimizer).__module__.startswith("torch.optim.")


def needs_of(optimizers: list[Any], parameters: list[Any], device: torch.device) -> OptimizerNeeds:
    own = [each for each in optimizers if {"state", "param_groups"} <= vars(each).keys()]  # no wrappers
    state = Ledger(device).bytes_of(tensors_in([list(each.state.values()) for each in own]))
    to_come = temporaries = 0
    # One that has not stepped may never do so, unless it is the only one for some of the model's parameters.
    owners = Counter(p for each in own for group in each.param_groups for p in group["params"])
    sole = {parameter for parameter in parameters if owners[parameter] == 1}
    for optimizer in filter(can_be_rehearsed, own):
        for group in optimizer.param_groups:
            stepped = group["params"] if optimizer.state else [p for p in group["params"] if p in sole]
            trained = [p for p in stepped if p.requires_grad and p.device == device]
            kinds = [(local_part(p).shape, p.dtype) for p in trained]
            alone = {kind: _rehearse(optimizer, group, *kind, 1) for kind in set(kinds)}
            if not optimizer.state:
                to_come += sum(alone[kind][0] for kind in kinds)
            if group.get("fused"):
                continue
            if group.get("foreach") or (
                group.get("foreach", False) is None and _compat.has_foreach_kernels(device)
            ):
                # All parameters at once, with one temporary for each where a single step has several.
                needs = [sum(min(alone[kind][1], kind[0].numel() * kind[1].itemsize) for kind in kinds)]
            else:  # one after another, and a temporary may last into the next one's turn
                left = {kind: _rehearse(optimizer, group, *kind, 2)[1] - alone[kind][1] for kind in alone}
                before = [0, *(max(0, left[kind]) for kind in kinds)]
                needs = [alone[kind][1] + more for kind, more in zip(kinds, before, strict=False)]
            temporaries = max([temporaries, *needs])
    return OptimizerNeeds(state, to_come, temporaries)


def _rehearse(
    optimizer: Any, group: dict[str, Any], shape: torch.Size, dtype: torch.dtype, count: int
) -> tuple[int, int]:
    """Return the bytes of state and of temporaries for equal parameters, or zeros if that needs values."""
    ledger, double = Ledger(torch.device("meta")), object.__new__(type(optimizer))
    watch = Watch(ledger, lambda: ledger.total)
    with _compat.without_modes(), torch.no_grad():
        parameters = [torch.empty(shape, dtype=dtype, device="meta") for _ in range(count)]
        for parameter in parameters:
            parameter.grad = torch.empty_like(parameter)
        plain = {name: False for name in ("foreach", "fused", "capturable") if name in group}
        vars(double).update(vars(optimizer), state=defaultdict(dict))
        double.param_groups = [group | plain | {"params": parameters}]
        try:
            with watch:
                inspect.unwrap(type(optimizer).step)(double)  # without the user's hooks
        except (RuntimeError, TypeError):
            return 0, 0
    watch.mark()
    return ledger.total, watch.stretches[0].peak - ledger.total
