"""Gather forward passes into steps, profile some of those, and hold what they took against the budget."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from .._blocks.block import warn
from .._budget.cost_model import CostModel
from .._budget.options import precautions
from .._budget.profile import RECOMPUTE_ALL, Profile, keeps_results
from .._budget.recorder import StepRecorder
from .._eager.spares import SpareResults
from .._memory.peak import Interval
from .._memory.tracker import MemoryTracker
from .accounting import Accounting
from .drift import DriftCheck
from .forward_pass import ForwardPass
from .grouping import RowGrouper
from .profile_cache import reserve_for, without_its_followers


class Steps:
    """Holds the step that is under way on one device."""

    def __init__(self, accounting: Accounting, groups: RowGrouper) -> None:
        self.accounting = accounting
        self._groups = groups
        self.drift = DriftCheck(accounting)
        self.passes: list[ForwardPass] = []
        self.in_forward = False
        self.has_profiled = False
        self._tracker: MemoryTracker | None = None
        self._is_whole = False  # The tracker has seen all of this step's memory.
        # These calls keep results that they could recompute. Each has the interval from which it waits.
        self._spares: deque[tuple[SpareResults, ForwardPass, int, int]] = deque()
        self._spare_level = math.inf

    def profile(self, current: ForwardPass, *, is_wanted: bool, already_allocated: int = 0) -> None:
        """Give a pass a recorder, if that is wanted or its step has a tracker anyway."""
        accounting = self.accounting
        if is_wanted and current.device not in MemoryTracker.running:
            is_exact = accounting.memory.gauge.is_exact
            self._is_whole = is_exact or (current.is_alone and not already_allocated)
            tracker = self._start_tracking(current.level + already_allocated)
            if current.is_alone and not current.is_planned():
                tracker.call_above(accounting.budget.ceiling(), accounting.stopper(current))
        if self._tracker is not None and current.recorder is None:
            current.recorder = StepRecorder(
                self._tracker, current.device, current.request.gradients, already_allocated
            )

    def may_keep_spares(self, current: ForwardPass, room: int, loss: int) -> bool:
        """Let a pass keep its results for as long as the next operator is sure to find memory.

        Hardly any operator takes half of the room at once, unless it makes the logits.
        """
        if current.recorder is None:
            return False
        gradients = self.accounting.memory.gradients
        if self._spare_level == math.inf:
            self._spare_level = current.level + min((room - gradients) / 2, room - loss)
        return self._spare_level > current.level

    def add_spares(self, spares: SpareResults, current: ForwardPass, waits_since: int) -> None:
        if self._tracker is not None:
            self._spares.append((spares, current, len(current.settings) - 1, waits_since))
            self._drop_spares()

    def _drop_spares(self) -> None:
        """Drop the oldest results while memory is short. Backward then recomputes them."""
        if (tracker := self._tracker) is None:
            return
        while self._spares and (level := tracker.level()) > self._spare_level:
            spares, current, index, waits_since = self._spares.popleft()
            if current.recorder is not None and spares.drop():
                tracker.discount(level - tracker.level(), waits_since)
                current.settings[index] = RECOMPUTE_ALL
                current.recorder.change_setting(index, RECOMPUTE_ALL)
        if self._spares:
            tracker.call_above(self._spare_level, self._drop_spares)

    @contextmanager
    def tracking(self) -> Iterator[MemoryTracker]:
        """Track something that is no step and has no backward."""
        try:
            yield self._start_tracking(self.accounting.memory.level())
        finally:
            self.stop_tracking()

    def _start_tracking(self, level: int) -> MemoryTracker:
        self._tracker = self.accounting.memory.new_tracker(level)
        self._tracker.start(self._after_backward)
        return self._tracker

    def stop_tracking(self, *, by_force: bool = False) -> None:
        if self._tracker is not None and (by_force or self._tracker.can_stop()):
            self._tracker.stop()
            self._tracker = None
            self._spares.clear()
            self._spare_level = math.inf
            self.accounting.memory.has_survivors = True
            self.drift.after_tracking()

    def abandon(self, current: ForwardPass | None) -> None:
        """End a forward pass that has raised, wherever it was. Earlier passes may still get a backward."""
        self.in_forward = False
        if current is not None:
            current.fail()
            current.has_ended = True
        if not any(map(ForwardPass.waits, self.passes)):
            self.passes = []
            self.stop_tracking(by_force=True)

    def _after_backward(self, succeeded: bool) -> None:
        if self._tracker is None or not self._tracker.is_ended_by_this_backward():
            return
        if not self._tracker.is_on_its_thread():
            warn("Forward and backward ran on different threads, where limit_memory cannot measure a step.")
            succeeded = False
        if not succeeded:
            self.stop_tracking()  # Such a step has shown only a part of its memory.
        self.settle()

    def after_a_graph_is_freed(self, _: object) -> None:
        """Stop tracking a step that will have no backward."""
        is_ours = self._tracker is not None and not self.in_forward and self._tracker.is_on_its_thread()
        if is_ours and self.passes and not any(p.waits() or p.has_begun_its_backward() for p in self.passes):
            self.stop_tracking()

    def settle(self, *, now: bool = False) -> None:
        """End the step, either `now` or if none of its passes waits for a backward any more."""
        passes = self.passes
        if self.in_forward or not passes:
            return
        # A pass before the first one with a backward may never get its own, like a trial call's kept output.
        first = next((index for index, each in enumerate(passes) if each.had_backward), 0)
        if not now and any(map(ForwardPass.waits, passes[first:])):
            return
        tracker = self._tracker
        self.passes = []
        self.stop_tracking()
        if tracker is None or self._tracker is not None or not any(each.recorder for each in passes):
            self.drift.after_a_step(passes)
            self.accounting.count(passes, None)
            return
        intervals = tracker.intervals
        if not self._is_whole:
            # The bytes of earlier passes were only predicted, and the tracker does not see them go.
            intervals = intervals[: next(each.recorder for each in passes if each.recorder).last_mark()]
        peak = max(interval.peak for interval in intervals)
        level = tracker.level() if self._is_whole else None
        profiles = [
            each.recorder.profile(each.chunk_bytes)
            if each.recorder and each.recorder.had_backward and not each.grouped
            else None
            for each in passes
        ]
        excess = peak + self.accounting.memory.optimizer.state_to_come - self.accounting.budget.size
        was_leanest = self._is_whole and (
            all(map(is_leanest, passes))
            or _could_not_have_saved(excess, passes, profiles)
            or _is_over_between_the_groups(peak - excess, passes, intervals)
        )
        for each in passes:
            if excess > 0 and each.has_untried_groups and _has_taken_all_options(each):
                self._groups.went_over(each, peak)
        self.accounting.judge_training(intervals, level, passes, was_leanest=was_leanest)
        is_unsettled = (
            excess > 0 and self.accounting.budget.is_strict and any(each.grouped for each in passes)
        )
        self.accounting.is_profile_due = passes[0].recorder is None or is_unsettled
        # Only now, since a batch that was refused must stay unknown in order to be refused again.
        self._learn(passes, profiles)
        for each in passes:
            self._groups.learn(each, tracker.intervals)
        self.accounting.count(passes, peak)

    def _learn(self, passes: list[ForwardPass], made: list[Profile | None]) -> None:
        profiles = self.accounting.profiles
        followers: list[CostModel] = []
        for each, profile in zip(reversed(passes), reversed(made), strict=True):
            recorder = each.recorder
            each.recorder = None
            if recorder is None or profile is None:
                continue
            reserve = 0
            if each.is_followed:
                profile, reserve = without_its_followers(profile)
            profiles.padding = self.accounting.memory.gauge.padding()
            each.learned = profiles.add(each.request, profile, self.accounting.facts, each.decision.entry)
            each.learned.reserve = reserve_for(followers) if each.is_followed and followers else reserve
            each.learned.heap_overhead = each.heap_overhead
            followers.append(each.learned.model)
            self.has_profiled = True
            if recorder.has_collectives and not profiles.must_match_ranks:
                profiles.must_match_ranks = True
                warn(
                    "These blocks run collectives inside their forward, so all ranks must choose alike, and "
                    'limit_memory recomputes every block. With shard(mode="fsdp2") each rank adapts.'
                )


def _could_not_have_saved(excess: int, passes: list[ForwardPass], profiles: list[Profile | None]) -> bool:
    """Tell whether a step's loss would have been too large even if its blocks had kept nothing at all."""
    profile = profiles[0]
    if len(passes) > 1 or profile is None or any(map(keeps_results, passes[0].settings)):
        return False
    if passes[0].estimate is None or passes[0].estimate.model.usual_chunk_bytes is not None:
        return False
    kept = sum(call.cost.kept for call in profile.calls)
    return excess > kept and profile.calls[-1].cost.forward_peak + kept >= profile.peak


def _is_over_between_the_groups(most: int, passes: list[ForwardPass], intervals: list[Interval]) -> bool:
    """Tell whether a step has exceeded `most` bytes where smaller groups would not help, as in the loss."""
    if not all(each.grouped and _has_taken_all_options(each) for each in passes):
        return False
    in_groups = {index for each in passes for _, span in each.replays for index in span}
    return any(interval.peak > most for index, interval in enumerate(intervals) if index not in in_groups)


def is_leanest(current: ForwardPass) -> bool:
    """Tell whether a pass has taken every option that applies to its batch, and the smallest groups."""
    has_the_groups = all(each.is_leanest for each in current.grouped) and not current.has_untried_groups
    return has_the_groups and _has_taken_all_options(current)


def _has_taken_all_options(current: ForwardPass) -> bool:
    if not current.settings:
        return True
    if current.estimate is None:
        return False
    *blocks, chunk_bytes = precautions(current.estimate, 0)
    wanted = (blocks[index % len(blocks)] for index in range(len(current.settings)))
    has_the_chunks = chunk_bytes is None or (current.chunk_bytes or math.inf) <= chunk_bytes  # type: ignore[operator]
    return has_the_chunks and current.settings == list(wanted)
