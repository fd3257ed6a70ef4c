"""Compile one function for all blocks of one structure, and record what it did.

A *recompile* is each graph after the first, and the *allowance* is how many pass without a warning.
"""

import itertools
import time
import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from ._attention.swap import with_attention
from ._compat import (
    DynamoLog,
    cpp_toolchain_warming,
    eager_is_forced,
    leave_the_frame_eager,
    make_transformers_traceable,
    optimize,
    reads_weights,
    resolve_backend,
    tracing_settings,
    uses_cuda_graphs,
    writes_through_data,
)
from ._report import BlockRuns, Event, explain_graph_break, explain_recompile

# How far past the allowance a block still compiles, before Dynamo gives up and runs it eagerly.
_SPARE_GRAPHS = 8
_serial_numbers = itertools.count()


class CompileWarning(UserWarning):
    """A block recompiles more than its allowance or runs eagerly, or a cache file is for another torch."""


class CompileError(RuntimeError):
    """Strict mode raises this in place of a `CompileWarning`."""


class Options(NamedTuple):
    """Holds the arguments of `compile_model` that all of its blocks share."""

    backend: Any
    mode: str | None
    options: dict[str, Any] | None
    fullgraph: bool
    dynamic: bool | None
    max_recompiles: int
    strict: bool
    cpu_attention: bool = True


def _call(function: Callable[..., Any], self: object, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs) if self is None else function(self, *args, **kwargs)


def _policies_of(module: Any) -> tuple[str | None, ...]:
    """Return the keys of leantrain-sac's policies, of which a planner tries many. Each has the allowance."""
    return () if module is None else tuple(vars(part).get("_policy_key") for part in module.modules())


