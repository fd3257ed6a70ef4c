"""Offer transformers an attention that takes bounds, and that is its "sdpa" for anything else.

transformers hands a mask of four dimensions to attention untouched. Bounds differ from a real one by their
dtype, and have the longest example's length as their last size, where reading it needs no device.
"""

import functools
import re
import sys
from typing import Any

import torch
from torch import Tensor, nn

from .._attention import examples
from .kernels import Span, attend

# transformers looks for "sdpa" in the name, and takes one with a slash or a dot for a place on the Hub.
NAME = "sdpa_" + re.sub(r"\W", "_", __name__)
windows_seen: list[set[int]] = []  # for a probe that is under way


def as_mask(bounds: Tensor, longest: int) -> Tensor:
    return bounds.int()[None, None, :, None].expand(-1, -1, -1, longest)


@functools.cache
def register() -> None:
    import transformers

    if not hasattr(transformers, "AttentionMaskInterface"):
        raise ValueError(f"unpad_model needs transformers 4.53 or later; this is {transformers.__version__}.")
    transformers.AttentionInterface.register(NAME, _attention)
    transformers.AttentionMaskInterface.register(NAME, transformers.AttentionMaskInterface()["sdpa"])
    examples.register()


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> Any:
    if attention_mask is None or attention_mask.dtype != torch.int32:
        sdpa = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS["sdpa"]
        return sdpa(module, query, key, value, attention_mask, **kwargs)
    window = kwargs.get("sliding_window") or 0
    for seen in windows_seen:
        seen.add(window)
    if torch.is_autocast_enabled(kind := query.device.type):
        query, key, value = (each.to(torch.get_autocast_dtype(kind)) for each in (query, key, value))
    bounds, longest = attention_mask[0, 0, :, 0], attention_mask.shape[3]
    span = Span(bounds, longest, window, kwargs.get("scaling"), kwargs.get("dropout", 0.0))
    return attend(query, key, value, span).transpose(1, 2).contiguous(), None
