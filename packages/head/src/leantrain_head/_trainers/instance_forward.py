"""Chunk a model whose forward was replaced on the instance, and keep every wrapper of that forward at work.

An *entrance* goes on top of the wrappers. If TRL's forward is among them, the entrance sends each call down
as an ordinary one, with a `_Request`. TRL's forward hands that to what it holds as the model's own forward,
and there it is served: inside accelerate's autocast, and whatever else stands between.
"""

import functools
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from .._common.joining import accelerate_calls_the_class
from .._model.chunking import run_pass
from .fused_call import FusedCall

_Forward = Callable[..., Any]


class _Request(NamedTuple):
    model: nn.Module  # TRL's forward knows only the model that it was made for, and not its copies
    fused_arguments: dict[str, Any] | None


def functions_of(model: nn.Module) -> Iterator[FunctionType]:
    """Yield the functions that stand in for the model's forward, from the outside in."""
    forward = vars(model).get("forward")
    while forward is not None:
        forward = getattr(forward, "__func__", forward)
        if isinstance(forward, FunctionType):
            yield forward
        forward = getattr(forward, "__wrapped__", None)


def is_trls(function: FunctionType) -> bool:
    return function.__code__.co_name == "_fused_forward"


def is_entrance(function: FunctionType) -> bool:
    return function.__globals__ is globals() and function.__code__.co_name == "entrance"


def add_entrance(model: nn.Module) -> None:
    functions = list(functions_of(model))
    trls = next(filter(is_trls, functions), None)
    if "forward" not in vars(model) or any(map(is_entrance, functions)):
        return
    if trls is None and accelerate_calls_the_class(model):
        return
    below = vars(model)["forward"]
    fused = None if trls is None else _serve_inside(trls)

    # `generate` and `Trainer` read the signature.
    @functools.wraps(type(model).forward)
    def entrance(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        forward = _bound_to(self, below)
        if getattr(self, "_chunking", None) is None:
            return forward(*args, **kwargs)
        if fused is None:
            return run_pass(self, forward, args, kwargs)
        own = fused.take_arguments(kwargs) if kwargs.pop("fused_lm_head", False) else None
        return forward(*args, **kwargs, leantrain_request=_Request(self, own))

    vars(entrance)["below"] = below
    vars(model)["forward"] = MethodType(entrance, model)


def remove_entrance(model: nn.Module) -> None:
    """Take it off. Beneath a later wrapper it has to stay, and passes calls through."""
    function = getattr(vars(model).get("forward"), "__func__", None)
    if isinstance(function, FunctionType) and is_entrance(function):
        vars(model)["forward"] = _bound_to(model, vars(function)["below"])


def _serve_inside(trls: FunctionType) -> FusedCall:
    """Stand in for the model's own forward in TRL's, which was made for this model alone."""
    fused = FusedCall(trls)
    original = fused.options["original_forward"]
    # A mixin may join or leave later, so the forward of a class is looked up at each call.
    classes = type(getattr(original, "__self__", None)).__mro__
    is_of_a_class = any(
        vars(each).get("forward") is getattr(original, "__func__", original) for each in classes
    )

    def own_forward(*args: Any, leantrain_request: _Request | None = None, **kwargs: Any) -> Any:
        model: Any = (
            getattr(original, "__self__", None) if leantrain_request is None else leantrain_request.model
        )
        forward = MethodType(type(model).forward, model) if is_of_a_class else _bound_to(model, original)
        if leantrain_request is None:
            return forward(*args, **kwargs)
        if leantrain_request.fused_arguments is None:
            return run_pass(model, forward, args, kwargs)
        return fused.serve(model, forward, leantrain_request.fused_arguments, args, kwargs)

    assert trls.__closure__ is not None
    trls.__closure__[trls.__code__.co_freevars.index("original_forward")].cell_contents = own_forward
    return fused


def _bound_to(model: nn.Module, forward: _Forward) -> _Forward:
    return MethodType(forward.__func__, model) if isinstance(forward, MethodType) else forward
