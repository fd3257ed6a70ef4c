"""Add up the groups' gradients, and give each parameter its sum once.

The groups run on twins of the parameters. So whatever waits for a gradient, as DDP and hooks do, sees the
whole batch's, and only after the last forward pass of a step has had its backward.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from .. import _compat
from .states import detached

_latest: "WeakKeyDictionary[nn.Module, ref[Link]]" = WeakKeyDictionary()


class GradientSums:
    """Holds the gradients of a holder's parameters during one backward pass."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.trained = [parameter for parameter in parameters if parameter.requires_grad]
        self._parameters = parameters
        self._marks = self._marks_of(parameters)
        self._backward: int | None = None
        self._twins: dict[Tensor, Tensor] = {}
        self._totals: dict[Tensor, Tensor] = {}  # The keys are twins.
        self._added_in_place: set[Tensor] = set()

    def is_for(self, parameters: list[Tensor]) -> bool:
        return self._marks == self._marks_of(parameters)

    def begin(self, *, in_fp32: bool) -> Callable[[Tensor], Tensor]:
        """Return what gives each parameter's twin. All calls of the holder in one backward share those."""
        if [mark[:2] for mark in self._marks] != [mark[:2] for mark in self._marks_of(self._parameters)]:
            raise RuntimeError(
                "A parameter was modified in place between forward and backward, so the groups of rows "
                "cannot run again as they did. Step the optimizer after backward."
            )
        if self._backward != _compat.current_backward():
            self._clear()
            self._backward = _compat.current_backward()
            self._twins = {parameter: self._twin_of(parameter, in_fp32) for parameter in self.trained}
        return self._substitute

    def differentiate(
        self, outputs: Sequence[Tensor], upstream: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """Run a group's backward with `create_graph`, and return the gradients of its inputs."""
        wanted = [each for each in (*inputs, *self._twins.values()) if each.requires_grad]
        gradients = torch.autograd.grad(outputs, wanted, upstream, create_graph=True, allow_unused=True)
        found = dict(zip(wanted, gradients, strict=True))
        for twin in self._twins.values():
            if (gradient := found.get(twin)) is not None:
                self._totals[twin] = self._totals[twin] + gradient if twin in self._totals else gradient
        return list(map(found.get, inputs))

    def take(self) -> list[Tensor | None]:
        gradients = [self._take(parameter) for parameter in self.trained]
        self._clear()
        return gradients

    def _take(self, parameter: Tensor) -> Tensor | None:
        if (twin := self._twins.get(parameter)) is None:
            return None
        if parameter in self._added_in_place:
            # These zeros take no memory, and still make autograd run the parameter's hooks.
            return parameter.new_zeros(()).expand_as(parameter)
        if twin in self._totals:
            return self._totals.pop(twin).to(parameter.dtype)
        gradient = twin.grad if twin.is_leaf else None
        twin.grad = None
        return gradient

    def _twin_of(self, parameter: Tensor, in_fp32: bool) -> Tensor:
        if torch.is_grad_enabled():
            return parameter.view_as(parameter)
        twin = detached(parameter, requires_grad=True)
        if in_fp32 and parameter.itemsize < torch.float32.itemsize:
            twin.register_post_accumulate_grad_hook(functools.partial(_add_in_fp32, self._totals))
        elif _only_accumulates(parameter):
            # Under gradient accumulation, a sum of our own would be a second copy of all gradients.
            twin.grad = parameter.grad
            self._added_in_place.add(parameter)
        return twin

    def _substitute(self, parameter: Tensor) -> Tensor:
        if parameter in self._twins:
            return self._twins[parameter]
        return detached(parameter, requires_grad=False) if parameter.requires_grad else parameter

    def _clear(self) -> None:
        self._backward = None
        for table in (self._twins, self._totals, self._added_in_place):
            table.clear()

    def _marks_of(self, parameters: list[Tensor]) -> list[tuple[int, int, bool]]:
        return [(id(each), _compat.write_count(each), each.requires_grad) for each in parameters]


def _add_in_fp32(totals: dict[Tensor, Tensor], twin: Tensor) -> None:
    assert twin.grad is not None
    totals[twin] = totals[twin].add_(twin.grad) if twin in totals else twin.grad.float()
    twin.grad = None


def _only_accumulates(parameter: Tensor) -> bool:
    """Tell whether this backward pass would do nothing with a gradient but add it to the one that exists."""
    has_a_gradient = parameter.is_leaf and type(parameter.grad) is Tensor and not parameter.grad.is_sparse
    is_wanted = parameter.requires_grad and _compat.is_a_full_backward()
    return has_a_gradient and is_wanted and not _compat.gradient_hooks(parameter)


class Link:
    """Holds the sums, and an empty tensor through which autograd reaches the parameters after all groups."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.sums = GradientSums(parameters)
        self.tensor: Tensor = _HandOver.apply(self.sums, *self.sums.trained)


def link_for(holder: nn.Module) -> Link:
    """Return the link of an earlier call that still waits for its backward, or else a new one."""
    parameters: list[Tensor] = list(holder.parameters())
    link = _latest[holder]() if holder in _latest else None
    if link is None or not link.sums.is_for(parameters):
        link = Link(parameters)
        _latest[holder] = ref(link)
    return link


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sums: GradientSums, *parameters: Tensor) -> Tensor:
        ctx.sums = sums
        return torch.empty(0, device=parameters[0].device if parameters else "cpu")

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.sums.take()
