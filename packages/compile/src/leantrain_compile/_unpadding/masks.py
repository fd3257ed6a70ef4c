"""Put off building a model's attention mask, which takes a square of memory and two reads of the device.

The model asks transformers for its mask as always. That request says exactly what the mask would hold, so a
block on the kept tokens does without it. For any other code the mask is built when it is first used.
"""

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._common.lazy_tensor import LazyTensor
from .._common.mask_functions import Pattern, pattern_of
from .._compat import assert_on_the_device, never_traced, write_count

if TYPE_CHECKING:
    from .batch import Batch


class _Deferring(threading.local):
    batch: "Batch | None" = None


deferring = _Deferring()
_extended: set[str] = set()


class DeferredMask(LazyTensor):
    """Has the shape of the batch's mask, and builds the values for the first operator that needs them."""

    batch: "Batch"
    pattern: Pattern | None  # This is None for a kind that we cannot serve.
    _build: Callable[..., Any]
    _made: Tensor | None

    def as_requested(self) -> Tensor | None:
        """Return what transformers would have made, which is None where plain causal attention will do."""
        if "_made" not in vars(self):
            self._made = self.built() if self.batch.unshared.is_packed else self._build()
        return self._made

    @property
    def is_untouched(self) -> bool:
        """Tell whether the mask still holds what was requested."""
        made = vars(self).get("_made")
        return made is None or not (made.is_inference() or write_count(self) or write_count(made))

    def built(self) -> Tensor:
        if vars(self).get("_made") is None:
            layout = self.batch.unshared
            mask = self._build(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
            if layout.is_packed:
                places = torch.arange(layout.slots, dtype=torch.int32, device=layout.device)
                example = torch.bucketize(places, layout.bounds_on_the_device, right=True).view(layout.shape)
                mask = mask & (example[:, None, :, None] == example[:, None, None, :])
            self._made = mask
        assert self._made is not None
        return self._made


def register() -> None:
    """Stand in front of the masks for each kind of attention, where transformers has a registry of them."""
    import transformers

    registry: Any = getattr(transformers, "AttentionMaskInterface", dict)()
    for name, make in list(registry.items()):
        if name not in _extended:
            _extended.add(name)
            registry.register(name, _extend(make, defers=name == "sdpa"))


def _extend(make: Callable[..., Any], *, defers: bool) -> Callable[..., Any]:
    @functools.wraps(make)
    def mask(*args: Any, **request: object) -> Any:
        if deferring.batch is None or args:
            return make(*args, **request)
        return _for_a_batch(deferring.batch, make, request, defers=defers)

    return mask


@never_traced
def _for_a_batch(batch: "Batch", make: Callable[..., Any], request: dict[str, Any], *, defers: bool) -> Any:
    rows, length = batch.layout.shape
    queries = request["q_length"] if "q_length" in request else len(request["cache_position"])
    if (request["batch_size"], queries, request["kv_length"]) != (rows, length, length):
        return make(**request)
    if defers and batch.has_whole_blocks and _has_our_padding(batch, request["attention_mask"]):
        mask = DeferredMask.blank((rows, 1, length, length), torch.bool, batch.layout.device)
        mask.batch = batch
        mask.pattern = pattern_of(request["mask_function"])
        mask._build = functools.partial(make, **request)
    else:
        mask = make(**request)
    if batch.prefixes is not None:
        batch.prefixes.note_a_mask(mask, request["mask_function"])
    return mask


def _has_our_padding(batch: "Batch", padding: Tensor | None) -> bool:
    """Tell whether the model builds its mask from the one that it was given."""
    if padding is None or batch.mask is None or padding.shape != batch.mask.shape:
        return padding is None and batch.unshared.places is None
    agrees = (padding.bool() == batch.mask.to(padding.device, torch.bool)).all()
    if agrees.is_cpu or batch.is_probe:
        return bool(agrees)
    assert_on_the_device(agrees)  # The probe has seen it hold, and reading it would stall the host.
    return True
