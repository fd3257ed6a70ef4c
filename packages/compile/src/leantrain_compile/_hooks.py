"""Tell users' hooks from those of torch, transformers and our packages, whose effects are known."""

from collections.abc import Iterable
from typing import Any

from ._compat import hooks_of

_KNOWN = ("torch.", "transformers.utils.output_capturing")


def foreign_hook(states: Iterable[dict[str, Any]] = ()) -> str | None:
    """Name a user's hook that runs for all modules, or for one of those that have these `vars`."""
    for hook in hooks_of(states):
        function = getattr(hook, "func", hook)
        is_ours = hasattr(getattr(function, "__self__", function), "_leantrain_inert")
        if not is_ours and not str(getattr(function, "__module__", "")).startswith(_KNOWN):
            return str(getattr(function, "__qualname__", type(function).__name__))
    return None
