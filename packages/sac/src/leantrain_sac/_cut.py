"""Find the cheapest choice of operations to recompute, as a minimum cut.

An *operation* reads and makes *values*. Recomputing an operation has a cost, and so has saving a value.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_SOURCE = 0
_SINK = 1


class CutOperation(NamedTuple):
    reads: Sequence[int]
    makes: Sequence[int]
    cost: int | None  # This is the cost of recomputing it. None forbids that.
    forced: bool = False


def cheapest_recomputation(
    operations: Sequence[CutOperation], save_costs: Sequence[int | None], needed: Iterable[int]
) -> set[int]:
    """Choose the operations to recompute, such that they and the values to save cost least.

    A value is saved if backward or a recomputed operation needs it, and its own operation is not recomputed.
    A save cost of None forbids that. Of equally cheap answers, the one that recomputes least is returned.
    """
    # The sink's side of the cut holds the recomputed operations and the values that backward has.
    first_value = 2 + len(operations)
    network = _Network(first_value + len(save_costs))
    for node, operation in enumerate(operations, 2):
        network.connect(_SOURCE, node, operation.cost)
        if operation.forced:
            network.connect(node, _SINK, None)
        for value in operation.reads:
            network.connect(first_value + value, node, None)
        for value in operation.makes:
            network.connect(node, first_value + value, save_costs[value])
    for value in needed:
        network.connect(first_value + value, _SINK, None)
    network.saturate()
    reaches_sink = network.distances_to_sink()
    return {index for index in range(len(operations)) if reaches_sink[2 + index] is not None}


class _Network:
    """Finds a maximum flow by Dinic's algorithm, on whole numbers.

    The planner makes hundreds of small cuts in the time of one training step, which a general graph library
    does not.
    """

    def __init__(self, nodes: int) -> None:
        self.edges: list[list[int]] = [[] for _ in range(nodes)]
        self.head: list[int] = []
        self.room: list[float] = []  # The reverse of an edge has the index `edge ^ 1`.

    def connect(self, tail: int, head: int, capacity: int | None) -> None:
        for start, end, room in ((tail, head, math.inf if capacity is None else capacity), (head, tail, 0)):
            self.edges[start].append(len(self.head))
            self.head.append(end)
            self.room.append(room)

    def distances_to_sink(self) -> list[int | None]:
        distances: list[int | None] = [None] * len(self.edges)
        distances[_SINK] = 0
        queue = deque([(_SINK, 0)])
        while queue:
            node, distance = queue.popleft()
            for edge in self.edges[node]:
                if self.room[edge ^ 1] and distances[self.head[edge]] is None:
                    distances[self.head[edge]] = distance + 1
                    queue.append((self.head[edge], distance + 1))
        return distances

    def saturate(self) -> None:
        while (distances := self.distances_to_sink())[_SOURCE] is not None:
            self._fill_shortest_paths(distances)

    def _fill_shortest_paths(self, distances: list[int | None]) -> None:
        edges = self.edges
        head = self.head
        room = self.room
        untried = [list(node_edges) for node_edges in edges]
        path: list[int] = []
        while path or untried[_SOURCE]:
            node = head[path[-1]] if path else _SOURCE
            if node == _SINK:
                flow = min(room[edge] for edge in path)
                if flow == math.inf:
                    raise ValueError("Something that must be recomputed can be neither recomputed nor saved.")
                for edge in path:
                    room[edge] -= flow
                    room[edge ^ 1] += flow
                path.clear()
            elif not untried[node]:
                untried[head[path.pop() ^ 1]].pop()
            elif room[edge := untried[node][-1]] and distances[head[edge]] == (distances[node] or 0) - 1:
                path.append(edge)
            else:
                untried[node].pop()
