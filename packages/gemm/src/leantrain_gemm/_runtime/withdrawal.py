"""Decide between steps whether routing pays, so that a run with nothing to gain loses nothing either.

A *review* follows each backward pass, each entry into `tuning` and each call of `tune_pending`. It goes by
counts of calls and by the stored timings, never by the clock.
"""

from typing import NamedTuple

from .routing import Router

# What intercepting adds to a product: about 12 microseconds in a tight loop, and 80 on cold caches.
_ROUTING_SECONDS = 60e-6
_PATIENCE = 3
_FEWEST_CALLS = 100  # Fewer have cost too little to give up tuning the next shape at once.
_REST = 400  # This counts reviews, of which a step has one to three.


class _Totals(NamedTuple):
    router: Router
    calls: int
    tuned_shapes: int
    seconds_saved: float


class Withdrawal:
    """Rests the router after some steps in which it cost more than it saved. Then it tries one step again."""

    def __init__(self) -> None:
        self.start_over()

    def start_over(self) -> None:
        self._losing_steps = 0
        self._losing_calls = 0
        self._rest = 0
        self._before: _Totals | None = None

    def is_resting(self) -> bool:
        return self._rest > 0

    def review(self, router: Router) -> None:
        """Take in the calls since the last review."""
        before = self._before
        if self._rest and before is not None and before.router is router:
            self._rest -= 1
            return
        usages = list(router.tuner.usages.values())
        saved = sum(usage.calls * usage.seconds_saved_by_a_call() for usage in usages)
        now = _Totals(router, router.calls, sum(bool(usage.result.choice) for usage in usages), saved)
        if before is None or before.router is not router or before.tuned_shapes != now.tuned_shapes:
            self.start_over()
        elif calls := now.calls - before.calls:
            if saved - before.seconds_saved >= calls * _ROUTING_SECONDS:
                self.start_over()
            else:
                self._losing_steps += 1
                self._losing_calls += calls
                if self._losing_steps >= _PATIENCE and self._losing_calls >= _FEWEST_CALLS:
                    self._rest = _REST
        self._before = now
