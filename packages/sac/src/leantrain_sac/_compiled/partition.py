"""Split a *joint graph*, which holds forward and backward, as its annotations say."""

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from .. import _compat
from .._compat import OpOverload
from .._cut import CutOperation, cheapest_recomputation
from .._policy.decisions import Decision, compiled_decisions
from .._policy.operators import draws_random_numbers, traits_of
from .._policy.verdicts import Verdict
from .._rules import packet_name
from .annotation import annotation_of
from .chains import join_chains

# A preference weighs twice as much as the bytes that it concerns.
_PREFERENCE = 2


def partition(joint: GraphModule, inputs: object, **options: Any) -> tuple[GraphModule, GraphModule]:
    """Split a `joint` graph with these `inputs` as its policies say, and return forward and backward.

    Pass this to AOTAutograd as `partition_fn` in a backend of your own. `torch.compile` needs no such set-up.
    """
    _compat.install_cut(choose_saved)
    return _compat.torch_partition(joint, inputs, **options)


class _NodeCosts(NamedTuple):
    """Holds the cost of recomputing a node, and that of saving each of its bytes. None forbids either."""

    recompute_cost: int | None
    save_weight: int | None
    reason: str = ""


_FREE = _NodeCosts(0, 1)


def choose_saved(graph: Graph, in_forward: set[Node], in_backward: set[Node], torch_choice: Any) -> Any:
    """Return the nodes to hand from forward to backward. `torch_choice()` gives those that torch would."""
    if not any(map(annotation_of, graph.nodes)):
        return torch_choice()
    torch_saves = set(torch_choice())
    join_chains(graph)
    early = [node for node in graph.nodes if node not in in_backward and node.op != "output"]
    needed = [node for node in early if _is_needed(node, in_backward)]
    torch_recomputes = _ancestors(needed, stop=torch_saves)
    costs = {node: _node_costs(node, node in in_forward, node in torch_recomputes) for node in early}
    for snapshot in _snapshot_mutated_inputs(graph):
        early.append(snapshot)
        costs[snapshot] = _NodeCosts(None, 1, "it is overwritten later")
    needed = [node for node in early if _is_needed(node, in_backward)]

    number = {node: index for index, node in enumerate(early)}
    reachable = _ancestors(needed, stop={node for node in early if costs[node].recompute_cost is None})
    candidates = [
        CutOperation(
            [number[source] for source in node.all_input_nodes],
            [number[node]],
            costs[node].recompute_cost,
            forced=costs[node].save_weight is None and bool(costs[node].reason) and node in reachable,
        )
        for node in early
    ]
    save_costs = [_save_cost(node, costs[node]) for node in early]
    chosen = cheapest_recomputation(candidates, save_costs, [number[node] for node in needed])
    recomputed = _ancestors(needed, stop={node for node in early if number[node] not in chosen})
    wanted = {*needed, *(source for node in recomputed for source in node.all_input_nodes)}
    saved = [node for node in early if node in wanted and node not in recomputed]
    for node in early:
        _compat.mark_random_replay(node, node in recomputed and node in in_forward and _is_random(node))
    _record(early, set(saved), recomputed & in_forward, costs)
    return saved


def _is_needed(node: Node, in_backward: set[Node]) -> bool:
    """Tell whether backward reads a node, or returns it as it is, like the mesh of a DTensor's gradient."""
    return any(user in in_backward or (node.op, user.op) == ("placeholder", "output") for user in node.users)


def _node_costs(node: Node, in_forward: bool, torch_recomputes: bool) -> _NodeCosts:
    if node.op == "placeholder" or _is_scalar(node):
        return _NodeCosts(None, 0)
    if node.op == "get_attr" or _is_alias(node):
        return _NodeCosts(0, None)  # Its fate is that of the memory it shares.
    if node.target is operator.getitem:
        whole = _node_costs(node.all_input_nodes[0], in_forward, torch_recomputes)
        return whole._replace(recompute_cost=0)
    if not in_forward:
        return _FREE
    if _is_random(node) and not _compat.can_replay_random(node):
        return _NodeCosts(None, 1, _reason(node))
    annotation = annotation_of(node)
    if annotation is not None and annotation.verdict.saves and _compat.is_bound_to_recompute(node):
        annotation = None
    verdict = _compat.torch_verdict(node) if annotation is None else annotation.verdict
    if verdict is None:
        return _FREE if torch_recomputes else _NodeCosts(None, 1)
    verdict = Verdict(*verdict)
    if annotation is not None and _feeds_another_block(node, annotation.region):
        return _NodeCosts(None, 1, "the next block's input")
    if verdict.saves and annotation is not None and not annotation.is_result and _is_pointwise(node):
        return _NodeCosts(0, 1, verdict.reason)
    if verdict.saves:
        return _NodeCosts(None if verdict.binding else _PREFERENCE * _bytes(node) + 1, 1, verdict.reason)
    return _NodeCosts(0, None if verdict.binding else _PREFERENCE, verdict.reason)


