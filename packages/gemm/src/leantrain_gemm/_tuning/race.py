"""Choose among kernels from noisy timings.

All comparisons are between samples of one round, which a drifting machine affects alike. The leader of the
race then has to beat the default on fresh samples, so the luck that made it the leader does not count.
"""

import math
import statistics
from collections.abc import Callable, Mapping
from random import Random
from typing import NamedTuple

from .._gemm import DEFAULT

# Evidence is the likelihood ratio of "wins this share of rounds" to "wins half". For a kernel that is no
# better, the chance that it ever reaches x is at most 1/x, whatever the noise (Ville's inequality).
_WINNING_SHARE = 0.85
_TO_REPLACE = 200
_TO_PRUNE = 8
_RACING_SHARE = 1 / 3  # The race may take this share of the limits.

Sampler = Callable[[], float]  # A sampler runs a kernel, and returns its seconds.


class Limits(NamedTuple):
    """Bounds the timing of each kernel. 0 is no limit; if both are 0, there is one sample."""

    seconds: float
    samples: int

    def allow(self, times: list[float], share: float = 1) -> bool:
        """Tell whether one more sample like these stays within `share` of the limits."""
        if not times:
            return True
        return (
            any(self)
            and sum(times) + statistics.median(times) <= share * (self.seconds or math.inf)
            and len(times) + 1 <= share * (self.samples or math.inf)
        )


class Outcome(NamedTuple):
    choice: str
    seconds: dict[str, float]


def race(samplers: Mapping[str, Sampler], limits: Limits, min_gain: float) -> Outcome:
    """Time the kernels, and choose the default unless another beats it by `min_gain`.

    A sampler gives infinity to withdraw.
    """
    times: dict[str, list[float]] = {name: [] for name in samplers}
    shuffler = Random()

    def run_round(names: list[str]) -> None:
        for name in shuffler.sample(names, len(names)):
            times[name].append(max(samplers[name](), 1e-9))

    def ratios(name: str, other: str) -> list[float]:
        return [mine / theirs for mine, theirs in zip(times[name], times[other], strict=False)]

    def relative(name: str) -> float:
        return statistics.median(ratios(name, DEFAULT))

    alive = [name for name in samplers if name != DEFAULT]
    while not times[DEFAULT] or (len(alive) > 1 and limits.allow(times[DEFAULT], _RACING_SHARE)):
        run_round([DEFAULT, *alive])
        leader = min([DEFAULT, *alive], key=relative)
        alive = [
            name
            for name in alive
            if math.isfinite(times[name][-1])
            and (name == leader or limits.allow(times[name], _RACING_SHARE))
            # The candidate still has a chance.
            and min(ratios(name, leader)) < 1 + 2 / len(times[name]) ** 1.5
            and _evidence([ratio > 1 for ratio in ratios(name, leader)]) < _TO_PRUNE
            and _evidence([ratio * (1 + min_gain) > 1 for ratio in ratios(name, DEFAULT)]) < _TO_PRUNE
        ]

    finalist = min(alive, key=relative, default=DEFAULT)
    wins = list[bool]()
    while finalist != DEFAULT and limits.allow(times[DEFAULT]) and limits.allow(times[finalist]):
        run_round([DEFAULT, finalist])
        wins.append(times[finalist][-1] * (1 + min_gain) < times[DEFAULT][-1])
        if not 1 / _TO_REPLACE < _evidence(wins) < _TO_REPLACE or math.isinf(times[finalist][-1]):
            break
    base = statistics.median(times[DEFAULT])
    seconds = {name: base * relative(name) if math.isfinite(times[name][-1]) else math.inf for name in times}
    return Outcome(finalist if _evidence(wins) >= _TO_REPLACE else DEFAULT, seconds)


def _evidence(wins: list[bool]) -> float:
    return math.prod(2 * (_WINNING_SHARE if won else 1 - _WINNING_SHARE) for won in wins)
