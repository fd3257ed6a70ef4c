"""Draw a plan, or a run under a limit."""

import math
from collections.abc import Sequence
from typing import Any

from .._eager.block_graph import WAITING
from .step_model import Assignment, StepModel

_FRONTIER_POINTS = 20


def _two_panels() -> tuple[Any, ...]:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Drawing needs matplotlib, the extra `plot`: pip install matplotlib") from error
    figure = Figure(figsize=(11, 4), layout="constrained")
    return figure, *figure.subplots(1, 2)


def draw_run(budget: int, rows: Sequence[Any], path: Any) -> Any:
    """Draw the peak and the recomputation of each shape."""
    figure, peaks, calls = _two_panels()
    sizes = [math.prod(row.shape) for row in rows]
    peaks.plot(sizes, [(row.peak or math.nan) / 2**20 for row in rows], "o", label="watched steps")
    peaks.axhline(budget / 2**20, color="grey", linestyle="--", label="budget")
    peaks.set(title="Peak", xlabel="elements of the largest input", ylabel="MiB")
    calls.plot(sizes, [row.recomputed for row in rows], "o", label="whole")
    calls.plot(sizes, [row.cheap for row in rows], "x", label="all but the GEMMs")
    calls.plot(sizes, [row.tiled for row in rows], "+", label="in tiles")
    calls.plot(sizes, [row.offloaded for row in rows], "1", label="offloaded")
    calls.set(title="Recomputed", xlabel="elements of the largest input", ylabel="blocks")
    return _finished(figure, path)


def draw(model: StepModel, chosen: Assignment, budget: int, predicted_peak: int, path: Any) -> Any:
    """Draw the frontier of memory and time, and the memory through the step."""

    def point(assignment: Assignment) -> tuple[float, float]:
        return (model.peak(assignment) + shift) / 2**20, 1000 * sum(s for _, s in model.costs(assignment))

    shift, plain = predicted_peak - model.peak(chosen), (model.most_saving,) * len(chosen)
    least, span = model.least_peak(), model.peak(plain) - model.least_peak()
    budgets = [least + span * index // _FRONTIER_POINTS for index in range(_FRONTIER_POINTS + 1)]
    figure, frontier, timeline = _two_panels()

    frontier.plot(
        *zip(*map(point, filter(None, map(model.solve, budgets))), strict=True), ".-", label="best plans"
    )
    frontier.plot(*point(chosen), "o", label="this plan")
    frontier.axvline(budget / 2**20, color="grey", linestyle="--", label="budget")
    frontier.set(
        title=f"Memory and time{_below_the_floor(chosen)}",
        xlabel="predicted peak, MiB",
        ylabel="added time, ms",
    )

    for assignment, label in (
        (plain, "no plan" if model.most_saving is None else "no recomputation beyond the tiles"),
        (chosen, "this plan"),
    ):
        timeline.plot([max(0, peak + shift) / 2**20 for peak in model.timeline(assignment)], label=label)
    timeline.axhline(budget / 2**20, color="grey", linestyle="--", label="budget")
    turn = next(index for index, interval in enumerate(model.profile.intervals) if interval.phase > WAITING)
    timeline.set_xticks([0, turn], ["forward", "backward"], ha="left")
    timeline.set(title="Memory through the step", ylabel="predicted, MiB")
    return _finished(figure, path)


def _below_the_floor(chosen: Assignment) -> str:
    counts = {
        word: sum(bool(getattr(policy, name, False)) for policy in chosen)
        for name, word in (("tiles", "tiled"), ("offload", "offloaded"), ("recompute_output", "in runs"))
    }
    return "".join(f", {count} {word}" for word, count in counts.items() if count)


def _finished(figure: Any, path: Any) -> Any:
    for axes in figure.axes:
        axes.set_ylim(bottom=0)
        axes.legend()
    if path is not None:
        figure.savefig(path)
    return figure
