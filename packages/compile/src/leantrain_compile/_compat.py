"""Hold every private name of torch and every difference between its versions.

Dynamo is imported inside the functions: importing it is slow, and patches parts of torch.
"""

import copy
import ctypes
import functools
import itertools
import logging
import math
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from importlib.util import find_spec
from typing import Any, NamedTuple, NoReturn

import torch
from torch._compile import _disable_dynamo
from torch.utils import _python_dispatch, _pytree

from ._common.device import available_accelerator
from ._common.patching import replaced
from ._versions import torch_at_least

# Before, a graph belongs to one instance of a module, unless an experimental switch is on.
SHARES_GRAPHS_BETWEEN_MODULES = torch_at_least("2.5")

CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

# The kernels behind torch's variable-length attention, whose public name is recent and lacks fp32.
FLASH_ATTENTION = torch.ops.aten._flash_attention_forward.default
EFFICIENT_ATTENTION = torch.ops.aten._efficient_attention_forward.default

# The names under which torch.compile, checkpoint_wrapper and FSDP1 hold the module that they wrap.
WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
MODULE_VERSIONS = "_metadata"  # an attribute of a state dict


class Capability(NamedTuple):
    api: str  # module:attribute
    since: str  # for messages only; the probe decides


CAPABILITIES = {
    "custom_op": Capability("torch.library:custom_op", "2.4"),
    "checkpoint_policy": Capability("torch.utils.checkpoint:CheckpointPolicy", "2.5"),
    "flex_attention": Capability("torch.nn.attention.flex_attention:flex_attention", "2.5"),
    "compiler_stance": Capability("torch.compiler:set_stance", "2.6"),
    "fully_shard": Capability("torch.distributed.fsdp:fully_shard", "2.6"),
    "checkpoint_side_effects": Capability(
        "torch._dynamo.config:skip_fwd_side_effects_in_bwd_under_checkpoint", "2.10"
    ),
    "cache_artifacts": Capability("torch.compiler:save_cache_artifacts", "2.7"),
    "nested_compile_region": Capability("torch.compiler:nested_compile_region", "2.8"),
    "custom_partitioner": Capability("torch._inductor.config:custom_partitioner_fn", "2.9"),
    "linear_cross_entropy": Capability("torch.nn.functional:linear_cross_entropy", "2.13"),
}


def resolve_backend(
    backend: Any, mode: str | None, options: dict[str, Any] | None, dynamic: bool | None
) -> Any:
    """Return the callable that `torch.compile` would hand to Dynamo."""
    if isinstance(backend, str) and backend not in torch.compiler.list_backends(exclude_tags=()):
        raise ValueError(
            f"backend {backend!r} is unknown. Use 'inductor', 'aot_eager', 'eager', another of "
            "torch.compiler.list_backends(), or a function of a graph and its inputs."
        )
    if not (isinstance(backend, str) or callable(backend)):
        raise TypeError(f"backend must be a name or a function, got {type(backend).__name__}.")
    if backend == "inductor":
        if torch_at_least("2.5") and not torch_at_least("2.7"):
            # Workaround (drop with torch 2.7): kernels for exactly one CPU thread overwrite where they should
            # add, as in `index_add`, https://github.com/pytorch/pytorch/pull/147961.
            options = {"cpp.dynamic_threads": True, **(options or {})}
        if not torch_at_least("2.5") and torch.backends.cpu.get_cpu_capability() == "AVX512":
            # Workaround (drop with torch 2.5): AVX-512 kernels lose an embedding's gradient at some widths.
            options = {"cpp.simdlen": 256, **(options or {})}
        return torch._TorchCompileInductorWrapper(mode, options, dynamic)
    return torch._TorchCompileWrapper(backend, mode, options, dynamic)


def uses_cuda_graphs(backend: Any) -> bool:
    return bool(getattr(backend, "config", {}).get("triton.cudagraphs")) or (
        getattr(backend, "compiler_name", None) == "cudagraphs"
    )


