"""Describe a module's arguments or results by what they are to a batch, at any size of it."""

import enum
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .masks import DeferredMask

Signature = Hashable


@dataclass(frozen=True)
class Tokens:
    """Stands for a tensor that has `features` for each token: (rows or 1, length, ...), or else flat."""

    features: tuple[int, ...]
    dtype: torch.dtype
    is_flat: bool


class Kind(enum.Enum):
    # These are the masks that we can serve.
    CAUSAL_MASK = enum.auto()
    BIDIRECTIONAL_MASK = enum.auto()
    # This is anything else that may differ between batches, and that a tokenwise module leaves alone.
    OTHER = enum.auto()


SERVED_MASKS = (Kind.CAUSAL_MASK, Kind.BIDIRECTIONAL_MASK)


def describe(item: Any, shape: tuple[int, int]) -> Signature:
    if item is None or type(item) in (bool, str):
        return item  # type: ignore[no-any-return]
    if type(item) is tuple:
        return tuple([describe(each, shape) for each in item])
    if isinstance(item, DeferredMask):
        if item.pattern is None or not item.is_untouched:
            return Kind.OTHER
        # A window counts padding too, which the row has left out.
        if item.batch.layout.has_holes and 0 < item.pattern.window < shape[1]:
            return Kind.OTHER
        return Kind.CAUSAL_MASK if item.pattern.is_causal else Kind.BIDIRECTIONAL_MASK
    if isinstance(item, Tensor):
        # Precision has no bearing on what mixes, and sharding or autocast may change it.
        dtype = torch.float32 if item.is_floating_point() else item.dtype
        if item.shape[:2] in (shape, (1, shape[1])):
            return Tokens(tuple(item.shape[2:]), dtype, is_flat=False)
        if item.shape[:1] == (shape[0] * shape[1],):
            return Tokens(tuple(item.shape[1:]), dtype, is_flat=True)
    return Kind.OTHER


def describe_call(args: tuple[Any, ...], kwargs: dict[str, Any], shape: tuple[int, int]) -> Signature:
    return describe((args, tuple(kwargs.items())), shape)


def has_a_served_mask(call: Signature) -> bool:
    return any(each in SERVED_MASKS for each in leaves_of(call))


def leaves_of(signature: Signature) -> Iterator[Signature]:
    if isinstance(signature, tuple):
        for each in signature:
            yield from leaves_of(each)
    else:
        yield signature


def map_leaves(change: Callable[[Any, Any], Any], signature: Signature, item: Any) -> Any:
    """Rebuild `item` from what `change` makes of each leaf's description and value."""
    if isinstance(signature, tuple):
        return tuple([map_leaves(change, *pair) for pair in zip(signature, item, strict=True)])
    return change(signature, item)
