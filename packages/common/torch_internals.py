"""Wrap the private names of torch that several packages need. Each package's `_compat` passes them on."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils.hooks import RemovableHandle

_Function = TypeVar("_Function", bound=Callable[..., Any])
TO_COPY = torch.ops.aten._to_copy.default
GROUPED_MM = "aten._grouped_mm.default"  # This exists from torch 2.8.
_libraries: list[torch.library.Library] = []  # An op lives as long as its library.


def never_compiled(function: _Function) -> _Function:
    """Do what `torch.compiler.disable` does, without importing Dynamo until the first call."""
    return cast(_Function, _disable_dynamo(function))


def define_op(
    schema: str, run: Callable[..., Any], shapes: Callable[..., Any], *, is_random: bool = False
) -> Any:
    """Register an op under the package's import path, so that vendored copies never share one."""
    namespace = __name__.rsplit(".", 2)[0].replace(".", "__")
    name = schema.partition("(")[0]
    # These ops run Python that may read the device, which a CUDA graph cannot capture.
    tags = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
    library = torch.library.Library(namespace, "FRAGMENT")
    _libraries.append(library)
    library.define(schema, tags=[torch.Tag.nondeterministic_seeded, *tags] if is_random else tags)
    library.impl(name, never_compiled(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"{namespace}::{name}", shapes, lib=library)
    return getattr(getattr(torch.ops, namespace), name).default


def write_count(tensor: Tensor) -> int:
    """Return the version counter by which autograd notices writes. Inference tensors have none."""
    return tensor._version


def is_ordinary(tensor: Tensor) -> bool:
    """Tell whether operations keep their usual meaning on a tensor, unlike on a quantised weight."""
    return type(tensor) in (Tensor, nn.Parameter, FakeTensor)


plain_torch_function: Any = torch._C._disabled_torch_function_impl


def tensor_without_values(cls: type, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


autocast_disabled = torch._C._DisableAutocast


def is_in_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def subclasses_disabled() -> AbstractContextManager[None]:
    return torch._C.DisableTorchFunctionSubclass()


class ObservingMode(TorchDispatchMode):
    """A mode that changes no result, and so lets compiled code run, from torch 2.9."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


MODES_LET_COMPILED_CODE_RUN = hasattr(TorchDispatchMode, "ignore_compile_internals")


def without_modes() -> Any:
    return _disable_current_modes()


def schema_of(op: Any) -> Any:
    return op._schema


def current_backward() -> int:
    """Return the number of the backward pass that is running on this thread, or -1."""
    return torch._C._current_graph_task_id()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_this_backward(callback: Callable[[], None]) -> None:
    """Have the backward pass that is under way call this as it ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


class AroundBackward:
    """Stands around each call of autograd's engine, on the caller's thread, since torch has no hook there.

    Each package has an instance of its own. They stack, and may go in any order.
    """

    def __init__(self, around: Callable[..., Any]) -> None:
        """`around` gets the function that runs the backward pass, and then that function's arguments."""
        self._around = around
        self._is_on = False
        self.__wrapped__: Any = None

    def install(self) -> None:
        self._is_on = True
        if self not in self._chain():
            self.__wrapped__ = torch.autograd._engine_run_backward  # type: ignore[attr-defined]
            torch.autograd._engine_run_backward = self  # type: ignore[attr-defined]

    def remove(self) -> None:
        """Take it out of the chain. Beneath a function of someone else's, it stays and passes calls on."""
        self._is_on = False
        chain = self._chain()
        if chain[0] is self:
            torch.autograd._engine_run_backward = self.__wrapped__  # type: ignore[attr-defined]
        elif self in chain and type(outer := chain[chain.index(self) - 1]).__name__ == type(self).__name__:
            outer.__wrapped__ = self.__wrapped__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_on:
            return self._around(self.__wrapped__, *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    @staticmethod
    def _chain() -> list[Any]:
        chain = [torch.autograd._engine_run_backward]  # type: ignore[attr-defined]
        while hasattr(chain[-1], "__wrapped__"):
            chain.append(chain[-1].__wrapped__)
        return chain


def before_optimizer_steps(hook: Callable[..., Any]) -> RemovableHandle:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    return register_optimizer_step_pre_hook(hook)


def has_hooks(module: nn.Module) -> bool:
    """Tell whether a module has hooks of its own, for forward or for backward. Dynamo traces this."""
    forward = len(module._forward_pre_hooks) + len(module._forward_hooks)
    return forward + len(module._backward_pre_hooks) + len(module._backward_hooks) > 0


def is_compiled(module: nn.Module) -> bool:
    marks = ("_compiled_call_impl", "_compiled_forward")
    return "_orig_mod" in module._modules or any(vars(module).get(mark) for mark in marks)


def reshard(model: nn.Module) -> None:
    """Free the whole parameters that FSDP2's root still holds after a forward pass without backward."""
    for unit in model.modules():
        if hasattr(type(unit), "_get_fsdp_state"):
            unit.reshard()  # type: ignore[operator]
