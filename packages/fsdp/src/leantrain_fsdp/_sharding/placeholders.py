"""Let `zero_grad` reach the gradients that `no_sync` holds back outside of the parameters.

Meanwhile a parameter without a gradient of its own has a *placeholder* in its place: one negative zero, in
the parameter's shape. What happens to the placeholder is done to the held-back gradient at the next backward.
"""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _compat
from .._layout import local_part, sharded_like


class _Watched(NamedTuple):
    gradient: Tensor
    writes: int
    is_placeholder: bool


@functools.cache
def _counting_writes_to_data(kind: type[Tensor]) -> type[Tensor]:
    """Return a class for a watched gradient, since a write through a plain ``.data`` is not counted."""

    def replace(gradient: Tensor, values: Tensor) -> None:
        Tensor.data.__set__(gradient, values)  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(gradient)

    namespace = {"data": property(Tensor.detach, replace), "__torch_function__": _compat.plain_torch_function}
    return type(kind.__name__, (kind,), namespace | {"__slots__": ()})


class Placeholders:
    def __init__(self, drop: Callable[[Tensor, bool, bool], None]) -> None:
        """`drop` gets a parameter, whether it got None and not zeros, and whether it had a placeholder."""
        self._drop = drop
        self._watched = dict[Tensor, _Watched]()

    def hand_out(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if parameter.requires_grad and parameter not in self._watched:
                if is_placeholder := parameter.grad is None:
                    local = local_part(parameter)
                    parameter.grad = sharded_like(parameter, local.new_full((), -0.0).expand(local.shape))
                assert parameter.grad is not None
                self._watched[parameter] = _Watched(parameter.grad, _writes(parameter.grad), is_placeholder)
                parameter.grad.__class__ = _counting_writes_to_data(type(parameter.grad))

    def outstanding(self) -> list[Tensor]:
        self.review(self._watched)
        return list(self._watched)

    def take_back(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Review the placeholders and remove them, so that real gradients can arrive."""
        parameters = list(self._watched if parameters is None else parameters)
        self.review(parameters)
        for parameter in parameters:
            if parameter in self._watched and self._stop_watching(parameter).is_placeholder:
                parameter.grad = None

    def _stop_watching(self, parameter: Tensor) -> _Watched:
        watched = self._watched.pop(parameter)
        watched.gradient.__class__ = type(watched.gradient).__bases__[0]
        return watched

    def review(self, parameters: Iterable[Tensor]) -> None:
        for parameter in list(parameters):
            watched = self._watched.get(parameter)
            gradient = parameter.grad
            if watched is None or (gradient is watched.gradient and _writes(gradient) == watched.writes):
                continue
            if gradient is not None and not _is_zeroed(gradient):
                raise RuntimeError(
                    "A gradient was edited while no_sync held a part of it back. Edit gradients after the "
                    "last micro-batch, or drop these with zero_grad()."
                )
            self._stop_watching(parameter)
            self._drop(parameter, gradient is None, watched.is_placeholder)
            if gradient is watched.gradient and watched.is_placeholder:
                parameter.grad = torch.zeros_like(parameter)


def _writes(gradient: Tensor) -> int:
    return _compat.write_count(gradient) + _compat.write_count(local_part(gradient))


def _is_zeroed(gradient: Tensor) -> bool:
    local = local_part(gradient)
    return not _compat.has_values(local) or not (local.any() or local.signbit().any())
