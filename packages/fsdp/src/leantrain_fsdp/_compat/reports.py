"""Observe the compiler, collectives and fake tensors, for reports and dry runs."""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.fx import GraphModule

from .._common.patching import replaced

# For each collective operator: its kind, and the arguments whose product is the size of the unsharded data.
COLLECTIVES: dict[str, tuple[Any, ...]] = {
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


def graph_break_counts() -> Counter[str]:
    from torch._dynamo.utils import counters

    return counters["graph_break"].copy()


def around_each_compilation(wrap: Callable[[GraphModule, Callable[[], Any]], Any]) -> Any:
    """Return a context in which Dynamo has each graph compiled by ``wrap(graph, its_own_way)``."""
    from torch._dynamo.output_graph import OutputGraph

    original = OutputGraph.call_user_compiler

    def call_user_compiler(self: Any, graph: GraphModule, *args: Any, **kwargs: Any) -> Any:
        return wrap(graph, lambda: original(self, graph, *args, **kwargs))

    return replaced(OutputGraph, "call_user_compiler", call_user_compiler)


@contextmanager
def before_each_checkpoint(callback: Callable[[], None]) -> Iterator[None]:
    """Call back whenever Python begins one of torch's checkpoints, reentrant or not."""
    from torch.utils.checkpoint import CheckpointFunction, _CheckpointFrame

    def announced(function: Any) -> Any:
        def start(*args: Any, **kwargs: Any) -> Any:
            callback()
            return function(*args, **kwargs)

        return start

    with (
        replaced(_CheckpointFrame, "__init__", announced(_CheckpointFrame.__init__)),
        replaced(CheckpointFunction, "forward", staticmethod(announced(CheckpointFunction.forward))),
    ):
        yield


def around_each_backward(context: Callable[[], Any]) -> Any:
    """Return a context in which each backward pass runs inside ``context()``, unless it is being traced."""
    original = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    @functools.wraps(original, updated=())
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        with context() if torch._guards.TracingContext.try_get() is None else nullcontext():
            return original(*args, **kwargs)

    return replaced(torch.autograd, "_engine_run_backward", run_backward)


@contextmanager
def profiled_events() -> Iterator[list[Any]]:
    """Profile the body, and then fill the list with the outermost events, with their inputs' shapes."""
    roots: list[Any] = []
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        profile._parse_kineto_results = lambda *_, **__: []  # That digest is slow, and nothing here reads it.
        yield roots
    assert profile.kineto_results is not None
    roots += profile.kineto_results.experimental_event_tree()


def fake_process_group_store() -> Any:
    """Register the backend "fake", and return a store for it."""
    if not hasattr(torch.compiler, "set_stance"):
        raise RuntimeError(f"dry_run needs torch 2.6, found {torch.__version__}.")
    from torch.testing._internal.distributed.fake_pg import FakeStore

    return FakeStore()


@contextmanager
def with_fake_tensors() -> Iterator[None]:
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

    def swap_tensors(first: torch.Tensor, second: torch.Tensor) -> None:
        if isinstance(first, FakeTensor):
            first.data = second.data
        else:
            original(first, second)

    # Workaround (no fix up to torch 2.16): `Module.to` swaps a fake parameter, and fails on the weak
    # references that the fake mode holds to it.
    original = torch.utils.swap_tensors
    with replaced(torch.utils, "swap_tensors", swap_tensors), FakeTensorMode(allow_non_fake_inputs=True):
        yield


def call_on_fake_tensors(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call an operator such that it allocates what it would on real tensors."""
    # Workaround (no fix up to torch 2.16): the fake kernel of a wait makes a new tensor, and the real one
    # does not.
    return args[0] if op is torch.ops._c10d_functional.wait_tensor.default else op(*args, **kwargs)


def stands_for_memory(tensor: Any) -> bool:
    """Tell whether a fake tensor would take memory, unlike those on which DTensor works out shapes."""
    # Workaround (no fix up to torch 2.16): only the stack tells DTensor's tensors of the unsharded size from
    # others.
    frame: Any = sys._getframe()
    while frame is not None and not frame.f_code.co_name.startswith("_propagate_tensor_meta"):
        frame = frame.f_back
    return frame is None and not tensor.is_meta
