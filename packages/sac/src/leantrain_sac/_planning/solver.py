"""Choose one *move* for each block: the least time under a peak, by dynamic programming.

Blocks stand in the order of their calls. What a block keeps weighs on all later ones.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

# Beyond this many undominated partial plans, neighbours are merged. The answer then still fits.
_MOST_STATES = 30_000


class Move(NamedTuple):
    """Describes an option for `span` consecutive blocks."""

    span: int
    need: int  # the peak while these are the last blocks alive, less what earlier blocks keep
    kept: int
    time: int


Moves = Sequence[Sequence[Move]]  # those that start at each block


def least_peaks(moves: Moves) -> list[float]:
    """Return, for each block, the least peak of the blocks from there on."""
    least = [0.0] * len(moves) + [float("-inf")]
    for start in reversed(range(len(moves))):
        peaks = (max(move.need, move.kept + least[start + move.span]) for move in moves[start])
        least[start] = min(peaks, default=float("inf"))
    return least


def fastest(moves: Moves, budget: int) -> list[tuple[int, int]] | None:
    """Return the fastest moves within the budget, or None if nothing fits.

    Each is given as its first block and its index there.
    """
    least = least_peaks(moves)
    if least[0] > budget:
        return None
    # For each boundary, rows of bytes kept, time, and the block, move and row that led there.
    arrivals: list[list[torch.Tensor]] = [[] for _ in range(len(moves) + 1)]
    arrivals[0].append(torch.zeros(1, 5, dtype=torch.int64, device="cpu"))
    fronts = []
    for start, options in enumerate(moves):
        front = _undominated(arrivals[start])
        fronts.append(front)
        arrivals[start] = []
        rows = torch.arange(len(front), device="cpu")
        for index, move in enumerate(options):
            room = budget - max(move.need, move.kept + least[start + move.span])
            if len(front) and room >= (kept := front[:, 0])[0].item():
                count = int((kept <= int(room)).sum())
                onward = front[:count] * front.new_tensor([1, 1, 0, 0, 0])
                onward += front.new_tensor([move.kept, move.time, start, index, 0])
                onward[:, 4] = rows[:count]
                arrivals[start + move.span].append(onward)
    chosen: list[tuple[int, int]] = []
    state = _undominated(arrivals[-1])[-1]
    while not chosen or chosen[-1][0] > 0:
        start, index, row = state[2:].tolist()
        chosen.append((start, index))
        state = fronts[start][row]
    return chosen[::-1]


def _undominated(arrivals: list[torch.Tensor]) -> torch.Tensor:
    """Return the states that no other beats in both bytes and time, by rising bytes."""
    if not arrivals:
        return torch.zeros(0, 5, dtype=torch.int64, device="cpu")
    states = torch.cat(arrivals)
    order = states[:, 0].argsort(stable=True)
    time = states[:, 1][order]
    faster = torch.cat([time.new_ones(1, dtype=torch.bool), time[1:] < time.cummin(0).values[:-1]])
    states = states[order[faster]]
    last_of_its_size = torch.cat([states[:-1, 0] != states[1:, 0], faster[:1]])
    return states[last_of_its_size][:: 1 + len(states) // _MOST_STATES]
