"""Read what a mask would hold from the function by which transformers describes it."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

_HOME = "transformers.masking_utils"  # Whoever asks for a mask has imported this.


class Pattern(NamedTuple):
    """Describes a mask that our attention can serve."""

    is_causal: bool
    window: int = 0  # A query sees so many keys, or with 0 all.


def pattern_of(function: Any) -> Pattern | None:
    masking_utils = sys.modules[_HOME]
    if function is masking_utils.causal_mask_function:
        return Pattern(is_causal=True)
    if function is getattr(masking_utils, "bidirectional_mask_function", None):
        return Pattern(is_causal=False)
    match _argument_of("and_masks", function, "mask_functions"):
        case (overlay, masking_utils.causal_mask_function):
            if window := _argument_of("sliding_window_overlay", overlay, "sliding_window"):
                return Pattern(is_causal=True, window=window)
    return None


def spans_that_look_ahead(function: Any) -> list[Tensor] | None:
    """Return the numbers of the spans within which tokens see later ones, or None if any token may."""
    masking_utils = sys.modules[_HOME]
    if function is masking_utils.causal_mask_function:
        return []
    if (spans := _argument_of("blockwise_overlay", function, "block_sequence_ids")) is not None:
        return [spans]
    if narrower := _argument_of("and_masks", function, "mask_functions"):
        return next((each for each in map(spans_that_look_ahead, narrower) if each is not None), None)
    wider = list(map(spans_that_look_ahead, _argument_of("or_masks", function, "mask_functions") or ()))
    if not wider or any(each is None for each in wider):
        return None
    return [spans for each in wider for spans in each or ()]


def _argument_of(factory_name: str, function: Any, name: str) -> Any:
    """Return the argument from which a factory of transformers has made `function`, if it has."""
    masking_utils = sys.modules[_HOME]
    factory: Callable[..., Any] | None = getattr(masking_utils, factory_name, None)
    if (
        factory is None
        or not getattr(function, "__closure__", None)
        or function.__code__ not in factory.__code__.co_consts
    ):
        return None
    return inspect.getclosurevars(function).nonlocals.get(name)
