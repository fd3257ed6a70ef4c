"""Hold every private name of torch and every difference between its versions."""

import functools
import inspect
import itertools
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map_only

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.tensor import DTensor
    from typing_extensions import TypeIs

__all__ = ["tree_leaves", "tree_map_only"]

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Workaround (drop with torch 2.12): Dynamo crashes, or loses attributes, when traced code makes a tensor
# subclass.
DYNAMO_TRACES_TENSOR_SUBCLASSES = tuple(int(part) for part in torch.__version__.split(".")[:2]) >= (2, 12)


def never_compiled(function: _Function) -> _Function:
    """Do what `torch.compiler.disable` does, without importing Dynamo until the first call."""
    return _disable_dynamo(function)  # type: ignore[return-value]


def compiled_if_dynamo_traces_subclasses(function: _Function) -> _Function:
    return function if DYNAMO_TRACES_TENSOR_SUBCLASSES else never_compiled(function)


def runs_while_tracing(function: _Function) -> _Function:
    """Have Dynamo run the function while it traces, or break the graph there on older releases."""
    if not DYNAMO_TRACES_TENSOR_SUBCLASSES:
        return never_compiled(function)
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def compilation_suspended() -> Any:
    """Run compiled modules eagerly, where torch has a switch for that (from 2.6)."""
    return (
        torch.compiler.set_stance("force_eager") if hasattr(torch.compiler, "set_stance") else nullcontext()
    )


def dynamo_is_inspecting() -> bool:
    """Tell whether the compiler itself, and not the code that it traces, is asking a real tensor."""
    return not torch.compiler.is_dynamo_compiling() and TracingContext.try_get() is not None


def is_traced(tensor: Tensor) -> bool:
    """Tell whether the tensor's values cannot be read."""
    return torch.compiler.is_compiling() or tensor.is_meta or isinstance(tensor, FakeTensor)


def is_ordinary(tensor: Tensor) -> bool:
    """Tell whether operations keep their usual meaning on a tensor, unlike on a quantised weight."""
    return type(tensor) in (Tensor, torch.nn.Parameter, FakeTensor)


