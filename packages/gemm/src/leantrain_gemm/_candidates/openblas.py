"""Run the OpenBLAS that NumPy's wheels bring, on torch's threads.

With a pool of its own it would be slower than torch's kernel in a real step: each pool spins after its work,
on the cores that the other needs next.
"""

import collections
import ctypes
import functools
import itertools
import threading
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import openmp_parallel
from .._gemm import Gemm
from .._problem import layout_of

_ROW_MAJOR = 101
_AS_IT_IS = 111
_TRANSPOSED = 112
_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_lock = threading.Lock()


class _Library(NamedTuple):
    version: str
    products: dict[torch.dtype, Any]
    get_threads: Any
    set_threads: Any


@functools.cache
def _library() -> _Library | None:
    numpy = find_spec("numpy")
    files = [*Path(numpy.origin).parents[1].glob("numpy.libs/*openblas64*")] if numpy and numpy.origin else []
    if not files or openmp_parallel() is None:
        return None
    library = ctypes.CDLL(str(files[0]))
    prefix = "scipy_" if "scipy" in files[0].name else ""

    def function(name: str, result: Any, *arguments: Any) -> Any:
        return ctypes.CFUNCTYPE(result, *arguments)((f"{prefix}{name}64_", library))

    def product(name: str, real: object) -> Any:
        option = ctypes.c_int
        size = ctypes.c_int64
        matrix = (ctypes.c_void_p, ctypes.c_int64)
        return function(name, None, *[option] * 3, *[size] * 3, real, *matrix, *matrix, real, *matrix)

    return _Library(
        function("openblas_get_config", ctypes.c_char_p)().decode().split()[1],
        {
            torch.float32: product("cblas_sgemm", ctypes.c_float),
            torch.float64: product("cblas_dgemm", ctypes.c_double),
        },
        function("openblas_get_num_threads", ctypes.c_int),
        function("openblas_set_num_threads", None, ctypes.c_int),
    )


def version() -> str | None:
    library = _library()
    return None if library is None else library.version


def run(gemm: Gemm) -> None:
    library = _library()
    threads = torch.get_num_threads()
    assert library is not None
    if gemm.addend is not None and gemm.addend is not gemm.out:
        gemm.out.copy_(gemm.addend)
    calls = itertools.starmap(library.products[gemm.out.dtype], list(_pieces(gemm, threads)))
    # Each thread drains the iterator. No Python code runs there, so ctypes cannot swallow a Ctrl-C.
    task = _Task(functools.partial(collections.deque, calls))
    with _lock:
        own_threads = library.get_threads()
        try:
            library.set_threads(1)
            openmp_parallel()(task, None, threads, 0)
        finally:
            library.set_threads(own_threads)


def _pieces(gemm: Gemm, threads: int) -> Iterator[tuple[Any, ...]]:
    """Yield OpenBLAS's arguments for each block of the result."""
    a, b, out = map(_Matrix.of, gemm[:3])
    (m, n) = gemm.out.shape[-2:]
    k = gemm.a.shape[-1]
    batch = len(gemm.out) if gemm.out.dim() == 3 else 1
    alpha = gemm.alpha
    beta = 0 if gemm.addend is None else gemm.beta
    height, width = _block_size(m, n, 1 if batch % threads == 0 or batch > 4 * threads else threads)
    for item, row, column in itertools.product(range(batch), range(0, m, height), range(0, n, width)):
        sizes = min(height, m - row), min(width, n - column), k
        operands = *a.at(item, row, 0), *b.at(item, 0, column)
        yield _ROW_MAJOR, a.order, b.order, *sizes, alpha, *operands, beta, *out.at(item, row, column)


@functools.lru_cache(1024)
def _block_size(m: int, n: int, blocks: int) -> tuple[int, int]:
    """Cut the result into blocks as square as can be, since each packs its own rows and columns."""
    grids = [(rows, blocks // rows) for rows in range(1, blocks + 1) if blocks % rows == 0]
    return min(((-(-m // rows), -(-n // columns)) for rows, columns in grids), key=sum)


class _Matrix(NamedTuple):
    address: int
    steps: tuple[int, ...]  # These are the bytes to the next matrix, row and column.
    order: int
    leading: int

    @classmethod
    def of(cls, tensor: Tensor) -> "_Matrix":
        (rows, columns) = tensor.shape[-2:]
        strides = (0, *tensor.stride())[-3:]
        steps = tuple(stride * tensor.itemsize for stride in strides)
        if layout_of(tensor) == "n":
            return cls(tensor.data_ptr(), steps, _AS_IT_IS, max(strides[1], columns))
        return cls(tensor.data_ptr(), steps, _TRANSPOSED, max(strides[2], rows))

    def at(self, item: int, row: int, column: int) -> tuple[int, int]:
        return self.address + item * self.steps[0] + row * self.steps[1] + column * self.steps[
            2
        ], self.leading
