"""One call of a block as plain data: what a policy would keep and cost there, and which policies pay."""

from collections import Counter
from typing import NamedTuple

from ._cut import Candidate, cheapest_recomputation
from ._policy import Judge, Policy, Rulebook
from ._rules import Rule, packet_name

_MOST_CUTS = 40


class Operation(NamedTuple):
    op: str
    module: str
    reads: tuple[int, ...]
    makes: tuple[int, ...]
    replayable: bool
    fusible: bool
    nanoseconds: int


class Usage(NamedTuple):
    kept: frozenset[int]  # values
    replayed: frozenset[int]  # operations
    held: tuple[int, ...]  # bytes in each phase of the call
    nanoseconds: int


class BlockGraph(NamedTuple):
    operations: tuple[Operation, ...]
    sizes: tuple[int, ...]  # of each value; 0 if it exists anyway, like a weight or the block's input
    stages: tuple[tuple[int, ...], ...]  # the values that each autograd node reads, in backward's order
    returned: tuple[int, ...]

    def usage(self, policy: Policy | None) -> Usage:
        if policy is None:
            return self.simulate(set())
        judge = Judge(Rulebook(policy))
        verdicts = [judge.verdict(operation.op, operation.module) for operation in self.operations]
        return self.simulate({index for index, verdict in enumerate(verdicts) if not verdict.saves})

    def simulate(self, recomputed: set[int]) -> Usage:
        """Follow backward as the tape would: replay on demand, and free each value after its last use."""
        maker = {
            value: index
            for index, operation in enumerate(self.operations)
            if index in recomputed and operation.replayable
            for value in operation.makes
            if value not in self.returned
        }
        replayed: set[int] = set()
        schedule = [self._replays(stage, maker, replayed) for stage in self.stages]
        uses = Counter(value for stage in self.stages for value in stage)
        uses.update(value for index in replayed for value in self.operations[index].reads)
        kept = frozenset(uses.keys() - maker.keys())

        def release(values: tuple[int, ...]) -> int:
            uses.subtract(values)
            return sum(self.sizes[value] for value in set(values) if not uses[value])

        level = sum(self.sizes[value] for value in kept)
        held = [level, level]
        for stage, replays in zip(self.stages, schedule, strict=True):
            peak = level
            for index in replays:
                operation = self.operations[index]
                level += sum(self.sizes[value] for value in operation.makes)
                peak = max(peak, level)
                level -= sum(self.sizes[v] for v in operation.makes if v in kept or not uses[v])
                level -= release(operation.reads)
            held += peak, level
            level -= release(stage)
        nanoseconds = sum(self.operations[index].nanoseconds for index in replayed)
        return Usage(kept, frozenset(replayed), tuple(held), nanoseconds)

    def _replays(self, stage: tuple[int, ...], maker: dict[int, int], done: set[int]) -> list[int]:
        order = []
        for target in stage:
            found, values = [], [target]
            while values:
                index = maker.get(values.pop())
                if index is not None and index not in done:
                    done.add(index)
                    found.append(index)
                    values += self.operations[index].reads
            order += sorted(found)
        return order

    def efficient_policies(self) -> list[Policy]:
        """The corners of the convex frontier of bytes kept and time, each from one minimum cut."""
        corners = [self._cut(1 + sum(op.nanoseconds for op in self.operations), 1), self.simulate(set())]
        gaps = [(corners[0], corners[1])]
        for _ in range(_MOST_CUTS):
            if not gaps:
                break
            gaps.sort(key=lambda gap: gap[1].held[0] - gap[0].held[0])
            lean, fast = gaps.pop()
            per_byte, per_nanosecond = lean.nanoseconds - fast.nanoseconds, fast.held[0] - lean.held[0]
            if per_nanosecond * 50 < corners[1].held[0]:  # too close to matter
                break
            middle = self._cut(per_byte, per_nanosecond)
            if lean.held[0] < middle.held[0] < fast.held[0]:
                corners.append(middle)
                gaps += (lean, middle), (middle, fast)
        return [self._policy_that_keeps(corner.kept) for corner in corners if corner.replayed]

    def _cut(self, per_byte: int, per_nanosecond: int) -> Usage:
        candidates = [
            Candidate(
                op.reads,
                [value for value in op.makes if value not in self.returned],
                per_nanosecond * op.nanoseconds if op.replayable else None,
            )
            for op in self.operations
        ]
        needed = sorted({value for stage in self.stages for value in stage})
        costs = [per_byte * size for size in self.sizes]
        return self.simulate(cheapest_recomputation(candidates, costs, needed))

    def _policy_that_keeps(self, kept: frozenset[int]) -> Policy:
        groups: dict[tuple[str, str], set[int]] = {}
        for index, operation in enumerate(self.operations):
            if operation.replayable and not kept.isdisjoint(set(operation.makes) - set(self.returned)):
                groups.setdefault((packet_name(operation.op), operation.module), set()).add(index)
        rules = []
        for (op, module), chosen in groups.items():
            rule = Rule(op, module=module or None)
            covered = [i for i, other in enumerate(self.operations) if rule.covers(other.op, other.module)]
            positions = [position for position, index in enumerate(covered) if index in chosen]
            rules.append(
                rule if len(chosen) == len(covered) else Rule(op, module=rule.module, occurrence=positions)
            )
        return Policy(must_save=rules)
