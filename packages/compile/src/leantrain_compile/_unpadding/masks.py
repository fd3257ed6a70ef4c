"""Put off building a model's attention mask, which takes a square of memory and two reads of the device.

The model asks transformers for its mask as always. That request says exactly what the mask would hold, so a
block on the kept tokens does without it. For any other code the mask is built when it is first used.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._compat import (
    assert_on_the_device,
    map_tensors,
    never_traced,
    plain_torch_function,
    tensor_without_values,
    write_count,
)

if TYPE_CHECKING:
    from .batch import Batch


class _Deferring(threading.local):
    batch: "Batch | None" = None


deferring = _Deferring()
_extended: list[Callable[..., Any]] = []


class DeferredMask(Tensor):
    """Has the shape of the batch's mask, and builds the values for the first operator that needs them."""

    __torch_function__ = plain_torch_function
    batch: "Batch"
    window: int | None  # 0 for a plain causal mask, and None for a kind that we cannot serve
    _build: Callable[..., Any]
    _made: Tensor | None

    def as_requested(self) -> Tensor | None:
        """Return what transformers would have made, which is None where plain causal attention will do."""
        if "_made" not in vars(self):
            self._made = self._values() if self.batch.layout.is_packed else self._build()
        return self._made

    @property
    def is_untouched(self) -> bool:
        """Tell whether the mask still holds what was requested."""
        made = vars(self).get("_made")
        return made is None or not (made.is_inference() or write_count(self) or write_count(made))

    def _values(self) -> Tensor:
        if vars(self).get("_made") is None:
            layout = self.batch.layout
            mask = self._build(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
            if layout.is_packed:
                places = torch.arange(layout.slots, dtype=torch.int32, device=layout.device)
                example = torch.bucketize(places, layout.bounds_on_the_device, right=True).view(layout.shape)
                mask = mask & (example[:, None, :, None] == example[:, None, None, :])
            self._made = mask
        assert self._made is not None
        return self._made

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = map_tensors(
            lambda each: each._values() if isinstance(each, cls) else each, (args, kwargs)
        )
        return op(*args, **(kwargs or {}))


def register() -> None:
    """Put the deferring in front of the masks for "sdpa", where transformers has a registry of them."""
    import transformers

    if not _extended and hasattr(transformers, "AttentionMaskInterface"):
        _extended.append(_extend(transformers.AttentionMaskInterface()["sdpa"]))
        transformers.AttentionMaskInterface.register("sdpa", _extended[0])


def _extend(sdpa_mask: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(sdpa_mask)
    def mask(*args: Any, **request: object) -> Any:
        if deferring.batch is None or args:
            return sdpa_mask(*args, **request)
        return _deferred(deferring.batch, sdpa_mask, request)

    return mask


@never_traced
def _deferred(batch: "Batch", sdpa_mask: Callable[..., Any], request: dict[str, Any]) -> Any:
    rows, length = batch.layout.shape
    queries = request["q_length"] if "q_length" in request else len(request["cache_position"])
    is_of_the_batch = (request["batch_size"], queries, request["kv_length"]) == (rows, length, length)
    if not is_of_the_batch or not _has_our_padding(batch, request["attention_mask"]):
        return sdpa_mask(**request)
    mask: DeferredMask = tensor_without_values(
        DeferredMask, (rows, 1, length, length), torch.bool, batch.layout.device
    )
    mask.batch = batch
    mask.window = _window_of(request["mask_function"])
    mask._build = functools.partial(sdpa_mask, **request)
    return mask


def _window_of(function: Any) -> int | None:
    """Return a causal mask's window, or 0 if it has none. For any other kind of mask, return None."""
    from transformers import masking_utils

    def made_by(factory: Callable[..., Any], function: Any, name: str) -> Any:
        """Return the argument from which `factory` made `function`, if it did."""
        is_made = (
            getattr(function, "__code__", None) in factory.__code__.co_consts[1:] and function.__closure__
        )
        return inspect.getclosurevars(function).nonlocals.get(name) if is_made else None

    if function is masking_utils.causal_mask_function:
        return 0
    match made_by(masking_utils.and_masks, function, "mask_functions"):
        case (overlay, masking_utils.causal_mask_function):
            return made_by(masking_utils.sliding_window_overlay, overlay, "sliding_window") or None
    return None


def _has_our_padding(batch: "Batch", padding: Tensor | None) -> bool:
    """Tell whether the model builds its mask from the one that it was given."""
    if padding is None or batch.mask is None or padding.shape != batch.mask.shape:
        return padding is None and batch.layout.places is None
    agrees = (padding.bool() == batch.mask.to(padding.device, torch.bool)).all()
    if agrees.is_cpu or batch.is_probe:
        return bool(agrees)
    assert_on_the_device(agrees)  # The probe has seen it hold, and reading it would stall the host.
    return True
