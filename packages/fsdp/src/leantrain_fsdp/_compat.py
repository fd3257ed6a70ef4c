"""Hold every private name of torch and every difference between its versions.

FSDP, DTensor and the compiler are imported inside the functions, because importing them is slow.
"""

import functools
import importlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.fx import GraphModule
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def too_old_for(feature: str, version: str) -> RuntimeError:
    return RuntimeError(f'{feature} needs torch {version}, found {torch.__version__}. Use mode="fsdp1".')


def patched(owner: Any, name: str, value: Any) -> Any:
    from unittest.mock import patch

    return patch.object(owner, name, value)


# Modules


# The names under which torch.compile and checkpoint_wrapper hold the module that they wrap.
COMPILED_CHILD, CHECKPOINTED_CHILD = "_orig_mod", "_checkpoint_wrapped_module"


def tensor_stores(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    return module._parameters, module._buffers


def uncompiled(module: nn.Module) -> Any:
    return module._modules.get(COMPILED_CHILD, module)


def is_checkpoint_wrapper(module: nn.Module) -> bool:
    return CHECKPOINTED_CHILD in module._modules


def unwrapped(module: nn.Module) -> nn.Module:
    inner = module._modules.get(CHECKPOINTED_CHILD, uncompiled(module))
    return module if inner is None or inner is module else unwrapped(inner)


def is_compiled(module: nn.Module) -> bool:
    marks = ("_compiled_call_impl", "_compiled_forward")
    return COMPILED_CHILD in module._modules or any(vars(module).get(mark) for mark in marks)


# With the same ids in all blocks, no guard on them can give each block its own graph.
_INPUT_HOOK, _SURROUNDING_HOOK = -1, -2


def hook_inputs(module: nn.Module, hook: Callable[..., Any]) -> None:
    module._forward_pre_hooks[_INPUT_HOOK], module._forward_pre_hooks_with_kwargs[_INPUT_HOOK] = hook, True


def hook_around(module: nn.Module, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    module._forward_pre_hooks[_SURROUNDING_HOOK], module._forward_hooks[_SURROUNDING_HOOK] = before, after
    module._forward_hooks_always_called[_SURROUNDING_HOOK] = True


def never_compiled(function: _Function) -> _Function:
    """Do what `torch.compiler.disable` does, without importing Dynamo until the first call."""
    return _disable_dynamo(function)  # type: ignore[return-value]


def enclosing_calls() -> list[str]:
    """List "checkpoint" and "compile" for each such call on the stack, the innermost first."""
    from torch._dynamo import eval_frame

    calls, frame = [], sys._getframe().f_back
    while frame is not None:
        if frame.f_globals is vars(torch.utils.checkpoint) and frame.f_code.co_name == "checkpoint":
            calls.append("checkpoint")
        elif frame.f_globals is vars(eval_frame) and isinstance(
            frame.f_locals.get("self"), eval_frame.OptimizeContext
        ):
            calls.append("compile")
        frame = frame.f_back
    return calls


# FSDP2


def fsdp2() -> tuple[Any, Any]:
    fsdp = importlib.import_module("torch.distributed.fsdp")
    if not hasattr(fsdp, "fully_shard"):
        raise too_old_for('"fsdp2"', "2.6")
    return fsdp.fully_shard, fsdp.MixedPrecisionPolicy


# Workaround (drop with torch 2.12): FSDP2 refuses a subclass of `ModuleList` or `ModuleDict`,
# https://github.com/pytorch/pytorch/issues/167856.
FSDP2_TAKES_CONTAINERS = torch.__version__ >= "2.12"
# FSDP1's strategies: for one mesh dimension and for two, each without and with resharding after forward.
FSDP1_STRATEGIES = ("SHARD_GRAD_OP", "FULL_SHARD"), ("_HYBRID_SHARD_ZERO2", "HYBRID_SHARD")


def is_fsdp2_unit(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")  # `FSDPModule` itself is slow to import


def before_each_reduction(unit: Any, prepare: Callable[[list[Tensor]], None]) -> None:
    """Have FSDP2 call `prepare` with the whole parameters that hold no gradient from earlier passes."""

    def post_backward(group: Any, original: Callable[[], None], *unused: Any) -> None:
        parameters = group.fsdp_params if group.is_unsharded else ()
        prepare([each.unsharded_param for each in parameters if each.unsharded_accumulated_grad is None])
        original()

    state = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    for group in filter(None, groups):
        group.post_backward = functools.partial(post_backward, group, group.post_backward)


def reduce_scatter(result: Tensor, whole: Tensor, op: Any, group: Any) -> None:
    getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(result, whole, op, group)


# Traced sharding


def require_traced_sharding() -> None:
    from torch._dynamo import utils

    if not hasattr(utils, "_disable_side_effect_safety_checks_for_current_subtracer"):
        raise too_old_for('"traced"', "2.8")


def all_gather(tensor: Tensor, ranks: int, group: str) -> Tensor:
    return _waited(torch.ops._c10d_functional.all_gather_into_tensor(tensor, ranks, group))


def reduce_scatter_sum(tensor: Tensor, ranks: int, group: str) -> Tensor:
    return _waited(torch.ops._c10d_functional.reduce_scatter_tensor(tensor, "sum", ranks, group))


def all_reduce(tensor: Tensor, group: str) -> Tensor:
    return _waited(torch.ops._c10d_functional.all_reduce(tensor, "sum", group))


def _waited(tensor: Tensor) -> Tensor:
    ready: Tensor = torch.ops._c10d_functional.wait_tensor(tensor)
    return ready


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def set_for_a_while(store: dict[str, Any], name: str, value: Any) -> None:
    """Write an entry that the caller will restore, in a way that Dynamo allows inside a checkpoint."""
    # Workaround (no fix up to torch 2.16): by default Dynamo refuses any write inside a checkpoint, even one
    # that is undone before the checkpoint ends, https://github.com/pytorch/pytorch/issues/124866.
    if torch.compiler.is_compiling():
        torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(_set, store, name, value)
    else:
        store[name] = value


def _set(store: dict[str, Any], name: str, value: Any) -> None:
    store[name] = value


@functools.cache
def repair_random_replay() -> None:
    """Have the partitioner save a DTensor's mesh after all tensors, also when it replays a random op."""
    # Workaround (no fix up to torch 2.16): from 2.12 backward expects the mesh after all tensors. To replay a
    # random op, which attention counts as, torch then appends a tensor, and fails at the first call.
    partitioners: Any = importlib.import_module("torch._functorch.partitioners")
    is_opaque, original = getattr(partitioners, "is_opaque_node", None), partitioners.functionalize_rng_ops
    if is_opaque is None:
        return

    @functools.wraps(original)
    def functionalize_rng_ops(*args: Any, **kwargs: Any) -> Any:
        forward, backward = original(*args, **kwargs)
        inputs, output = backward.graph.find_nodes(op="placeholder"), forward.graph.output_node()
        results, end = list(output.args[0]), -sum(map(partitioners.is_sym_node, inputs)) or None
        for node in filter(is_opaque, inputs):
            next(later for later in inputs if "tangent" in later.name).prepend(node)
            index = max(i for i, result in enumerate(results) if getattr(result, "name", None) == node.name)
            results[index:end] = *results[index + 1 : end], results[index]
        output.args = (tuple(results),)
        forward.recompile()
        backward.recompile()
        return forward, backward

    partitioners.functionalize_rng_ops = functionalize_rng_ops


def overlap_settings(device: torch.device) -> Any:
    """Return the settings of inductor's pass that moves collectives ahead of the compute that hides them."""
    from torch._inductor import config

    settings = getattr(config, "aten_distributed_optimizations", None)
    if not hasattr(settings, "compute_estimator") or (device.type == "cpu" and torch.__version__ < "2.16"):
        raise RuntimeError(f"overlap=True needs torch 2.10, and on a CPU 2.16; found {torch.__version__}.")
    return settings


# Reports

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

    return patched(OutputGraph, "call_user_compiler", call_user_compiler)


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
        patched(_CheckpointFrame, "__init__", announced(_CheckpointFrame.__init__)),
        patched(CheckpointFunction, "forward", staticmethod(announced(CheckpointFunction.forward))),
    ):
        yield


def around_each_backward(context: Callable[[], Any]) -> Any:
    """Return a context in which each backward pass runs inside ``context()``, unless it is being traced."""
    original = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        with context() if torch._guards.TracingContext.try_get() is None else nullcontext():
            return original(*args, **kwargs)

    return patched(torch.autograd, "_engine_run_backward", run_backward)


@contextmanager
def profiled_events() -> Iterator[list[Any]]:
    """Profile the body, and then fill the list with the outermost events, with their inputs' shapes."""
    roots: list[Any] = []
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        profile._parse_kineto_results = lambda *_, **__: []  # slow, and nothing here reads it
        yield roots
    assert profile.kineto_results is not None
    roots += profile.kineto_results.experimental_event_tree()


# Dry runs


def fake_process_group_store() -> Any:
    """Register the backend "fake", and return a store for it."""
    if not hasattr(torch.compiler, "set_stance"):
        raise RuntimeError(f"dry_run needs torch 2.6, found {torch.__version__}.")
    from torch.testing._internal.distributed.fake_pg import FakeStore

    return FakeStore()


def with_fake_tensors() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def with_real_tensors() -> Any:
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


def call_on_fake_tensors(op: Any, args: Any, kwargs: Any) -> Any:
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


# Checkpoints

# By module, all that torch's pickled metadata refers to.
METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}
