"""Put a mixin in front of one module's class, in a way that stacks, copies, pickles and comes off again.

A *joined class* has two bases: a *mixin*, and the class that the module had before. The packages that do
this cannot import one another, and may be of different versions. docs/architecture.md is their contract.
"""

import functools
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from torch import nn

_MARKER = "_leantrain_joined"
_DESCRIPTION = ("__name__", "__qualname__", "__doc__", "__annotations__")

# Workaround (drop with torch 2.5): if a mixin inherits a `forward`, Dynamo takes that for `super().forward`.
if TYPE_CHECKING:
    _Module = nn.Module
else:
    _Module = object


class Mixin(_Module):
    """A subclass defines ``forward(self, *args, **kwargs)``, which calls ``super().forward``."""

    @classmethod
    @functools.cache
    def _joined_to(cls, base: type[nn.Module]) -> type[nn.Module]:
        """Return the one class that puts this mixin in front of `base`. Other packages call this too."""
        # Trainer and generate read the signature; save_pretrained and PEFT read the name and the module.
        own = cls.forward
        forward = FunctionType(own.__code__, own.__globals__, closure=own.__closure__)
        namespace = {
            _MARKER: True,
            "forward": functools.update_wrapper(forward, base.forward, _DESCRIPTION, ()),
            "__qualname__": base.__qualname__,
            "__doc__": base.__doc__,
            # Workaround (drop with torch 2.5): Dynamo traces no class or method whose module is torch's.
            "__module__": cls.__module__ if base.__module__.startswith("torch.") else base.__module__,
        }
        return type(base.__name__, (cls, base), namespace)

    def __reduce_ex__(self, protocol: Any) -> Any:
        base, mixins = _taken_apart(type(self))
        if not mixins:  # A class of torch's or the user's stands in front.
            return super().__reduce_ex__(protocol)
        return new_joined, (base, *mixins), self.__getstate__()


def join(module: nn.Module, mixin: type[Mixin], *, innermost: bool = False) -> None:
    """Put `mixin` in front of the module's class, or behind its other mixins, unless it has that already."""
    if not isinstance(module, mixin):
        base, others = _taken_apart(type(module)) if innermost else (type(module), [])
        _set_class(module, _put_together(base, [mixin, *others]))


def plain_class(module: nn.Module) -> type[nn.Module]:
    """Return the first of a module's classes that no package has made."""
    return _taken_apart(type(module))[0]


def leave(module: nn.Module, mixin: type[Mixin]) -> None:
    """Take `mixin` out from among the others. Beneath a class of torch's or the user's, it has to stay."""
    base, mixins = _taken_apart(type(module))
    if mixin in mixins:
        _set_class(module, _put_together(base, [other for other in mixins if other is not mixin]))


def is_mixin(cls: type) -> bool:
    """Tell whether a class is a mixin of any package, and not a class that one has joined."""
    return hasattr(cls, "_joined_to") and not hasattr(cls, _MARKER)


def new_joined(base: type[nn.Module], *mixins: type[Mixin]) -> nn.Module:
    """Make the empty module that a copy or a pickle then fills."""
    return object.__new__(_put_together(base, mixins))


def _taken_apart(cls: Any) -> tuple[type[nn.Module], list[type[Mixin]]]:
    """Return the first class that no package made, and the mixins in front of it, the innermost first."""
    mixins: list[type[Mixin]] = []
    while _MARKER in vars(cls):
        mixin, cls = cls.__bases__
        mixins.insert(0, mixin)
    return cls, mixins


def _put_together(cls: type[nn.Module], mixins: Any) -> type[nn.Module]:
    for mixin in mixins:
        cls = mixin._joined_to(cls)
    return cls


def _set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    if accelerate_calls_the_class(module):
        vars(module)["_old_forward"] = MethodType(cls.forward, module)
    module.__class__ = cls


def accelerate_calls_the_class(module: nn.Module) -> bool:
    """Tell whether accelerate's device hook holds the forward of the module's class as a bound method."""
    return getattr(vars(module).get("_old_forward"), "__func__", None) is type(module).forward
