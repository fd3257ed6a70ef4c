"""Keep the profiles of a run, and decide from the nearest one how a batch is to run.

Only two things are assumed of a batch that has no profile of its own. Its memory does not grow while every
side of it is the same or shorter, and grows at most with the square of the sides that are longer.
"""

import enum
import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from .._budget.cost_model import CostModel
from .._budget.estimate import ModelFacts
from .._budget.options import OPTIONS, precautions
from .._budget.profile import LOSS, RECOMPUTE_ALL, Profile, Setting, Settings, Shapes, keeps_results
from .._policy import Policy
from .batch import growth

_MARGIN = 1.02
_LINEAR_MARGIN = 1.05
_SCALE_STEP = 1.05  # Scales are rounded up to powers of this, so that few need solving for.
_NEAR = 1.05  # A profile of a batch that is so much larger is as good as the batch's own.
_MOST_REPEATS = 3  # Nearly the same batch is profiled so often, while its settings are new.
# A step is profiled once the shares by which batches fell short of their profile add up to this.
_PATIENCE = 0.3
# DPO runs the model twice before one backward pass. The first run leaves memory free for the second, which
# may be this many times as large as any so far.
_FOLLOWER = 3
_MOST_PROFILES = 64  # This many are kept of each family.
_MOST_DECISIONS = 4096


class Request(NamedTuple):
    """Describes a forward pass before it runs."""

    family: Hashable  # This is all that cannot be ordered by size: dtypes, flags and modes.
    shapes: Shapes
    gradients: int  # So many bytes of them exist already.
    block_inputs: Shapes | None = None  # These are known once the first block is called.


class Fallback(enum.Enum):
    """Says how a batch runs if no profile proves that any settings fit."""

    ESTIMATE = enum.auto()
    LEANEST = enum.auto()


@dataclass(eq=False)
class Entry:
    request: Request
    model: CostModel
    repeats: int = 0
    reserve: int = 0  # The forward passes that follow this one in its step may need so much.
    heap_overhead: int = 0  # A CPU's heap has grown by this much beside the tensors.
    size: int = field(init=False)

    def __post_init__(self) -> None:
        self.size = _size_of(self.request)

    def growth_to(self, request: Request) -> float:
        outside = growth(request.shapes, self.request.shapes)
        if request.block_inputs is None or self.request.block_inputs is None:
            return outside
        return max(outside, growth(request.block_inputs, self.request.block_inputs))

    def shortfall_of(self, request: Request) -> float:
        """Return the share by which a batch is smaller than this one."""
        own = self.request if request.block_inputs else self.request._replace(block_inputs=None)
        return 1 - _size_of(request) / max(1, _size_of(own))


class Decision(NamedTuple):
    """Holds settings for the calls of a profile, or else a fallback. Bytes count as in a profile."""

    settings: Settings | Fallback
    entry: Entry | None = None
    peak: int = 0  # This is a bound, or with a fallback a guess.
    held: int = 0  # This much waits for backward at the end of the forward pass.
    growth: float = 1
    likely_peaks: tuple[int, int] | None = None  # These correct an estimate, in the blocks and in the loss.

    def is_plain(self) -> bool:
        return isinstance(self.settings, tuple) and not any(
            isinstance(each, Policy) for each in self.settings
        )


