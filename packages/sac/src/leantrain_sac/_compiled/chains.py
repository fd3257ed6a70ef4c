"""Give tiled parts that follow one another one backward, in a joint graph.

Else the first would run a third time and at full size, only to give the second its input.
"""

from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from .._tiling.ops import TILED, TILED_BACKWARD
from .._tiling.registry import IN_PIECES

_SAME_VALUES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


def join_chains(graph: Graph) -> None:
    joined: set[Node] = set()
    for second in [node for node in graph.nodes if node.target is TILED_BACKWARD]:
        while second not in joined and (first := _backward_before(second)) is not None:
            _join(first, second)
            joined.add(first)


def _backward_before(second: Node) -> Node | None:
    """Return the backward of the part that made this one's input, if nothing else needs that gradient."""
    inputs, _, _, needs, _ = _arguments(second)
    producer = _source(inputs)
    gradients = [user for user in second.users if user.args[1] == 0]
    if producer.target is not TILED or not needs[0] or len(gradients) != 1 or len(gradients[0].users) != 1:
        return None
    (first,) = gradients[0].users
    if first.target is not TILED_BACKWARD or _runs_in_pieces(first) or _runs_in_pieces(second):
        return None
    return first if _source(_arguments(first)[1][-1]) is _source(_arguments(producer)[1]) else None


def _runs_in_pieces(backward: Node) -> bool:
    ticket = _source(_arguments(backward)[1][0])
    return str(_arguments(ticket)[1]).startswith(IN_PIECES)


def _join(first: Node, second: Node) -> None:
    # Views of what forward saved may stand right before their reader.
    earlier: Any = map_arg(first.args, _source)
    inputs, tickets, tensors, needs, between = earlier
    _, later_tickets, later_tensors, later_needs, upstream = _arguments(second)
    second.args = inputs, tickets + later_tickets, tensors + later_tensors, needs + later_needs[1:], upstream
    second.meta["val"] = [*first.meta["val"], *second.meta["val"][1:]]
    if "eager_input_vals" in second.meta:  # inductor lays out the arguments by these.
        second.meta["eager_input_vals"] = map_arg(second.args, lambda node: node.meta["val"]), {}
    for gradient in list(second.users):
        gradient.args = second, _arguments(gradient)[1] + sum(needs) - 1
    first.replace_all_uses_with(second)
    first.graph.erase_node(first)
    first.graph.erase_node(between)


def _source(node: Node) -> Node:
    return _source(node.all_input_nodes[0]) if node.target in _SAME_VALUES else node


def _arguments(node: Node) -> tuple[Any, ...]:
    return node.args
