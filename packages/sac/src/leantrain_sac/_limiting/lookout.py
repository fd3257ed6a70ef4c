"""Notice by the gauge what no forecast foresaw: new residents, a forward that keeps more, or a new peak."""

from .. import _compat
from .account import Account
from .passes import Pass

_BEYOND_DOUBT = 4  # times the gauge's noise


class Lookout:
    """Compares the gauge with the account before and after a forward, and tells the account of surprises."""

    def __init__(self, account: Account) -> None:
        self._account, self._gauge = account, account.residents.gauge
        self._last = self._gauge.read()
        self._unexplained, self._tolerance, self._graphs = 0, self._gauge.noise, 0
        self._forecast, self._has_warned = 0, False  # of the pass before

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
        account = self._account
        slack = max(0, account.budget - current.forecast()) if current.choice else account.budget // 20
        if 4 * slack > account.budget and not self._gauge.is_due():
            return False
        reading = current.reading = current.reading or self._gauge.read()
        last, self._last = self._last, reading
        forecast, self._forecast = self._forecast, current.forecast()
        has_warned, self._has_warned = self._has_warned, False
        if not self._gauge.is_exact:
            self._graphs = _compat.graphs_compiled()
            has_risen = reading.highest - last.highest > 2 * (slack + self._tolerance)
            if has_risen:
                account.watch_next()
            drift = reading.allocated - current.level - self._unexplained
            return current.is_alone and (drift > slack + self._tolerance if reading.allocated else has_risen)
        if reading.refusals > last.refusals and forecast:
            account.ran_out(forecast, "Later steps recompute more.")
        if reading.highest > max(last.highest, account.budget) and not has_warned:
            account.went_over(reading.highest, unexplained=True)
        return False

    def after_forward(self, current: Pass) -> None:
        if current.reading is None:
            return
        growth = self._gauge.read().allocated - current.reading.allocated
        if current.recording is not None:
            current.recording.end_pass(growth)
        elif current.choice is not None:
            self._check(current.forecast() + growth - current.choice.basis.overhead - current.held(), current)

    def _check(self, peak: int, current: Pass) -> None:
        account, noise = self._account, self._gauge.noise
        if peak <= max(account.budget, current.forecast()) + noise:
            return
        is_disturbed = noise and _compat.graphs_compiled() != self._graphs  # the compiler fills the heap
        if not is_disturbed and peak > max(account.budget, current.forecast()) + _BEYOND_DOUBT * noise:
            self._has_warned = True
            account.went_over(peak, roughly=True)
        account.watch_next()
