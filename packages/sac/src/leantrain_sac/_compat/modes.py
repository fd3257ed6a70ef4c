"""Manage the stack of dispatch modes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from .._common.torch_internals import ObservingMode, without_modes


class UnguardedDispatchMode(TorchDispatchMode):
    """A mode for use while compilation is suspended. torch does not switch Dynamo off for each operator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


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


def is_active(mode: ObservingMode) -> bool:
    return mode in _python_dispatch._get_current_dispatch_mode_stack()


def call_observing_inside(
    mode: ObservingMode, op: OpOverload, device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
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


torch_functions_disabled = torch._C.DisableTorchFunction
