"""Take the tensors out of arguments or results, and put others in their places."""

import copy
import dataclasses
import enum
from collections.abc import Callable, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor

_PLAIN = (int, float, str, type(None), enum.Enum, torch.dtype, torch.device)


def is_a_cache(item: object) -> bool:
    """Tell whether this is a key-value cache of transformers."""
    return hasattr(type(item), "get_seq_length")


class NoCache:
    """Stands in a result for the groups' key-value caches, so that passing it on is no silent mistake."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"This key-value cache has no {name}, because its batch ran in groups of rows to save memory. "
            "To keep the cache, pass an empty one to that call."
        )

    def __repr__(self) -> str:
        return "NoCache()"


@dataclasses.dataclass(frozen=True)
class _Slot:
    index: int


class Tree:
    """Holds nested containers, with a numbered slot in the place of each distinct tensor.

    Args:
        known: these tensors take the first slots, whether or not the containers hold them.
    """

    def __init__(self, item: object, known: Sequence[Tensor] = ()) -> None:
        self.tensors = list(known)
        self.objects: list[object] = []  # These may hide tensors, or any other state.
        slots = {id(tensor): _Slot(index) for index, tensor in enumerate(known)}

        def take(leaf: object) -> object:
            if isinstance(leaf, Tensor):
                if id(leaf) not in slots:
                    slots[id(leaf)] = _Slot(len(self.tensors))
                    self.tensors.append(leaf)
                return slots[id(leaf)]
            if not (isinstance(leaf, _PLAIN) or callable(leaf)):
                self.objects.append(leaf)
            return NoCache() if is_a_cache(leaf) else leaf

        self.skeleton = _map_leaves(take, item)

    def lengths_of_lists(self) -> set[int]:
        """Return the lengths of the lists and tuples inside the arguments that this tree holds."""
        args, kwargs = self.skeleton
        parts = [*args, *kwargs.values()]
        for part in parts:
            is_a_record = _is_a_record(part) and not isinstance(part, MutableMapping)
            inside = vars(part) if is_a_record else part
            parts += (
                inside.values()
                if isinstance(inside, MutableMapping)
                else inside
                if isinstance(inside, list | tuple)
                else ()
            )
        return {len(part) for part in parts if isinstance(part, list | tuple)}

    def outline(self) -> str:
        """Describe the containers and their flags. Numbers, such as a count of tokens, are left out."""
        return repr(_map_leaves(lambda leaf: 0 if type(leaf) in (int, float) else leaf, self.skeleton))


def filled(skeleton: object, tensors: Sequence[Tensor]) -> Any:
    """Return new containers with these tensors in their slots."""
    return _map_leaves(lambda leaf: tensors[leaf.index] if isinstance(leaf, _Slot) else leaf, skeleton)


def _is_a_record(item: object) -> bool:
    has_fields = isinstance(item, SimpleNamespace) or dataclasses.is_dataclass(type(item))
    return has_fields and hasattr(item, "__dict__") and not isinstance(item, _Slot)


def _map_leaves(function: Callable[[Any], Any], item: Any) -> Any:
    # torch's pytree knows only registered classes, which a tokenizer's mapping or a user's record is not.
    if isinstance(item, list | tuple):
        parts = [_map_leaves(function, part) for part in item]
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    if isinstance(item, MutableMapping):
        mapping = copy.copy(item)
        for key, part in item.items():
            mapping[key] = _map_leaves(function, part)
        return mapping
    if _is_a_record(item):
        record = copy.copy(item)
        vars(record).update(_map_leaves(function, vars(item)))
        return record
    return function(item)
