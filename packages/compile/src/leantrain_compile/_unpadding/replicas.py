"""Make a *replica* of a module for a trace: its own code and attributes, with fake tensors and without hooks.

A replica notes each attribute that the code reads. As with Dynamo's guards, the trace then holds for any
module of the same classes in which those attributes are equal.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .inventory import Inventory, Read, code_of

_UNWATCHED = frozenset({*vars(nn.Module()), "gradient_checkpointing", "forward"} - {"training"})


class Replicas:
    """Makes the replicas of an inventory. `stand_in` may give a module another `forward`."""

    def __init__(
        self, inventory: Inventory, stand_in: Callable[[nn.Module], Callable[..., Any] | None]
    ) -> None:
        self.reads: set[Read] = set()
        replicas = {module: object.__new__(_watching(code_of(module)[0])) for module in inventory.modules}
        for index, module in enumerate(inventory.modules):
            replica = replicas[module]
            note = functools.partial(self._note, index)
            state = {name: _copied(item, replicas) for name, item in vars(module).items()}
            if "config" in state:
                state["config"] = _WatchedConfig(state["config"], note)
            forward = stand_in(module) or types.MethodType(code_of(module)[1], replica)
            vars(replica).update(state, forward=forward, gradient_checkpointing=False, _note_a_read=note)
        self.modules: list[nn.Module] = list(replicas.values())

    def _note(self, index: int, *names: str) -> None:
        self.reads.add((index, names))


def is_quantised(module: nn.Module) -> bool:
    """Tell whether a weight has state beside its values, which a replica would share and might change."""
    weights = module.parameters(recurse=False)
    return any(not each.is_floating_point() or hasattr(each, "quant_state") for each in weights)


def _copied(item: Any, replicas: dict[nn.Module, nn.Module]) -> Any:
    if isinstance(item, nn.Module):
        return replicas.get(item, item)
    if isinstance(item, Tensor):
        fake = torch.empty(
            item.shape, dtype=torch.float32 if item.is_floating_point() else item.dtype, device="cpu"
        )
        return nn.Parameter(fake, requires_grad=False) if isinstance(item, nn.Parameter) else fake
    if isinstance(item, dict):
        copy = item.copy()
        copy.update({key: _copied(value, replicas) for key, value in item.items()})
        return copy
    return type(item)(_copied(each, replicas) for each in item) if type(item) in (list, set) else item


@functools.cache
def _watching(cls: type) -> type[nn.Module]:
    def get(replica: nn.Module, name: str) -> Any:
        state = object.__getattribute__(replica, "__dict__")
        is_data = name in state or not inspect.isroutine(getattr(cls, name, None))
        if is_data and not name.startswith("__") and name not in _UNWATCHED:
            state["_note_a_read"](name)
        return object.__getattribute__(replica, name)

    def call(replica: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return replica.forward(*args, **kwargs)

    # A finalizer would act on what the replica shares with its module, such as the handles of hooks.
    methods = {"__getattribute__": get, "__call__": call, "__del__": lambda _: None}
    return type(cls.__name__, (cls,), methods | {"__module__": cls.__module__})


class _WatchedConfig:
    def __init__(self, config: object, note: Callable[..., None]) -> None:
        self._config = config
        self._note = note

    def __getattr__(self, name: str) -> Any:
        self._note("config", name)
        return getattr(self._config, name)
