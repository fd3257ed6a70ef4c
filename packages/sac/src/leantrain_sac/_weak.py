"""Let a hook call a method without keeping its object alive."""

import weakref
from collections.abc import Callable
from typing import Any


def weakly(method: Any) -> Callable[..., Any]:
    """Return a function that calls `method`, or does nothing once the object has gone."""
    reference = weakref.ref(method.__self__)
    function = method.__func__  # This is faster than a WeakMethod.
    return lambda *args: None if (owner := reference()) is None else function(owner, *args)
