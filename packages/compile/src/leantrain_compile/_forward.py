"""The callables that stand in for a compiled module's `forward`, and for a compiled function."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ._compat import is_view
from ._compiler import Compiler
from ._kv_cache import holds_cache
from ._report import BlockRuns

_HAS_CACHE = "it was given a key-value cache. That is meant for generate(); elsewhere, pass use_cache=False."


class CompiledForward:
    """An attribute of the instance, so the class stays as it is, and the module's own hooks (FSDP's among
    them) stay outside the graph. Unlike a closure, it follows the module into a copy."""

    def __init__(
        self, module: nn.Module, name: str, compiler: Compiler, replaced: Callable[..., Any] | None
    ) -> None:
        self._module = weakref.ref(module)  # a cycle would keep a deleted model's memory until a collection
        self.name, self.compiler, self.replaced = name, compiler, replaced
        self.runs = BlockRuns()

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledForward, (self._module(), self.name, self.compiler, self.replaced)

    @property
    def __signature__(self) -> inspect.Signature:
        function, module = self._target()
        return inspect.signature(function if module is None else functools.partial(function, module))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function, module = self._target()
        if torch.compiler.is_compiling():  # inside another compiled region, which takes this in
            return function(*args, **kwargs) if module is None else function(module, *args, **kwargs)
        if holds_cache(args, kwargs):
            self.compiler.ran_eagerly(self.name, self.runs, _HAS_CACHE, expected=not torch.is_grad_enabled())
            return function(*args, **kwargs) if module is None else function(module, *args, **kwargs)
        if self.compiler.shared and args and type(args[0]) is Tensor:
            args = (_like_any_other_input(args[0], self._module()), *args[1:])
        return self.compiler.run(self.name, self.runs, function, module, args, kwargs)

    def _target(self) -> tuple[Callable[..., Any], nn.Module | None]:
        module = self._module()
        assert module is not None
        return (type(module).forward, module) if self.replaced is None else (self.replaced, None)


def _like_any_other_input(hidden: Tensor, block: nn.Module | None) -> Tensor:
    """The first block's input may be a view, or need no gradient. Either would give it a graph of its own."""
    assert block is not None
    could_train = torch.is_grad_enabled() and hidden.is_floating_point()
    if could_train and not hidden.requires_grad and any(p.requires_grad for p in block.parameters()):
        return hidden.detach().requires_grad_().clone()
    return hidden.clone() if is_view(hidden) else hidden


class CompiledFunction:
    def __init__(self, function: Callable[..., Any], compiler: Compiler) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.compiler, self.runs = function, compiler, BlockRuns()
        self.name = getattr(function, "__name__", type(function).__name__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.function(*args, **kwargs)
        return self.compiler.run(self.name, self.runs, self.function, None, args, kwargs)
