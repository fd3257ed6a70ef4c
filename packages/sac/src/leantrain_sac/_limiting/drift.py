"""Notice what no prediction foresaw in steps that are not profiled: new tensors, or a higher peak.

An accelerator's allocator tells exactly, and without a wait for the device. On a CPU the heap's size has to
do, which costs more to read and holds more than tensors.
"""

import math

from .. import _compat
from .._memory.allocator import Allocator, Reading
from .accounting import Accounting
from .forward_pass import ForwardPass

_BEYOND_DOUBT = 4  # This is a multiple of the gauge's noise.
# What a forward pass keeps beyond its prediction, such as logits, may exist this many times in the loss.
_COPIES_IN_BACKWARD = 4
_MOST_UNCHECKED_PASSES = 16


class DriftCheck:
    def __init__(self, accounting: Accounting) -> None:
        self._accounting = accounting
        self._gauge = accounting.memory.gauge
        self._last = self._gauge.read()
        self._beside_tensors = 0  # The heap held this much more than tensors at the last search.
        self._tolerance = self._gauge.noise
        self._graphs = 0
        self._has_warned = False
        self._unchecked_passes = 0
        self._gathered = 0.0  # Evaluations can have left at most this much behind, uncounted.

    def after_a_search(self, *, was_in_vain: bool) -> None:
        if was_in_vain:  # A heap that keeps growing must not cost a search in each step.
            self._tolerance = max(
                self._gauge.noise, min(2 * self._tolerance, self._accounting.budget.size // 50)
            )
        self._beside_tensors = self._gauge.read().allocated - self._accounting.memory.level()

    def after_tracking(self) -> None:
        """The tracker's peak has been judged, and must not be reported again."""
        self._unchecked_passes = 0
        self._last = self._last._replace(highest=self._gauge.read().highest)

    def after_running_out(self) -> None:
        self._last = self._gauge.read()

    def after_a_step(self, passes: list[ForwardPass]) -> None:
        """Find out whether a backward pass has run out of memory, which the user may have caught.

        The allocator's count of refusals says nothing by itself, since cuDNN's search provokes and catches
        them.
        """
        unfinished = [
            each for each in passes if each.reached_in is None and each.is_planned() and each.settings
        ]
        if unfinished and self._gauge.is_exact and self._gauge.read().refusals > self._last.refusals:
            self.after_running_out()
            self._accounting.ran_out(unfinished[0].predicted_peak(), "Later steps recompute more.")

    def before_a_pass(self, current: ForwardPass) -> None:
        """Ask for a profile now and then, while the allocator's peak cannot show a step that goes over.

        That peak belongs to the user and is never reset, so one that is above the budget hides later ones.
        """
        budget = self._accounting.budget
        if (
            isinstance(self._gauge, Allocator)
            and budget.is_strict
            and 4 * current.predicted_peak() > budget.size
        ):
            self._unchecked_passes += self._last.highest > budget.size or not self._gauge.peak_shows_need()
            self._accounting.is_profile_due |= self._unchecked_passes >= _MOST_UNCHECKED_PASSES

    def suspects_new_tensors(self, current: ForwardPass) -> bool:
        """Look before a forward pass, and tell whether the tensors should be searched for again."""
        peak = current.predicted_peak() if current.is_planned() else math.inf
        if self._gauge.is_exact or not self._is_worth_a_reading(peak):
            return False
        current.reading = self._gauge.read()
        self.check_the_peak(current.reading, peak)
        self._graphs = _compat.graphs_compiled()
        return current.is_alone and self._has_drifted(current.reading, peak, current.level)

    def suspects_gathered_tensors(self, peak: float, level: int) -> bool:
        """Look before an evaluation, and tell whether the tensors should be searched for again."""
        if self._gauge.is_exact or not self._is_worth_a_reading(peak + self._gathered):
            self._gathered += peak - level
            return False
        reading = self._gauge.read()
        self._gathered = peak - level + max(0, reading.allocated - level - self._beside_tensors)
        return self._has_drifted(reading, peak, level)

    def check_the_peak(self, reading: Reading, next_peak: float = 0) -> None:
        """Tell the accounting of a new peak since the last reading."""
        accounting = self._accounting
        last = self._last
        has_warned = self._has_warned
        self._last = reading
        self._has_warned = False
        if not isinstance(self._gauge, Allocator):
            if reading.highest - last.highest > 2 * (self._slack(next_peak) + self._tolerance):
                accounting.is_profile_due = True
                if not reading.allocated:  # There is no heap to read on this system.
                    accounting.memory.next_search = 0
        elif reading.highest > last.highest and self._gauge.peak_shows_need():
            if reading.highest <= accounting.budget.size or not accounting.budget.is_strict:
                # Above a budget that is not strict, the peak may as well be another program's, such as
                # vLLM's.
                accounting.is_profile_due |= reading.highest > accounting.budget.size
                accounting.note_the_allocators_peak(reading.highest)
            elif not has_warned:
                accounting.budget.allow_for(reading.highest - accounting.budget.size)
                accounting.went_over(reading.highest)

    def after_forward(self, current: ForwardPass, tracked_growth: int | None) -> None:
        if current.reading is None:
            return
        growth = self._gauge.read().allocated - current.reading.allocated
        if tracked_growth is not None:
            current.heap_overhead = max(0, growth - tracked_growth)
        elif current.is_planned() and (entry := current.decision.entry) is not None:
            self._check(current.predicted_peak(), growth - entry.heap_overhead - current.decision.held)

    def _check(self, peak: int, excess: int) -> None:
        noise = self._gauge.noise
        slack = self._slack(peak)
        is_disturbed = noise and _compat.graphs_compiled() != self._graphs  # The compiler fills the heap.
        if excess > slack + _BEYOND_DOUBT * noise and not is_disturbed:
            self._has_warned = True
            self._accounting.went_over(peak + excess, roughly=True)
        elif excess > max(noise, slack / _COPIES_IN_BACKWARD):
            self._accounting.is_profile_due = True

    def _slack(self, peak: float) -> float:
        budget = self._accounting.budget.size
        return budget / 20 if peak == math.inf else max(0, budget - peak)

    def _is_worth_a_reading(self, peak: float) -> bool:
        return 4 * self._slack(peak) <= self._accounting.budget.size or self._gauge.is_due()

    def _has_drifted(self, reading: Reading, peak: float, level: int) -> bool:
        """Tell whether the heap has grown by what would not fit, or shrunk by what would help."""
        if not reading.allocated:
            return False
        drift = reading.allocated - level - self._beside_tensors
        return max(drift, -drift - self._accounting.budget.size // 20) > self._slack(peak) + self._tolerance
