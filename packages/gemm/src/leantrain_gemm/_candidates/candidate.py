"""Define a *candidate*, and let its kernel call torch's own products without being intercepted."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from .._compat import autocast_disabled
from .._gemm import Gemm, Kernel
from .._problem import Problem


class Candidate(NamedTuple):
    """Describes a kernel that competes with torch's own."""

    name: str
    kernel: Kernel
    supports: Callable[[Problem], bool]
    # Runs once, before a shape is tuned, and raises to withdraw. What it returns is stored with the result,
    # and `restore` gets it before the kernel is used.
    prepare: Callable[[Gemm], str] = lambda gemm: ""
    restore: Callable[[str], None] = lambda note: None
    needs_exact_shape: bool = False


class _ThreadState(threading.local):
    in_kernel = False


thread = _ThreadState()


@contextmanager
def plain_torch() -> Iterator[None]:
    """Inside, this thread's products are neither intercepted nor cast."""
    before = thread.in_kernel
    thread.in_kernel = True
    try:
        with autocast_disabled():
            yield
    finally:
        thread.in_kernel = before
