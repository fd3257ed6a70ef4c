"""Forecast the peak of a pass from one that was watched, and choose its rungs.

This assumes only that memory does not grow when every dimension of the batch is the same or smaller. An
observation that is at least as large in each is a *basis* for a batch.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

from .._policy.policy import Policy

PLAIN, CHEAP, FLOOR = range(3)
RECOMPUTE_ALL = Policy()
LADDER = (None, Policy([*Policy.save_gemms().must_save, *Policy.save_attention().must_save]), RECOMPUTE_ALL)
_MARGIN = 1.02
_NEAR = 1.05  # a basis that is so much larger is not worth another watched step
_MOST_OBSERVATIONS = 64  # of one family

Rungs = tuple[int, ...]


class Batch(NamedTuple):
    """Describes a pass before it runs."""

    family: Hashable  # all that cannot be ordered: dtypes, flags and modes
    sizes: tuple[int, ...]  # every dimension of every input, and whether gradients exist
    elements: int

    def covers(self, other: "Batch") -> bool:
        return all(map(int.__ge__, self.sizes, other.sizes))


class ObservedCall(NamedTuple):
    """Holds bytes. A peak is above the residents, and without what the calls before it keep."""

    block: int
    input_bytes: int
    kept: tuple[int, ...]  # on each rung; a bound for those that have not been measured
    peak_before: int  # since the call before
    peak: int  # in its forward or its backward
    transient: int  # the part of its forward's peak that it does not keep


class Observation(NamedTuple):
    batch: Batch
    rungs: Rungs
    calls: tuple[ObservedCall, ...]
    last_peak: int  # after the last call, as in the loss
    held: int  # until backward, beside what the calls keep
    is_followed: bool  # by another pass, before its backward
    generation: int  # how many observations of nearly this batch went before it

    def is_near(self, batch: Batch) -> bool:
        return self.batch.elements <= _NEAR * batch.elements and self.batch.sizes[-1] == batch.sizes[-1]

    def peak_of_call(self, index: int, rung: int) -> int:
        call, observed = self.calls[index], self.rungs[index]
        if rung > observed:
            return call.peak + call.transient
        return call.peak + max(0, call.kept[rung] - call.kept[observed])

    def kept(self, rungs: Rungs | list[int]) -> int:
        return sum(call.kept[rung] for call, rung in zip(self.calls, rungs, strict=True))


class Choice(NamedTuple):
    rungs: Rungs
    peak: int  # above the residents
    basis: Observation


class Experience:
    """Holds the observations of a run."""

    def __init__(self) -> None:
        self._families: dict[Hashable, list[Observation]] = {}

    def add(self, new: Observation) -> None:
        family = self._families.setdefault(new.batch.family, [])
        same = new.batch, new.calls[0].input_bytes
        others = [old for old in family if (old.batch, old.calls[0].input_bytes) != same]
        family[:] = [new, *others][:_MOST_OBSERVATIONS]

    def forget(self) -> None:
        self._families.clear()

    def choose(self, batch: Batch, first_input_bytes: int, room: int) -> Choice | None:
        """Return the rungs that recompute least within `room`, or None for a batch unlike any seen."""
        family = self._families.get(batch.family, [])
        bases = [o for o in family if o.batch.covers(batch) and o.calls[0].input_bytes >= first_input_bytes]
        if not bases:
            return None
        basis = min(bases, key=lambda o: (o.batch.elements, o.batch.sizes[-1], o.calls[0].input_bytes))
        # A pass that follows may be larger than any so far, and nothing can be given back to it.
        last_peak = max([basis.last_peak, *(2 * o.last_peak for o in family if o.is_followed)])
        rungs = [FLOOR] * len(basis.calls)
        for rung in (CHEAP, PLAIN):
            if max(rungs) == rung + 1:
                _climb(basis, last_peak, rungs, rung, room / _MARGIN)
        return Choice(tuple(rungs), math.ceil(_MARGIN * max(_peaks(basis, last_peak, rungs))), basis)


def _peaks(basis: Observation, last_peak: int, rungs: list[int]) -> list[int]:
    """Return the peak around each call, and after the last."""
    peaks, kept = [], 0
    for index, (call, rung) in enumerate(zip(basis.calls, rungs, strict=True)):
        peaks.append(kept + max(call.peak_before, basis.peak_of_call(index, rung)))
        kept += call.kept[rung]
    return [*peaks, kept + last_peak]


def _climb(basis: Observation, last_peak: int, rungs: list[int], rung: int, room: float) -> None:
    """Move calls to `rung` while they fit, the last ones first, since backward frees those first."""
    peaks, kept = _peaks(basis, last_peak, rungs), basis.kept(rungs)
    later = peaks[-1]
    for index in reversed(range(len(rungs))):
        call = basis.calls[index]
        kept -= call.kept[rungs[index]]
        growth, own = call.kept[rung] - call.kept[rungs[index]], kept + basis.peak_of_call(index, rung)
        if max(later + growth, own) <= room:
            rungs[index], later = rung, max(later + growth, own, kept + call.peak_before)
        else:
            later = max(later, peaks[index])
