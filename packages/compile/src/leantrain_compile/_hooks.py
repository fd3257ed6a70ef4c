"""Tell users' hooks from those of torch, transformers and our packages, whose effects are known."""

from torch import nn

from ._compat import hooks_of

_KNOWN = ("torch.", "transformers.utils.output_capturing")


def foreign_hook(modules: list[nn.Module]) -> str | None:
    """Name a user's hook that runs for these modules, or for all."""
    for hook in hooks_of(modules):
        function = getattr(hook, "func", hook)
        is_ours = hasattr(getattr(function, "__self__", function), "_leantrain_inert")
        if not is_ours and not str(getattr(function, "__module__", "")).startswith(_KNOWN):
            return str(getattr(function, "__qualname__", type(function).__name__))
    return None
