"""Hold every private name of torch and every difference between its versions.

The compiler is imported inside the functions: importing it is slow, and patches parts of torch.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, TypeVar
from weakref import ref

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx.traceback import has_preserved_node_meta
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ._common.patching import replaced

__all__ = ["OpOverload", "OpOverloadPacket", "TorchDispatchMode", "tree_leaves", "tree_map_only"]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _torch_levels() -> Any:
    from torch.utils import checkpoint  # slow to import on older releases

    return getattr(checkpoint, "CheckpointPolicy", None)  # from 2.5


UNPACKING_KEEPS_HOOKS = torch.__version__ >= "2.5"


def never_compiled(function: _Function) -> _Function:
    """Do what `torch.compiler.disable` does, without importing Dynamo until the first call."""
    return _disable_dynamo(function)  # type: ignore[return-value]


class UnguardedDispatchMode(TorchDispatchMode):
    """A mode for use while compilation is suspended. torch does not switch Dynamo off for each operator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class ObservingMode(TorchDispatchMode):
    """A mode that changes no result, and so lets compiled code run, from torch 2.9."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


MODES_LET_COMPILED_CODE_RUN = hasattr(TorchDispatchMode, "ignore_compile_internals")


def push_beneath_all_modes(mode: ObservingMode) -> None:
    """Put a mode at the bottom of this thread's stack, where others can come and go above it."""
    _set_modes([mode, *_python_dispatch._get_current_dispatch_mode_stack()])


def remove_mode(mode: ObservingMode) -> None:
    _set_modes([other for other in _python_dispatch._get_current_dispatch_mode_stack() if other is not mode])


def _set_modes(modes: list[TorchDispatchMode]) -> None:
    for _ in range(torch._C._len_torch_dispatch_stack()):
        torch._C._pop_torch_dispatch_stack(None)
    for mode in modes:
        torch._C._push_on_torch_dispatch_stack(mode)


class modes_restored_on_error:
    """Takes the dispatch modes off the stack that an interrupted body has left there."""

    def __enter__(self) -> None:
        self._depth = torch._C._len_torch_dispatch_stack()

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is not None:
            for mode in reversed(_python_dispatch._get_current_dispatch_mode_stack()[self._depth :]):
                TorchDispatchMode.__exit__(mode, None, None, None)


def remove_global_hooks_of(owner: object) -> None:
    """Remove the hooks for all modules that are methods of `owner`, even if their handles have been lost."""
    shared = torch.nn.modules.module
    for table in (shared._global_forward_pre_hooks, shared._global_forward_hooks):
        for key in [key for key, hook in table.items() if getattr(hook, "__self__", table) is owner]:
            del table[key]
            shared._global_forward_hooks_always_called.pop(key, None)


def is_active(mode: ObservingMode) -> bool:
    return mode in _python_dispatch._get_current_dispatch_mode_stack()


def without_modes() -> Any:
    return _python_dispatch._disable_current_modes()


def call_observing_inside(mode: ObservingMode, op: Any, device: torch.device, args: Any, kwargs: Any) -> Any:
    """Call an operator from the lowest mode, which also gets to see what a custom operator does inside."""
    is_custom = isinstance(op, OpOverload) and op.namespace not in _TORCH_NAMESPACES
    if not (is_custom and args and isinstance(args[0], Tensor) and args[0].device == device):
        return op(*args, **kwargs)
    key = torch._C._dispatch_key_for_device(device.type)
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), key):
        return op(*args, **kwargs)
    _python_dispatch._push_mode(mode)
    try:
        return op.redispatch(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)), *args, **kwargs)
    finally:
        _python_dispatch._pop_mode()


FUNCTIONAL_COLLECTIVES = "_c10d_functional"
_TORCH_NAMESPACES = ("aten", "prim", "prims", "profiler", "c10d", "fsdp", FUNCTIONAL_COLLECTIVES)
# What transformers and diffusers, and torch's checkpoint_wrapper, call with a block and its inputs.
CHECKPOINT_FUNCTIONS = ("_gradient_checkpointing_func", "checkpoint_fn")


def current_backward() -> int:
    """Return the number of the backward pass that is running on this thread, or -1."""
    return torch._C._current_graph_task_id()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_keeps_the_graph() -> bool:
    keeps = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", None)  # from 2.5
    return keeps is not None and is_in_backward() and bool(keeps())


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


_backward_callbacks: list[Callable[[bool], None]] = []


