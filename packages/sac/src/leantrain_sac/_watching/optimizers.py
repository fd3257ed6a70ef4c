"""Find out what optimizers need before they allocate it, by a step on the meta device."""

import inspect
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch

from .. import _compat
from .._blocks.rehearsal import local_part
from .._policy.operators import tensors_in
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
            kinds = Counter((local_part(p).shape, p.dtype) for p in trained)
            needs = {kind: _rehearse(optimizer, group, *kind) for kind in kinds}
            if not optimizer.state:
                to_come += sum(needs[kind][0] * count for kind, count in kinds.items())
            if group.get("fused"):
                continue
            if group.get("foreach") or (group.get("foreach", False) is None and device.type == "cuda"):
                # All parameters at once, with one temporary for each where a single step has several.
                sizes = (
                    min(needs[kind][1], kind[0].numel() * kind[1].itemsize) * kinds[kind] for kind in kinds
                )
                temporaries = max(temporaries, sum(sizes))
            else:
                temporaries = max([temporaries, *(each for _, each in needs.values())])
    return OptimizerNeeds(state, to_come, temporaries)


def _rehearse(
    optimizer: Any, group: dict[str, Any], shape: torch.Size, dtype: torch.dtype
) -> tuple[int, int]:
    """Return the bytes of the state and of the temporaries for one parameter, or zeros if it needs values."""
    ledger, double = Ledger(torch.device("meta")), object.__new__(type(optimizer))
    watch = Watch(ledger, lambda: ledger.total)
    with _compat.without_modes(), torch.no_grad():
        parameter = torch.empty(shape, dtype=dtype, device="meta")
        parameter.grad = torch.empty_like(parameter)
        plain = {name: False for name in ("foreach", "fused", "capturable") if name in group}
        vars(double).update(vars(optimizer), state=defaultdict(dict))
        double.param_groups = [group | plain | {"params": [parameter]}]
        try:
            with watch:
                inspect.unwrap(type(optimizer).step)(double)  # without the user's hooks
        except (RuntimeError, TypeError):
            return 0, 0
    watch.mark()
    return ledger.total, watch.stretches[0].peak - ledger.total
