"""Read the version of every kind of torch build, and gate code on it.

Users may copy this file alone, so it imports nothing of the package, not even `_compat`.
"""

import datetime
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

import torch

_Value = TypeVar("_Value")
_Function = TypeVar("_Function", bound=Callable[..., Any])

_RELEASE = re.compile(r"v?(\d+)\.(\d+)(?:\.(\d+))?(?P<suffix>(?:[-+._]|a|b|rc|dev)\S*)?")
_PRERELEASE = re.compile(r"[-._]?(a|b|rc|dev)\d*\b")
_NIGHTLY = re.compile(r"dev(\d{8})")


class UnsupportedTorchError(RuntimeError):
    """The installed torch lacks something that was asked for."""


class Version(NamedTuple):
    major: int
    minor: int
    patch: int
    prerelease: bool = False  # This marks a nightly, a release candidate, or a source or NGC build.
    nightly: datetime.date | None = None


def parse_version(text: str) -> Version:
    """Return the `Version` in a `text` such as ``2.5.1+cu124`` or ``2.4.0a0+f70bd71a48.nv24.06``.

    It reads release, nightly, source, NGC, ROCm and Jetson builds. Compare the result by its first three
    numbers: ``parse_version(text)[:3]``.

    Raises:
        ValueError: the text holds no version.
    """
    match = _RELEASE.fullmatch(text.strip()) if isinstance(text, str) else None
    if match is None:
        raise ValueError(f"{text!r} is not a version; expected a string such as '2.5' or '2.5.1+cu124'.")
    public = (match["suffix"] or "").partition("+")[0]
    date = _NIGHTLY.search(public)
    return Version(
        int(match[1]),
        int(match[2]),
        int(match[3] or 0),
        prerelease=_PRERELEASE.match(public) is not None,
        nightly=None if date is None else _parse_date(date[1]),
    )


def _parse_date(date: str | datetime.date) -> datetime.date:
    try:
        return datetime.datetime.strptime(str(date).replace("-", ""), "%Y%m%d").date()
    except ValueError:
        raise ValueError(f"{date!r} is not a date; expected one such as '2024-06-17'.") from None


def constant_when_compiled(function: _Function) -> _Function:
    """Do what `torch.compiler.assume_constant_result` does, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    # Workaround (drop with torch 2.6): Dynamo stores the result among the caller's globals under this name,
    # replacing the function, https://github.com/pytorch/pytorch/pull/132431.
    function.__code__ = function.__code__.replace(co_name=f"{function.__name__}_constant")
    return function


@constant_when_compiled
def torch_at_least(version: str, *, nightly: str | datetime.date | None = None) -> bool:
    """Tell whether the loaded torch is `version` or later. In compiled code, this is a constant.

    A pre-release counts as the release that it leads to, so ``2.5.0.dev20240617`` is at least ``2.5``.

    Args:
        nightly: the first day whose nightly build of `version` will do. ``"2.5.0.dev20240617"`` as the
            version says the same. Pre-releases without a date are not held to it.
    """
    # The module, not the package metadata, which may be absent or belong to another installation.
    found = parse_version(str(torch.__version__))
    needed = parse_version(version)
    first_day = needed.nightly if nightly is None else _parse_date(nightly)
    if found[:3] == needed[:3] and found.nightly is not None and first_day is not None:
        return found.nightly >= first_day
    return found[:3] >= needed[:3]


def requires_torch(version: str, *, nightly: str | None = None) -> Callable[[_Function], _Function]:
    """Return a decorator under which a function or a class raises `UnsupportedTorchError` when it is called.

    That is, unless ``torch_at_least(version, nightly=nightly)``. Then it is returned as it is.
    """
    needed = version if nightly is None else f"{version} (nightly {nightly})"
    return refusing(None if torch_at_least(version, nightly=nightly) else f"torch {needed}")


def unsupported(user: str, missing: str) -> UnsupportedTorchError:
    return UnsupportedTorchError(f"{user} needs {missing}, found {torch.__version__}.")


def refusing(missing: str | None) -> Callable[[_Function], _Function]:
    def decorate(target: _Function) -> _Function:
        if missing is None:
            return target

        @functools.wraps(target.__init__ if isinstance(target, type) else target)  # type: ignore[misc]
        def refuse(*args: Any, **kwargs: Any) -> None:
            raise unsupported(target.__qualname__, missing)

        if isinstance(target, type):  # A class has to stay one, for isinstance and for subclasses.
            target.__init__ = refuse  # type: ignore[misc]
            return target
        return cast(_Function, refuse)

    return decorate


def select_by_version(choices: Mapping[str, _Value]) -> _Value:
    """Return the choice for the latest version that this torch has reached.

    Call it once, at import. What it returns is the choice itself, so compiled code sees no gate.

    Args:
        choices: each under the first version of torch that it is for.

    Raises:
        UnsupportedTorchError: this torch is older than all of them.
    """
    if not choices:
        raise ValueError("choices is empty; map each first torch version to its implementation.")

    def age(version: str) -> tuple[tuple[int, ...], datetime.date]:
        parsed = parse_version(version)
        return parsed[:3], parsed.nightly or datetime.date.min

    versions = sorted(choices, key=age, reverse=True)
    for version in versions:
        if torch_at_least(version):
            return choices[version]
    raise unsupported("The oldest choice", f"torch {versions[-1]}")
