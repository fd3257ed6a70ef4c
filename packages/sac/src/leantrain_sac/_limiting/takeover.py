"""Take over the checkpointing that a trainer switches on, so that no block is recomputed twice."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from .._compat import CHECKPOINT_FUNCTIONS


class _CallDirectly:
    """Stands in for a module's checkpoint function."""

    def __init__(self, replaced: Any) -> None:
        self.replaced = replaced

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)


def modules_around(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """Return the blocks and the modules that hold them. Checkpoints of other parts are left alone."""
    wanted = set(blocks)
    return [module for module in model.modules() if not wanted.isdisjoint(module.modules())]


def take_over(modules: list["weakref.ref[nn.Module]"]) -> None:
    for reference in modules:
        attributes = getattr(reference(), "__dict__", {})
        for name in CHECKPOINT_FUNCTIONS:
            if name in attributes and type(attributes[name]) is not _CallDirectly and attributes[name]:
                attributes[name] = _CallDirectly(attributes[name])


def give_back(modules: list[nn.Module]) -> None:
    for attributes in map(vars, modules):
        for name in CHECKPOINT_FUNCTIONS:
            if type(attributes.get(name)) is _CallDirectly:
                attributes[name] = attributes[name].replaced
