"""Say what a limit on memory did."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._planning.drawing import draw_run
from .._text import format_bytes, format_table


class ShapeRow(NamedTuple):
    """Counts the passes of one shape and one choice. `peak` is None if none of them was watched."""

    shape: tuple[int, ...]  # of the largest input
    plain: int  # calls of blocks, on each rung
    cheap: int
    recomputed: int
    passes: int
    peak: int | None
    tiled: int = 0  # of the recomputed calls
    offloaded: int = 0


@dataclass(frozen=True)
class MemoryReport:
    """`memory_report` returns this. Sizes are bytes, and `contents` divides the peak of the watched steps."""

    budget: int
    peak: int
    contents: dict[str, int]
    rows: tuple[ShapeRow, ...]
    watched_steps: int

    def __str__(self) -> str:
        header = "shape", "passes", "blocks kept", "GEMMs kept", "recomputed", "tiled", "offloaded", "peak"
        rows = [
            (
                " x ".join(map(str, row.shape)),
                *map(str, (row.passes, row.plain, row.cheap, row.recomputed, row.tiled, row.offloaded)),
                "" if row.peak is None else format_bytes(row.peak),
            )
            for row in self.rows
        ]
        return (
            f"budget {format_bytes(self.budget)}, peak {format_bytes(self.peak)} in {self.watched_steps} "
            f"watched steps: {describe(self.contents)}\n{format_table(header, rows)}"
        )

    def draw(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Return a matplotlib figure of the peak and the recomputation by the batch's size.

        It is also saved if `path` is given.
        """
        return draw_run(self.budget, self.rows, path)


def describe(contents: dict[str, int]) -> str:
    return ", ".join(f"{format_bytes(size)} of {name}" for name, size in contents.items() if size > 0)
