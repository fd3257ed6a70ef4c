"""Tell whether a kernel's result is torch's, to rounding.

A trial compares every element. A *spot check* compares a few, of a real call, with fp64.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._gemm import Gemm
from .._problem import Problem

_SAMPLED_LINES = 12
_LEAST_TERMS = 1024
_PIECES = 16
_LEAST_PIECE = 4096  # Comparing in pieces needs only a fraction of a result's memory.


def _precisions(problem: Problem) -> tuple[float, float]:
    """Return the relative error of rounding once, and that which a sum of k terms gathers."""
    rounding = torch.finfo(problem.dtypes[2]).eps
    summing = min(rounding, torch.finfo(torch.float32).eps) * math.sqrt(problem.k)
    if "bf16" in problem.flags:
        rounding = 2**-7
    elif "tf32" in problem.flags or problem.is_scaled:  # fp8 matrix units add up in about 14 bits.
        rounding = max(rounding, 2**-10)
    return 2 * rounding, 4 * summing


def agrees(actual: Tensor, expected: Tensor, problem: Problem) -> bool:
    """Tell whether two results agree in every element.

    They must come from random operands, whose elements are all of one scale.
    """
    rounding, summing = _precisions(problem)
    size = max(actual.numel() // _PIECES, _LEAST_PIECE)
    pieces = (tensor.view(-1).split(size) for tensor in (actual, expected))
    scale = expected.view(-1)[:_LEAST_PIECE].double().square().mean().sqrt().clamp(min=1).item()
    verdicts = [
        ((got - wanted).abs_() <= wanted.abs().mul_(rounding).add_(scale * (rounding + summing))).all()
        for got, wanted in zip(*pieces, strict=True)
    ]
    return bool(torch.stack(verdicts).all())


def spot_check(gemm: Gemm, problem: Problem) -> Callable[[], bool]:
    """Call this before a kernel runs, and its result after. Compares a grid that includes the edges."""
    rows, columns = (
        torch.linspace(0, size - 1, min(size, _SAMPLED_LINES), dtype=torch.float64, device="cpu")
        .long()
        .tolist()
        for size in gemm.out.shape[-2:]
    )

    def last(tensor: Tensor) -> Tensor:
        return tensor[-1] if problem.batch else tensor

    def grid(tensor: Tensor) -> Tensor:
        whole = last(tensor.expand_as(gemm.out))
        return whole[torch.tensor(rows, device="cpu")[:, None], columns].double()

    def sums(left: Tensor, right: Tensor) -> Tensor:
        a = torch.stack([left[row].double() for row in rows])
        b = torch.stack([right[:, column].double() for column in columns], 1)
        return torch.stack([a @ b, a.abs_() @ b.abs_(), a.square_() @ b.square_()])

    # In pieces, since this runs at the peak of a step, and k may be a whole vocabulary.
    size = max(problem.k // _PIECES, _LEAST_TERMS)
    pieces = map(sums, last(gemm.a).split(size, 1), last(gemm.b).split(size))
    products, magnitudes, squares = torch.stack(list(pieces)).sum(0)
    factor: Any = gemm.alpha * math.prod(map(grid, gemm.scales or ()))
    addend: Any = 0 if gemm.addend is None else gemm.beta * grid(gemm.addend)
    expected = factor * products + addend
    rounding, summing = _precisions(problem)
    limits = torch.finfo(gemm.out.dtype)
    terms = 2 * rounding * squares.sqrt() + summing * magnitudes
    tolerance = rounding * (expected.abs() + abs(addend)) + abs(factor) * terms + limits.tiny
    beyond_range = ~(expected.abs() + tolerance < limits.max)
    return lambda: bool((((grid(gemm.out) - expected).abs() <= tolerance) | beyond_range).all())
