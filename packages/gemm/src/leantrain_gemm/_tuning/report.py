"""Say what tuning chose, and what that saves."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .._gemm import DEFAULT
from .._problem import Problem
from .tuner import ResultUsage


class ReportLine(NamedTuple):
    problem: Problem
    choice: str  # This is empty if the shape is not tuned.
    default_ms: float
    chosen_ms: float
    calls: int
    tuning_seconds: float


@dataclass(frozen=True)
class TuningReport:
    """`tuning_report` returns this. It prints as a table. Savings are estimates, from the tuned times.

    Attributes:
        lines: one for each shape, with its ``problem``, the name of its ``choice`` (empty if not tuned),
            ``default_ms``, ``chosen_ms``, ``calls`` and ``tuning_seconds``.
    """

    lines: tuple[ReportLine, ...]

    @classmethod
    def of(cls, usages: Iterable[ResultUsage]) -> "TuningReport":
        lines = []
        for usage in usages:
            result = usage.result
            default, chosen = (
                result.milliseconds(n) if result.choice else 0 for n in (DEFAULT, result.choice)
            )
            lines.append(
                ReportLine(result.problem, result.choice, default, chosen, usage.calls, usage.tuning_seconds)
            )
        return cls(tuple(lines))

    @property
    def seconds_saved(self) -> float:
        return sum(line.calls * (line.default_ms - line.chosen_ms) for line in self.lines) / 1000

    @property
    def summary(self) -> str:
        """Give the report in one line."""
        replaced = sum(line.choice not in ("", DEFAULT) for line in self.lines)
        tuned = [line.tuning_seconds for line in self.lines if line.tuning_seconds]
        text = f"{len(self.lines)} shapes, {replaced} with a faster kernel, {self.seconds_saved:.3g} s saved"
        if waiting := sum(not line.choice for line in self.lines):
            text += f"; {waiting} not tuned"
        return text + (f"; tuned {len(tuned)} in {sum(tuned):.1f} s" if tuned else "")

    def __str__(self) -> str:
        rows = [("shape", "choice", "default ms", "ms", "speed-up", "calls", "ms saved")]
        for problem, choice, default, chosen, calls, _ in self.lines:
            if choice:
                times = f"{default:.4g}", f"{chosen:.4g}", f"{default / chosen:.2f}x"
                rows.append((str(problem), choice, *times, str(calls), f"{calls * (default - chosen):.4g}"))
            else:
                rows.append((str(problem), "not tuned", "", "", "", str(calls), ""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join([*("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), self.summary])
