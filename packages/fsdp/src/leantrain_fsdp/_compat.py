"""Hold every private name of torch and every difference between its versions.

FSDP, DTensor and the compiler are imported inside the functions, because importing them is slow.
"""

import functools
import importlib
import itertools
import sys
import warnings
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.fx import GraphModule
from torch.utils._python_dispatch import TorchDispatchMode

from ._common.patching import replaced

__all__ = ["TorchDispatchMode"]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def too_old_for(feature: str, version: str) -> RuntimeError:
    return RuntimeError(f'{feature} needs torch {version}, found {torch.__version__}. Use mode="fsdp1".')


# Tensors and autograd


def tensors_in(tree: Any) -> list[Tensor]:
    from torch.utils._pytree import tree_leaves

    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def base_of(tensor: Tensor) -> Tensor | None:
    with torch._C.DisableTorchFunctionSubclass():
        return tensor._base


def write_count(tensor: Tensor) -> int:
    return tensor._version


def has_values(tensor: Tensor) -> bool:
    from torch._subclasses.fake_tensor import FakeTensor

    return not isinstance(tensor, FakeTensor)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def before_optimizer_steps(hook: Callable[..., Any]) -> None:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(hook)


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


def fsdp2_groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return list(filter(None, groups))


def call_before(owner: Any, method: str, prepare: Callable[[Any], bool | None]) -> None:
    """Have one object's method begin with ``prepare(owner)``, and end there if that is true."""
    original = getattr(owner, method)

    def prepared(*args: Any, **kwargs: Any) -> Any:
        return None if prepare(owner) else original(*args, **kwargs)

    setattr(owner, method, never_compiled(prepared))


def end_fsdp2_backward(unit: Any, _: object) -> None:
    # Workaround (no fix up to torch 2.16): a unit would stay in its backward, and not be gathered and reduced
    # for a second reentrant checkpoint around it.
    state = unit._get_fsdp_state()
    state._training_state = type(state._training_state).IDLE


def refresh_fsdp2_dtypes(group: Any) -> None:
    # Workaround (no fix up to torch 2.16): they are read once, from the parameters that are then trained,
    # https://github.com/pytorch/pytorch/issues/186998.
    group._init_mp_dtypes()


def widen_fsdp2_backward_hooks(unit: Any, others: Callable[[Any], list[Tensor]]) -> None:
    """Have a unit gather for backward at ``others(outputs)`` too."""
    state = unit._get_fsdp_state()
    original = state._register_pre_backward_hook

    def register(outputs: Any) -> Any:
        if not (more := others(outputs)):
            return original(outputs)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
            return original((outputs, more))[0]

    state._register_pre_backward_hook = register


def reduce_scatter(result: Tensor, whole: Tensor, op: Any, group: Any) -> None:
    getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(result, whole, op, group)


plain_torch_function = torch._C._disabled_torch_function_impl

# FSDP1


def widen_fsdp1_backward_hooks(wrapper: Any, others: Callable[[Any], list[Tensor]]) -> None:
    """Have a unit gather for backward at ``others(outputs)`` too."""
    from torch.distributed.fsdp._runtime_utils import _register_pre_backward_hooks

    def register(unit: Any, args: Any, outputs: Any) -> None:
        if not is_in_backward() and (more := others(outputs)):
            _register_pre_backward_hooks(unit, unit, more, unit._handle)

    hook = never_compiled(register)
    vars(hook)["_leantrain_inert"] = True
    wrapper.register_forward_hook(hook, prepend=True)


def is_flat(parameter: Tensor) -> bool:
    return hasattr(parameter, "_shard_param_infos")


def places_in_the_shard(flat: Any) -> list[slice]:
    """Return where each of a flat parameter's pieces lies on this rank. That may be nowhere."""
    spans = [(each.offset_in_shard or 0, each.numel_in_shard or 0) for each in flat._shard_param_infos]
    return [slice(start, start + size) for start, size in spans]


def pieces_of(flat: Any, model: torch.nn.Module) -> dict[str, torch.Size]:
    """Return the shapes of a flat parameter's pieces, under their names in the model's state dict."""
    from torch.distributed.fsdp._common_utils import clean_tensor_name

    paths = {module: path for path, module in model.named_modules()}
    names = [clean_tensor_name(f"{paths[each.module]}.{each.param_name}") for each in flat._param_infos]
    return dict(zip(names, flat._shapes, strict=True))


def backward_number() -> int:
    return torch._C._current_graph_task_id()


