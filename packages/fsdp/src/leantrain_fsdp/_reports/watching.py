"""Watch Dynamo and the profiler while a step runs.

*Compiler activity* is its graphs, breaks and checkpoints. *Operator calls* are where its collectives show.
"""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.traceback import has_preserved_node_meta
from torch.utils.module_tracker import ModuleTracker

from .. import _compat
from .._sharding.gather import GATHER_MARK


@dataclass
class CompilerActivity:
    graphs: int = 0
    breaks: list[str] = field(default_factory=list)
    compiled_checkpoints: int = 0
    eager_checkpoints: int = 0


@contextmanager
def watching_the_compiler() -> Iterator[CompilerActivity]:
    """Compile afresh, and count graphs, breaks, and the checkpoints that forward passes run."""
    seen = CompilerActivity()
    breaks = _compat.graph_break_counts()
    tracker = ModuleTracker()

    def compile_and_count(graph: GraphModule, compile_graph: Callable[[], Any]) -> Any:
        parts = [part for part in graph.modules() if isinstance(part, GraphModule)]
        nodes = [node for part in parts for node in part.graph.nodes]
        regions = [node for node in nodes if "activation_checkpoint" in str(node.target)]
        count = sum(node.kwargs.get("preserve_rng_state") != GATHER_MARK for node in regions)
        compiled = compile_graph()
        seen.graphs += 1

        def run(*inputs: object) -> Any:
            seen.compiled_checkpoints += count * (not tracker.is_bw)
            return compiled(*inputs)

        return run

    def count_eager_checkpoint() -> None:
        seen.eager_checkpoints += not has_preserved_node_meta() and not tracker.is_bw

    torch.compiler.reset()
    with (
        _compat.around_each_compilation(compile_and_count),
        _compat.before_each_checkpoint(count_eager_checkpoint),
    ):
        yield seen
    seen.breaks += [reason.strip().splitlines()[0] for reason in _compat.graph_break_counts() - breaks]


@contextmanager
def operator_calls(names: Collection[str]) -> Iterator[list[tuple[str, list[int], bool]]]:
    """Fill a list with each outermost call of these operators, also inside compiled code.

    A call is its name, the bytes or the value of each argument, and whether autograd made it.
    """
    calls: list[tuple[str, list[int], bool]] = []
    with (
        _compat.around_each_backward(lambda: torch.profiler.record_function(__name__)),
        _compat.profiled_events() as nodes,
    ):
        yield calls
    for node in nodes:
        nodes += [] if node.name in names or node.name.endswith("(dynamo_timed)") else node.children
    passes = [range(node.start_time_ns, node.end_time_ns) for node in nodes if node.name == __name__]
    for node in sorted((node for node in nodes if node.name in names), key=lambda node: node.start_time_ns):
        in_backward = any(node.start_time_ns in span for span in passes)
        calls.append((node.name, list(map(_bytes, node.extra_fields.inputs)), in_backward))


def _bytes(argument: Any) -> int:
    if isinstance(argument, int):
        return argument
    if isinstance(argument, list):
        return sum(map(_bytes, argument))
    return int(math.prod(argument.sizes) * argument.dtype.itemsize) if hasattr(argument, "sizes") else 0
