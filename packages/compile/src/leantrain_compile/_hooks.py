"""Tell users' hooks from those of torch, transformers and our packages, whose effects are known."""

from collections.abc import Iterable
from typing import Any

from ._compat import hooks_of

_KNOWN = ("torch.", "transformers.utils.output_capturing")


def foreign_hook(states: Iterable[dict[str, Any]] = (), harmless: tuple[str, ...] = ()) -> str | None:
    """Name a user's hook that runs for all modules, or for one of those that have these `vars`.

    Functions whose names are among the `harmless` ones are passed over.
    """
    for hook in hooks_of(states):
        function = getattr(hook, "func", hook)
        is_ours = hasattr(getattr(function, "__self__", function), "_leantrain_inert")
        is_known = str(getattr(function, "__module__", "")).startswith(_KNOWN)
        if not (is_ours or is_known or getattr(function, "__name__", None) in harmless):
            return str(getattr(function, "__qualname__", type(function).__name__))
    return None
