"""Apply LoRA to a stack of experts without adding it to their weights.

PEFT builds `W + BA` for the whole stack in each call, so backward computes a full gradient for a frozen
weight. Here the experts' own code gets an object in that weight's place, which turns each product with it
into one with `W` and two thin ones.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._compat import tree_map_only

_ALIGNMENT = 16  # Grouped GEMMs need rows whose bytes are a multiple of this.
_PRODUCTS = ("matmul", "mm", "bmm", "grouped_mm", "grouped_mm_fallback", "linear")


def is_a_wrapper(module: nn.Module) -> bool:
    """Tell whether this is PEFT's layer for `target_parameters`."""
    return hasattr(module, "parameter_name") and hasattr(module, "get_delta_factors")


def experts_inside(module: Any) -> Any:
    return experts_inside(module.base_layer) if is_a_wrapper(module) else module


def factors_of(module: Any) -> list[tuple[str, Tensor, Tensor]] | None:
    """Return each adapted weight's name with two factors, whose product is added to it.

    Return None where PEFT has to go first: it may have weights to unmerge, or is told to use no adapter.
    """
    factors = []
    while is_a_wrapper(module):
        if module.disable_adapters or module.num_experts < 2 or module.get_param().dtype.itemsize < 2:
            return None
        names = [] if module.merged else [each for each in module.active_adapters if each in module.lora_A]
        if names:
            found = [module.get_delta_factors(name) for name in names]
            left = torch.cat([each[0] * each[2] for each in found], 2)
            right = torch.cat([each[1] for each in found], 1)
            missing = -left.shape[2] % (_ALIGNMENT // left.dtype.itemsize)
            left, right = F.pad(left, (0, missing)), F.pad(right, (0, 0, 0, missing))
            factors.append((module.parameter_name, left.contiguous(), right.contiguous()))
        module = module.base_layer
    return factors


class LowRankSum:
    """Stands for `base + left @ right`. Code that does more than multiply by it gets the sum itself."""

    def __init__(self, base: Tensor, left: Tensor, right: Tensor) -> None:
        self._parts = base, left, right

    def __getitem__(self, index: Any) -> Any:
        picks_experts = isinstance(index, int | slice) or (isinstance(index, Tensor) and index.ndim < 2)
        if picks_experts and self._parts[0].ndim == 3:
            return LowRankSum(*(each[index] for each in self._parts))
        return self._sum()[index]

    def transpose(self, first: int, second: int) -> Any:
        base, left, right = self._parts
        if {first % base.ndim, second % base.ndim} == {base.ndim - 2, base.ndim - 1}:
            return LowRankSum(base.mT, right.mT, left.mT)
        return self._sum().transpose(first, second)

    def __getattr__(self, name: str) -> Any:
        describes = name in ("dtype", "device", "shape", "size", "ndim", "dim", "numel")
        return getattr(self._parts[0] if describes else self._sum(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "").strip("_")
        if name not in _PRODUCTS or len(args) < 2 or isinstance(args[0], cls) or not isinstance(args[1], cls):
            args, kwargs = tree_map_only(cls, cls._sum, (args, kwargs))
            return function(*args, **kwargs)
        inputs, weight, *others = args
        base, left, right = weight._parts
        if name == "linear":
            return function(inputs, base, *others, **kwargs) + inputs @ right.mT @ left.mT
        thin = {key: each for key, each in kwargs.items() if key not in ("bias", "out_dtype")}
        # Of the further arguments, only a grouped GEMM's offsets concern the thin products.
        update = function(function(inputs, left, *others[:1], **thin), right, *others[:1], **thin)
        return function(inputs, base, *others, **kwargs) + update

    def _sum(self) -> Tensor:
        base, left, right = self._parts
        return base + (left @ right).to(base.dtype)
