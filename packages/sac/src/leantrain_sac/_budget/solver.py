"""Choose one alternative for each block, for the least time under a peak, by dynamic programming.

Blocks stand in the order of their calls. What a block keeps adds to the peaks of all later ones.
"""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

# Beyond this many partial solutions, neighbours are merged. The answer still fits, and is nearly as fast.
_MOST_STATES = 300


class Alternative(NamedTuple):
    """Describes one way to run `span` consecutive blocks."""

    span: int
    peak: int  # This leaves out what earlier blocks keep.
    kept: int
    time: int


Alternatives = Sequence[Sequence[Alternative]]  # These are listed under the block at which they start.
# A partial solution is its bytes kept, its time, the solution that it extends, and its last block and index.
_State = tuple[int, int, "_State | None", int, int]


def least_peaks(alternatives: Alternatives) -> list[float]:
    """Return, for each block, the least peak that the blocks from there on can have."""
    least = [0.0] * len(alternatives) + [-math.inf]
    for start in reversed(range(len(alternatives))):
        peaks = (max(each.peak, each.kept + least[start + each.span]) for each in alternatives[start])
        least[start] = min(peaks, default=math.inf)
    return least


def fastest(alternatives: Alternatives, budget: float) -> list[tuple[int, int]] | None:
    """Return the fastest alternatives that fit, each as its first block and its index there, or else None."""
    least = least_peaks(alternatives)
    if least[0] > budget or least[0] == math.inf:
        return None
    arrivals: list[list[_State]] = [[(0, 0, None, 0, 0)], *([] for _ in alternatives)]
    for start, offered in enumerate(alternatives):
        states = _undominated(arrivals[start])
        arrivals[start] = []
        for index, (span, peak, kept, time) in enumerate(offered):
            # A state that could not be completed within the budget is never made.
            room = budget - max(peak, kept + least[start + span])
            arrivals[start + span] += [
                (s[0] + kept, s[1] + time, s, start, index) for s in states if s[0] <= room
            ]
    chosen = []
    state = _undominated(arrivals[-1])[-1]
    while state[2] is not None:
        chosen.append((state[3], state[4]))
        state = state[2]
    return chosen[::-1]


def _undominated(states: list[_State]) -> list[_State]:
    """Return the states that no other beats in both bytes and time, by rising bytes."""
    best: list[_State] = []
    time = math.inf
    for state in sorted(states, key=itemgetter(0)):
        if state[1] < time:
            time = state[1]
            if best and best[-1][0] == state[0]:
                best.pop()
            best.append(state)
    if len(best) <= _MOST_STATES:
        return best
    # The leanest state of each range stays, so whatever could be completed still can. So does the fastest.
    width = (best[-1][0] - best[0][0]) / _MOST_STATES
    leanest = {int((state[0] - best[0][0]) / width): state for state in reversed(best[:-1])}
    return [*reversed(leanest.values()), best[-1]]
