"""What one step compiled, checkpointed and sent."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import _compat

# For each operator: its kind, and the arguments whose product is the size of the unsharded data.
_COLLECTIVES: dict[str, tuple[Any, ...]] = {
    "c10d::_allgather_base_": ("all_gather", 0),
    "c10d::allgather_": ("all_gather", 0),
    "c10d::allgather_into_tensor_coalesced_": ("all_gather", 0),
    "c10d::_reduce_scatter_base_": ("reduce_scatter", 1),
    "c10d::reduce_scatter_": ("reduce_scatter", 1),
    "c10d::reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "c10d::allreduce_": ("all_reduce", 0),
    "c10d::allreduce_coalesced_": ("all_reduce", 0),
    "c10d::alltoall_base_": ("all_to_all", 1),
    "c10d::broadcast_": ("broadcast", 0),
    "_c10d_functional::all_gather_into_tensor": ("all_gather", 0, 1),
    "_c10d_functional::reduce_scatter_tensor": ("reduce_scatter", 0),
    "_c10d_functional::all_reduce": ("all_reduce", 0),
}


class Collective(NamedTuple):
    kind: str
    bytes: int  # of the unsharded tensor
    phase: str  # "backward" inside autograd, and otherwise "forward"


@dataclass(frozen=True)
class TraceReport:
    """Of one step on one rank. Print it."""

    graphs: int
    graph_breaks: list[str]
    compiled_checkpoints: int  # regions that ran as a higher-order op of a graph
    eager_checkpoints: int
    collectives: list[Collective]
    peak_bytes: int | None = None  # from a dry run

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
    """Run `step` on all ranks, and report on this one. It compiles afresh, and really runs."""
    with _compat.watching_the_compiler() as seen, _compat.operator_calls(_COLLECTIVES.keys()) as calls:
        step()
    collectives = []
    for name, sizes, in_backward in calls:
        kind, *factors = _COLLECTIVES[name]
        size = math.prod(sizes[factor] for factor in factors)
        collectives.append(Collective(kind, size, "backward" if in_backward else "forward"))
    return TraceReport(
        seen.graphs, seen.breaks, seen.compiled_checkpoints, seen.eager_checkpoints, collectives
    )


def _size(size: int) -> str:
    unit, power = next((pair for pair in (("GiB", 30), ("MiB", 20)) if size >= 2 ** pair[1]), ("KiB", 10))
    return f"{size / 2**power:,.1f} {unit}"
