"""Give the optimizer the gradients that one process would, or refuse its step.

A rank sends *filler*, which is zeros, for a parameter that it did not use. A model's `GradientSync` knows
whose gradient is only filler. If that holds on all ranks, the parameter gets no gradient, as in one process.
"""

import functools
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import _compat
from .._layout import Layout, local_part

# The numbers are alike on all ranks.
_syncs: "weakref.WeakValueDictionary[int, GradientSync]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
_retired = WeakIdKeyDictionary()
_hidden: "weakref.WeakKeyDictionary[torch.optim.Optimizer, dict[Tensor, Any]]" = weakref.WeakKeyDictionary()


class GradientSync:
    """Each mode has a subclass, which keeps `filled` up to date and holds gradients back for `no_sync`."""

    def __init__(self, layout: Layout, parameters: Iterable[nn.Parameter]) -> None:
        self.layout = layout
        self.parameters = list(parameters)
        self.filled: set[Tensor] = set()
        self.syncs = True
        _syncs[next(_numbers)] = self
        _watch_optimizers()

    def no_sync(self) -> Any:
        """Return the mode's own context for `no_sync`."""
        raise NotImplementedError

    def held_back(self) -> Iterable[Tensor]:
        """List the parameters with a gradient that the other ranks have not seen."""
        raise NotImplementedError

    def reshard(self) -> None:
        """Free the whole weights that a forward pass without backward has left, and a step would outdate."""

    def zero_grad(self, model: nn.Module, set_to_none: bool = True) -> None:
        """Stand in for the model's own, which between forward and backward finds the root's whole weights."""
        shown = [parameter for parameter in model.parameters() if isinstance(parameter, nn.Parameter)]
        nn.ParameterList(dict.fromkeys([*self.parameters, *shown])).zero_grad(set_to_none)

    def refuse_if_held_back(self, parameters: Iterable[Tensor]) -> None:
        if (held := set(self.held_back())) and not held.isdisjoint(parameters):
            raise RuntimeError(
                "These gradients are still held back by no_sync, so each rank has only its own. Run the last "
                "micro-batch outside no_sync and through every block, or drop them with zero_grad()."
            )

    @torch.no_grad()
    def settle(self, stepping: set[int], optimizer: torch.optim.Optimizer) -> None:
        """Take the gradient from those of `stepping` that no rank has used."""
        parameters = [parameter for parameter in self.parameters if id(parameter) in stepping]
        if not parameters:
            return
        self.refuse_if_held_back(parameters)
        self.reshard()
        filled = [parameter in self.filled for parameter in parameters] if self.filled else []
        self.filled.difference_update(parameters if filled else ())
        # A rank that has used everything knows the answer, and does not wait for the device.
        votes = torch.zeros(len(parameters), dtype=torch.int32, device=self.layout.device)
        if any(filled):
            votes.copy_(torch.tensor(filled))
        self._keep_if_unanimous(votes)
        if not any(filled) or not _compat.has_values(votes):
            return
        # If any are unused, then all ranks have come here.
        if unused := list(itertools.compress(parameters, votes.tolist())):
            # The user may have added to a gradient since.
            edits = [
                votes.new_zeros(()) if p.grad is None else local_part(p.grad).any().int() for p in unused
            ]
            self._keep_if_unanimous(is_empty := 1 - torch.stack(edits))
            for parameter in itertools.compress(unused, is_empty.tolist()):
                parameter.grad = None

    def _keep_if_unanimous(self, votes: Tensor) -> None:
        for group in self.layout.groups:
            dist.all_reduce(votes, dist.ReduceOp.MIN, group)


def hide_the_gradient(parameter: Tensor, optimizer: torch.optim.Optimizer) -> None:
    """Have the step that is beginning pass over a parameter, which keeps its gradient."""
    if optimizer not in _hidden:
        optimizer.register_step_post_hook(_show_the_gradients)
    _hidden.setdefault(optimizer, {})[parameter] = parameter.grad
    parameter.grad = None


def _show_the_gradients(optimizer: torch.optim.Optimizer, *_: object) -> None:
    while _hidden.get(optimizer):
        parameter, gradient = _hidden[optimizer].popitem()
        parameter.grad = gradient


def retire(parameters: Iterable[Tensor]) -> None:
    """Have optimizers refuse tensors that are not the shards, and whose training would change nothing."""
    _retired.update(dict.fromkeys(parameters, True))


def retire_state_of(parameters: Iterable[Tensor]) -> None:
    """Have optimizers refuse state of the shapes that these parameters had before they were flattened."""
    _retired.update({parameter: parameter.shape for parameter in parameters})


@functools.cache
def _watch_optimizers() -> None:
    _compat.before_optimizer_steps(_before_step)


@_compat.never_compiled
def _before_step(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not _syncs:
        return None
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if _checked.get(optimizer) != len(parameters):
        _refuse_retired(optimizer, parameters)
        _checked[optimizer] = len(parameters)

    def settle(loss: object = None) -> Any:
        stepping = set(map(id, parameters))
        for gradient_sync in list(_syncs.values()):
            gradient_sync.settle(stepping, optimizer)
        return loss

    closure = kwargs.get("closure", args[1] if len(args) == 2 else None)
    if not callable(closure):
        return settle()
    return args[:1], kwargs | {"closure": lambda: settle(closure())}


_checked: "weakref.WeakKeyDictionary[torch.optim.Optimizer, int]" = weakref.WeakKeyDictionary()


def _refuse_retired(optimizer: torch.optim.Optimizer, parameters: list[Tensor]) -> None:
    for parameter in parameters:
        before = _retired.get(parameter)
        state = optimizer.state.get(parameter, {}).values()
        is_flattened = bool(before) and before != parameter.shape
        if before is True or (is_flattened and any(getattr(each, "shape", None) == before for each in state)):
            raise RuntimeError(
                "This optimizer does not hold the model's shards, so its step would train nothing. Make the "
                "optimizer after shard(), and before the first forward pass."
            )