def write_count(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def subclasses_disabled() -> Any:
    return torch._C.DisableTorchFunctionSubclass()


def tensor_without_storage(cls: type[Tensor], shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


@functools.cache
def keep_autograd_functions_out_of_graphs(kind: type[Tensor]) -> None:
    """Have Dynamo break the graph at an autograd function that gets a tensor of this class."""
    # Workaround (no fix up to torch 2.16): Dynamo goes by the tensor's own `requires_grad` and not by what
    # its class says, and would then differentiate the function's forward in place of running its backward.
    from torch._dynamo.exc import Unsupported
    from torch._dynamo.variables.misc import AutogradFunctionVariable

    original = AutogradFunctionVariable.call_apply

    def call_apply(variable: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        for each in (*args, *kwargs.values()):
            with suppress(NotImplementedError):  # Dynamo does not know the type of everything.
                if issubclass(each.python_type(), kind):
                    raise Unsupported("An autograd function on deferred logits has to run outside the graph.")
        return original(variable, tracer, args, kwargs)

    AutogradFunctionVariable.call_apply = call_apply  # type: ignore[method-assign, assignment]


def become(tensor: Tensor, other: Tensor) -> None:
    """Give one Python object another tensor's class, attributes, memory and place in autograd."""
    tensor.__class__ = type(other)
    vars(tensor).update(vars(other))
    torch._C._swap_tensor_impl(tensor, other)


def assert_in_graph(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def define_op(name: str, schema: str, run: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    """Register an op under this package's import path, so that vendored copies never share one."""
    namespace = __name__.rpartition(".")[0].replace(".", "__")
    # The ops read counts back to the host, which a CUDA graph cannot capture.
    tags = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
    library = torch.library.Library(namespace, "FRAGMENT")
    _libraries.append(library)
    library.define(name + schema, tags=tags)
    library.impl(name, never_compiled(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"{namespace}::{name}", shapes, lib=library)
    return getattr(getattr(torch.ops, namespace), name).default


_libraries: list[torch.library.Library] = []  # an op lives as long as its library


def _mixed_addmm(total: Tensor, left: Tensor, right: Tensor, beta: int) -> None:
    torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)


def _mixed_mm_and_add(total: Tensor, left: Tensor, right: Tensor, beta: int) -> None:
    # Workaround (drop with torch 2.10): `addmm` refuses an fp32 addend beside 16-bit operands, although `mm`
    # can give an fp32 result from 2.8, https://github.com/pytorch/pytorch/pull/167931.
    product = torch.mm(left, right, out_dtype=total.dtype)
    (total.add_ if beta else total.copy_)(product)


@functools.cache
def mixed_gemm(
    device: torch.device, dtype: torch.dtype
) -> Callable[[Tensor, Tensor, Tensor, int], None] | None:
    """Return what does ``total = beta * total + left @ right`` on 16-bit operands and an fp32 total.

    The product is never rounded to 16 bits. Where the device cannot do that, this returns None.
    """
    for gemm in (_mixed_addmm, _mixed_mm_and_add):
        total = torch.ones(16, 16, dtype=torch.float32, device=device)
        operand = torch.ones(16, 16, dtype=dtype, device=device)
        try:
            gemm(total, operand, operand, 1)
        except torch.OutOfMemoryError:
            raise  # That says nothing of the operator, and must not be remembered.
        except (TypeError, RuntimeError):
            continue
        if (total == 17).all():
            return gemm
    return None


def process_group_named(name: str) -> "ProcessGroup":
    from torch.distributed.distributed_c10d import _resolve_process_group  # type: ignore[attr-defined]

    return _resolve_process_group(name)  # type: ignore[arg-type]


def is_dtensor(tensor: Tensor) -> "TypeIs[DTensor]":
    # By its interface: the class has moved between modules, and is slow to import.
    return not is_ordinary(tensor) and hasattr(tensor, "placements")


def is_fsdp_hook(hook: Callable[..., Any]) -> bool:
    return _defining_module(hook).startswith("torch.distributed.")


def is_observer_hook(hook: Callable[..., Any]) -> bool:
    """Tell whether a hook is one by which FLOP counters and memory trackers follow backward."""
    return _defining_module(hook) in ("torch.autograd.graph", "torch.utils.module_tracker")


def is_inert_ddp_sink(grad_fn: Any) -> bool:
    """Tell whether a node is DDP's and can be bypassed.

    DDP passes outputs through an autograd function, which does nothing unless the graph is static.
    """
    return type(grad_fn).__name__ == "_DDPSinkBackward" and not grad_fn.ddp_weakref().static_graph


def _defining_module(hook: Callable[..., Any]) -> str:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return getattr(inspect.getmodule(function), "__name__", "")


def before_optimizer_steps(hook: Callable[..., None]) -> Any:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    return register_optimizer_step_pre_hook(hook)


def has_hooks(module: torch.nn.Module) -> bool:
    tables = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    return any([len(table) > 0 for table in tables])


def remove_forward_hooks(module: torch.nn.Module, hook: Callable[..., Any]) -> None:
    """Remove a hook without its handle, which a copy of the module does not have."""
    for key in [key for key, each in module._forward_hooks.items() if each is hook]:
        del module._forward_hooks[key]


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """Return the most bytes that `run` holds on `device` at once, above what is live at its start."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    assert profile.kineto_results is not None
    events = [
        event
        for event in profile.kineto_results.events()
        # The profiler does not know a plug-in device by its name.
        if event.name() == "[memory]" and (event.device_type().name == "CPU") == (device.type == "cpu")
    ]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def is_fsdp_unit(module: torch.nn.Module) -> bool:
    # By a method of `FSDPModule`, which has moved between modules and is slow to import.
    return hasattr(type(module), "_get_fsdp_state")


def inner_tensors(tensor: Any) -> list[Tensor] | None:
    """Return the tensors that a wrapper subclass, such as a quantised weight, is made of."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return None
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