def _reason(node: Node) -> str:
    annotation = annotation_of(node)
    return "" if annotation is None else annotation.verdict.reason


def _save_cost(node: Node, costs: _NodeCosts) -> int | None:
    if costs.save_weight == 0:
        return 0
    if costs.save_weight is None or not isinstance(_example(node), Tensor):
        return None
    return costs.save_weight * (_bytes(node) + 1)


def _feeds_another_block(node: Node, region: int) -> bool:
    for user in node.users:
        annotation = annotation_of(user)
        if _is_alias(user) or user.target is operator.getitem:
            if _feeds_another_block(user, region):
                return True
        elif annotation is not None and annotation.region != region:
            return True
    return False


def _snapshot_mutated_inputs(graph: Graph) -> list[Node]:
    """Give the readers of each buffer that forward overwrites a copy from before, and return the copies.

    The compiler drops a copy again unless it is saved.
    """
    # Workaround (no fix up to torch 2.16): backward would find the buffer as forward left it,
    # https://github.com/pytorch/pytorch/pull/197039.
    snapshots = []
    writers = (torch.ops.aten.copy_.default, torch.ops.aten.set_.source_Tensor)
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for write in [node for node in graph.nodes if node.target in writers]:
        buffer = write.all_input_nodes[0]
        readers = [user for user in buffer.users if user is not write and user.op != "output"]
        if buffer.op == "placeholder":
            with graph.inserting_before(first):
                snapshot = graph.call_function(torch.ops.aten.clone.default, (buffer,))
            snapshot.meta["val"] = _compat.fake_clone(_example(buffer))
            for reader in readers:
                reader.replace_input_with(buffer, snapshot)
            snapshots.append(snapshot)
    return snapshots


def _ancestors(nodes: Iterable[Node], stop: set[Node]) -> set[Node]:
    found = set()
    queue = list(nodes)
    while queue:
        node = queue.pop()
        if node not in stop and node not in found:
            found.add(node)
            queue += node.all_input_nodes
    return found


def _record(
    nodes: list[Node], saved: set[Node], recomputed: set[Node], costs: dict[Node, _NodeCosts]
) -> None:
    regions: dict[tuple[str, int], list[Decision]] = {}
    for node in nodes:
        annotation = annotation_of(node)
        if annotation is not None:
            rows = regions.setdefault((annotation.policy_key, annotation.region), [])
            shown = node in saved or (node in recomputed and annotation.is_result)
            if shown and isinstance(_example(node), Tensor) and not _is_alias(node):
                op = packet_name(annotation.op) or annotation.op
                rows.append(Decision(annotation.module, op, node in saved, _bytes(node), costs[node].reason))
    compiled_decisions.update({key: rows for (key, _), rows in regions.items()})


def _example(node: Node) -> Any:
    return node.meta.get("val")


def _bytes(node: Node) -> int:
    parts = _example(node) if isinstance(_example(node), list | tuple) else [_example(node)]
    return sum(_compat.size_hint(t.numel()) * t.element_size() for t in parts if isinstance(t, Tensor))


def _is_scalar(node: Node) -> bool:
    return isinstance(_example(node), torch.SymInt | torch.SymFloat | torch.SymBool)


def _is_alias(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_alias(node.all_input_nodes[0])
    return isinstance(node.target, OpOverload) and traits_of(node.target).is_view


def _is_pointwise(node: Node) -> bool:
    converts = node.target is torch.ops.prims.convert_element_type.default
    return converts or (isinstance(node.target, OpOverload) and torch.Tag.pointwise in node.target.tags)


def _is_random(node: Node) -> bool:
    target = node.target
    if not isinstance(target, OpOverload) or torch.Tag.nondeterministic_seeded not in target.tags:
        return False  # torch restores the generator only for operators with this tag.
    return draws_random_numbers(traits_of(target), node.args, node.kwargs)
