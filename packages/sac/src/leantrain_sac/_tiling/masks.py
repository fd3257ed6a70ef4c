"""Put off building the mask for eager attention, which is a square, so that a tile can build its own rows."""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn

from .. import _compat
from .._common.lazy_tensor import LazyTensor
from .._common.mask_functions import pattern_of
from .._common.prediction import prediction_for

# These blocks may take tiles. Each has the identities of the configs of its eager attention.
_blocks: "WeakKeyDictionary[nn.Module, set[int]]" = WeakKeyDictionary()
living: "WeakValueDictionary[int, LazyMask]" = WeakValueDictionary()


class LazyMask(LazyTensor):
    _make: Callable[..., Tensor]
    _request: dict[str, Any]
    whole: Tensor | None = None

    def built(self) -> Tensor:
        if self.whole is None:
            self.whole = self._make(**self._request)
        return self.whole

    def part(self, queries: slice, keys: slice) -> Tensor:
        sizes = {"q_length": queries.stop - queries.start, "kv_length": keys.stop - keys.start}
        return self._make(**self._request | sizes | {"q_offset": queries.start, "kv_offset": keys.start})

    @functools.cached_property
    def window(self) -> int | None:
        """A query needs only so many keys, up to its own. With None it needs all."""
        pattern = pattern_of(self._request["mask_function"])
        if pattern is None or not pattern.is_causal:
            return None
        # Padding that sees no real token attends to all keys alike, even later ones, and a loss may read it.
        padding = self._request["attention_mask"]
        if padding is not None and prediction_for(padding.device) is None:
            has_none, starts_at_once = torch.stack([padding.all(), padding[:, 0].all()]).tolist()
            if not (has_none or (starts_at_once and not pattern.window)):
                return None
        return pattern.window or self.shape[-1]


def defer_masks_for(block: nn.Module, attentions: list[Any]) -> None:
    """Defer the masks of these modules from now on. With none, stop that."""
    _blocks.pop(block, None)
    if attentions:
        _blocks[block] = {id(each.config) for each in attentions}
        _register()


def with_whole_masks(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    def whole(item: Any) -> Any:
        return item.built() if type(item) is LazyMask else item

    return tuple(map(whole, args)), {name: whole(item) for name, item in kwargs.items()}


@functools.cache
def _register() -> None:
    import transformers

    if not hasattr(transformers, "AttentionMaskInterface"):
        return
    make = transformers.AttentionMaskInterface()["eager"]

    @functools.wraps(make)
    def mask(*args: Any, **request: Any) -> Any:
        if torch.compiler.is_compiling() or args:
            return make(*args, **request)
        return _deferred(make, request)

    transformers.AttentionMaskInterface.register("eager", mask)


@_compat.never_compiled
def _deferred(make: Callable[..., Tensor], request: dict[str, Any]) -> Tensor:
    length = request.get("q_length", 0)
    offsets = request.get("q_offset", 0), request.get("kv_offset", 0)
    is_a_square = length == request["kv_length"] and all(type(each) is int and not each for each in offsets)
    is_wanted = any(id(request.get("config")) in configs for configs in _blocks.values())
    if (
        not (is_a_square and is_wanted)
        or request.get("allow_is_bidirectional_skip")
        or _compat.is_in_func_transform()
    ):
        return make(**request)
    mask = LazyMask.blank(
        (request["batch_size"], 1, length, length), request["dtype"], torch.device(request["device"])
    )
    mask._make = make
    # Backward builds the rows again, when the caller may have filled its tensor with another batch's padding.
    padding = request["attention_mask"]
    mask._request = request | {"attention_mask": None if padding is None else padding.clone()}
    living[id(mask)] = mask
    return mask
