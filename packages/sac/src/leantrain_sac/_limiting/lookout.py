"""Notice by the gauge what no forecast foresaw: new residents, a forward that keeps more, or a new peak."""

import math
from typing import Any

from .. import _compat
from .._watching.allocator import Reading
from .account import Account
from .passes import Pass

_BEYOND_DOUBT = 4  # times the gauge's noise
_IN_BACKWARD = 4  # what a forward keeps more, such as logits, may be there so many times in the loss


class Lookout:
    """Compares the gauge with the account before and after a forward, and tells the account of surprises."""

    def __init__(self, account: Account) -> None:
        self._account, self._gauge = account, account.residents.gauge
        self._last = self._gauge.read()
        self._unexplained, self._tolerance, self._graphs = 0, self._gauge.noise, 0
        self._forecast, self._has_warned = 0, False  # of the pass before
        self._gathered = 0.0  # the most that evaluations can have left behind, uncounted

    def after_a_census(self, level: int, *, was_in_vain: bool) -> None:
        if was_in_vain:  # a heap that keeps growing must not cost a census a step
            self._tolerance = max(self._gauge.noise, min(2 * self._tolerance, self._account.budget // 50))
        self._unexplained = self._gauge.read().allocated - level

    def after_a_watch(self) -> None:
        self._last = self._last._replace(highest=self._gauge.read().highest)  # that peak has been judged

    def after_running_out(self) -> None:
        self._last = self._gauge.read()

    def finds_more_residents(self, current: Pass) -> bool:
        """Look before a forward, and tell whether a census is needed."""
        peak = current.forecast() if current.choice else math.inf
        if self._is_worth_a_reading(peak):
            current.reading = current.reading or self._gauge.read()
            self.check_the_peak(current.reading, peak)
            self._forecast, self._graphs = current.forecast(), _compat.graphs_compiled()
            return current.is_alone and self._has_drifted(current.reading, peak, current.level)
        return False

    def suspects_a_change(self, peak: float, level: int) -> bool:
        """Look before an evaluation, and tell whether a census is needed."""
        if self._gauge.is_exact or not self._is_worth_a_reading(peak + self._gathered):
            self._gathered += peak - level
            return False
        reading = self._gauge.read()
        self._gathered = peak - level + max(0, reading.allocated - level - self._unexplained)
        return self._has_drifted(reading, peak, level)

    def check_the_peak(self, reading: Reading, next_peak: float = 0) -> None:
        """Tell the account what has happened since the last reading."""
        account, last, self._last = self._account, self._last, reading
        has_warned, self._has_warned = self._has_warned, False
        if not self._gauge.is_exact:
            if reading.highest - last.highest > 2 * (self._slack(next_peak) + self._tolerance):
                account.watch_next()
                if not reading.allocated:  # without a heap to read
                    account.residents.next_census = 0
            return
        if reading.refusals > last.refusals and self._forecast:
            account.ran_out(self._forecast, "Later steps recompute more.")
        if reading.highest > max(last.highest, account.budget) and not has_warned:
            account.went_over(reading.highest, unexplained=True)

    def after_forward(self, current: Pass, outputs: Any) -> None:
        if current.reading is None:
            return
        growth = self._gauge.read().allocated - current.reading.allocated
        if current.recording is not None:
            current.recording.end_pass(outputs, growth)
        elif current.choice is not None:
            self._check(current.forecast(), growth - current.choice.basis.overhead - current.held())

    def _check(self, forecast: int, excess: int) -> None:
        account, noise = self._account, self._gauge.noise
        slack = self._slack(forecast)
        is_disturbed = noise and _compat.graphs_compiled() != self._graphs  # the compiler fills the heap
        if excess > slack + _BEYOND_DOUBT * noise and not is_disturbed:
            self._has_warned = True
            account.went_over(forecast + excess, roughly=True)
        elif excess > max(noise, slack / _IN_BACKWARD):
            account.watch_next()

    def _slack(self, peak: float) -> float:
        budget = self._account.budget
        return budget / 20 if peak == math.inf else max(0, budget - peak)

    def _is_worth_a_reading(self, peak: float) -> bool:
        return 4 * self._slack(peak) <= self._account.budget or self._gauge.is_due()

    def _has_drifted(self, reading: Reading, peak: float, level: int) -> bool:
        """Tell whether the heap has grown by what would not fit, or shrunk by what would help."""
        if self._gauge.is_exact or not reading.allocated:
            return False
        drift, slack = reading.allocated - level - self._unexplained, self._slack(peak)
        return max(drift, -drift - self._account.budget // 20) > slack + self._tolerance
