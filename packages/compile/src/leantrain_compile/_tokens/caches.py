"""Keep a model from making a key-value cache that only its default asks for."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from .notes import notes, on_the_host

_CACHES = ("cache", "past_key_values", "cache_params", "state")


class _NoCache:
    """Stands in an output for the cache that was not made, so that passing it on is no silent mistake."""


def asks_for_a_cache(given: dict[str, Any]) -> bool:
    return bool(given.get("use_cache")) or any(name in given for name in _CACHES)


def has_a_cache(backbone: Any, given: dict[str, Any]) -> bool:
    # An encoder makes none, whatever its config says.
    default = backbone._unpad.sharing.is_causal and getattr(
        backbone.config.get_text_config(), "use_cache", False
    )
    return asks_for_a_cache(given) or bool(given.get("use_cache", default))


def makes_a_needless_cache(backbone: Any, given: dict[str, Any], *, is_for_scores: bool) -> bool:
    """Tell whether a call for a loss or for scores would get a cache only because that is the default."""
    if any(name in given for name in ("use_cache", *_CACHES)) or not has_a_cache(backbone, given):
        return False
    if notes.labels or is_for_scores or (backbone.training and torch.is_grad_enabled()):
        return True
    # With a cache, transformers would not keep the examples of one row apart.
    positions = given.get("position_ids")
    if "attention_mask" in given or not isinstance(positions, Tensor) or positions.ndim != 2:
        return False
    return bool((on_the_host(positions)[0].diff() != 1).any())


def mark_the_missing_cache(output: object) -> None:
    if dataclasses.is_dataclass(output):
        for name in {field.name for field in dataclasses.fields(output)}.intersection(_CACHES):
            vars(output)[name] = _NoCache()


def refuse_a_missing_cache(given: dict[str, Any]) -> None:
    if any(isinstance(given.get(name), _NoCache) for name in _CACHES):
        raise ValueError(
            "unpad_model made no cache in the call that this is from. Pass use_cache=True there."
        )