def call_after_each_backward(callback: Callable[[bool], None]) -> None:
    """Let `callback` learn, on the caller's thread, whether each backward pass has succeeded."""
    _backward_callbacks.append(callback)
    if not isinstance(torch.autograd._engine_run_backward, _ReportingBackward):  # type: ignore[attr-defined]
        torch.autograd._engine_run_backward = _ReportingBackward(torch.autograd._engine_run_backward)  # type: ignore[attr-defined]


def stop_calling_after_backward(callback: Callable[[bool], None] | None) -> None:
    _backward_callbacks[:] = [other for other in _backward_callbacks if other is not callback]
    installed = torch.autograd._engine_run_backward  # type: ignore[attr-defined]
    if not _backward_callbacks and isinstance(installed, _ReportingBackward):
        torch.autograd._engine_run_backward = installed.original  # type: ignore[attr-defined]


class _ReportingBackward:
    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_tracing() or not _is_observed.get():
            return self.original(*args, **kwargs)
        try:
            result = self.original(*args, **kwargs)
            for callback in list(_backward_callbacks):
                callback(True)
        except BaseException:
            # This also reaches those that were still to be called, or were interrupted.
            for callback in list(_backward_callbacks):
                callback(False)
            raise
        return result


def is_in_a_checkpoint() -> bool:
    """Tell whether torch's non-reentrant checkpoint takes the tensors that autograd saves at present."""
    if (innermost := getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)) is not None:
        hooks = innermost(True)
        return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
    # Before torch 2.8 the hooks cannot be read, so the callers have to tell.
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        frame = frame.f_back
    return frame is not None


def without_checkpoint_wrapper(module: torch.nn.Module) -> torch.nn.Module:
    return (
        module._modules.get("_checkpoint_wrapped_module") or module
        if "checkpoint_fn" in vars(module)
        else module
    )


@contextmanager
def compilation_suspended() -> Iterator[None]:
    """Let compiled functions run as plain Python meanwhile."""
    if hasattr(torch.compiler, "set_stance"):  # This exists from torch 2.6, and acts as soon as it is made.
        context = torch.compiler.set_stance("force_eager")
    else:
        from torch._dynamo import eval_frame

        switch = "_maybe_set_eval_frame" if hasattr(eval_frame, "_maybe_set_eval_frame") else "set_eval_frame"
        context = replaced(eval_frame, switch, lambda callback: None)
    with context:
        yield


def is_compiled(module: torch.nn.Module) -> bool:
    marks = ("_compiled_call_impl", "_compiled_forward")
    return "_orig_mod" in module._modules or any(vars(module).get(mark) for mark in marks)


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Return what `torch.compile` or FSDP1 wraps."""
    inner = module._modules.get("_orig_mod", module._modules.get("_fsdp_wrapped_module"))
    return module if inner is None else unwrapped(inner)


def reshard(model: Any) -> None:
    """Bring back the real parameters of FSDP2's root, which shows whole stand-ins after an evaluation."""
    for unit in model.modules():
        if hasattr(type(unit), "_get_fsdp_state"):
            unit.reshard()


def graphs_compiled() -> int:
    utils = sys.modules.get("torch._dynamo.utils")
    return 0 if utils is None else int(utils.counters["stats"]["unique_graphs"])


# Operators whose schemas do not say what they are.
UNTAGGED_VIEW, CONVERSION = "_unsafe_view", "_to_copy"


def schema_of(op: OpOverload) -> Any:
    return op._schema


def shortest_call_of(op: OpOverload) -> Callable[..., Any]:
    """Return the C function behind an operator, unless a subclass has more to do in Python."""
    return op._op if type(op) is OpOverload else op


def set_grad_enabled(enabled: bool) -> None:
    torch._C._set_grad_enabled(enabled)  # the public one is a class


def registered_op_names() -> set[str]:
    return {name.split(".")[0].replace("::", ".") for name in torch._C._dispatch_get_all_op_names()}


def write_count(tensor: Tensor) -> int:
    return tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor whose version counter a view shares, or else the tensor."""
    base = tensor._base
    return tensor if base is None else base


_next_node_number = torch._C._autograd._get_sequence_nr


def marks_of(tensor: Tensor) -> "tuple[ref[Tensor], int, int, int]":
    """Return a tensor's base, weakly; its write count and identity; and the number of the newest node."""
    base = tensor._base
    return ref(tensor if base is None else base), tensor._version, id(tensor), _next_node_number() - 1


def node_number_of(tensor: Tensor) -> int | None:
    return None if tensor.grad_fn is None else int(tensor.grad_fn._sequence_nr())


