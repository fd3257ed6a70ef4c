"""Define a *tile*, and what runs along with a sweep over the tiles of some tokens.

The *exponentials* of a tile are ``exp(logits - shift)``, times the slope of a soft-cap, with zero at the
target. They differ from the softmax's gradient by one factor for each token, so they can go into GEMMs before
that factor is known. A token's *shift* follows its largest logit so far, which keeps them in range.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .summary import SUMMARY_ROWS, Summary

LOWEST = -3e38  # A finite floor keeps a tile of -inf from turning into NaN.


class Tile(NamedTuple):
    values: Tensor  # (tokens, columns)
    start: int  # This is the class of the first column.
    target: Tensor  # (tokens,)
    smoothing: Tensor | None  # (columns,)


class Running(NamedTuple):
    """Holds what is known of some tokens from the tiles so far."""

    summary: Tensor
    shift: Tensor | None  # None if the tiles are to stay projections
    weighted: Tensor | None  # This is exponentials @ weight, which is rescaled in place when the shift rises.

    @staticmethod
    def first(like: Tensor, dtype: torch.dtype, weighted: Tensor | None, *, overwrites: bool) -> "Running":
        summary = like.new_zeros(SUMMARY_ROWS, len(like), dtype=dtype)
        peak = Summary(*summary).peak.fill_(LOWEST)
        return Running(summary, peak if overwrites else None, weighted)


def shift_rule(dtype: torch.dtype) -> tuple[int, int]:
    """Return a step and a headroom. The shift is the first multiple of the step from ``peak - headroom`` up.

    With fp32's range it is 0 for any peak within 32 of zero, and so it seldom rises. fp16 has none to spare.
    """
    return (1, 10) if dtype == torch.float16 else (64, 32)


def project(hidden: Tensor, weight: Tensor, bias: Tensor | None, tile: Tile) -> None:
    if bias is None:
        torch.mm(hidden, weight.T, out=tile.values)
    else:
        torch.addmm(bias, hidden, weight.T, out=tile.values)