class FlatUnit:
    """Reaches the flat parameter of one of FSDP1's wrappers."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._handle = weakref.ref(wrapper), wrapper._handle
        self._flat = self._handle.flat_param
        self.parameters: list[nn.Parameter] = list(self._flat._params or [self._flat])
        self._views: list[Tensor] = []  # of the last forward pass
        self._splits: deque[Any] = deque(maxlen=64)  # the node that made them, for each of the last passes
        self._was_hooked = False  # in the last backward, of a frozen unit, which has no such node
        call_before(self._handle, "_use_unsharded_grad_views", self._fold_reduced_gradient)

    @classmethod
    def of(cls, wrapper: Any) -> "list[FlatUnit]":
        return [] if wrapper._handle is None else [cls(wrapper)]

    def has_no_gradient(self) -> bool:
        """Tell whether earlier passes have left none, also in backward, where FSDP1 puts theirs aside."""
        return self._flat.grad is None and getattr(self._flat, "_saved_grad_shard", None) is None

    def holds_whole_gradient(self) -> bool:
        return self._flat.grad is not None and self._flat.grad.numel() > self._flat._sharded_size.numel()

    def before_each_pass(self, callback: Callable[[], None]) -> None:
        """Call back as the root begins a forward or a backward pass."""

        def prepare(_: Any) -> None:
            if is_in_backward():
                self._hook_the_passes_of_this_backward()
            callback()

        call_before(self._handle, "_reset_flat_param_grad_info_if_needed", prepare)

    def on_gradients(self, callback: Callable[[list[bool]], None]) -> None:
        """Tell `callback`, in each backward, which pieces of the flat parameter this rank has used."""
        original = self._handle._get_unflat_views

        def views_of(*args: Any) -> Any:
            if args or self._handle._training_state.name != "FORWARD":
                return original(*args)
            self._views = views = list(original())
            if is_in_backward() and self._flat._post_backward_called:
                self._unhook()  # a reentrant checkpoint runs the unit once more, and FSDP1 is to hook that
            if views[0].grad_fn is not None:
                edges = [view.grad_fn.next_functions[0] for view in views]
                split, outputs = edges[0][0], [output for _, output in edges]
                self._splits.append(split)
                split.register_prehook(lambda found: callback([found[i] is not None for i in outputs]))
            return iter(views)

        self._handle._get_unflat_views = views_of

    @torch.no_grad()
    def zero_gradients(self, chosen: list[bool]) -> None:
        if self._flat.grad is None or not self._handle._use_orig_params:
            return
        if all(parameter.grad is None for parameter in self.parameters):
            return  # FSDP1 drops the whole
        if not self.holds_whole_gradient():
            for place in itertools.compress(self._flat._shard_param_infos, chosen):
                if place.in_shard:
                    self._flat.grad.narrow(0, place.offset_in_shard, place.numel_in_shard).zero_()
            return
        views = self._handle._get_unflat_views(self._flat.grad[: self._flat._unpadded_unsharded_size.numel()])
        for parameter, view, is_chosen in zip(self.parameters, views, chosen, strict=True):
            if is_chosen:
                view.zero_()
            if parameter.grad is None:  # for which FSDP1 would zero the place that it has in a shard
                parameter.grad = torch.empty_like(parameter)
                parameter.grad.data = view

    def free_whole_weights(self) -> None:
        whole = getattr(self._flat, "_full_param_padded", None)
        if whole is not None and whole.untyped_storage().size() and not is_in_backward():
            self._handle.reshard(True)
            self._handle._prefetched = False

    @torch.no_grad()
    def _fold_reduced_gradient(self, _: Any) -> None:
        """Put what earlier passes have reduced into the whole gradient, where `zero_grad` reaches it."""
        if (
            self.holds_whole_gradient()
            and (part := vars(self._flat).pop("_saved_grad_shard", None)) is not None
        ):
            own = self._flat.grad[self._handle.rank * len(part) :][: len(part)]
            own.add_(part[: len(own)], alpha=self._handle.world_size)

    def _hook_the_passes_of_this_backward(self) -> None:
        # Workaround (no fix up to torch 2.16): FSDP1 hooks the first forward since the last backward. After
        # `retain_graph` there is none, and in mixed precision it may be one that this backward does not
        # reach. It then reads freed weights, or drops the gradients.
        from torch.distributed.fsdp._runtime_utils import _post_backward_hook

        flat, handle = self._flat, self._handle
        flat._post_backward_called = False
        split = next(filter(torch._C._will_engine_execute_node, self._splits), None)
        if (split is not None or self._was_hooked) and not hasattr(flat, "_post_backward_hook_state"):
            handle._needs_pre_backward_unshard = True
            if handle._use_orig_params:
                flat._tensors[:] = self._views
        self._was_hooked = not flat.requires_grad and handle._needs_pre_backward_unshard
        if flat.requires_grad and split is not None:
            self._unhook()
            accumulator, hook = (
                split.next_functions[0][0],
                functools.partial(_post_backward_hook, self._wrapper(), handle),
            )
            flat._post_backward_hook_state = accumulator, accumulator.register_hook(hook)

    def _unhook(self) -> None:
        if (hook := vars(self._flat).pop("_post_backward_hook_state", None)) is not None:
            hook[-1].remove()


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

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        with context() if torch._guards.TracingContext.try_get() is None else nullcontext():
            return original(*args, **kwargs)

    return replaced(torch.autograd, "_engine_run_backward", run_backward)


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


def without_trial_steps() -> Any:
    """Return a context in which torch's helpers for state dicts leave an optimizer without state alone."""
    # Workaround (no fix up to torch 2.16): they take a step at a rate of 0, which Adam counts, LBFGS refuses
    # and a relative step ignores, https://github.com/pytorch/pytorch/issues/164929.
    from torch.distributed.checkpoint import state_dict

    return replaced(state_dict, "_init_optim_state", lambda optimizer: None)


EXTRA_STATE = "_extra_state"  # how the names of what `get_extra_state` returns end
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