def is_wrapper(kind: type) -> bool:
    """Tell whether a subclass gives operators its own meaning, as DTensor does."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__  # type: ignore[attr-defined]


_STRIDED, _has_storage = torch.strided, torch._C._has_storage


def has_plain_storage(tensor: Tensor) -> bool:
    """Tell whether storage, dtype, offset, size and stride describe a tensor completely."""
    if type(tensor) is not Tensor and is_wrapper(type(tensor)):
        return False
    special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return not (special or tensor._is_zerotensor()) and tensor.layout is _STRIDED and _has_storage(tensor)


def is_left_by_tracing(tensor: Tensor) -> bool:
    """Tell whether a tensor only claims to have memory."""
    return torch._is_functional_tensor(tensor)


def has_parts(tensor: Tensor) -> bool:
    """Tell whether it is a wrapper subclass that can be taken apart into plain tensors."""
    return is_wrapper(type(tensor)) and hasattr(tensor, "__tensor_flatten__")


def parts_of(tensor: Any) -> list[Tensor]:
    parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]] if has_parts(tensor) else []
    return [part for part in parts if isinstance(part, Tensor)]


def packed_by_parts(tensor: Any, pack: Callable[[Tensor], Callable[[], Tensor]]) -> Callable[[], Tensor]:
    names, context = tensor.__tensor_flatten__()
    parts = {name: getattr(tensor, name) for name in names}
    others = {name: part for name, part in parts.items() if not isinstance(part, Tensor)}
    packed = {name: pack(part) for name, part in parts.items() if name not in others}
    rebuild, size, stride = type(tensor).__tensor_unflatten__, tensor.size(), tensor.stride()
    return lambda: rebuild(others | {name: part() for name, part in packed.items()}, context, size, stride)


def is_in_autograd_function() -> bool:
    return not torch._C._is_fwd_grad_enabled()


def current_backward_node() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def autocast_disabled() -> Any:
    return torch._C._DisableAutocast()


@contextmanager
def allocation_events(mark: str) -> Iterator[list[tuple[int, int] | None]]:
    """Profile the body, and then fill the list with what it did to the CPU's memory.

    That is the address and size of each allocation, a negative size for each release, and None for each
    profiler range named `mark`.
    """
    ordered: list[tuple[int, int] | None] = []
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        # This digest of all operators takes longer than the step, and nothing here reads it.
        profile._parse_kineto_results = lambda *_, **__: []
        yield ordered
    assert profile.kineto_results is not None
    events: list[tuple[int, tuple[int, int] | None]] = []
    nodes = profile.kineto_results.experimental_event_tree()
    for node in nodes:
        nodes += node.children
        if node.name == mark:
            events.append((node.start_time_ns, None))
        elif node.name == "[memory]":
            fields: Any = node.extra_fields
            if fields.device.type == "cpu":
                events.append((node.start_time_ns, (fields.ptr, fields.alloc_size)))
    ordered += [event for _, event in sorted(events, key=lambda event: event[0])]


def before_optimizer_steps(hook: Callable[..., None]) -> Any:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    return register_optimizer_step_pre_hook(hook)


def after_optimizer_steps(hook: Callable[..., None]) -> Any:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    return register_optimizer_step_post_hook(hook)


def generic_allocator_statistics() -> Callable[[int], Any] | None:
    """Return what `torch.accelerator.memory_stats` calls, before it spends most of its time on sorting."""
    return getattr(torch._C, "_accelerator_getDeviceStats", None)  # from 2.9


def has_foreach_kernels(device: torch.device) -> bool:
    """Tell whether torch's optimizers step all parameters at once there, by default."""
    from torch.utils._foreach_utils import _get_foreach_kernels_supported_devices

    return device.type in _get_foreach_kernels_supported_devices()


def profiler_is_on() -> bool:
    return torch._C._autograd._profiler_enabled()


def has_hooks(module: torch.nn.Module) -> bool:
    """Tell whether a module has hooks that would notice being called on a tile, or twice."""
    tables = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    return not all([is_inert(hook) for table in tables for hook in table.values()])


def is_inert(hook: Any) -> bool:
    """Tell whether another of our packages has marked a hook so; see docs/architecture.md."""
    return hasattr(getattr(hook, "__self__", hook), "_leantrain_inert")


def compiled_call_of(module: torch.nn.Module) -> Callable[..., Any]:
    return vars(module).get("_compiled_call_impl") or module.forward