def with_copies_of_tensors(tree: Any) -> Any:
    from torch.utils._pytree import tree_map_only

    return tree_map_only(torch.Tensor, torch.Tensor.clone, tree)


def with_graph_pass(inductor: Any, change: Callable[[torch.fx.Graph], None], fingerprint: str) -> Any:
    """Return the inductor backend, with `change` run on each forward and backward graph.

    Not where the user has taken that place, nor before torch 2.6, where a pass turns the caches off.
    """
    from torch._inductor import config

    name = "post_grad_custom_post_pass"
    if name in inductor.config or getattr(config, name) or not find_spec("torch._inductor.custom_graph_pass"):
        return inductor
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class Pass(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            change(graph)

        def uuid(self) -> str:
            return fingerprint

    extended = copy.copy(inductor)
    extended.config = inductor.config | {name: Pass()}
    return extended


def arguments_of(node: Any) -> dict[str, Any]:
    """Return the arguments of an operator's call by name, defaults included."""
    defaults = {argument.name: argument.default_value for argument in node.target._schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def is_surely(condition: Any) -> bool:
    """Tell whether a condition on symbolic sizes is known to hold, without adding a guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return bool(statically_known_true(condition))


def keeps_empty_tensors_apart() -> bool:
    """Tell whether the compiler's merging of equal calls spares those of `torch.empty`, unlike 2.4's."""
    from torch._functorch.compile_utils import fx_graph_cse

    graph = torch.fx.Graph()
    graph.output([graph.call_function(torch.ops.aten.empty.memory_format, ([0],)) for _ in range(2)])
    return len(fx_graph_cse(graph).nodes) == len(graph.nodes)


def define_random_op(schema: str, run: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    """Register an op under this package's import path, so that vendored copies never share one."""
    namespace, name = __name__.rpartition(".")[0].replace(".", "__"), schema.partition("(")[0]
    _libraries.append(library := torch.library.Library(namespace, "FRAGMENT"))
    tags = [getattr(torch.Tag, tag, None) for tag in ("nondeterministic_seeded", "cudagraph_unsafe")]
    library.define(schema, tags=[tag for tag in tags if tag is not None])
    library.impl(name, _disable_dynamo(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"{namespace}::{name}", shapes, lib=library)
    return getattr(getattr(torch.ops, namespace), name).default


_libraries: list[torch.library.Library] = []  # an op lives as long as its library


def build_library(source: str) -> ctypes.CDLL:
    """Compile and load C++ source, with inductor's compiler, flags and cache."""
    from torch._inductor.codecache import CppCodeCache

    library: Any = CppCodeCache.load(source)
    return library  # type: ignore[no-any-return]


def optimize(
    function: Callable[..., Any],
    backend: Callable[..., Any],
    *,
    fullgraph: bool,
    dynamic: bool | None,
    on_guard_failure: Callable[[str], None],
    around_tracing: Callable[[Any], Any],
) -> Callable[..., Any]:
    """Do what `torch.compile` does, pass on the reason for each recompile, and trace inside a context.

    Dynamo calls its callback only for a frame that has no graph yet, so other calls pay nothing for that.
    """
    import torch._dynamo

    decorate: Any = torch._dynamo.optimize(
        backend,
        nopython=fullgraph,
        dynamic=dynamic,
        guard_fail_fn=lambda failure: on_guard_failure(failure.reason),
    )
    if trace := getattr(decorate, "callback", None):  # unless Dynamo is switched off

        @functools.wraps(trace)
        def callback(frame: Any, *args: Any, **kwargs: Any) -> Any:
            with around_tracing(frame.f_code), _saved_tensor_hooks_hidden():
                return trace(frame, *args, **kwargs)

        decorate.callback = callback
    compiled: Callable[..., Any] = decorate(function)
    return compiled


def _saved_tensor_hooks_hidden() -> Any:
    """Hide the fake tensors of a trace from an enclosing checkpoint, which would count them as saved."""
    # Workaround (drop with torch 2.5): Dynamo traces under the caller's saved-tensor hooks,
    # https://github.com/pytorch/pytorch/issues/113263.
    if SHARES_GRAPHS_BETWEEN_MODULES:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor)


def make_transformers_traceable() -> None:
    """Make transformers' registries of attention functions attributes of their instances."""
    # Workaround (drop with torch 2.6): Dynamo cannot index a dict of the class through an instance, and would
    # break the graph at each attention layer, https://github.com/huggingface/transformers/issues/38271.
    if torch_at_least("2.6"):
        return
    registries = {
        "modeling_utils": "ALL_ATTENTION_FUNCTIONS",
        "masking_utils": "ALL_MASK_ATTENTION_FUNCTIONS",
    }
    for module, name in registries.items():
        registry: Any = getattr(sys.modules.get(f"transformers.{module}"), name, None)
        if hasattr(registry, "_global_mapping"):
            registry._global_mapping = registry._global_mapping


@contextmanager
def tracing_settings(most_graphs: int, *, shared: bool) -> Iterator[None]:
    """Apply the settings under which blocks are traced. Other compiled code is left alone."""
    import torch._dynamo
    from torch._dynamo.side_effects import SideEffects
    from torch.fx.experimental import _config as shapes

    wanted: list[tuple[Any, str, Any]] = [
        # transformers sets a global inside its checkpointed layers. Refused, the layer would run eagerly.
        (torch._dynamo.config, "skip_fwd_side_effects_in_bwd_under_checkpoint", True),
        # Workaround (drop with torch 2.10): 2.6 to 2.9 have the mechanism for that, but no switch,
        # https://github.com/pytorch/pytorch/pull/165775.
        (SideEffects, "should_allow_side_effects_under_checkpoint", _is_under_checkpoint),
        # Else a hook that is added inside a block after its first call never fires.
        (torch._dynamo.config, "skip_nnmodule_hook_guards", False),
        # Workaround (drop with torch 2.12): with these two shortcuts, a parameter that is frozen or unfrozen
        # after the first call may go unnoticed, https://github.com/pytorch/pytorch/issues/139476.
        (torch._dynamo.config, "skip_tensor_guards_with_matching_dict_tags", False),
        (torch._dynamo.config, "use_recursive_dict_tags_for_guards", False),
        # With dynamic shapes, an epsilon would become an input, at the price of tracing twice.
        (torch._dynamo.config, "specialize_float", True),
        # Else a first length that happens to equal another size is tied to it, and the next recompiles.
        (shapes, "use_duck_shape", False),
        (torch._dynamo.config, "cache_size_limit", most_graphs),
    ]
    if not SHARES_GRAPHS_BETWEEN_MODULES:
        # Workaround (drop with torch 2.5): by default each instance of a module gets its own graph,
        # https://github.com/pytorch/pytorch/issues/125652.
        wanted.append((torch._dynamo.config, "inline_inbuilt_nn_modules", shared))
    if not torch_at_least("2.8"):
        # Workaround (drop with torch 2.8): with dynamic shapes, each whole number in a module becomes a
        # variable, such as a head size, https://github.com/pytorch/pytorch/pull/155099.
        from torch._dynamo.variables.builder import VariableBuilder

        wanted.append(
            (VariableBuilder, "wrap_literal", _specializing_attributes(VariableBuilder.wrap_literal))
        )
    with ExitStack() as stack:
        stack.enter_context(_backward_traced_outside_autocast())
        stack.enter_context(_overwritten_inputs_read_once())
        for config, name, value in (each for each in wanted if hasattr(*each[:2])):
            if isinstance(config, type):
                stack.callback(setattr, config, name, getattr(config, name))
                setattr(config, name, value)
            else:
                stack.enter_context(config.patch(name, value))
        yield


def _specializing_attributes(wrap_literal: Any) -> Any:
    """Make constants of a block's whole numbers, but not of those that it is called with."""

    def wrap(builder: Any, value: Any) -> Any:
        is_argument = builder.source.name().startswith(("L['args']", "L['kwargs']"))
        with torch._dynamo.config.patch(specialize_int=not is_argument):
            return wrap_literal(builder, value)

    return wrap


def _overwritten_inputs_read_once() -> Any:
    """Have the partitioner save what forward computes from a buffer that it then overwrites."""
    # Workaround (no fix up to torch 2.16): backward would compute that again from the new values,
    # https://github.com/pytorch/pytorch/pull/197039.
    from torch._functorch import partitioners

    original, levels = partitioners.has_recomputable_ops, getattr(partitioners, "CheckpointPolicy", None)

    def mark_and_look(joint: torch.fx.GraphModule) -> bool:
        writers = torch.ops.aten.copy_.default, torch.ops.aten.set_.source_Tensor
        writes = [node for node in joint.graph.nodes if node.target in writers]
        readers = [user for write in writes for user in write.args[0].users if user is not write]
        for node in readers:
            if getattr(node.target, "is_view", False):
                readers += node.users
            elif levels is not None and node.op == "call_function" and node not in writes:
                node.meta.setdefault("recompute", levels.MUST_SAVE)
        return original(joint)

    return replaced(partitioners, "has_recomputable_ops", mark_and_look)


def _backward_traced_outside_autocast() -> Any:
    """Trace backward as torch recommends running it. By default an fp32 region's would be autocast."""
    from torch._functorch import config

    if hasattr(config, "backward_pass_autocast"):
        is_default = config.backward_pass_autocast == "same_as_forward"
        return config.patch(backward_pass_autocast="off") if is_default else nullcontext()
    # Workaround (drop with torch 2.9): there is no such setting, https://github.com/pytorch/pytorch/issues/153044.
    original = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for device in filter(torch.is_autocast_enabled, ("cpu", available_accelerator() or "cpu")):
                stack.enter_context(torch.autocast(device, enabled=False))
            return original(*args, **kwargs)

    return replaced(torch.autograd, "_engine_run_backward", run_backward)


def _is_under_checkpoint(side_effects: Any) -> bool:
    graph = side_effects.output_graph_weakref()
    return bool(graph and graph.current_tx.output.current_tracer.under_activation_checkpoint)


class DynamoLog:
    """Reads Dynamo's process-wide records as the difference across one trace."""

    def __init__(self) -> None:
        from torch._dynamo import utils

        self._utils = utils
        self._frames = utils.counters["frames"]["total"]
        self._located = len(utils.graph_break_reasons)
        self._messages = self._all_messages()

    def _all_messages(self) -> dict[str, int]:
        return {**self._utils.counters["unimplemented"], **self._utils.counters["graph_break"]}

    def traced_anything(self) -> bool:
        return bool(self._utils.counters["frames"]["total"] != self._frames)

    def graph_breaks(self) -> list[tuple[str, str | None]]:
        """Return each new reason, with its place in the user's code if Dynamo kept that."""
        found: dict[str, str | None] = {}
        for entry in self._utils.graph_break_reasons[self._located :]:
            frame = entry.user_stack[-1] if entry.user_stack else None
            found.setdefault(entry.reason, None if frame is None else f"{frame.filename}:{frame.lineno}")
        for message, count in self._all_messages().items():
            if count != self._messages.get(message, 0):
                found.setdefault(message, None)
        # DDP splits graphs at its buckets, and files that among the breaks.
        return [(reason, place) for reason, place in found.items() if "DDPOptimizer" not in reason]


def eager_is_forced() -> bool:
    """Tell whether the caller is inside ``torch.compiler.set_stance("force_eager")``."""
    from torch._dynamo import eval_frame

    return bool(hasattr(eval_frame, "_stance") and eval_frame._stance.stance == "force_eager")


def forcing_eager() -> Any:
    """Return a context in which compiled code runs eagerly, where torch has one."""
    return torch.compiler.set_stance("force_eager") if torch_at_least("2.6") else nullcontext()


def map_tensors(change: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return (
        change(tree) if isinstance(tree, torch.Tensor) else _pytree.tree_map_only(torch.Tensor, change, tree)
    )


tree_leaves = _pytree.tree_leaves
TorchDispatchMode = _python_dispatch.TorchDispatchMode
never_traced = _disable_dynamo
assert_on_the_device = torch._assert_async  # without waiting for it


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def write_count(tensor: torch.Tensor) -> int:
    return tensor._version


def reads_weights(graph: torch.fx.GraphModule, inputs: list[Any]) -> bool:
    # By name too, because DDP and FSDP hand over plain tensors.
    named = any(
        "parameters" in node.name or node.op in ("call_module", "get_attr") for node in graph.graph.nodes
    )
    return named or any(isinstance(value, torch.nn.Parameter) for value in inputs)


def writes_through_data(graph: torch.fx.GraphModule) -> bool:
    """Tell whether traced code assigns to a tensor's `.data`, or changes that in place."""
    # Dynamo traces a read of `.data` as `detach` in torch 2.4, and an assignment as `set_` before 2.16.
    read = "_get_data_attr" if hasattr(torch._C._autograd, "_get_data_attr") else "detach"
    graphs = [part.graph for part in graph.modules() if isinstance(part, torch.fx.GraphModule)]
    for node in (node for each in graphs for node in each.nodes):
        name = str(getattr(node.target, "__name__", node.target)).removesuffix(".default")
        if name in ("set_", "shallow_copy_data_") or (name == read and node.meta["example_value"]._version):
            return True
    return False


def leave_the_frame_eager() -> NoReturn:
    from torch._dynamo.exc import SkipFrame

    raise SkipFrame


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def inductor_has_a_backend(device_type: str) -> bool:
    from torch._inductor.codegen import common

    getattr(common, "init_backend_registration", int)()  # from 2.5
    return common.get_scheduling_for_device(device_type) is not None


def has_kernel(op: Any, device: torch.device) -> bool:
    key = torch._C._dispatch_key_for_device(device.type)
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def traces_faithfully(run: Callable[[], object]) -> bool:
    """Tell whether each attention operator that `run` calls returns the layouts that a trace expects."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    def layout_of(tensor: torch.Tensor) -> object:
        strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
        return tensor.shape, strides

    class Comparing(TorchDispatchMode):
        agrees = True

        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            results = op(*args, **(kwargs or {}))
            if "attention" in op.name():
                with FakeTensorMode() as mode:
                    args, kwargs = map_tensors(mode.from_tensor, (args, kwargs or {}))
                    fakes = op(*args, **kwargs)
                for real, fake in zip(tree_leaves(results), tree_leaves(fakes), strict=True):
                    if isinstance(real, torch.Tensor) and isinstance(fake, torch.Tensor) and real.numel():
                        self.agrees &= layout_of(real) == layout_of(fake)
            return results

    with Comparing() as comparing:
        run()
    return bool(comparing.agrees)


def cpp_compiler_names() -> list[str]:
    """Return the commands that inductor would try for CPU kernels."""
    if sys.platform == "win32":
        return [os.environ.get("CXX", "cl")]
    from torch._inductor import config

    names = config.cpp.cxx
    return [name for name in ([names] if isinstance(names, str) else names) if name]


@contextmanager
def cpp_toolchain_warming() -> Iterator[None]:
    """Warm up the C++ toolchain in a thread.

    Before its first CPU kernel, inductor probes the vector instructions and precompiles its headers. That is
    a third of a cold start and needs no graph, so it runs beside the tracing.
    """
    from torch._inductor import codecache

    def warm() -> None:
        with suppress(Exception):  # the real build meets the same fault, and reports it
            # Asking for a kernel prepares everything; only using the answer would build it.
            codecache.CppPythonBindingsCodeCache.load_pybinding_async([], 'extern "C" void kernel() {}')

    with ThreadPoolExecutor(1) as thread:
        if hasattr(codecache, "_precompile_header"):
            thread.submit(warm)
        yield


# Modules and their hooks


def remove_hooks(module: torch.nn.Module, kinds: type | tuple[type, ...]) -> None:
    """Remove forward hooks by their or their owner's type. A handle does not follow them into a pickle."""
    marks = module._forward_pre_hooks_with_kwargs, module._forward_hooks_always_called
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(table.items()):
            if isinstance(getattr(hook, "__self__", hook), kinds):
                for each in (table, *marks):
                    each.pop(key, None)


def hooks_of(states: Iterable[dict[str, Any]]) -> list[Any]:
    """Return the hooks, forward and backward, that run for any of the modules that have these `vars`."""
    shared = torch.nn.modules.module
    tables: list[Any] = [shared._global_forward_pre_hooks, shared._global_forward_hooks]
    tables += shared._global_backward_pre_hooks, shared._global_backward_hooks
    own = operator.itemgetter(
        "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    )
    tables += itertools.chain.from_iterable(map(own, states))
    hooks = [hook for table in filter(None, tables) for hook in table.values()]
    return [hook.hook if isinstance(hook, shared._WrappedHook) else hook for hook in hooks]


def child_tables(states: list[dict[str, Any]]) -> Iterator[dict[str, torch.nn.Module]]:
    """Yield the children by name, for the `vars` of each module."""
    return map(operator.itemgetter("_modules"), states)


def unwrapped(module: Any) -> Any:
    """Return the module inside the wrappers of torch.compile, checkpoint_wrapper and FSDP1."""
    name = next((name for name in WRAPPED_CHILDREN if name in module._modules), None)
    return module if name is None else unwrapped(module._modules[name])


def after_backward(callback: Callable[[], None]) -> None:
    """Have the backward pass that is under way call this as it ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Tensors without values

plain_torch_function: Any = torch._C._disabled_torch_function_impl


def tensor_without_values(cls: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Any:
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def arguments_by_name(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    schema = op._schema.arguments
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    return {each.name: given.get(each.name, each.default_value) for each in schema}


class Symbols:
    """Holds two symbolic sizes. Where code needs their values, they act as if they were very large."""

    def __init__(self, mode: Any) -> None:
        from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext

        context: Any = StatelessSymbolicContext([DimDynamic.DYNAMIC] * 2)
        like = torch.empty(1009, 2**21 + 7, device="meta")
        self.rows, self.length = mode.from_tensor(like, symbolic_context=context).shape
        self._environment = mode.shape_env

    def were_guarded(self) -> bool:
        """Tell whether code has branched on a size, or taken its value."""
        return bool(self._environment.guards)

    def without_guards(self) -> Any:
        return self._environment.suppress_guards()

    def are_equal(self, sizes: Any, others: Any) -> bool:
        return list(map(_expression_of, sizes)) == list(map(_expression_of, others))

    def has_length(self, size: Any) -> bool:
        return is_variable(size) and _expression_of(self.length) in _expression_of(size).free_symbols

    def is_multiple_of_the_tokens(self, shape: Any) -> bool:
        tokens = _expression_of(self.rows) * _expression_of(self.length)
        return bool((math.prod(map(_expression_of, shape)) / tokens).is_Integer)


def is_variable(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.free_symbols)


def _expression_of(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


@contextmanager
def with_symbolic_sizes() -> Iterator[Symbols]:
    """Make fake tensors meanwhile, unseen by the caller's modes and by autocast."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with _python_dispatch._disable_current_modes(), torch._C._DisableAutocast(), torch.inference_mode(False):
        mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        symbols = Symbols(mode)
        # torch logs each operator that fails, and here a failure is an answer.
        logger = logging.getLogger("torch._subclasses.fake_tensor")
        was_disabled, logger.disabled = logger.disabled, True
        try:
            with mode:
                yield symbols
        finally:
            logger.disabled = was_disabled
