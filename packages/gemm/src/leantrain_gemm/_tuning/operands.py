"""Make random operands for tuning. The caller's could be all zeros, on which a wrong kernel looks right."""

import math

import torch
from torch import Tensor

from .._gemm import Gemm
from .._problem import Problem

_PERIOD = 65_521  # This is a prime, so that neighbouring rows differ.
_ALIGNMENT = 64  # This counts elements.


def set_bytes(problem: Problem) -> int:
    """Return a bound on the bytes of the operands and the result of one call."""
    left, right, result = problem.nbytes
    return left + right + result * (2 if "matrix" in problem.flags else 1) + 4 * 8 * _ALIGNMENT


class Operands:
    """Holds several copies of a problem's operands, so that a call finds none of its data in a cache.

    A frozen weight has one, to pack.
    """

    def __init__(self, problem: Problem, device: torch.device, copies: int) -> None:
        self._problem = problem
        self._device = device
        self._turn = 0
        self._buffers: list[Tensor] = []
        left, right, result = problem.dtypes
        m, n, k = problem.sizes[1:]
        batch = (problem.batch,) if problem.batch else ()
        self._a = self._copies(copies, (*batch, m, k), left, problem.layout[0])
        self._b = self._copies(
            1 if "frozen" in problem.flags else copies, (*batch, k, n), right, problem.layout[1]
        )
        self._out = self._copies(copies, (*batch, m, n), result)
        self._addend = None
        self._scales = None
        if "matrix" in problem.flags:
            self._addend = self._copies(copies, (*batch, m, n), result)
        elif "bias" in problem.flags:
            self._addend = self._copies(1, (n,), result)
        if problem.is_scaled:
            shapes = ((m, 1), (1, n)) if "rowwise" in problem.flags else ((), ())
            self._scales = _scale(shapes[0], device), _scale(shapes[1], device)
        self.refill()

    def refill(self) -> None:
        for seed, buffer in enumerate(self._buffers):
            _fill(buffer, seed)

    def next(self) -> Gemm:
        self._turn += 1
        return self._set(self._turn)

    def for_checking(self) -> Gemm:
        """Return operands that hold the same values each time. `out` starts as NaN, unless it is added to."""
        gemm = self._set(0)
        if gemm.addend is gemm.out:
            _fill(gemm.out.view(-1), seed=99)
        else:
            gemm.out.fill_(math.nan)
        return gemm

    def _set(self, turn: int) -> Gemm:
        a, b, out = (copies[turn % len(copies)] for copies in (self._a, self._b, self._out))
        addend = None if self._addend is None else self._addend[turn % len(self._addend)]
        flags = self._problem.flags
        return Gemm(a, b, out, out if "accumulate" in flags else addend, 1, 1, self._scales, "fast" in flags)

    def _copies(self, count: int, shape: tuple[int, ...], dtype: torch.dtype, layout: str = "n") -> Tensor:
        if layout == "t":
            return self._copies(count, (*shape[:-2], shape[-1], shape[-2]), dtype).mT
        size = math.prod(shape)
        buffer = torch.empty(count, size + -size % _ALIGNMENT, dtype=dtype, device=self._device)
        self._buffers.append(buffer.view(-1))
        return buffer[:, :size].view(count, *shape)


def _fill(buffer: Tensor, seed: int) -> None:
    """Fill a buffer with a repeating random pattern, since copying is many times faster than drawing."""
    period = min(len(buffer), _PERIOD)
    generator = torch.Generator().manual_seed(seed)
    dtype = torch.promote_types(buffer.dtype, torch.float32) if buffer.itemsize > 1 else torch.float32
    pattern = torch.randn(period, generator=generator, dtype=dtype, device="cpu").to(buffer)
    whole = len(buffer) - len(buffer) % period
    buffer[:whole].view(-1, period).copy_(pattern)
    buffer[whole:].copy_(pattern[: len(buffer) - whole])


def _scale(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.linspace(0.75, 1.25, math.prod(shape), dtype=torch.float32, device=device).view(shape)
