"""Decide between steps whether routing pays, for ``settings.withdraw``."""

from .routing import Router

# What intercepting adds to a product: about 12 microseconds in a tight loop, and 80 on cold caches.
_ROUTING_SECONDS = 40e-6
_PATIENCE = 3
_REST = 200  # This counts reviews.


class Withdrawal:
    """Rests the router after some steps in which it cost more than it saved. Then it tries one step again."""

    def __init__(self) -> None:
        self._losses = 0
        self._rest = 0
        self._before: tuple[Router, int, int, float] | None = None

    def is_resting(self) -> bool:
        return self._rest > 0

    def review(self, router: Router) -> None:
        """Take in the calls since the last review."""
        if self._rest and self._before is not None and self._before[0] is router:
            self._rest -= 1
            return
        usages = list(router.tuner.usages.values())
        saved = sum(usage.calls * usage.seconds_saved_by_a_call() for usage in usages)
        now = router, router.calls, sum(bool(usage.result.choice) for usage in usages), saved
        before = self._before
        self._before = now
        self._rest = 0
        if before is None or before[0] is not router or before[2] != now[2]:  # Shapes are still being tuned.
            self._losses = 0
        elif calls := now[1] - before[1]:
            self._losses = self._losses + 1 if saved - before[3] < calls * _ROUTING_SECONDS else 0
            self._rest = _REST * (self._losses >= _PATIENCE)
