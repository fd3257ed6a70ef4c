"""Take over the checkpointing that a trainer switches on, so that no block is recomputed twice.

A trainer may also replace the model's forward, as TRL does, and that has to go through the limit too.
"""

import weakref
from collections.abc import Callable
from types import NoneType
from typing import Any

import torch
from torch import nn

from .._blocks.block import PolicyBlock, controller_of
from .._compat import CHECKPOINT_FUNCTIONS, is_compiled


class CallDirectly:
    """Stands in for a module's checkpoint function."""

    def __init__(self, replaced: object) -> None:
        self.replaced = replaced

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)


class ControlledForward:
    """Stands in for a forward that was set on the model itself."""

    def __init__(self, model: nn.Module, forward: Callable[..., Any]) -> None:
        self.model = model
        self.__wrapped__ = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (controller := controller_of(self.model)) is None:
            return self.__wrapped__(*args, **kwargs)
        return controller.run_model(self.model, self.__wrapped__, args, kwargs)


def control_a_replaced_forward(model: nn.Module | None) -> None:
    if model is None or type(vars(model).get("forward")) in (NoneType, ControlledForward):
        return
    if not (is_compiled(model) or isinstance(model, PolicyBlock)):
        vars(model)["forward"] = ControlledForward(model, vars(model)["forward"])


def take_over(modules: list["weakref.ref[nn.Module]"]) -> None:
    for reference in modules:
        attributes = getattr(reference(), "__dict__", {})
        for name in CHECKPOINT_FUNCTIONS:
            if name in attributes and type(attributes[name]) is not CallDirectly and attributes[name]:
                attributes[name] = CallDirectly(attributes[name])


def give_back(modules: list[nn.Module]) -> None:
    for attributes in map(vars, modules):
        if type(attributes.get("forward")) is ControlledForward:
            attributes["forward"] = attributes["forward"].__wrapped__
        for name in CHECKPOINT_FUNCTIONS:
            if type(attributes.get(name)) is CallDirectly:
                attributes[name] = attributes[name].replaced
