"""List what a module's code is made of, and notice when that changes.

Every step asks this of every block, so the checks run as loops in C over lists that are kept.
"""

import contextlib
import copy
import functools
import itertools
import types
from collections.abc import Callable, Collection, Hashable
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._common.joining import is_mixin
from .._compat import child_tables
from .._forward import CompiledForward

# This is a module's index, and the names that lead from it to an attribute.
Read = tuple[int, tuple[str, ...]]
# A module with this attribute has shown on numbers that it is tokenwise. The value describes its results.
TESTED = "_tokenwise_results"
_PLAIN = (type(None), bool, int, float, str, torch.dtype, types.FunctionType)


class Inventory:
    """Holds a module and all inside it. `structure` is equal for modules of the same code."""

    def __init__(self, root: nn.Module) -> None:
        self.modules = list(root.modules())
        self.states = list(map(vars, self.modules))
        self._classes: set[Any] = set(map(type, self.modules))
        names = map(tuple, child_tables(self.states))
        self.structure = tuple(zip(map(code_of, self.modules), names, strict=True))
        self._as_it_was = self._as_it_is()
        # For each way to call the module, what its trace has found, and what tells whether that still holds.
        self.findings: dict[Hashable, tuple[Any, Callable[[], bool]]] = {}

    def is_current(self) -> bool:
        return self._as_it_is() == self._as_it_was

    def _as_it_is(self) -> list[list[Any]]:
        return [
            list(itertools.chain.from_iterable(map(dict.values, child_tables(self.states)))),
            list(map(type, self.modules)),
            list(map(dict.get, self.states, itertools.repeat("forward"))),
            [each.forward for each in self._classes],
        ]

    def value_of(self, read: Read) -> Any:
        index, (name, *further) = read
        item = self.states[index].get(name)
        return _summary(getattr(item, further[0], None) if further else item)

    def watch(self, reads: Collection[Read]) -> Callable[[], bool]:
        """Return what tells whether these attributes are still as they are now."""
        own = [(self.states[index], names[0]) for index, names in reads if len(names) == 1]
        own = [(state, name) for state, name in own if not isinstance(state.get(name), Tensor)]
        further = [(self.states[index][names[0]], names[1]) for index, names in reads if len(names) > 1]
        states = [state for state, _ in own]
        names = [name for _, name in own]

        def values() -> list[Any]:
            return [*map(dict.get, states, names), *[getattr(owner, name, None) for owner, name in further]]

        def holds() -> bool:
            with contextlib.suppress(RuntimeError):  # A tensor that has taken a value's place has no truth.
                return values() == before
            return False

        before = [copy.copy(each) if type(each) in (list, dict, set) else each for each in values()]
        return holds


class Inventories(dict[nn.Module, Inventory]):
    def __missing__(self, module: nn.Module) -> Inventory:
        self[module] = Inventory(module)
        return self[module]

    def current(self, module: nn.Module) -> Inventory:
        if not self[module].is_current():
            del self[module]
        return self[module]

    def __reduce__(self) -> tuple[Any, ...]:
        return Inventories, ()


def code_of(module: nn.Module) -> tuple[Any, Any, Hashable]:
    """Return a module's own class, the function that is its `forward`, and its tested results if any."""
    cls = _own_class(cast(Any, type(module)))
    state = vars(module)
    forward = state.get("forward")
    while forward is not None:
        if isinstance(forward, CompiledForward):
            forward = forward.replaced
        elif "_old_forward" in state and forward is not state["_old_forward"] and _is_accelerates(forward):
            forward = state["_old_forward"]
        else:
            break
    function = getattr(forward, "__func__", None) if getattr(forward, "__self__", None) is module else None
    # A kernel from the Hub computes what the class does, in code that cannot be traced.
    if forward is None or function is type(module).forward or "_kernel_repo" in state:
        function = cls.forward
    return cls, function, state.get(TESTED)


def _is_accelerates(forward: object) -> bool:
    return str(getattr(getattr(forward, "func", None), "__module__", None)).startswith("accelerate.")


@functools.cache
def _own_class(cls: type) -> Any:
    """Return the class without what our packages and FSDP2 have put in front of it."""

    def is_added(base: type) -> bool:
        return is_mixin(base) or base.__name__ == "FSDPModule"

    return next(each for each in cls.__mro__ if not any(map(is_added, each.__mro__)))


def _summary(item: object) -> Any:
    if isinstance(item, _PLAIN):
        return item
    if isinstance(item, dict):
        item = list(item.items())
    return tuple(map(_summary, item)) if isinstance(item, list | tuple) else type(item)
