"""Describe the arguments of a pass: its tensors, the shapes that memory grows with, and all other *flags*."""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor

_MOST_VALUES = 4  # of one argument. With more it is data, such as a count of tokens, and no flag.
_MOST_PLACES = 1024


class Inputs:
    """Finds tensors in mappings, sequences and records. `seen` holds the values that each place has had."""

    def __init__(self, args: Any, kwargs: dict[str, Any], seen: dict[Hashable, set[Any]]) -> None:
        self.tensors: list[Tensor] = []
        self.shapes: list[tuple[int, ...]] = []
        self.flags: list[Hashable] = []
        self.shape: tuple[int, ...] = ()  # of the largest
        self.elements, self._largest, self._seen = 0, -1, seen
        for place, item in (*enumerate(args), *kwargs.items()):
            self._take(place, item)

    def _take(self, place: Hashable, item: Any) -> None:
        if isinstance(item, Tensor):
            self.tensors.append(item)
            self._measure(
                (place, item.dtype), (item.numel(),) if item.is_nested else item.shape, item.numel()
            )
        elif type(item) in (bool, int, str):
            values = self._seen.setdefault(place, set()) if len(self._seen) < _MOST_PLACES else {item}
            if len(values) <= _MOST_VALUES:
                values.add(item)
            self.flags.append((place, item if len(values) <= _MOST_VALUES else ("any", bool(item))))
        elif isinstance(item, list | tuple) and (lengths := _lengths_of(item)):
            self._measure(place, lengths, math.prod(lengths))
        else:
            for key, part in _parts_of(item):
                self._take((place, key), part)

    def _measure(self, place: Hashable, shape: tuple[int, ...], elements: int) -> None:
        self.flags.append((place, len(shape)))
        self.shapes.append(shape)
        self.elements += elements
        if elements > self._largest:
            self._largest, self.shape = elements, tuple(shape)


def _lengths_of(items: Any) -> tuple[int, ...]:
    """Return the shape of numbers or texts in lists, by the longest of each level; or () for other things."""
    if _holds_numbers(items):
        return (len(items),)
    has_rows = items and all(type(item) is str or _holds_numbers(item) for item in items)
    return (len(items), max(map(len, items))) if has_rows else ()


def _holds_numbers(item: Any) -> bool:
    return isinstance(item, list | tuple) and bool(item) and {type(item[0]), type(item[-1])} <= {int, float}


def _parts_of(item: Any) -> Any:
    if item is None:
        return ()
    if isinstance(item, Mapping):
        return item.items()
    if isinstance(item, list | tuple):
        return enumerate(item)
    is_record = isinstance(item, SimpleNamespace) or dataclasses.is_dataclass(type(item))
    if not is_record:
        return ()
    names = vars(item) if hasattr(item, "__dict__") else [field.name for field in dataclasses.fields(item)]
    return [(name, getattr(item, name)) for name in names]
