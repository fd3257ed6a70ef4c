"""Put a mixin in front of one module's class, in a way that copies, pickles and comes off again."""

import functools
from types import MethodType
from typing import Any, ClassVar

import torch  # noqa: F401 (before 2.6, the code that Dynamo writes for a frame assumes this name)
from torch import nn

_classes: dict[tuple[type, type], type[nn.Module]] = {}


class Extension(nn.Module):
    """Base of the mixins. They define `extended_forward`, and reach the original by `plain_forward`."""

    _plain_class: ClassVar[type[nn.Module]]
    _extension: ClassVar[type["Extension"]]

    def extended_forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def plain_forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self)._plain_class.forward(self, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_extended, (self._plain_class, self._extension), self.__getstate__()


def extend(module: nn.Module, extension: type[Extension]) -> None:
    if not isinstance(module, extension):
        _set_class(module, _extended_class(type(module), extension))


def retract(module: Extension) -> None:
    if "_plain_class" not in vars(type(module)):
        raise RuntimeError(
            f"{type(module).__name__} was given another class after chunk_head, by sharding or a "
            "parametrization, so chunking cannot be taken off. Undo that first."
        )
    _set_class(module, module._plain_class)


def forward_is_replaced(module: nn.Module) -> bool:
    """Whether an attribute of the instance hides the forward of its class, and so any extension."""
    return "forward" in vars(module) and not _is_own_forward(module, "_old_forward")


def _is_own_forward(module: nn.Module, attribute: str) -> bool:
    return getattr(vars(module).get(attribute), "__func__", None) is type(module).forward


def _set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    # accelerate's device hooks call a method that they bound when they were attached.
    rebind = _is_own_forward(module, "_old_forward")
    module.__class__ = cls
    if rebind:
        vars(module)["_old_forward"] = MethodType(cls.forward, module)


def _extended_class(plain: type[nn.Module], extension: type[Extension]) -> type[nn.Module]:
    if (plain, extension) in _classes:
        return _classes[plain, extension]

    # Trainer and generate read the signature; save_pretrained and PEFT read the name and the module.
    @functools.wraps(plain.forward)
    def forward(self: Extension, *args: Any, **kwargs: Any) -> Any:
        return self.extended_forward(*args, **kwargs)

    namespace = {"forward": forward, "_plain_class": plain, "_extension": extension}
    names = {"__module__": plain.__module__, "__qualname__": plain.__qualname__, "__doc__": plain.__doc__}
    return _classes.setdefault(
        (plain, extension), type(plain.__name__, (extension, plain), namespace | names)
    )


def _new_extended(plain: type[nn.Module], extension: type[Extension]) -> nn.Module:
    return object.__new__(_extended_class(plain, extension))
