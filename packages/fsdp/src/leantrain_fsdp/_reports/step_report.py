"""Report what one step compiled, checkpointed and sent, on one rank."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .._compat import COLLECTIVES
from .watching import operator_calls, watching_the_compiler


class Collective(NamedTuple):
    kind: str
    bytes: int  # This is the size of the unsharded tensor.
    phase: str  # "backward" inside autograd, and otherwise "forward"


@dataclass(frozen=True)
class TraceReport:
    """Tells what one step compiled, checkpointed and sent on one rank. Print it."""

    graphs: int
    graph_breaks: list[str]
    compiled_checkpoints: int  # These are regions that ran as a higher-order op of a graph.
    eager_checkpoints: int
    collectives: list[Collective]
    peak_bytes: int | None = None  # Only a dry run gives this.

    def __str__(self) -> str:
        lines = [
            f"graphs: {self.graphs}, breaks: {len(self.graph_breaks)}",
            *(f"  {reason}" for reason in self.graph_breaks),
            f"checkpoint regions: {self.compiled_checkpoints} in graphs, {self.eager_checkpoints} eager",
            f"collectives: {len(self.collectives)}, {_size(sum(each.bytes for each in self.collectives))}",
            *(
                f"  {c.phase}: {n} x {c.kind} of {_size(c.bytes)}"
                for c, n in Counter(self.collectives).items()
            ),
        ]
        return "\n".join(lines if self.peak_bytes is None else [f"peak: {_size(self.peak_bytes)}", *lines])


def trace_report(step: Callable[[], object]) -> TraceReport:
    """Run `step` on all ranks, and return this one's `TraceReport`. It compiles afresh, and really runs.

    Sizes are those of the unsharded tensors. What runs outside autograd counts as forward.
    """
    with watching_the_compiler() as seen, operator_calls(COLLECTIVES.keys()) as calls:
        step()
    collectives = []
    for name, sizes, in_backward in calls:
        kind, *factors = COLLECTIVES[name]
        size = math.prod(sizes[factor] for factor in factors)
        collectives.append(Collective(kind, size, "backward" if in_backward else "forward"))
    return TraceReport(
        seen.graphs, seen.breaks, seen.compiled_checkpoints, seen.eager_checkpoints, collectives
    )


def _size(size: int) -> str:
    unit, power = next((pair for pair in (("GiB", 30), ("MiB", 20)) if size >= 2 ** pair[1]), ("KiB", 10))
    return f"{size / 2**power:,.1f} {unit}"
