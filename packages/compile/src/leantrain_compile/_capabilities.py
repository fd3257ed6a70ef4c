"""Tell which named features this torch has.

A *capability* is found by looking for its API, and not by the version. `_compat` lists them.
"""

import importlib
from collections.abc import Callable
from typing import Any, TypeVar

from ._compat import CAPABILITIES
from ._versions import constant_when_compiled, refusing, unsupported

_Function = TypeVar("_Function", bound=Callable[..., Any])


@constant_when_compiled
def has_capability(name: str) -> bool:
    """Tell whether this torch has the feature of that `name`, whatever its version says.

    In compiled code, this is a constant.

    Raises:
        ValueError: the name is none of `capabilities`.
    """
    if name not in CAPABILITIES:
        raise ValueError(f"{name!r} is not a known capability; choose from {', '.join(CAPABILITIES)}.")
    module, _, attributes = CAPABILITIES[name].api.partition(":")
    try:
        found: object = importlib.import_module(module)
        for attribute in attributes.split("."):
            found = getattr(found, attribute)
    except (ImportError, AttributeError):
        return False
    return True


def capabilities() -> dict[str, bool]:
    """Return every named capability, and whether this torch has it."""
    return {name: has_capability(name) for name in CAPABILITIES}


def requires_capability(name: str) -> Callable[[_Function], _Function]:
    """Return a decorator like that of `requires_torch`, for the capability of that `name`."""
    return refusing(_missing(name))


def require_capability(name: str, user: str) -> None:
    """Raise if this torch lacks the capability, which is probed only now.

    A probe may import Dynamo, which importing this package must not.
    """
    if (missing := _missing(name)) is not None:
        raise unsupported(user, missing)


def _missing(name: str) -> str | None:
    if has_capability(name):
        return None
    api, since = CAPABILITIES[name]
    return f"torch {since} or later with {api.replace(':', '.')}"