def tensors_on(storage: torch.UntypedStorage) -> int:
    """Count the tensors that share this memory. The storage's Python object holds one more reference."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def subclasses_disabled() -> Any:
    return torch._C.DisableTorchFunctionSubclass()


def tensor_without_storage(cls: type[Tensor], like: Tensor) -> Any:
    return Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)


def watch_for_hooks(tensor: Tensor) -> Callable[[], bool]:
    """Return what tells whether anyone but a FLOP counter has hooked a tensor, even once that is gone."""
    tensor.register_hook(lambda _: None).remove()  # which makes the table
    hooks: Any = tensor._backward_hooks
    reference = ref(tensor)

    def is_hooked() -> bool:
        modules = [getattr(hook, "__module__", "") for hook in hooks.values()]
        return getattr(reference(), "retains_grad", False) or any(
            m != "torch.autograd.graph" for m in modules
        )

    return is_hooked


def has_later_step_hooks(optimizer: Any, hook: Any) -> bool:
    return bool(max(optimizer._optimizer_step_pre_hooks) > hook.id)


def is_ordinary(tensor: Tensor) -> bool:
    """Tell whether a tensor is all in its values, unlike a quantised weight."""
    return type(tensor) in (Tensor, torch.nn.Parameter, FakeTensor)


def define_op(schema: str, run: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    """Register an op under this package's import path, so that vendored copies never share one."""
    namespace, name = __name__.rpartition(".")[0].replace(".", "__"), schema.partition("(")[0]
    library = torch.library.Library(namespace, "FRAGMENT")
    _libraries.append(library)
    library.define(
        schema, tags=[torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
    )
    library.impl(name, never_compiled(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"{namespace}::{name}", shapes, lib=library)
    return getattr(getattr(torch.ops, namespace), name).default


_libraries: list[torch.library.Library] = []  # an op lives as long as its library
_AUTOGRAD_KEYS = ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")


@contextmanager
def as_at_the_top_level() -> Iterator[None]:
    """Bring back autograd, which is off inside an operator, and hide the hooks on saved tensors."""
    with ExitStack() as contexts:
        for key in _AUTOGRAD_KEYS:
            contexts.enter_context(
                torch._C._SetExcludeDispatchKeyGuard(getattr(torch._C.DispatchKey, key), False)
            )
        contexts.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
        yield


_is_observed = ContextVar("is_observed", default=True)


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide a trial, and its backward passes, from tapes, watches and the compiler."""
    token = _is_observed.set(False)
    try:
        with without_modes(), as_at_the_top_level(), torch.inference_mode(False):
            yield
    finally:
        _is_observed.reset(token)


@contextmanager
def fake_tensors() -> Iterator[Callable[[Tensor], Tensor]]:
    """Make tensors without values meanwhile, and yield the function that gives a real one such a double."""
    with FakeTensorMode(allow_non_fake_inputs=True, static_shapes=True) as mode:
        yield mode.from_tensor


# Tracing and partitioning


def allow_checkpoint_contexts() -> None:
    """Let compiled checkpoints have a `context_fn`."""
    # Workaround (drop with torch 2.5): that is refused without an experimental switch,
    # https://github.com/pytorch/pytorch/pull/105489.
    if _torch_levels() is None:
        from torch._dynamo import config

        config._experimental_support_context_fn_in_torch_utils_checkpoint = True  # type: ignore[attr-defined]


def after_a_change_of_class() -> None:
    # Workaround (drop with torch 2.5): Dynamo does not guard on a module's class, and would run old graphs.
    if _torch_levels() is None:
        torch.compiler.reset()


def dynamo_follows_calls() -> bool:
    # Workaround (drop with torch 2.5): Dynamo goes straight to `forward`, past a module's own `__call__`.
    return _torch_levels() is not None


def at_trace_time(function: _Function) -> _Function:
    """Do what `torch.compiler.assume_constant_result` does, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


_being_traced: "list[ref[torch.nn.Module]]" = []


def unguarded(module: torch.nn.Module) -> torch.nn.Module | None:
    """Return what stands for a module as an argument `at_trace_time`, until the next such call.

    Dynamo would guard on the identity of the module itself, and so compile each block anew.
    """
    if not torch.compiler.is_compiling():
        return module
    from torch._dynamo.comptime import comptime

    comptime(_note_the_module)
    return None


def _note_the_module(context: Any) -> None:
    variable = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker()
    module = variable.value if hasattr(variable, "value") else variable.module  # before torch 2.5
    _being_traced[:] = [ref(module)]


def module_behind(stand_in: torch.nn.Module | None) -> torch.nn.Module:
    return _being_traced[0]() if stand_in is None else stand_in  # type: ignore[return-value]


_SIDE_EFFECTS = "skip_fwd_side_effects_in_bwd_under_checkpoint"  # from 2.10
_settings_before: list[bool] = []


@at_trace_time
def begin_region() -> bool:
    """Let the next checkpoint have side effects, such as filling a cache: a policy runs Python once."""
    from torch._dynamo import config

    if not _settings_before and hasattr(config, _SIDE_EFFECTS):
        _settings_before.append(getattr(config, _SIDE_EFFECTS))
        setattr(config, _SIDE_EFFECTS, True)
    return True


@at_trace_time
def region_began() -> bool:
    """Give the user's own checkpoints their setting back, now that Dynamo has read ours."""
    from torch._dynamo import config

    if _settings_before:
        setattr(config, _SIDE_EFFECTS, _settings_before.pop())
    return True


def is_in_graph_region() -> bool:
    """Tell whether the checkpoint that is running is a node of a graph."""
    return has_preserved_node_meta()


def is_tracing() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def graph_being_traced() -> Graph | None:
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return None if mode is None else mode.tracer.graph


def size_hint(size: Any) -> int:
    """Return a symbolic size as it was in the traced call. One that depends on data counts as 1,024."""
    hint = size if isinstance(size, int) else size.node.hint
    return 1024 if hint is None else int(hint)


def fake_clone(example: Any) -> Any:
    with example.fake_mode:
        return example.clone()


def tag_for_torch(node: Node, *, saves: bool, binding: bool) -> None:
    """Write a verdict as torch's own tag, which survives the passes that replace a node."""
    if _torch_levels() is None:
        node.meta["recompute"] = int(not saves)
    else:
        level = f"{'MUST' if binding else 'PREFER'}_{'SAVE' if saves else 'RECOMPUTE'}"
        node.meta["recompute"] = _torch_levels()[level]


def torch_verdict(node: Node) -> tuple[bool, bool, str] | None:
    """Return whether torch's tag saves the node, whether it binds, and its name."""
    tag = node.meta.get("recompute")
    if _torch_levels() is None or not isinstance(tag, _torch_levels()):
        return (False, False, "a checkpoint") if tag else None
    return "RECOMPUTE" not in tag.name, tag.name.startswith("MUST"), tag.name.lower()


def is_bound_to_recompute(node: Node) -> bool:
    """Tell whether an inner checkpoint must recompute the node, as with a sharded weight's gather."""
    return (torch_verdict(node) or ())[:2] == (False, True)


def can_replay_random(node: Node) -> bool:
    """Tell whether torch would restore the generator for a random node that is recomputed."""
    # Workaround (no fix up to torch 2.16): torch does so only for nodes that were tagged before the cut,
    # https://github.com/pytorch/pytorch/issues/190758.
    verdict = torch_verdict(node)
    # On other devices, such as MPS, the operator by which torch restores it raises.
    results = [each for each in tree_leaves(node.meta.get("val")) if isinstance(each, Tensor)]
    is_supported = all(each.device.type in ("cpu", "cuda", "hpu", "xpu") for each in results)
    return is_supported and verdict is not None and not verdict[0]


def mark_random_replay(node: Node, replays: bool) -> None:
    if not replays and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        node.meta.pop("recompute", None)


def torch_partition(joint: GraphModule, inputs: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    return min_cut_rematerialization_partition(joint, inputs, **options)


@functools.cache
def install_cut(choose: Callable[..., list[Node]]) -> None:
    """Put `choose` in front of the step in which torch's partitioner picks the values to save.

    Every backend and version goes through that step, whereas the setting for a custom partitioner is
    inductor's alone, and recent. `choose` hands graphs without a policy on to torch.
    """
    from torch._functorch import partitioners

    original = partitioners.choose_saved_values_set

    @functools.wraps(original)
    def choose_saved_values_set(graph: Graph, nodes: Any, *args: Any, **kwargs: Any) -> list[Node]:
        in_backward = set(nodes.required_bw_nodes) - set(nodes.required_fw_nodes)
        for node in graph.nodes:
            if node in in_backward:
                in_backward.update(node.users)
        in_backward.difference_update(graph.find_nodes(op="output"))
        return choose(
            graph, set(nodes.required_fw_nodes), in_backward, lambda: original(graph, nodes, *args, **kwargs)
        )

    partitioners.choose_saved_values_set = choose_saved_values_set  # type: ignore[assignment]


_GEMMS = "mm addmm bmm baddbmm addbmm mv addmv convolution _scaled_mm _grouped_mm _int_mm"


_ATTENTION = (
    "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention "
    "_scaled_dot_product_fused_attention_overrideable _flash_attention_forward _efficient_attention_forward"
)


def gemm_ops() -> list[str]:
    return [name for name in _GEMMS.split() if hasattr(torch.ops.aten, name)]


def attention_ops() -> list[str]:
    return [name for name in _ATTENTION.split() if hasattr(torch.ops.aten, name)]
