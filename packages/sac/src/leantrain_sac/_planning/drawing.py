"""Draw a plan: the frontier of memory and time, and the memory through the step."""

from typing import Any

from .._eager.block_graph import WAITING
from .step_model import Assignment, StepModel

_FRONTIER_POINTS = 20


def draw(model: StepModel, chosen: Assignment, budget: int, predicted_peak: int, path: Any) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Drawing needs matplotlib, the extra `plot`: pip install matplotlib") from error

    def point(assignment: Assignment) -> tuple[float, float]:
        return (model.peak(assignment) + shift) / 2**20, 1000 * sum(s for _, s in model.costs(assignment))

    shift, plain = predicted_peak - model.peak(chosen), (None,) * len(chosen)
    least, span = model.least_peak(), model.peak(plain) - model.least_peak()
    budgets = [least + span * index // _FRONTIER_POINTS for index in range(_FRONTIER_POINTS + 1)]
    figure = Figure(figsize=(11, 4), layout="constrained")
    frontier, timeline = figure.subplots(1, 2)

    frontier.plot(
        *zip(*map(point, filter(None, map(model.solve, budgets))), strict=True), ".-", label="best plans"
    )
    frontier.plot(*point(chosen), "o", label="this plan")
    frontier.axvline(budget / 2**20, color="grey", linestyle="--", label="budget")
    frontier.set(title="Memory and time", xlabel="predicted peak, MiB", ylabel="added time, ms")

    for assignment, label in ((plain, "no plan"), (chosen, "this plan")):
        timeline.plot([max(0, peak + shift) / 2**20 for peak in model.timeline(assignment)], label=label)
    timeline.axhline(budget / 2**20, color="grey", linestyle="--", label="budget")
    turn = next(index for index, interval in enumerate(model.profile.intervals) if interval.phase > WAITING)
    timeline.set_xticks([0, turn], ["forward", "backward"], ha="left")
    timeline.set(title="Memory through the step", ylabel="predicted, MiB")
    for axes in (frontier, timeline):
        axes.set_ylim(bottom=0)
        axes.legend()
    if path is not None:
        figure.savefig(path)
    return figure
