"""Put the tuner into torch's dispatcher, and take it out again when no other thread can be in its kernels.

torch reads its table of kernels without a lock, and frees a kernel at once. So a product in another thread
could crash on any change, and switching goes through `router` instead.
"""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType, ModuleType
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
        self._multipliers: set[int] = set()  # These threads have come through the kernels.

    def is_registered(self) -> bool:
        return self._registration is not None

    def send_to(self, router: Router | None) -> None:
        self.router = router
        if router is not None and self._registration is None:
            self._registration = ExitStack()
            self._registration.enter_context(_compat.kernels_registered(self._kernels))
        elif router is None and self._registration is not None and not self.another_thread_may_multiply():
            self._registration.close()
            self._registration = None

    @functools.cached_property
    def _kernels(self) -> dict[str, Callable[..., Any]]:
        def through(method: Callable[..., Tensor | None], *first: object) -> Callable[..., Tensor | None]:
            def kernel(*args: Any, **kwargs: Any) -> Tensor | None:
                self._multipliers.add(threading.get_ident())
                return None if (router := self.router) is None else method(router, *first, *args, **kwargs)

            return kernel

        return {name: _compat.dispatcher_kernel(name, through(*how)) for name, how in intercepts().items()}

    def another_thread_may_multiply(self) -> bool:
        """One that waits in Python's own library does not. Nor does a logger's or a notebook's thread."""
        frames = sys._current_frames()
        self._multipliers.intersection_update(frames)  # A later thread may get the number of a dead one.
        for thread, frame in frames.items():
            home = frame.f_globals.get("__name__", "")
            if home.partition(".")[0] in _WAITING or home.startswith(_compat.COMPILE_WORKERS):
                may_multiply = frame.f_code.co_name == "run"  # A thread's target may be a function of torch.
            else:
                may_multiply = thread in self._multipliers or _imports_torch(frame)
            if may_multiply and thread != threading.get_ident():
                return True
        return False


def _imports_torch(frame: FrameType) -> bool:
    modules = [value for value in list(frame.f_globals.values()) if type(value) is ModuleType]
    return any(module.__name__.startswith("torch") for module in modules)
