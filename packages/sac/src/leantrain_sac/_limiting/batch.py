"""Describe the arguments of a forward pass: the shapes that memory grows with, and all else as flags."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from .._budget.profile import Shapes
from .._grouping.trees import is_a_cache
from .._policy.operators import tensors_in

# An argument that has had more values than this is data, such as a count of tokens, and no flag.
_MOST_VALUES = 4
_MOST_PLACES = 1024


class Batch:
    """Finds tensors in mappings, sequences and records. `seen` holds the values that each place has had."""

    def __init__(
        self, args: Sequence[Any], kwargs: dict[str, Any], seen: dict[Hashable, set[object]]
    ) -> None:
        self.tensors: list[Tensor] = []
        self.caches: list[object] = []
        self.shapes: list[tuple[int, ...]] = []
        self.flags: list[Hashable] = []
        self.shape: tuple[int, ...] = ()  # This is the largest input's.
        self.has_images_or_masks = False  # The shape of such an input says little about the tokens.
        self._largest = -1
        self._seen = seen
        for place, item in (*enumerate(args), *kwargs.items()):
            self._take(place, item)

    def cached_tensors(self) -> list[Tensor]:
        return tensors_in([vars(part) for part in parts_of_caches(self.caches)])

    def _take(self, place: Hashable, item: object) -> None:
        if isinstance(item, Tensor):
            self.tensors.append(item)
            self.has_images_or_masks |= item.ndim > 3
            self._measure((place, item.dtype), (item.numel(),) if item.is_nested else item.shape)
        elif type(item) in (bool, int, str):
            values = self._seen.setdefault(place, set()) if len(self._seen) < _MOST_PLACES else {item}
            if len(values) <= _MOST_VALUES:
                values.add(item)
            self.flags.append((place, item if len(values) <= _MOST_VALUES else ("any", bool(item))))
        elif isinstance(item, list | tuple) and (lengths := _lengths_of(item)):
            self._measure(place, lengths)
        elif is_a_cache(item):
            self.caches.append(item)
        else:
            for key, part in _parts_of(item):
                self._take((place, key), part)

    def _measure(self, place: Hashable, shape: tuple[int, ...]) -> None:
        self.flags.append((place, len(shape)))
        self.shapes.append(shape)
        if (elements := math.prod(shape)) > self._largest:
            self._largest = elements
            self.shape = tuple(shape)


@functools.lru_cache(4096)
def growth(shapes: Shapes, seen: Shapes) -> float:
    """Return by how much the most grown input is larger than it was. A side that has shrunk earns no credit.

    Sides that have grown alike count once, as those of a square mask do.
    """
    if list(map(len, shapes)) != list(map(len, seen)):
        return math.inf
    pairs = zip(shapes, seen, strict=True)
    return max(
        (math.prod({max(1, a / max(b, 1)) for a, b in zip(*pair, strict=True)}) for pair in pairs), default=1
    )


def parts_of_caches(caches: list[object]) -> list[object]:
    """Return key-value caches of transformers, with the caches and the layers inside them."""
    inner = [part for cache in caches for part in vars(cache).values() if is_a_cache(part)]
    return [part for cache in (*caches, *inner) for part in (cache, *getattr(cache, "layers", ()))]


def _lengths_of(items: Sequence[Any]) -> tuple[int, ...]:
    """Return the shape of numbers or texts in lists, by the longest of each level; or () for other things."""
    if _holds_numbers(items):
        return (len(items),)
    has_rows = items and all(type(item) is str or _holds_numbers(item) for item in items)
    return (len(items), max(map(len, items))) if has_rows else ()


def _holds_numbers(item: object) -> bool:
    return isinstance(item, list | tuple) and bool(item) and {type(item[0]), type(item[-1])} <= {int, float}


def _parts_of(item: Any) -> Iterable[tuple[Hashable, object]]:
    if item is None:
        return ()
    if isinstance(item, Mapping):
        return item.items()
    if isinstance(item, list | tuple):
        return enumerate(item)
    if not (isinstance(item, SimpleNamespace) or dataclasses.is_dataclass(type(item))):
        return ()
    names = vars(item) if hasattr(item, "__dict__") else [field.name for field in dataclasses.fields(item)]
    return [(name, getattr(item, name)) for name in names]
