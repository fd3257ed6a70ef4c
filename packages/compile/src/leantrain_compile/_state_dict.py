"""Clean the keys of a state dict that was saved through a wrapper, such as `torch.compile` or DDP."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import TypeVar

from ._compat import MODULE_VERSIONS, WRAPPED_CHILDREN

_Value = TypeVar("_Value")


def clean_state_dict(state_dict: Mapping[str, _Value], *, ddp: bool | None = None) -> dict[str, _Value]:
    """Return a `state_dict` without what `torch.compile`, `checkpoint_wrapper`, FSDP and DDP added.

    Args:
        ddp: whether to drop a leading ``module.``. By default, if every key has it. Pass False for a model
            whose only child is really named so.

    Raises:
        ValueError: two keys would become one.
    """
    paths = {key: _unwrapped(key) for key in state_dict}
    if ddp is None:
        ddp = all(path[:1] == ["module"] for path in paths.values())

    def clean(path: list[str]) -> str:
        return ".".join(path[1:] if ddp and path[:1] == ["module"] else path)

    sources: dict[str, str] = {}
    for key, path in paths.items():
        if (other := sources.setdefault(clean(path), key)) != key:
            raise ValueError(f"{other!r} and {key!r} would both become {clean(path)!r}; remove one of them.")
    cleaned = OrderedDict((name, state_dict[key]) for name, key in sources.items())
    if (versions := getattr(state_dict, MODULE_VERSIONS, None)) is not None:
        # Modules read their format version here. A wrapped module follows its wrapper, and so wins.
        setattr(cleaned, MODULE_VERSIONS, {clean(_unwrapped(key)): value for key, value in versions.items()})
    return cleaned


def _unwrapped(key: str) -> list[str]:
    return [part for part in key.split(".") if part not in WRAPPED_CHILDREN]
