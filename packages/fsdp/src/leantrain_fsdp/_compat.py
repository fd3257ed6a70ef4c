"""Every private torch import and every difference between torch versions.

FSDP, DTensor and the compiler are imported inside the functions, because importing them is slow.
"""

import functools
import importlib
import math
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _needs(feature: str, version: str) -> RuntimeError:
    return RuntimeError(f'{feature} needs torch {version}, found {torch.__version__}. Use mode="fsdp1".')


def _patched(owner: Any, name: str, value: Any) -> Any:
    from unittest.mock import patch

    return patch.object(owner, name, value)


# Modules


def tensor_stores(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    return module._parameters, module._buffers


def child_store(module: nn.Module) -> dict[str, Any]:
    return module._modules


def uncompiled(module: nn.Module) -> Any:
    return module._modules.get("_orig_mod", module)


def is_checkpoint_wrapper(module: nn.Module) -> bool:
    return "_checkpoint_wrapped_module" in module._modules


def unwrapped(module: nn.Module) -> nn.Module:
    inner = module._modules.get("_checkpoint_wrapped_module", uncompiled(module))
    return module if inner is None or inner is module else unwrapped(inner)


def is_compiled(module: nn.Module) -> bool:
    marks = ("_compiled_call_impl", "_compiled_forward")
    return "_orig_mod" in module._modules or any(vars(module).get(mark) for mark in marks)


# Dynamo guards on the ids of hooks, so with torch's own ids each block would get its own graph.
_INPUT_HOOK, _SURROUNDING_HOOK = -1, -2


def hook_inputs(module: nn.Module, hook: Callable[..., Any]) -> None:
    module._forward_pre_hooks[_INPUT_HOOK], module._forward_pre_hooks_with_kwargs[_INPUT_HOOK] = hook, True


def hook_around(module: nn.Module, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    module._forward_pre_hooks[_SURROUNDING_HOOK], module._forward_hooks[_SURROUNDING_HOOK] = before, after
    module._forward_hooks_always_called[_SURROUNDING_HOOK] = True


def never_compiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, without importing Dynamo until the first call."""
    return _disable_dynamo(function)  # type: ignore[return-value]


def enclosing_calls() -> list[str]:
    """ "checkpoint" and "compile" for each such call on the stack, the innermost first."""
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
        raise _needs('"fsdp2"', "2.6")
    return fsdp.fully_shard, fsdp.MixedPrecisionPolicy


def refuse_containers(units: Collection[nn.Module]) -> None:
    """`fully_shard` would raise only on reaching one, when the blocks before it are sharded."""
    for unit in units:
        if isinstance(unit, nn.ModuleList | nn.ModuleDict) and torch.__version__ < "2.12":
            raise _needs(f'"fsdp2" on {type(unit).__name__}, which is a ModuleList or ModuleDict,', "2.12")


def reduce_unused_parameters_too(unit: Any) -> None:
    """Otherwise ranks that used different experts would exchange buffers of different sizes."""
    state = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    for group in filter(None, groups):
        group.post_backward = functools.partial(_with_zeros, group, group.post_backward)


def _with_zeros(group: Any, post_backward: Callable[[], None], *unused: Any) -> None:
    # torch's own switch for this leaves gradients of two dtypes after accumulating in mixed precision.
    for each in group.fsdp_params if group.is_unsharded else ():
        whole = each.unsharded_param
        if whole.requires_grad and whole.grad is None and each.unsharded_accumulated_grad is None:
            whole.grad = torch.zeros_like(whole)
    post_backward()


def reshard(model: Any) -> None:
    """After a forward pass without backward, FSDP2's root still holds whole parameters."""
    for unit in model.modules():
        if hasattr(type(unit), "_get_fsdp_state"):
            unit.reshard()


def reduce_scatter(result: Tensor, whole: Tensor, op: Any, group: Any) -> None:
    getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(result, whole, op, group)


# Traced sharding

_GATHER = "gather"


def require_traced_sharding() -> None:
    from torch._dynamo import utils

    if not hasattr(utils, "_disable_side_effect_safety_checks_for_current_subtracer"):
        raise _needs('"traced"', "2.8")


def is_dtensor_class(kind: type) -> bool:
    return kind.__name__ == "DTensor"


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")


def rows_as_dtensor(local: Tensor, mesh: Any, shape: torch.Size) -> Tensor:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    placements = [Replicate(), Shard(0)][-mesh.ndim :]
    stride = tuple(math.prod(shape[index + 1 :]) for index in range(len(shape)))
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=shape, stride=stride)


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
    """Dynamo refuses any write inside a checkpoint, even one that is undone before the checkpoint ends."""
    if torch.compiler.is_compiling():
        torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(_set, store, name, value)
    else:
        store[name] = value


def _set(store: dict[str, Any], name: str, value: Any) -> None:
    store[name] = value


def always_recomputed(region: Callable[[], Any]) -> Any:
    """The compiler ignores `preserve_rng_state`, so it can mark this as none of the user's checkpoints."""
    return torch.utils.checkpoint.checkpoint(
        region, use_reentrant=False, context_fn=_must_recompute, preserve_rng_state=_GATHER
    )


def _must_recompute() -> Any:
    level = torch.utils.checkpoint.CheckpointPolicy.MUST_RECOMPUTE
    return torch.utils.checkpoint.create_selective_checkpoint_contexts(lambda *_, **__: level)


_must_recompute.cache_hash = "must recompute everything"  # type: ignore[attr-defined]


@functools.cache
def repair_random_replay() -> None:
    """torch 2.13 saves a DTensor's mesh for backward, and expects it after all tensors. To replay a random
    op, which attention counts as, it then appends a tensor, and fails at the first call."""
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
    """Inductor's pass that moves collectives ahead of the compute that can hide them."""
    from torch._inductor import config

    settings = getattr(config, "aten_distributed_optimizations", None)
    if not hasattr(settings, "compute_estimator") or (device.type == "cpu" and torch.__version__ < "2.16"):
        raise RuntimeError(f"overlap=True needs torch 2.10, and on a CPU 2.16; found {torch.__version__}.")
    return settings


def enable_overlap(settings: Any) -> None:
    settings.enable_overlap_scheduling = True
    settings.compute_estimator = "analytical"  # measuring is a collective, which a warm cache would skip


# Reports


@dataclass
class CompilerActivity:
    graphs: int = 0
    breaks: list[str] = field(default_factory=list)
    compiled_checkpoints: int = 0
    eager_checkpoints: int = 0


@contextmanager
def watching_the_compiler() -> Iterator[CompilerActivity]:
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.utils import counters
    from torch.fx.traceback import has_preserved_node_meta

    seen, breaks, compile_graph = (
        CompilerActivity(),
        counters["graph_break"].copy(),
        OutputGraph.call_user_compiler,
    )

    def compile_and_count(self: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        nodes = [node for part in graph.modules() if hasattr(part, "graph") for node in part.graph.nodes]
        regions = [node for node in nodes if "activation_checkpoint" in str(node.target)]
        count = sum(node.kwargs.get("preserve_rng_state") != _GATHER for node in regions)
        compiled = compile_graph(self, graph, *args, **kwargs)
        seen.graphs += 1

        def run(*inputs: Any) -> Any:
            seen.compiled_checkpoints += count * (torch._C._current_graph_task_id() == -1)
            return compiled(*inputs)

        return run

    def counted(function: Any) -> Any:
        def start(*args: Any, **kwargs: Any) -> Any:
            seen.eager_checkpoints += (
                not has_preserved_node_meta() and torch._C._current_graph_task_id() == -1
            )
            return function(*args, **kwargs)

        return start

    module = torch.utils.checkpoint
    torch.compiler.reset()
    with ExitStack() as patches:
        patches.enter_context(_patched(OutputGraph, "call_user_compiler", compile_and_count))
        patches.enter_context(
            _patched(module._CheckpointFrame, "__init__", counted(module._CheckpointFrame.__init__))
        )
        reentrant = staticmethod(counted(module.CheckpointFunction.forward))
        patches.enter_context(_patched(module.CheckpointFunction, "forward", reentrant))
        yield seen
    seen.breaks += [reason.strip().splitlines()[0] for reason in counters["graph_break"] - breaks]


@contextmanager
def operator_calls(names: Collection[str]) -> Iterator[list[tuple[str, list[int], bool]]]:
    """Afterwards the list holds each outermost call of these operators: its name, the bytes or value
    of each argument, and whether autograd made it. The profiler also sees inside compiled code."""
    calls: list[tuple[str, list[int], bool]] = []
    run_backward = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def marked(*args: Any, **kwargs: Any) -> Any:
        is_traced = torch._guards.TracingContext.try_get() is not None
        with nullcontext() if is_traced else torch.profiler.record_function(__name__):
            return run_backward(*args, **kwargs)

    with (
        _patched(torch.autograd, "_engine_run_backward", marked),
        torch.autograd.profiler.profile(record_shapes=True) as profile,
    ):
        profile._parse_kineto_results = lambda *_, **__: []  # slow, and nothing here reads it
        yield calls
    assert profile.kineto_results is not None
    nodes: list[Any] = profile.kineto_results.experimental_event_tree()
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


# Dry runs


@contextmanager
def fake_world(world_size: int) -> Iterator[None]:
    from torch._subclasses.fake_tensor import FakeTensorMode

    if not hasattr(torch.compiler, "set_stance"):
        raise RuntimeError(f"dry_run needs torch 2.6, found {torch.__version__}.")
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            yield
    finally:
        dist.destroy_process_group()
        torch.compiler.reset()


def with_real_tensors() -> Any:
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


def graphs_left_uncompiled() -> Any:
    return torch.compiler.set_stance(force_backend="aot_eager")


def call_on_fake_tensors(op: Any, args: Any, kwargs: Any) -> Any:
    """The fake kernel of a wait makes a new tensor, and the real one does not."""
    return args[0] if op is torch.ops._c10d_functional.wait_tensor.default else op(*args, **kwargs)


def stands_for_memory(tensor: Any) -> bool:
    """DTensor works out shapes on tensors of the unsharded size, in a function of this name."""
    frame: Any = sys._getframe()
    while frame is not None and not frame.f_code.co_name.startswith("_propagate_tensor_meta"):
        frame = frame.f_back
    return frame is None and not tensor.is_meta


def after_each_resize(callback: Callable[[Any], None]) -> Any:
    resize = torch.UntypedStorage.resize_

    def resize_and_report(storage: Any, size: int) -> Any:
        resize(storage, size)
        callback(storage)
        return storage

    return _patched(torch.UntypedStorage, "resize_", resize_and_report)
