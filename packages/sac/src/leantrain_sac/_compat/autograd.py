"""Reach the state of autograd and of its engine."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from .._common.patching import replaced
from .._common.torch_internals import AroundBackward, is_in_backward
from .modes import _is_observed
from .partitioner import is_tracing


def backward_keeps_the_graph() -> bool:
    # This exists from torch 2.5.
    keeps = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", None)
    return keeps is not None and is_in_backward() and bool(keeps())


_backward_callbacks: list[Callable[[bool], None]] = []


def call_after_each_backward(callback: Callable[[bool], None]) -> None:
    """Let `callback` learn, on the caller's thread, whether each backward pass has succeeded."""
    _backward_callbacks.append(callback)
    _reporting.install()


def stop_calling_after_backward(callback: Callable[[bool], None] | None) -> None:
    others = [other for other in _backward_callbacks if other is not callback]
    if not others:
        _reporting.remove()
    _backward_callbacks[:] = others  # This comes last, so that after Ctrl-C the callback can try again.


def _run_and_report(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if is_tracing() or not _is_observed.get():
        return run(*args, **kwargs)
    try:
        result = run(*args, **kwargs)
        for callback in list(_backward_callbacks):
            callback(True)
    except BaseException:
        # This also reaches those that were still to be called, or were interrupted.
        for callback in list(_backward_callbacks):
            callback(False)
        raise
    return result


_reporting = AroundBackward(_run_and_report)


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


def set_grad_enabled(enabled: bool) -> None:
    torch._C._set_grad_enabled(enabled)  # The public one is a class.


def is_in_autograd_function() -> bool:
    return not torch._C._is_fwd_grad_enabled()


def current_backward_node() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def watch_for_hooks(tensor: Tensor) -> Callable[[], bool]:
    """Return what tells whether anyone but a FLOP counter has hooked a tensor, even once that is gone."""
    tensor.register_hook(lambda _: None).remove()  # Registering a hook makes the table.
    hooks: Any = tensor._backward_hooks
    reference = ref(tensor)

    def is_hooked() -> bool:
        modules = [getattr(hook, "__module__", "") for hook in hooks.values()]
        return getattr(reference(), "retains_grad", False) or any(
            m != "torch.autograd.graph" for m in modules
        )

    return is_hooked


def is_a_full_backward() -> bool:
    """Tell whether this backward pass adds to every `.grad`, unlike `autograd.grad` or one with `inputs`."""
    return bool(torch.autograd._is_checkpoint_valid())


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def each_backward_inside(context: AbstractContextManager[Any]) -> AbstractContextManager[None]:
    """Return a context in which each backward pass runs inside another one."""
    original = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    @functools.wraps(original, updated=())
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        with context:
            return original(*args, **kwargs)

    return replaced(torch.autograd, "_engine_run_backward", run_backward)
