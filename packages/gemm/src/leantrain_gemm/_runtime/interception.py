"""Put the tuner into torch's dispatcher, and take it out again when no other thread can be in its kernels.

torch reads its table of kernels without a lock, and frees a kernel at once. So a product in another thread
could crash on any change, and switching goes through `router` instead.
"""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from .. import _compat
from .routing import Router, intercepts

_WAITING = frozenset(
    ("asyncio", "concurrent", "multiprocessing", "queue", "selectors", "socket", "threading")
)


class Interception:
    """Sends products to `router`, or on to torch while that is None."""

    def __init__(self) -> None:
        self.router: Router | None = None
        self._registration: ExitStack | None = None

    def is_registered(self) -> bool:
        return self._registration is not None

    def send_to(self, router: Router | None) -> None:
        self.router = router
        if router is not None and self._registration is None:
            self._registration = ExitStack()
            self._registration.enter_context(_compat.kernels_registered(self._kernels))
        elif router is None and self._registration is not None and _other_threads_wait():
            self._registration.close()
            self._registration = None

    @functools.cached_property
    def _kernels(self) -> dict[str, Callable[..., Any]]:
        def through(method: Callable[..., Tensor | None], *first: Any) -> Callable[..., Tensor | None]:
            return lambda *args, **kwargs: (
                None if (router := self.router) is None else method(router, *first, *args, **kwargs)
            )

        return {name: _compat.dispatcher_kernel(name, through(*how)) for name, how in intercepts().items()}


def _other_threads_wait() -> bool:
    """Tell whether each other thread is inside Python's own library, as in a queue, and so in no product."""
    return all(
        thread == threading.get_ident()
        or (
            frame.f_globals.get("__name__", "").partition(".")[0] in _WAITING
            and frame.f_code.co_name != "run"
        )
        for thread, frame in sys._current_frames().items()
    )