class Compiler:
    """Runs the blocks of one structure through one compiled function, and counts what Dynamo does."""

    def __init__(self, options: Options, shared: bool) -> None:
        if type(options.max_recompiles) is not int or options.max_recompiles < 0:
            raise ValueError(f"max_recompiles must be a whole number from 0, got {options.max_recompiles!r}.")
        self.options = options
        self.shared = shared
        self.graphs = 0
        self.seconds = 0.0
        self.graph_breaks: list[Event] = []
        self.recompiles: list[Event] = []
        self._complaints: set[str] = set()
        self.cache_was_requested = True  # This is false while the model makes one by default.
        self._graph_runs = 0
        self._weighted_runs = 0
        self._has_run = False
        self._failed_guards: list[str] = []
        # Pieces after a graph break that get lists of changing lengths, as of a batch's images. Dynamo would
        # unroll them for each length, so further ones run eagerly.
        self._loops: set[types.CodeType] = set()
        self._backend = resolve_backend(options.backend, options.mode, options.options, options.dynamic)
        self._writes_through_data = False
        self.replays_cuda_graphs = shared and uses_cuda_graphs(self._backend)
        # These are the name and the module of the block that is running.
        self._call: tuple[str, Any] = "", None
        self._recompiles_by_policy: dict[tuple[str | None, ...], int] = {}
        make_transformers_traceable()
        # Dynamo keeps graphs, limits and shape history by code object, so each compiler has its own.
        code = _call.__code__.replace(co_name=f"call_{next(_serial_numbers)}")
        self._compiled = optimize(
            # Workaround (drop with torch 2.6): the code that Dynamo writes assumes a global named torch.
            types.FunctionType(code, globals() | {"torch": torch}),
            self._compile_graph,
            fullgraph=options.fullgraph,
            dynamic=options.dynamic,
            on_guard_failure=self._failed_guards.append,
            around_tracing=self._tracing,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiler, (self.options, self.shared)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Compiler":
        return Compiler(self.options, self.shared)

    def run(
        self,
        name: str,
        runs: BlockRuns,
        function: Callable[..., Any],
        module: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Call the compiled function. Every step comes through here, so `_tracing` keeps the books."""
        if torch.compiler.is_compiling():  # The user's own `torch.compile` has come here after a graph break.
            return _call(function, module, *args, **kwargs)
        graph_runs = self._graph_runs
        weighted_runs = self._weighted_runs
        graphs = self.graphs
        self._call = call = name, module
        try:
            if self._has_run:
                result = self._compiled(function, module, *args, **kwargs)
            else:
                with self._head_start(args):
                    result = self._compiled(function, module, *args, **kwargs)
        finally:  # Checkpointing ends a recomputation early by raising through here.
            self._call = name, None
            is_too_many = self.graphs > graphs and self._count_a_compilation(call)
        # After a break, Dynamo may give up on the block and still compile an activation inside it.
        has_weights = self.graph_breaks and module is not None and any(True for _ in module.parameters())
        if self._graph_runs == graph_runs or (has_weights and self._weighted_runs == weighted_runs):
            self.ran_eagerly(name, runs, self._why_eager(), expected=eager_is_forced())
        else:
            runs.compiled += 1
        if is_too_many:
            allowance = self.options.max_recompiles
            self._complain("recompile", f"More than max_recompiles={allowance}: {self.recompiles[-1]}")
        return result

    @contextmanager
    def _tracing(self, code: types.CodeType) -> Iterator[None]:
        (name, module) = self._call
        log = DynamoLog()
        start = time.perf_counter()
        graphs = self.graphs
        guards = len(self._failed_guards)
        most_graphs = self._most_graphs(len({*self._recompiles_by_policy, _policies_of(module)}))
        is_refused = code in self._loops
        try:
            with tracing_settings(0 if is_refused else most_graphs, shared=self.shared):
                yield
        finally:
            if self.graph_breaks and any(
                "len(" in guard and "___stack" in guard for guard in self._failed_guards[guards:]
            ):
                self._loops.add(code)
            if self.graphs == graphs:
                del self._failed_guards[guards:]
            if log.traced_anything() and not is_refused:
                self.seconds += time.perf_counter() - start
                self._record_graph_breaks(name, log)

    def _count_a_compilation(self, call: tuple[str, Any]) -> bool:
        """Take in a call that has made graphs, and tell whether it was a recompile past the allowance."""
        guards = self._failed_guards[:]
        (name, module) = call
        self._failed_guards.clear()
        if guards:  # The first guard belongs to the graph that was used last.
            self.recompiles.append(Event(name, *explain_recompile(guards[0]), None, guards[0]))
        policies = _policies_of(module)
        used = self._recompiles_by_policy[policies] = self._recompiles_by_policy.get(policies, -1) + bool(
            guards or policies not in self._recompiles_by_policy
        )
        return bool(guards) and used > self.options.max_recompiles

    def _most_graphs(self, policies: int) -> int:
        return max(1, policies) * (1 + self.options.max_recompiles) + _SPARE_GRAPHS

    def ran_eagerly(self, name: str, runs: BlockRuns, reason: str, *, expected: bool) -> None:
        runs.eager = runs.eager + 1
        runs.eager_reason = reason
        if not expected:
            self._complain(reason, f"{name} ran eagerly, because {reason}")

    def _head_start(self, args: tuple[Any, ...]) -> AbstractContextManager[None]:
        self._has_run = True
        on_cpu = any(isinstance(arg, torch.Tensor) and arg.is_cpu for arg in args[:1])
        return cpp_toolchain_warming() if on_cpu and self.options.backend == "inductor" else nullcontext()

    def _why_eager(self) -> str:
        if eager_is_forced():
            return "torch.compiler.set_stance asked for that, as a memory planner does while it measures."
        if self._writes_through_data:
            return "it writes through `.data`, which a graph would get wrong. Write in place under no_grad."
        if len(self.recompiles) + 1 >= self._most_graphs(len(self._recompiles_by_policy)):
            return (
                f"it reached the limit on graphs: {self.recompiles[-1].cause}. {self.recompiles[-1].remedy}"
            )
        if self.graph_breaks:
            return f"{self.graph_breaks[-1].cause}. {self.graph_breaks[-1].remedy}"
        return (
            "Dynamo made no graph. Check for TORCH_COMPILE_DISABLE, or an active dispatch mode such as a "
            "FLOP counter."
        )

    def _complain(self, kind: str, message: str) -> None:
        if self.options.strict:
            raise CompileError(message)
        if kind not in self._complaints:
            self._complaints.add(kind)
            warnings.warn(message, CompileWarning, stacklevel=2)

    def _record_graph_breaks(self, name: str, log: DynamoLog) -> None:
        for reason, location in log.graph_breaks():
            explanation = explain_graph_break(reason)
            if not any(
                e.cause == explanation.cause and location in (None, e.location) for e in self.graph_breaks
            ):
                self.graph_breaks.append(Event(name, *explanation, location, reason))

    def _compile_graph(self, graph: Any, inputs: Any) -> Callable[..., Any]:
        # Workaround (no fix up to torch 2.16): inductor does not see such a write, and may move reads past
        # it.
        if writes_through_data(graph):
            self._writes_through_data = True
            leave_the_frame_eager()
        weighted = reads_weights(graph, inputs)
        swaps = self.options.cpu_attention and self.options.backend == "inductor"
        compiled = (with_attention(self._backend, inputs) if swaps else self._backend)(graph, inputs)
        self.graphs += 1

        def run_graph(*args: Any) -> Any:
            self._graph_runs += 1
            self._weighted_runs += weighted
            return compiled(*args)

        return run_graph
