"""Let a hook call a method without keeping its object alive."""

import weakref
from collections.abc import Callable
from typing import Any


def weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `method`, or does nothing once the object has gone."""
    reference = weakref.WeakMethod(method)
    return lambda *args: None if (live := reference()) is None else live(*args)
