"""Offer the candidates for a CPU: other layouts, upcasting, oneDNN and OpenBLAS."""

import functools
import itertools

import torch
from torch import Tensor

from .. import _compat
from .._gemm import Gemm, Kernel, run_default
from .._problem import Problem, layout_of
from .._settings import MIB, settings
from . import openblas, packed_weights
from .candidate import Candidate

_TILE_MIB = 16  # malloc gives larger ones fresh pages on every call.


def candidates() -> list[Candidate]:
    found = [
        Candidate("transposed", _transposed, functools.partial(_may_copy, operand=2)),
        Candidate("relaid-a", _relaid_a, functools.partial(_may_copy, operand=0)),
        Candidate("relaid-b", _relaid_b, functools.partial(_may_copy, operand=1)),
        Candidate("upcast", functools.partial(_upcast, run_default), _is_narrow),
    ]
    if _compat.has_onednn():
        found += [
            Candidate("onednn", _onednn, _suits_onednn),
            Candidate(
                "packed",
                packed_weights.run,
                lambda p: _suits_onednn(p) and packed_weights.supports(p),
                packed_weights.make_room,
            ),
            Candidate("upcast-onednn", functools.partial(_upcast, _onednn), _is_narrow_matrix),
        ]
    if openblas.version() is not None:
        found += [
            Candidate("openblas", openblas.run, lambda problem: problem.dtype in ("float32", "float64")),
            Candidate("upcast-openblas", functools.partial(_upcast, openblas.run), _is_narrow),
        ]
    return found


def _may_copy(problem: Problem, operand: int) -> bool:
    return not problem.is_scaled and problem.nbytes[operand] <= settings.workspace_mib * MIB


def _suits_onednn(problem: Problem) -> bool:
    """Tell whether oneDNN takes the problem, with its result and row-major `a` in the workspace."""
    left, _, result = problem.nbytes
    fits = result + left * (problem.layout[0] == "t") <= settings.workspace_mib * MIB
    return fits and not problem.batch and problem.dtype in ("float32", "bfloat16", "float16")


def _is_narrow(problem: Problem) -> bool:
    return problem.dtypes[0].itemsize < 4


def _is_narrow_matrix(problem: Problem) -> bool:
    return _is_narrow(problem) and not problem.batch


def _transposed(gemm: Gemm) -> None:
    if _may_overflow(gemm):
        run_default(gemm)
    else:
        gemm.store((gemm.b.mT @ gemm.a.mT).mT)


def _may_overflow(gemm: Gemm) -> bool:
    """Tell whether the product could overflow if it were rounded before `alpha` has scaled it down."""
    return gemm.alpha != 1 and gemm.out.dtype == torch.float16


def _relaid_a(gemm: Gemm) -> None:
    run_default(gemm._replace(a=_in_the_other_layout(gemm.a)))


def _relaid_b(gemm: Gemm) -> None:
    run_default(gemm._replace(b=_in_the_other_layout(gemm.b)))


def _in_the_other_layout(matrix: Tensor) -> Tensor:
    return matrix.mT.contiguous().mT if layout_of(matrix) == "n" else matrix.contiguous()


def _onednn(gemm: Gemm) -> None:
    if _may_overflow(gemm):
        run_default(gemm)
        return
    dense = gemm.b.is_contiguous() or gemm.b.mT.is_contiguous()  # It reads a padded weight very slowly.
    gemm.store(_compat.onednn_linear(gemm.a, (gemm.b if dense else gemm.b.clone()).mT))


def _upcast(wide_kernel: Kernel, gemm: Gemm) -> None:
    """Multiply in float32, tile by tile within the workspace. The result is rounded once."""
    most_elements = int(min(settings.workspace_mib, _TILE_MIB) * MIB) // 4
    *outer, inner = _tiles([*gemm.out.shape, gemm.a.shape[-1]], most_elements)
    for place in itertools.product(*outer):
        *batch, rows, columns = place
        out = gemm.out[place]
        total = torch.empty_like(out, dtype=torch.float32, memory_format=torch.contiguous_format)
        for depth in inner:
            a = gemm.a[(*batch, rows, depth)]
            b = gemm.b[(*batch, depth, columns)]
            wide_kernel(Gemm(a.float(), b.float(), total, total if depth.start else None))
        addend, *scales = (
            None if part is None else part.expand_as(gemm.out)[place]
            for part in (gemm.addend, *(gemm.scales or ()))
        )
        gemm._replace(out=out, addend=addend, scales=tuple(scales) or None).store(total)  # type: ignore[arg-type]


def _tiles(sizes: list[int], most_elements: int) -> list[list[slice]]:
    """Return the slices of the batch, if there is one, and of m, n and k."""
    tile = list(sizes)
    while max(tile[-3:]) > 16 or max(tile[:-3], default=1) > 1:
        m, n, k = tile[-3:]
        batch = max(tile[:-3], default=1)
        if batch * (m * k + k * n + m * n) <= most_elements:
            break
        index = 0 if batch > 1 else tile.index(max(tile))
        tile[index] = (tile[index] + 1) // 2
    return [
        [slice(start, start + step) for start in range(0, size, step)]
        for size, step in zip(sizes, tile, strict=True)
    ]