class ProfileCache:
    def __init__(self) -> None:
        # Blocks that run collectives must recompute the same on all ranks, whatever their batches.
        self.must_match_ranks = False
        # Profiles and predictions differ by the allocator's padding, which depends on what it has cached.
        self.padding = 0.0
        self._families: dict[Hashable, list[Entry]] = {}
        self._nearest: dict[Request, tuple[Entry, float] | None] = {}
        self._decisions: dict[tuple[Entry, float, int, int], Decision] = {}
        self._shortfalls: defaultdict[Entry, float] = defaultdict(float)
        self._checked: set[tuple[Request, int]] = set()

    def add(self, request: Request, profile: Profile, facts: ModelFacts, earlier: Entry | None) -> Entry:
        """Store a profile. `earlier` is the one from which its settings were chosen."""
        family = self._families.setdefault(request.family, [])
        entry = next((each for each in family if each.request == request), None)
        if entry is not None and entry.model.matches(profile):
            entry.model.learn(profile)
        else:
            entry = Entry(request, CostModel(profile, facts))
            family[:] = [entry, *(each for each in family if each.request != request)][:_MOST_PROFILES]
        if earlier is not None and earlier.growth_to(request) == 1 and _is_near(earlier, request):
            entry.repeats = earlier.repeats + 1
        self._nearest.clear()
        self._decisions.clear()
        return entry

    def forget(self) -> None:
        for table in (self._families, self._nearest, self._decisions, self._shortfalls, self._checked):
            table.clear()

    def forget_the_checks(self) -> None:
        self._checked.clear()

    def decide(self, request: Request, room: int) -> Decision:
        if len(self._nearest) + len(self._decisions) + len(self._checked) > _MOST_DECISIONS:
            for table in (self._nearest, self._decisions, self._checked):
                table.clear()
        if request not in self._nearest:
            self._nearest[request] = self._find_the_nearest(request)
        if (found := self._nearest[request]) is None:
            return Decision(Fallback.ESTIMATE)
        entry, grown = found
        # A profile that began without gradients does not show that they are there all through the step.
        gradients = max(0, request.gradients - entry.request.gradients)
        key = entry, grown, gradients, room
        if key not in self._decisions:
            self._decisions[key] = self._decide(*key)
        return self._decisions[key]

    def would_learn(self, request: Request, decision: Decision, room: int) -> bool:
        """Tell whether to profile a step, to check its prediction or to recompute less in later ones."""
        entry = decision.entry
        if entry is None:
            return True
        if decision.is_plain() and decision.peak < (0.9 if decision.growth == 1 else 0.5) * room:
            return False
        if decision.growth > 1 or decision.settings is Fallback.ESTIMATE:
            return True
        if _is_near(entry, request):
            if decision.peak > room and (request, room) not in self._checked:
                self._checked.add((request, room))
                return True
            settings = decision.settings
            is_new = isinstance(settings, tuple) and not entry.model.has_measured(settings)
            return is_new and entry.repeats < _MOST_REPEATS
        if decision.is_plain():
            return False
        differs = request.gradients != entry.request.gradients or decision.settings is Fallback.LEANEST
        self._shortfalls[entry] += 1 if differs else entry.shortfall_of(request)
        return self._shortfalls[entry] >= _PATIENCE and self._shortfalls.pop(entry) > 0

    def _find_the_nearest(self, request: Request) -> tuple[Entry, float] | None:
        def distance(entry: Entry) -> tuple[float, bool, int]:
            return entry.growth_to(request), entry.request.gradients != request.gradients, entry.size

        entry = min(self._families.get(request.family, ()), key=distance, default=None)
        if entry is None or (grown := entry.growth_to(request)) == math.inf:
            return None
        return entry, _SCALE_STEP ** math.ceil(math.log(grown, _SCALE_STEP))

    def _decide(self, entry: Entry, grown: float, gradients: int, room: int) -> Decision:
        model = entry.model
        scale = grown**2
        limit = room / (_MARGIN + self.padding) - gradients
        reserve = max(each.reserve for each in self._families[entry.request.family])
        allows = _recomputes_alike if self.must_match_ranks else None

        def decided(settings: Settings) -> Decision:
            return Decision(
                settings,
                entry,
                (model.peak(settings, scale) or 0) + gradients,
                model.held(settings, scale),
                grown,
            )

        if (settings := model.solve(limit, scale=scale, reserve=reserve, allows=allows)) is not None:
            return decided(settings)
        # Neither a margin nor a pass that may never come is worth a last resort.
        chunk_bytes = model.profile.settings[-1]
        everything = model.uniformly(RECOMPUTE_ALL, chunk_bytes if isinstance(chunk_bytes, int) else None)
        if (peaks := model.peaks(everything, grown * (_LINEAR_MARGIN if grown > 1 else 1))) is None:
            return Decision(Fallback.ESTIMATE, entry, growth=grown)
        *in_the_blocks, in_the_loss = (max(each) + gradients for each in peaks)
        if grown > 1:
            likely = max(in_the_blocks, default=0), in_the_loss
            return decided(everything)._replace(
                settings=Fallback.ESTIMATE, likely_peaks=None if chunk_bytes else likely
            )
        if max((*in_the_blocks, in_the_loss)) <= room:
            return decided(everything)
        if _has_had_its_trials(model):
            # What these blocks keep, the later passes of their step would have to save at a higher price.
            allows = allows or (_keeps_nothing if reserve else None)
            settings = model.solve(limit, last_resorts=True, allows=allows)
        return decided(settings) if settings else decided(everything)._replace(settings=Fallback.LEANEST)


def reserve_for(followers: list[CostModel]) -> int:
    """Return the room that a forward pass must leave for the later ones of its step."""
    held = 0
    peak = 0
    for model in followers:
        settings = model.uniformly(RECOMPUTE_ALL)
        settings = settings if model.costs(settings) else model.profile.settings
        held += model.held(settings, _FOLLOWER)
        # A follower's first calls also span the backward of the passes before it, which does not grow with
        # it.
        peaks = [max(each) for each in model.peaks(settings) or ()]
        peak = max(peak, max(peaks) + (_FOLLOWER - 1) * max(peaks[-2:]))
    return held + peak


def without_its_followers(profile: Profile) -> tuple[Profile, int]:
    """Take other forward passes out of a profile's loss. Also return room for them, for want of better."""
    loss = profile.calls[-1]
    alone = loss.cost._replace(
        forward_peak=profile.beside_the_blocks, backward_peak=profile.beside_the_blocks
    )
    return profile._replace(
        calls=(*profile.calls[:-1], loss._replace(cost=alone))
    ), _FOLLOWER * loss.cost.forward_peak


def _has_had_its_trials(model: CostModel) -> bool:
    options = [option for option in OPTIONS if option.needs_a_trial]
    *blocks, loss = precautions(model.estimate(), 0, options)
    tried = model.uniformly(
        blocks[0] if blocks and isinstance(blocks[0], Policy) else None,
        loss if isinstance(loss, int) else None,
    )
    return model.costs(tried) is not None


def _keeps_nothing(block: int, setting: Setting) -> bool:
    return block == LOSS or not keeps_results(setting)


def _recomputes_alike(block: int, setting: Setting) -> bool:
    is_in_a_run = isinstance(setting, Policy) and setting.recompute_output
    return _keeps_nothing(block, setting) and not is_in_a_run


def _is_near(entry: Entry, request: Request) -> bool:
    return entry.shortfall_of(request) <= 1 - 1 / _NEAR and request.gradients == entry.request.gradients


def _size_of(request: Request) -> int:
    return sum(map(math.prod, request.block_inputs[:1] if request.block_inputs else request.shapes))
