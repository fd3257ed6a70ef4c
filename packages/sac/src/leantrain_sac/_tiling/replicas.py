"""Make a *replica* of a part: the same modules and attributes, with other tensors in the places of its own.

Tiles run on a replica. So the part itself never changes, and backward sees it as forward did.
"""

import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from .._compat import is_inert, is_ordinary

OWN_STATE = ("_tiles", "_handle")  # Tiling itself puts these attributes on a part.
_LAYER_NUMBER = re.compile(r"\.\d+\.")
_SIMPLE = (int, float, bool, type(None), torch.dtype, torch.device)


def tensor_names(part: nn.Module) -> tuple[str, ...]:
    """Return the paths of the tensors that go in as arguments. A frozen quantised weight stays put."""
    found = []
    for path, module in part.named_modules(remove_duplicate=False):
        own = {**vars(module), **dict(module.named_buffers(recurse=False, remove_duplicate=False))}
        own.update(module.named_parameters(recurse=False, remove_duplicate=False))
        found += [
            f"{path}.{name}".lstrip(".")
            for name, item in own.items()
            if isinstance(item, Tensor)
            and name not in OWN_STATE
            and (is_ordinary(item) or item.requires_grad or hasattr(item, "placements"))
        ]
    return tuple(found)


def tensor_at(part: nn.Module, name: str) -> Tensor:
    return functools.reduce(getattr, name.split("."), part)  # type: ignore[return-value]


def replica_of(module: nn.Module, tensors: Mapping[str, Tensor | None], prefix: str = "") -> nn.Module:
    def entry(name: object, item: object) -> Any:
        if isinstance(item, nn.Module):
            return replica_of(item, tensors, f"{prefix}{name}.")
        return tensors.get(f"{prefix}{name}", item) if item is None or isinstance(item, Tensor) else item

    replica = object.__new__(type(module))
    for name, item in vars(module).items():
        if isinstance(item, dict):
            item = item.copy()
            item.update({key: entry(key, value) for key, value in item.items()})
        elif isinstance(item, list | set):
            item = item.copy()
        elif not isinstance(item, nn.Module):  # A module here is no child, and may be a parent.
            item = entry(name, item)
        if name not in OWN_STATE:
            vars(replica)[name] = item
    return replica


def namespace_of(module: nn.Module) -> dict[str, Any]:
    """Return the globals of the `forward` that a module's own class has."""
    own = next(
        kind for kind in type(module).__mro__ if "forward" in vars(kind) and not hasattr(kind, "_joined_to")
    )
    return getattr(inspect.unwrap(vars(own)["forward"]), "__globals__", {})


def state_of(part: nn.Module, depth: int = 2) -> tuple[object, ...]:
    """Describe what a part's Python could branch on, down to so many objects deep, such as a config."""
    return tuple(
        (
            path,
            type(module),
            *_described({k: v for k, v in vars(module).items() if k not in OWN_STATE}, depth),
        )
        for path, module in part.named_modules()
    )


def _described(item: object, depth: int) -> Iterator[object]:
    if isinstance(item, str):
        yield _LAYER_NUMBER.sub(".", item)  # PEFT's layers note their own paths, and are alike all the same.
    elif isinstance(item, _SIMPLE):
        yield item
    elif isinstance(item, dict):
        for key, value in item.items():
            yield key if isinstance(key, str) else None  # A hook's key is only a serial number.
            yield from _described(value, depth)
    elif isinstance(item, list | tuple | set):
        yield len(item)
        for value in item:
            yield from _described(value, depth)
    elif isinstance(item, Tensor):
        yield Tensor
    elif isinstance(item, nn.Module) or depth == 0 or is_inert(item):
        yield type(item)
    elif callable(item):
        yield _Identity(item)
    else:
        yield type(item)
        yield from _described(getattr(item, "__dict__", None), depth - 1)


class _Identity:
    """Stands for a function, which may close over anything. It holds that weakly if it can."""

    def __init__(self, item: object) -> None:
        self._id = id(item)
        self._get = ref(item) if type(item).__weakrefoffset__ else lambda: item

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._get() is other._get() is not None
