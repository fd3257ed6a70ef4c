"""Read and write the results file, which several processes may share.

A *result* is one row: a machine, a problem, each candidate's timing, and the *choice* among them.
"""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from .._gemm import DEFAULT
from .._problem import Problem, in_order, is_valid
from .machine import Machine
from .rows import PathLike, Row, as_line, locked, read_rows, write_lines

FORMAT = "leantrain-gemm"
VERSION = 1
COLUMNS = [*Machine._fields, *Problem._fields, "choice", "milliseconds", "note"]
WRONG = "wrong"
FAILED = "failed"


class Result(NamedTuple):
    """Holds the timings and the choice for one problem on one machine.

    Without a choice, it is a shape that was only recorded.
    """

    machine: Machine
    problem: Problem
    choice: str = ""
    timings: dict[str, float | str] = {}  # noqa: RUF012 - of each candidate: milliseconds, WRONG or FAILED
    note: str = ""  # The chosen candidate writes and reads this.

    def milliseconds(self, name: str) -> float:
        timing = self.timings.get(name)
        return timing if isinstance(timing, float) else math.inf

    def updated(self, newer: "Result") -> "Result":
        """Return the newer result with the older timings too, on the newer one's scale.

        A kernel that was ever wrong stays so.
        """
        if not (self.choice and newer.choice):
            return newer if newer.choice else self
        scale = newer.milliseconds(DEFAULT) / self.milliseconds(DEFAULT)
        older = {n: float(f"{t * scale:.4g}") if isinstance(t, float) else t for n, t in self.timings.items()}
        timings = older | newer.timings | {name: WRONG for name in older if older[name] == WRONG}
        return newer._replace(
            timings=timings, choice=DEFAULT if timings[newer.choice] == WRONG else newer.choice
        )


class ResultsFile:
    """Keeps the results of one file in memory.

    Several processes may add to one file. Each addition replaces it whole, under a lock.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).absolute()
        self.results: dict[tuple[Machine, Problem], Result] = {}
        self._lines: dict[tuple[Machine, Problem], str] = {}
        self._file_identity: object = None
        self.refresh()

    def refresh(self) -> bool:
        """Read the file again if it has changed, and tell whether it had."""
        identity = _identity_of(self.path.stat()) if self.path.exists() else None
        if identity == self._file_identity:
            return False
        stored = parse_results(self.path, read_rows(self.path)) if identity else []
        self.results = {}
        self._lines = {}
        self._file_identity = identity
        self.remember(stored)
        return True

    def remember(self, results: Iterable[Result]) -> None:
        for result in results:
            key = result.machine, result.problem
            self.results[key] = self.results[key].updated(result) if key in self.results else result
            self._lines[key] = _line(self.results[key])

    def add(self, results: Iterable[Result]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with locked(self.path):
            self.refresh()
            self.remember(results)
            lines = [f"{FORMAT},{VERSION}", ",".join(COLUMNS), *self._lines.values()]
            self._file_identity = _identity_of(write_lines(self.path, lines))


def _identity_of(status: os.stat_result) -> object:
    return status.st_ino, status.st_mtime_ns, status.st_size


def _line(result: Result) -> str:
    machine, problem, choice, timings, note = result
    listed = " ".join(f"{name}={timing}" for name, timing in timings.items())
    return as_line([*machine, *problem[:-1], " ".join(problem.flags), choice, listed, note])


def is_results_file(rows: list[Row]) -> bool:
    return any(row.cells[0].lower() == FORMAT for row in rows)


def parse_results(path: PathLike, rows: list[Row]) -> list[Result]:
    if not rows:
        return []
    if not is_results_file(rows):
        raise ValueError(
            f"{path} is not a results file: it has no line '{FORMAT},{VERSION}'. Choose another path. "
            "If it is TunableOp's, pass it to `leantrain-gemm tune`."
        )
    results = []
    columns = COLUMNS
    start = next(index for index, row in enumerate(rows) if is_results_file([row]))
    for row in rows[start:]:
        lowered = [cell.lower() for cell in row.cells]
        if lowered[0] == FORMAT:
            if lowered[1:2] not in ([str(VERSION)], [f"{VERSION}.0"]):
                raise ValueError(
                    f"{path} has format version {' '.join(lowered[1:2])}, and this release reads {VERSION}. "
                    "Upgrade leantrain-gemm."
                )
        elif "milliseconds" in lowered:
            columns = lowered
        elif not lowered[0].startswith("#"):
            try:
                results.append(_parse_row(dict(zip(columns, row.cells, strict=False))))
            except ValueError as error:
                raise ValueError(
                    f"{path}, line {row.number}: {error}. Correct or delete that line."
                ) from None
    return results


def _parse_row(cells: dict[str, str]) -> Result:
    def text(column: str) -> str:
        return cells.get(column, "")

    def whole(column: str) -> int:
        # A spreadsheet rounds what it shows with an exponent, so that form is refused.
        if not (digits := text(column).removesuffix(".0")).isdigit():
            raise ValueError(f"{column} must be a whole number, got {text(column)!r}")
        return int(digits)

    flags = text("flags").lower().split()
    batch, m, n, k = map(whole, ("batch", "m", "n", "k"))
    problem = Problem(text("dtype").lower(), text("layout").lower(), batch, m, n, k, tuple(flags))
    if not is_valid(problem):
        raise ValueError(f"'{problem}' is not a product that can be tuned")
    timings: dict[str, float | str] = {}
    for item in text("milliseconds").split():
        name, _, timing = item.partition("=")
        try:
            timings[name] = timing if timing in (WRONG, FAILED) else float(timing)
        except ValueError:
            raise ValueError(f"milliseconds must list pairs such as default=1.5, got {item!r}") from None
    result = Result(
        Machine(text("device"), text("libraries"), whole("threads")),
        problem._replace(flags=in_order(flags)),
        text("choice"),
        timings,
        text("note"),
    )
    for name in (DEFAULT, result.choice) if result.choice else ():
        if not 0 < result.milliseconds(name) < math.inf:
            raise ValueError(f"milliseconds has no time for {name}")
    return result
