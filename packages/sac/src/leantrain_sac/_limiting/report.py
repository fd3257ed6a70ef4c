"""Say what `limit_memory` did."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from .._budget.drawing import draw_run
from .._budget.errors import describe
from .._text import format_bytes, format_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ShapeRow(NamedTuple):
    """Counts the forward passes of one shape that ran with like settings."""

    shape: tuple[int, ...]  # This is the largest input's, or for images that of the tokens.
    plain: int  # So many calls of blocks in each pass recomputed nothing.
    cheap: int  # So many recomputed a part of their results.
    recomputed: int  # So many recomputed all of them.
    passes: int
    peak: int | None  # This is None unless one of the passes was measured.
    tiled: int = 0
    offloaded: int = 0
    groups: int = 0  # The rows ran in so many groups, each twice. The counts of blocks are then of one group.


@dataclass(frozen=True)
class MemoryReport:
    """`memory_report` returns this. Sizes are bytes of all tensors on one device.

    Attributes:
        peak: the highest that the run has had. `contents` divides it.
        watched_steps: how many steps and evaluations were measured operator by operator.
        plain_peak: what the run would have needed without recomputation, by prediction.
        recomputed_share: the GEMM FLOPs that were recomputed, where recomputing every block makes 1.
        peak_is_estimated: the peak lay in a step that was not measured, and is predicted from one that was.
        other_devices: the reports of a model's further devices.
    """

    budget: int
    peak: int
    contents: dict[str, int]
    rows: tuple[ShapeRow, ...]
    watched_steps: int
    plain_peak: int = 0
    recomputed_share: float = 0.0
    peak_is_estimated: bool = False
    device: str = ""
    other_devices: tuple["MemoryReport", ...] = ()
    remark: str = ""

    def __str__(self) -> str:
        if self.remark:
            return self.remark
        counts = "passes", "all", "some", "none", "tiled", "offloaded"
        header = "shape", *counts, "groups of rows", "peak"
        rows = [
            (
                " x ".join(map(str, row.shape)),
                *map(str, (row.passes, row.plain, row.cheap, row.recomputed, row.tiled, row.offloaded)),
                str(row.groups or ""),
                "" if row.peak is None else format_bytes(row.peak),
            )
            for row in self.rows
        ]
        lines = [
            f"budget {format_bytes(self.budget)}, peak {format_bytes(self.peak)}"
            f"{' (estimated)' * self.peak_is_estimated} on {self.device}: {describe(self.contents)}",
            f"Plain training would have needed about {format_bytes(self.plain_peak)}. This run recomputed "
            f"{self.recomputed_share:.0%} of what checkpointing every block does.",
            "For each shape of batch, how many blocks saved all, some or none of their activations:",
            format_table(header, rows),
            *(f"\n{other}" for other in self.other_devices),
        ]
        return "\n".join(lines)

    def draw(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Return a matplotlib figure of the peak and the recomputation by the batch's size.

        It is also saved if `path` is given.
        """
        return draw_run(self.budget, self.rows, path)
