"""Make a *linear head* from a caller's tensors, or recognise one in a formula."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .._checks import check_head, check_number
from .._chunked.formula import Formula, Node
from .._compat import is_dtensor
from .._precision import computed_in

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class LinearHead(NamedTuple):
    """Holds a linear head as the fused path takes it: local tensors, a scale and a soft-cap."""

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
        weight = weight.to_local()
        bias = None if bias is None else bias.to_local()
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


class _ScaledHead(NamedTuple):
    """Stands for ``factor * linear`` until a tanh is met, then ``factor * tanh(inside_tanh * linear)``."""

    head: LinearHead
    factor: float = 1.0
    inside_tanh: float | None = None


def as_linear_head(formula: Formula) -> LinearHead | None:
    """Recognise a formula as a linear head with a scale and a soft-cap, or return None."""
    if len(formula.inputs) != 1 or formula.inputs[0].device != formula.device:
        return None
    match = _match(formula.root, formula.inputs[0])
    if match is None or (match.inside_tanh is not None and match.factor <= 0):
        return None
    hidden, weight, bias, dtype = match.head[:4]
    if match.inside_tanh is None:
        return LinearHead(hidden, weight, bias, dtype, match.factor)
    return LinearHead(hidden, weight, bias, dtype, match.factor * match.inside_tanh, match.factor)


def _match(node: Node, hidden: Tensor) -> _ScaledHead | None:
    if node.name == "linear":
        _, weight, bias = node.args
        return _ScaledHead(LinearHead(hidden, weight, bias, computed_in(weight, node.autocast)))
    if node.function is None or node.name == "module" or node.kwargs:
        return None
    args = node.args[::-1] if node.name == "mul" and not isinstance(node.args[0], Node) else node.args
    inner = _match(args[0], hidden) if isinstance(args[0], Node) else None
    if inner is None or node.name in ("cast", "clone"):
        return inner
    head, factor, inside_tanh = inner
    hidden, weight, bias, dtype = head[:4]
    if node.name == "tanh":
        return _ScaledHead(head, 1.0, factor) if inside_tanh is None else None
    if node.name in ("mul", "div") and not isinstance(args[1], Node):
        by = args[1] if node.name == "mul" else 1 / args[1]
        if not isinstance(by, Tensor):
            return _ScaledHead(head, factor * by, inside_tanh)
        if by.numel() != 1 or inside_tanh is not None:
            return None
        # A tensor may be learned, so it goes where autograd sees it.
        hidden = hidden * by
        bias = None if bias is None else bias * by
    elif node.name == "detach":
        hidden = hidden.detach()
        weight = weight.detach()
        bias = None if bias is None else bias.detach()
    elif node.name == "slice_classes":
        kept = slice(args[1], args[2], args[3])
        weight = weight[kept]
        bias = None if bias is None else bias[kept]
    else:
        return None
    return _ScaledHead(LinearHead(hidden, weight, bias, dtype), factor, inside_tanh)
