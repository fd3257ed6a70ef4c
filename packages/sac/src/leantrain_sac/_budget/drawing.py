"""Draw a plan, or a run under a limit."""

import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._policy import Policy
from .cost_model import CostModel
from .profile import Settings

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FRONTIER_POINTS = 20
_MIB = 2**20
_Path = str | os.PathLike[str] | None


def draw_run(budget: int, rows: Sequence[Any], path: _Path) -> "Figure":
    """Draw the peak and the recomputation of each shape."""
    figure = _new_figure()
    peaks, calls = figure.axes
    sizes = [math.prod(row.shape) for row in rows]
    peaks.plot(sizes, [(row.peak or math.nan) / _MIB for row in rows], "o", label="measured steps")
    peaks.axhline(budget / _MIB, color="grey", linestyle="--", label="budget")
    peaks.set(title="Peak", xlabel="size of the batch", ylabel="MiB")
    calls.plot(sizes, [row.recomputed for row in rows], "o", label="whole")
    calls.plot(sizes, [row.cheap for row in rows], "x", label="in part")
    calls.plot(sizes, [row.tiled for row in rows], "+", label="in tiles")
    calls.plot(sizes, [row.offloaded for row in rows], "1", label="offloaded")
    calls.set(title="Recomputed", xlabel="size of the batch", ylabel="blocks")
    return _finished(figure, path)


def draw_plan(model: CostModel, chosen: Settings, budget: int, predicted_peak: int, path: _Path) -> "Figure":
    """Draw the frontier of memory and time, and the memory through the step."""
    # Where the compiler hides the blocks, the model is off by a constant that the plan's own run has shown.
    shift = predicted_peak - (model.peak(chosen) or 0)

    def point(settings: Settings) -> tuple[float, float]:
        return ((model.peak(settings) or 0) + shift) / _MIB, 1000 * model.seconds(settings)

    plain = model.uniformly(None)
    least = model.peak(model.leanest() or chosen) or 0
    span = (model.peak(plain) or least) - least
    rooms = [least + span * index / _FRONTIER_POINTS for index in range(_FRONTIER_POINTS + 1)]
    best = [model.solve(room) or model.solve(room, last_resorts=True) or chosen for room in rooms]
    figure = _new_figure()
    frontier, timeline = figure.axes

    frontier.plot(*zip(*sorted(map(point, best)), strict=True), ".-", label="best plans")
    frontier.plot(*point(chosen), "o", label="this plan")
    frontier.axvline(budget / _MIB, color="grey", linestyle="--", label="budget")
    frontier.set(
        title=f"Memory and time{_last_resorts(chosen)}", xlabel="predicted peak, MiB", ylabel="added time, ms"
    )

    for settings, label in ((plain, "no plan"), (chosen, "this plan")):
        if (peaks := model.peaks(settings)) is not None:
            forward, backward = zip(*peaks, strict=True)
            timeline.plot(
                [max(0, peak + shift) / _MIB for peak in (*forward, *reversed(backward))], label=label
            )
    timeline.axhline(budget / _MIB, color="grey", linestyle="--", label="budget")
    timeline.set_xticks([0, len(chosen)], ["forward", "backward"], ha="left")
    timeline.set(title="Peak of each block", ylabel="predicted, MiB")
    return _finished(figure, path)


def _last_resorts(chosen: Settings) -> str:
    policies = [setting for setting in chosen if isinstance(setting, Policy)]
    counts = {
        "tiled": sum(policy.tiles > 0 for policy in policies),
        "offloaded": sum(policy.offload for policy in policies),
        "in runs": sum(policy.recompute_output for policy in policies),
    }
    return "".join(f", {count} {word}" for word, count in counts.items() if count)


def _new_figure() -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Drawing needs matplotlib, the extra `plot`: pip install matplotlib") from error
    figure = Figure(figsize=(11, 4), layout="constrained")
    figure.subplots(1, 2)
    return figure


def _finished(figure: "Figure", path: _Path) -> "Figure":
    for axes in figure.axes:
        axes.set_ylim(bottom=0)
        axes.legend()
    if path is not None:
        figure.savefig(path)
    return figure
