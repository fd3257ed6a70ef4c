"""Offer the candidates that torch itself has on a GPU: its two BLAS libraries, and TunableOp's solutions."""

import functools
import itertools
import math
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from torch.cuda import tunable

from .._compat import allows_split_k, float32_precision, tunableop_has_solutions
from .._formats.tunableop import TunableOpEntry, TunableOpFile, entry_for
from .._gemm import Gemm, run_default
from .._problem import Problem, problem_of
from .._settings import settings
from .candidate import Candidate

TUNABLEOP = "tunableop"
# torch's switches are for the whole process, and each thread must restore the user's.
_switches = threading.RLock()


def candidates() -> list[Candidate]:
    names = ("rocblas", "hipblaslt") if torch.version.hip else ("cublas", "cublaslt")
    libraries = [
        Candidate(name, functools.partial(_run_with, library), lambda problem: not problem.is_scaled)
        for name, library in zip(names, ("cublas", "cublaslt"), strict=True)  # ROCm's go by these names too
    ]
    return [
        *libraries,
        Candidate(TUNABLEOP, _run_solution, _tunableop_competes, _search, _restore, needs_exact_shape=True),
    ]


def _run_with(library: str, gemm: Gemm) -> None:
    with _switches:
        before = torch.backends.cuda.preferred_blas_library()
        torch.backends.cuda.preferred_blas_library(library)
        try:
            run_default(gemm)
        finally:
            torch.backends.cuda.preferred_blas_library(before)


def _tunableop_competes(problem: Problem) -> bool:
    """If the user has enabled TunableOp, it is part of the default. Its solutions may split K."""
    with _switches:
        return tunableop_has_solutions() and allows_split_k(problem.dtypes[0]) and not tunable.is_enabled()


@contextmanager
def _tunableop(*, searching: bool) -> Iterator[None]:
    with _switches:
        was_searching = tunable.tuning_is_enabled()
        tunable.tuning_enable(searching)
        tunable.enable(True)
        try:
            yield
        finally:
            tunable.enable(False)
            tunable.tuning_enable(was_searching)


def _run_solution(gemm: Gemm) -> None:
    with _tunableop(searching=False):
        run_default(gemm)


def _search(gemm: Gemm) -> str:
    """Let TunableOp choose among the vendor's solutions. The note is the row that it would write."""
    with _switches, ExitStack() as stack:
        tunable.get_results()  # Its first use settles the name of the user's file, and reads that.
        stack.callback(tunable.set_filename, tunable.get_filename())
        tunable.set_filename(os.devnull)
        for read, write, ours in (
            (tunable.get_max_tuning_duration, tunable.set_max_tuning_duration, settings.max_tuning_ms),
            (
                tunable.get_max_tuning_iterations,
                tunable.set_max_tuning_iterations,
                settings.max_tuning_iterations,
            ),
        ):
            stack.callback(write, theirs := read())
            write(min(filter(None, (theirs, math.ceil(ours))), default=0))  # 0 is no limit
        with _tunableop(searching=True):
            run_default(gemm)
    problem = problem_of(gemm, float32_precision(True) if gemm.a.dtype == torch.float32 else "")
    assert problem is not None
    wanted = entry_for(problem).problem
    rows = cast(list[Any], tunable.get_results())
    for entry in itertools.starmap(TunableOpEntry, rows):
        if entry.problem == wanted and entry.solution != "Default":
            return " ".join(map(str, entry[:3]))
    raise LookupError("TunableOp has no solution beyond the default")


@functools.cache
def _restore(note: str) -> None:
    if entry := entry_in(note):
        offer(TunableOpFile(validators(), [entry]))


def entry_in(note: str) -> TunableOpEntry | None:
    cells = note.split()
    return TunableOpEntry(cells[0], cells[1], cells[2]) if len(cells) == 3 else None


def validators() -> dict[str, str]:
    return dict(tunable.get_validators())  # type: ignore[arg-type]


def offer(file: TunableOpFile) -> None:
    """Give TunableOp these solutions. It takes them only from a file, and only if its validators hold."""
    with tempfile.TemporaryDirectory() as folder:
        file.write(path := Path(folder, "solutions.csv"))
        tunable.read_file(str(path))
