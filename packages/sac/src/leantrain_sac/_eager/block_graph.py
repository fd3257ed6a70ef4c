"""Hold one call of a block as plain data, and simulate what recomputing some of it would keep and cost.

A *stage* is what one autograd node reads. A *phase* is the forward, the wait, or one half of a stage.
"""

from collections import Counter
from typing import NamedTuple

# The phases of a call. Backward has two for each autograd node that reads: replaying, and then computing.
FORWARD, WAITING, FIRST_REPLAY = range(3)


class Operation(NamedTuple):
    op: str
    module: str
    reads: tuple[int, ...]
    makes: tuple[int, ...]
    replayable: bool
    fusible: bool
    nanoseconds: int
    flops: int = 0  # Only those of matrix products and convolutions count.


class PolicyUsage(NamedTuple):
    kept: frozenset[int]  # These are indices of values.
    replayed: frozenset[int]  # These are indices of operations.
    held: tuple[int, ...]  # These are the bytes in each phase of the call.
    nanoseconds: int
    flops: int


class BlockGraph(NamedTuple):
    operations: tuple[Operation, ...]
    sizes: tuple[int, ...]  # A value's size is 0 if it exists anyway, like a weight or the block's input.
    # Each has the values that one autograd node reads, in backward's order.
    stages: tuple[tuple[int, ...], ...]
    returned: tuple[int, ...]

    def simulate(self, recomputed: set[int]) -> PolicyUsage:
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
        flops = sum(self.operations[index].flops for index in replayed)
        return PolicyUsage(kept, frozenset(replayed), tuple(held), nanoseconds, flops)

    def _replays(self, stage: tuple[int, ...], maker: dict[int, int], done: set[int]) -> list[int]:
        order = []
        for target in stage:
            found = []
            values = [target]
            while values:
                index = maker.get(values.pop())
                if index is not None and index not in done:
                    done.add(index)
                    found.append(index)
                    values += self.operations[index].reads
            order += sorted(found)
        return order
