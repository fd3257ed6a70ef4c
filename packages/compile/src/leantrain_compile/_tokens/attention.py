"""Extend transformers' "sdpa" attention to the examples of one row. It serves any other call as before.

The name stays, since transformers and TRL test for it.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._attention import examples
from .._common.mask_functions import Pattern
from .kernels import Keys, Span, attend
from .layout import Layout
from .tree import Tree


class Examples(NamedTuple):
    """Takes the mask's place in a block whose trace shows that it only hands its mask on to attention."""

    # The second size of bounds is the longest length. As a number it would make Dynamo compile again.
    bounds: Tensor
    key_bounds: Tensor | None  # Without these and `keys`, an example's keys are its queries.
    keys: Tensor | None
    is_real: Tensor | None  # This has an entry for each token. Without it there are no leads.
    window: int
    is_causal: bool

    @classmethod
    def of(cls, layout: Layout, pattern: Pattern, *, is_for_a_graph: bool) -> "Examples":
        """A compiled block gets every tensor for every batch, so that one graph serves all."""
        bounds = layout.bounds_on_the_device[:, None].expand(-1, layout.longest)
        key_bounds = None
        keys = None
        is_real = None
        if isinstance(layout, Tree):
            key_bounds = layout.sent(layout.key_bounds.int())[:, None].expand(-1, layout.most_keys)
            keys = layout.sent(layout.keys)
        elif is_for_a_graph and pattern.is_causal:
            key_bounds = layout.bounds_on_the_device.clone()[:, None].expand(-1, layout.longest)
            keys = torch.arange(layout.tokens, device=layout.device)
        if layout.leads or is_for_a_graph:
            is_real = torch.arange(layout.tokens, device=layout.device) < layout.tokens - layout.leads
        return cls(bounds, key_bounds, keys, is_real, pattern.window, pattern.is_causal)


class TracedMask:
    """Takes the mask's place in a trace, and gets the attention call."""

    def __init__(self, attend: Callable[[Tensor, Tensor, Tensor, float], Tensor], *, is_causal: bool) -> None:
        self.attend = attend
        self.is_causal = is_causal


_extended: list[Callable[..., Any]] = []


def register() -> None:
    """Put the extension in front of "sdpa", unless someone has replaced that by an attention of their own."""
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    present = AttentionInterface()["sdpa"]
    if not _extended and inspect.unwrap(present) is sdpa_attention_forward:
        examples.register()
        _extended.append(_extend(present))
        AttentionInterface.register("sdpa", _extended[0])


def _extend(sdpa: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(sdpa)
    def attention(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: object,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if isinstance(attention_mask, Examples):
            return _within_examples(query, key, value, attention_mask, kwargs), None
        if isinstance(attention_mask, TracedMask) and not args and _is_plain(module, attention_mask, kwargs):
            return attention_mask.attend(query, key, value, kwargs.get("dropout", 0.0)), None
        return sdpa(module, query, key, value, attention_mask, *args, **kwargs)

    return attention


def _is_plain(module: nn.Module, mask: TracedMask, options: dict[str, Any]) -> bool:
    """Tell whether a call asks for what its mask says and nothing else."""
    is_causal = options.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    return bool(is_causal) == mask.is_causal and all(
        options.get(name) is None for name in ("position_bias", "softcap", "head_mask")
    )


def _within_examples(
    query: Tensor, key: Tensor, value: Tensor, mask: Examples, options: dict[str, Any]
) -> Tensor:
    if torch.is_autocast_enabled(kind := query.device.type):
        query, key, value = (each.to(torch.get_autocast_dtype(kind)) for each in (query, key, value))
    if mask.is_real is not None:
        # The padded mask hides all keys from a lead, which then gets zeros. Here it sees its own value.
        value = value * mask.is_real[:, None]
    bounds = mask.bounds[:, 0]
    longest = mask.bounds.shape[1]
    keys = None
    if mask.key_bounds is not None and mask.keys is not None:
        keys = Keys(mask.keys, mask.key_bounds[:, 0], mask.key_bounds.shape[1])
    span = Span(
        bounds,
        longest,
        mask.window,
        options.get("scaling"),
        options.get("dropout", 0.0),
        mask.is_causal,
        keys,
    )
    return attend(query, key, value, span).transpose(1, 2).contiguous()
