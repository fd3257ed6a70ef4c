"""Recognise a formula as a linear head with a scale and a soft-cap, which the fused path can run."""

from typing import NamedTuple

from torch import Tensor

from ._checks import computed_in
from ._formula import Formula, Node
from ._linear import LinearHead


class _Match(NamedTuple):
    """``factor * linear`` until a tanh is met, then ``factor * tanh(inside_tanh * linear)``."""

    head: LinearHead
    factor: float = 1.0
    inside_tanh: float | None = None


def as_linear_head(formula: Formula) -> LinearHead | None:
    if len(formula.inputs) != 1 or formula.inputs[0].device != formula.device:
        return None
    match = _match(formula.root, formula.inputs[0])
    if match is None or (match.inside_tanh is not None and match.factor <= 0):
        return None
    hidden, weight, bias, dtype = match.head[:4]
    if match.inside_tanh is None:
        return LinearHead(hidden, weight, bias, dtype, match.factor)
    return LinearHead(hidden, weight, bias, dtype, match.factor * match.inside_tanh, match.factor)


def _match(node: Node, hidden: Tensor) -> _Match | None:
    if node.name == "linear":
        _, weight, bias = node.args
        return _Match(LinearHead(hidden, weight, bias, computed_in(weight, node.autocast)))
    if node.function is None or node.name == "module" or node.kwargs:
        return None
    args = node.args[::-1] if node.name == "mul" and not isinstance(node.args[0], Node) else node.args
    inner = _match(args[0], hidden) if isinstance(args[0], Node) else None
    if inner is None or node.name in ("cast", "clone"):
        return inner
    head, factor, inside_tanh = inner
    hidden, weight, bias, dtype = head[:4]
    if node.name == "tanh":
        return _Match(head, 1.0, factor) if inside_tanh is None else None
    if node.name in ("mul", "div") and not isinstance(args[1], Node):
        by = args[1] if node.name == "mul" else 1 / args[1]
        if not isinstance(by, Tensor):
            return _Match(head, factor * by, inside_tanh)
        if by.numel() != 1 or inside_tanh is not None:
            return None
        # A tensor may be learned, so it goes where autograd sees it.
        hidden, bias = hidden * by, None if bias is None else bias * by
    elif node.name == "detach":
        hidden, weight, bias = hidden.detach(), weight.detach(), None if bias is None else bias.detach()
    elif node.name == "slice_classes":
        kept = slice(args[1], args[2], args[3])
        weight, bias = weight[kept], None if bias is None else bias[kept]
    else:
        return None
    return _Match(LinearHead(hidden, weight, bias, dtype), factor, inside_tanh)
