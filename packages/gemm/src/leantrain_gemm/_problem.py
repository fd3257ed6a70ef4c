"""Describe a matrix product by what decides which kernel is fastest.

A *problem* is dtypes, layouts, sizes and flags: the key of a result. A *bucket* is the problems of about one
size.
"""

import math
from collections.abc import Container
from typing import NamedTuple

import torch
from torch import Tensor

from ._gemm import Gemm

PLAIN_DTYPES = ("float64", "float32", "bfloat16", "float16")
FP8_DTYPES = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
LAYOUTS = ("nn", "nt", "tn", "tt")
FLAGS = ("bias", "matrix", "accumulate", "tf32", "bf16", "frozen", "tensorwise", "rowwise", "fast")


class Problem(NamedTuple):
    """Describes ``[m, k] @ [k, n]``, `batch` times. A batch of 0 is a plain matrix product.

    Attributes:
        dtype: such as "float32". For fp8, those of both operands and of the result, joined by colons.
        layout: a letter for each operand: "n" is row-major and "t" column-major. A linear layer is "nt".
        flags: what is added ("bias", "matrix", "accumulate"); the lower precision that torch allows for
            float32 ("tf32", "bf16"); "frozen" if `b` may be packed; and for fp8, "tensorwise" or "rowwise",
            and "fast" accumulation.
    """

    dtype: str
    layout: str
    batch: int
    m: int
    n: int
    k: int
    flags: tuple[str, ...] = ()

    @property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        """List the dtypes of `a`, `b` and `out`."""
        names = self.dtype.split(":")
        return tuple(getattr(torch, name) for name in (names if self.is_scaled else 3 * names))

    @property
    def is_scaled(self) -> bool:
        return ":" in self.dtype

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        return self.batch, self.m, self.n, self.k

    @property
    def flops(self) -> int:
        return 2 * math.prod(size or 1 for size in self.sizes)

    @property
    def nbytes(self) -> tuple[int, ...]:
        """List the bytes of `a`, `b` and `out`."""
        areas = self.m * self.k, self.k * self.n, self.m * self.n
        return tuple(
            (self.batch or 1) * n * dtype.itemsize for n, dtype in zip(areas, self.dtypes, strict=True)
        )

    def __str__(self) -> str:
        sizes = "x".join(str(size) for size in self.sizes if size)
        return " ".join((self.dtype, self.layout, sizes, *self.flags))


def bucket_of(problem: Problem) -> Problem:
    """Round each size up to a power of two. Results may be shared within such a bucket."""
    batch, m, n, k = (size and 1 << (size - 1).bit_length() for size in problem.sizes)
    return problem._replace(batch=batch, m=m, n=n, k=k)


def differs_only_in_tokens(first: Problem, second: Problem) -> bool:
    """Tell whether two problems of one bucket may be the same product at another length.

    Any one size may count tokens; in attention's batches several do.
    """
    return first.batch > 0 or sum(a != b for a, b in zip(first.sizes, second.sizes, strict=True)) <= 1


def halved(problem: Problem) -> Problem:
    """Return the problem with half of its batch, or else of its largest size.

    That stays as aligned as it was.
    """
    if problem.batch > 16:
        return problem._replace(batch=problem.batch // 2)
    batch, m, n, k = problem.sizes
    size = max(problem.sizes)
    half = size // 128 * 64 + size % 64 if size >= 128 else (size + 1) // 2
    index = problem.sizes.index(size)
    batch, m, n, k = (half if i == index else old for i, old in enumerate(problem.sizes))
    return problem._replace(batch=batch, m=m, n=n, k=k)


def layout_of(matrix: Tensor) -> str | None:
    """Return "n" for row-major and "t" for column-major.

    None is for what no BLAS takes: a broadcast, overlapping or doubly strided matrix.
    """
    (rows, columns) = matrix.shape[-2:]
    (row_step, column_step) = matrix.stride()[-2:]
    if (column_step == 1 or columns == 1) and (row_step >= columns or rows == 1):
        return "n"
    return "t" if (row_step == 1 or rows == 1) and (column_step >= rows or columns == 1) else None


def problem_of(gemm: Gemm, *flags: str) -> Problem | None:
    """Describe a call, or return None to leave it to torch: an empty, unusual or wrong one."""
    a, b, out, addend = gemm[:4]
    tensors = [a, b, out, *([] if addend is None else [addend]), *(gemm.scales or ())]
    if any(tensor.device != a.device or not tensor.numel() or tensor.is_neg() for tensor in tensors):
        return None
    if (
        a.shape[:-2] != b.shape[:-2]
        or a.shape[-1] != b.shape[-2]
        or out.shape != (*a.shape[:-1], b.shape[-1])
    ):
        return None
    layout = f"{layout_of(a)}{layout_of(b)}"
    if layout not in LAYOUTS or layout_of(out) != "n" or not (out.dim() == 2 or out.is_contiguous()):
        return None
    names = [str(tensor.dtype).removeprefix("torch.") for tensor in (a, b, out)]
    found = {*flags, _addend_flag(gemm), _scaling_flag(gemm), "fast" if gemm.fast_accumulation else ""}
    dtype = names[0] if gemm.scales is None and len(set(names)) == 1 else ":".join(names)
    sizes = len(a) if a.dim() == 3 else 0, a.shape[-2], b.shape[-1], b.shape[-2]
    problem = Problem(dtype, layout, *sizes, in_order(found))
    return problem if None not in found and is_valid(problem) else None


def in_order(flags: Container[str | None]) -> tuple[str, ...]:
    return tuple(flag for flag in FLAGS if flag in flags)


def is_valid(problem: Problem) -> bool:
    *operands, result = problem.dtype.split(":")
    scaling = {"tensorwise", "rowwise"} & set(problem.flags)
    return (
        result in PLAIN_DTYPES
        and (len(operands), len(scaling)) in ((0, 0), (2, 1))
        and set(operands) <= set(FP8_DTYPES)
        and problem.layout in LAYOUTS
        and set(problem.flags) <= set(FLAGS)
        and problem.batch >= 0
        and 0 < min(problem.sizes[1:]) <= max(problem.sizes) < 2**31
    )


def _addend_flag(gemm: Gemm) -> str | None:
    addend = gemm.addend
    out = gemm.out
    if addend is None or addend is out:
        return "" if addend is None else "accumulate"
    pairs = zip(reversed(addend.shape), reversed(out.shape), strict=False)
    if addend.dtype != out.dtype or addend.dim() > out.dim() or any(a not in (1, b) for a, b in pairs):
        return None
    return "bias" if addend.expand_as(out).stride(-2) == 0 or addend.dim() < 2 else "matrix"


def _scaling_flag(gemm: Gemm) -> str | None:
    if gemm.scales is None:
        return ""
    if any(scale.dtype != torch.float32 for scale in gemm.scales):
        return None
    if all(scale.numel() == 1 for scale in gemm.scales):
        return "tensorwise"
    rows, columns = gemm.out.shape
    return "rowwise" if [scale.shape for scale in gemm.scales] == [(rows, 1), (1, columns)] else None
