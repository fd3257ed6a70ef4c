"""Find the policies of a block that pay.

The *frontier* is the choices for which no other keeps fewer bytes in less time.
"""

from .._cut import CutOperation, cheapest_recomputation
from .._eager.block_graph import BlockGraph, PolicyUsage
from .._policy import Policy
from .._policy.verdicts import IndexedPolicy, RuleMatcher
from .._rules import Rule, packet_name

_MOST_CUTS = 40


def usage_under(graph: BlockGraph, policy: Policy | None) -> PolicyUsage:
    """Simulate one call of a block under a policy, or under plain autograd for None."""
    if policy is None:
        return graph.simulate(set())
    matcher = RuleMatcher(IndexedPolicy(policy))
    verdicts = [matcher.verdict(operation.op, operation.module) for operation in graph.operations]
    return graph.simulate({index for index, verdict in enumerate(verdicts) if not verdict.saves})


def efficient_policies(graph: BlockGraph) -> list[Policy]:
    """Return the policies at the corners of the frontier of bytes kept and time, each from one cut."""
    corners = [_cut(graph, 1 + sum(op.nanoseconds for op in graph.operations), 1), graph.simulate(set())]
    gaps = [(corners[0], corners[1])]
    for _ in range(_MOST_CUTS):
        if not gaps:
            break
        gaps.sort(key=lambda gap: gap[1].held[0] - gap[0].held[0])
        lean, fast = gaps.pop()
        per_byte = lean.nanoseconds - fast.nanoseconds
        per_nanosecond = fast.held[0] - lean.held[0]
        if per_nanosecond * 50 < corners[1].held[0]:  # The corners are too close to matter.
            break
        middle = _cut(graph, per_byte, per_nanosecond)
        if lean.held[0] < middle.held[0] < fast.held[0]:
            corners.append(middle)
            gaps += (lean, middle), (middle, fast)
    return [_policy_that_keeps(graph, corner.kept) for corner in corners if corner.replayed]


def _cut(graph: BlockGraph, per_byte: int, per_nanosecond: int) -> PolicyUsage:
    candidates = [
        CutOperation(
            op.reads,
            [value for value in op.makes if value not in graph.returned],
            per_nanosecond * op.nanoseconds if op.replayable else None,
        )
        for op in graph.operations
    ]
    needed = sorted({value for stage in graph.stages for value in stage})
    costs = [per_byte * size for size in graph.sizes]
    return graph.simulate(cheapest_recomputation(candidates, costs, needed))


def _policy_that_keeps(graph: BlockGraph, kept: frozenset[int]) -> Policy:
    groups: dict[tuple[str, str], set[int]] = {}
    for index, operation in enumerate(graph.operations):
        if operation.replayable and not kept.isdisjoint(set(operation.makes) - set(graph.returned)):
            groups.setdefault((packet_name(operation.op), operation.module), set()).add(index)
    rules = []
    for (op, module), chosen in groups.items():
        rule = Rule(op, module=module or None)
        covered = [i for i, other in enumerate(graph.operations) if rule.covers(other.op, other.module)]
        positions = [position for position, index in enumerate(covered) if index in chosen]
        rules.append(
            rule if len(chosen) == len(covered) else Rule(op, module=rule.module, occurrence=positions)
        )
    return Policy(must_save=rules)
