"""Forecast the peak of a pass from one that was watched, and choose its rungs.

This assumes only that memory does not grow when every dimension of the batch is the same or smaller. An
observation that is at least as large in each is a *basis* for a batch.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from .._policy.policy import Policy
from .._tiling.parts import TILES
from .inputs import Inputs

PLAIN, CHEAP, FLOOR, TILED, OFFLOADED = range(5)
RECOMPUTE_ALL = Policy()
LADDER = (
    None,
    Policy([*Policy.save_gemms().must_save, *Policy.save_attention().must_save]),
    RECOMPUTE_ALL,
    Policy(tiles=TILES),
    Policy(tiles=TILES, offload=True),
)
_MARGIN = 1.02
MOST_GENERATIONS = 3
_NEAR = 1.05  # a basis that is so much larger is not worth another watched step
_PATIENCE = 0.3  # a step is watched once the shares by which batches fell short of its basis add up to this
_FOLLOWER = 3  # times as large as any so far, for which a pass leaves room
_MOST_REMEMBERED = 4096
_MOST_OBSERVATIONS = 64  # of one family

Rungs = tuple[int, ...]
Shapes = tuple[tuple[int, ...], ...]


@functools.lru_cache(1024)
def all_covered(shapes: Shapes, by: Shapes) -> bool:
    """Tell whether each shape is within one of the others, on every side."""
    return all(any(len(a) == len(b) and all(map(int.__le__, a, b)) for b in by) for a in shapes)


class Batch(NamedTuple):
    """Describes a pass before it runs."""

    family: Hashable  # all that cannot be ordered: dtypes, flags and modes
    sizes: tuple[int, ...]  # every dimension of every input, and whether gradients exist
    elements: int

    @classmethod
    def of(cls, inputs: Inputs, modes: Hashable, has_gradients: bool) -> "Batch":
        sizes = *itertools.chain(*inputs.shapes), int(has_gradients)
        return cls((modes, *inputs.flags), sizes, inputs.elements)

    def covers(self, other: "Batch") -> bool:
        return all(map(int.__ge__, self.sizes, other.sizes))


class ObservedCall(NamedTuple):
    """Holds bytes. A peak is above the residents, and without what the calls before it keep."""

    block: int
    inputs: Shapes
    kept: tuple[int, ...]  # on each rung; a bound for those that have not been measured
    peak_before: int  # since the call before
    peak: int  # in its forward or its backward
    transient: int  # the part of its forward's peak that it does not keep
    untiled: int = 0  # by how much more it would peak without its tiles


class Observation(NamedTuple):
    batch: Batch
    rungs: Rungs
    calls: tuple[ObservedCall, ...]
    last_peak: int  # after the last call, as in the loss
    held: int  # until backward, beside what the calls keep
    overhead: int  # what the gauge showed after the forward, beside tensors
    generation: int  # how many observations of nearly this batch went before it
    reserve: int = 0  # for passes that follow before its backward, in place of `last_peak`
    lowest: int = FLOOR  # the lowest rung that such a batch may take

    def followed_by(self, later: list["Observation"]) -> "Observation":
        """Leave room for larger passes than these, since nothing can be given back once they run."""
        held = peak = 0
        for other in later:
            floor = [max(FLOOR, rung) for rung in other.rungs]
            peaks = _peaks(other, other.last_peak, floor)
            held += _FOLLOWER * (other.held + other.kept(floor))
            # The earlier peaks also hold the gradients, which do not grow with the batch.
            peak = max(peak, max(peaks) + (_FOLLOWER - 1) * max(peaks[-2:]))
        return self._replace(reserve=self.held + held + peak if later else _FOLLOWER * self.last_peak)

    @property
    def first_inputs(self) -> Shapes:
        return self.calls[0].inputs if self.calls else ()

    def is_near(self, batch: Batch) -> bool:
        return self.batch.elements <= _NEAR * batch.elements and self.batch.sizes[-1] == batch.sizes[-1]

    def peak_of_call(self, index: int, rung: int) -> int:
        call, observed = self.calls[index], self.rungs[index]
        if observed >= FLOOR and rung >= FLOOR:
            return call.peak + (call.untiled if rung < TILED else 0)
        if rung > observed:
            return call.peak + call.transient
        return call.peak + call.untiled + max(0, call.kept[rung] - call.kept[observed])

    def kept(self, rungs: Rungs | list[int]) -> int:
        return sum(call.kept[rung] for call, rung in zip(self.calls, rungs, strict=True))


class Choice(NamedTuple):
    rungs: Rungs
    peak: int  # above the residents
    held: int  # until backward
    basis: Observation


class Experience:
    """Holds the observations of a run, and remembers the choices that it has made from them."""

    def __init__(self) -> None:
        self._families: dict[Hashable, list[Observation]] = {}
        self._bases: dict[tuple[Batch, Shapes], Observation | None] = {}
        self._choices: dict[tuple[int, int], Choice] = {}
        self._shortfalls: defaultdict[Batch, float] = defaultdict(float)
        self._checked: set[tuple[Batch, int]] = set()

    def add(self, new: Observation) -> None:
        family = self._families.setdefault(new.batch.family, [])
        same = new.batch, new.first_inputs
        others = [old for old in family if (old.batch, old.first_inputs) != same]
        family[:] = [new, *others][:_MOST_OBSERVATIONS]
        self._forget_the_choices()

    def forget(self) -> None:
        self._families.clear()
        self._forget_the_choices()

    def choose(self, batch: Batch, first_inputs: Shapes, room: int) -> Choice | None:
        """Return the rungs that recompute least within `room`, or None for a batch unlike any seen."""
        if len(self._bases) + len(self._choices) + len(self._checked) > _MOST_REMEMBERED:
            self._forget_the_choices()
            self._checked.clear()
        try:
            basis = self._bases[batch, first_inputs]
        except KeyError:
            basis = self._bases[batch, first_inputs] = self._basis(batch, first_inputs)
        if basis is None:
            return None
        if (key := (id(basis), room)) not in self._choices:
            self._choices[key] = self._choice(basis, room)
        return self._choices[key]

    def would_learn(self, batch: Batch, choice: Choice, room: int) -> bool:
        """Tell whether to watch a step, to check its forecast or to recompute less in later ones."""
        basis, is_plain = choice.basis, not any(choice.rungs)
        if is_plain and choice.peak < 0.9 * room:
            return False
        if choice.peak > room and (batch, room) not in self._checked:
            self._checked.add((batch, room))
            return True
        if basis.is_near(batch):
            return basis.rungs != choice.rungs and basis.generation < MOST_GENERATIONS
        if is_plain:
            return False
        has_fewer_gradients = batch.sizes[-1] < basis.batch.sizes[-1]
        self._shortfalls[basis.batch] += (
            1 if has_fewer_gradients else 1 - batch.elements / basis.batch.elements
        )
        return self._shortfalls[basis.batch] >= _PATIENCE and self._shortfalls.pop(basis.batch) > 0

    def _forget_the_choices(self) -> None:
        self._bases.clear()
        self._choices.clear()

    def _basis(self, batch: Batch, first_inputs: Shapes) -> Observation | None:
        family = self._families.get(batch.family, [])
        bases = [o for o in family if o.batch.covers(batch) and all_covered(first_inputs, o.first_inputs)]
        return min(
            bases,
            key=lambda o: (o.batch.elements, o.batch.sizes[-1], sum(map(math.prod, o.first_inputs))),
            default=None,
        )

    def _choice(self, basis: Observation, room: int) -> Choice:
        reserved = max(basis.last_peak, *(other.reserve for other in self._families[basis.batch.family]))
        rungs = [FLOOR] * len(basis.calls)
        is_tiled = max(basis.rungs, default=FLOOR) >= TILED
        if basis.lowest > FLOOR and max(_peaks(basis, basis.last_peak, rungs)) > room / _MARGIN:
            # What tiles save is known only once they have run.
            rungs = [basis.lowest] * len(rungs)
            if is_tiled and basis.lowest == OFFLOADED:
                _climb(basis, reserved, rungs, TILED, room / _MARGIN)
        for rung in () if is_tiled else (CHEAP, PLAIN):  # which a tiled pass tells too little of
            if max(rungs, default=PLAIN) == rung + 1:
                _climb(basis, reserved, rungs, rung, room / _MARGIN)
        peak = max(_peaks(basis, basis.last_peak, rungs))
        return Choice(tuple(rungs), peak, basis.held + basis.kept(rungs), basis)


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
