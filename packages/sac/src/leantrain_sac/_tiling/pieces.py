"""Run a computation whose tiles are not simply runs of tokens, forward and backward.

A *piece* says which part of each tensor one tile reads, and to which part of the result it adds.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _compat

Index = tuple[slice, ...] | Tensor  # A tensor picks rows, and may pick one several times.
WHOLE: Index = ()


class Piece(NamedTuple):
    run: Callable[..., Tensor]
    reads: Sequence[Index]
    writes: Index


class Total:
    """Adds up the parts of a result or of a gradient. Parts that overlap are added in fp32."""

    def __init__(self, like: Tensor, shape: Sequence[int], *, overlaps: bool) -> None:
        self._dtype = like.dtype
        self._sum = like.new_zeros(
            shape, dtype=torch.promote_types(like.dtype, torch.float32) if overlaps else like.dtype
        )

    def add(self, index: Index, values: Tensor) -> None:
        if isinstance(index, Tensor):
            self._sum.index_add_(0, index, values.to(self._sum.dtype))
        else:
            self._sum[index].add_(values)

    def result(self) -> Tensor:
        return self._sum.to(self._dtype)


class PiecewiseStage(ABC):
    """The first of its `tensors` is its input."""

    autocast: torch.dtype | None
    results_overlap = False

    @abstractmethod
    def pieces(self, tensors: Sequence[Tensor], needs: Sequence[bool]) -> Iterator[Piece]:
        """`needs` tells which tensors get a gradient."""

    @abstractmethod
    def total_for(self, position: int, tensor: Tensor) -> Total:
        """Return what adds up the gradient of one of the tensors."""

    def shape_of_the_result(self, inputs: Tensor, piece: Tensor) -> tuple[int, ...]:
        return *inputs.shape[:-1], piece.shape[-1]

    def forward(self, tensors: Sequence[Tensor]) -> Tensor:
        with _compat.as_at_the_top_level(), torch.no_grad():
            return self.result([each.detach() for each in tensors])

    def result(self, tensors: Sequence[Tensor]) -> Tensor:
        """Autograd can follow this, and then keeps the results of all pieces."""
        total = None
        for piece in self.pieces(tensors, [False] * len(tensors)):
            values = self._run(piece, list(map(_read, tensors, piece.reads)))
            total = total or Total(
                values, self.shape_of_the_result(tensors[0], values), overlaps=self.results_overlap
            )
            total.add(piece.writes, values)
        assert total is not None
        return total.result()

    def backward(self, tensors: Sequence[Tensor], needs: Sequence[bool], upstream: Tensor) -> list[Tensor]:
        with _compat.as_at_the_top_level(), torch.no_grad():
            tensors = [each.detach() for each in tensors]
            totals = {
                index: self.total_for(index, tensors[index]) for index, need in enumerate(needs) if need
            }
            for piece in self.pieces(tensors, needs):
                parts = [
                    _read(each, index).detach().requires_grad_(need)
                    for each, index, need in zip(tensors, piece.reads, needs, strict=True)
                ]
                with torch.enable_grad():
                    values = self._run(piece, parts)
                given = _read(upstream.detach(), piece.writes)
                found = torch.autograd.grad(
                    values, [parts[index] for index in totals], given, allow_unused=True
                )
                for index, gradient in zip(totals, found, strict=True):
                    if gradient is not None:
                        totals[index].add(piece.reads[index], gradient)
                del parts, values, given, found, gradient
            return [totals.pop(index).result() for index in list(totals)]

    def _run(self, piece: Piece, parts: list[Tensor]) -> Tensor:
        with autocasting(parts[0].device, self.autocast):
            return piece.run(*parts)


def autocasting(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    kind = "cpu" if device.type == "meta" else device.type
    return torch.autocast(kind, dtype, enabled=dtype is not None, cache_enabled=False)


def _read(tensor: Tensor, index: Index) -> Tensor:
    return tensor.index_select(0, index) if isinstance(index, Tensor) else tensor[index]
