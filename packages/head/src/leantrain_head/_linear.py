"""A linear head as the fused path takes it: local tensors, a scale and a soft-cap."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ._checks import check_head, check_number
from ._compat import is_dtensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class LinearHead(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    scale: float = 1.0
    softcap: float | None = None
    group: str | None = None


def linear_head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: float,
    softcap: float | None,
    group: "ProcessGroup | None",
    temperature: float = 1.0,
) -> LinearHead:
    """Check a caller's arguments, and take DTensors apart."""
    check_number("logit_scale", scale, positive=True)
    check_number("temperature", temperature, positive=True)
    scale = scale / temperature
    if softcap is not None:
        check_number("softcap", softcap, positive=True)
        softcap = softcap / temperature
    if group is not None and not torch.compiler.is_compiling() and not hasattr(group, "group_name"):
        raise TypeError(
            f"group must be a ProcessGroup, such as mesh.get_group(), got {type(group).__name__}."
        )
    if is_dtensor(weight):
        if group is not None:
            raise ValueError("group is not needed: a DTensor weight brings its own.")
        group = _vocabulary_group(weight)
        if bias is not None and (not is_dtensor(bias) or bias.placements != weight.placements):
            raise ValueError(f"bias must be a DTensor with the placements of weight, {weight.placements}.")
        weight, bias = weight.to_local(), None if bias is None else bias.to_local()
    if is_dtensor(hidden):
        hidden = hidden.full_tensor()
    dtype = check_head(hidden, weight, bias)
    return LinearHead(
        hidden, weight, bias, dtype, scale, softcap, None if group is None else group.group_name
    )


def _vocabulary_group(weight: "torch.distributed.tensor.DTensor") -> "ProcessGroup":
    if len(weight.placements) != 1 or not weight.placements[0].is_shard(0):
        raise ValueError(
            f"a DTensor weight must be Shard(0) on a 1-D mesh, got {weight.placements}; redistribute it."
        )
    return weight.device_mesh.get_group()
