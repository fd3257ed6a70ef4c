"""Keep attention on a CPU from computing a square of scores where values are narrower than keys.

torch's lean kernel there takes only heads of one width, which DeepSeek's latent attention does not have.
"""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from .._common.prediction import predicted_device
from .registry import Expansion, finding_for

_COPIES_OF_THE_SCORES = 4


class _Finding(NamedTuple):
    expansion: Expansion


class PaddedValues(TorchFunctionMode):
    """Pads such values with zeros, and cuts those off the result."""

    def __init__(self, block: nn.Module, width: int) -> None:
        super().__init__()
        self._block = block
        self._width = width

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is not F.scaled_dot_product_attention or len(args) != 3 or kwargs.get("dropout_p"):
            return function(*args, **kwargs)
        query, key, value = args
        missing = key.shape[-1] - value.shape[-1]
        if missing <= 0 or query.ndim != 4 or predicted_device(query.device).type != "cpu":
            return function(*args, **kwargs)
        for_each_key = _COPIES_OF_THE_SCORES * query.shape[1] * 4 / (self._width * query.itemsize)
        finding_for(self._block, (__name__, for_each_key), lambda: _Finding(Expansion(0, 0, for_each_key)))
        return function(query, key, F.pad(value, (0, missing)), **kwargs)[..., : value.shape[-1]]
