"""Checkpoints that were saved through a wrapper."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import TypeVar

_Value = TypeVar("_Value")
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def clean_state_dict(state_dict: Mapping[str, _Value], *, ddp: bool | None = None) -> dict[str, _Value]:
    """A new state dict whose keys lack what `torch.compile`, `checkpoint_wrapper`, FSDP and DDP added.

    Args:
        ddp: whether to drop a leading ``module.``. By default, if every key has it. Pass False for a
            model whose only child is really named so.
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
    if (metadata := getattr(state_dict, "_metadata", None)) is not None:
        # Modules read their format version here. A wrapped module follows its wrapper, and so wins.
        cleaned._metadata = {clean(_unwrapped(key)): value for key, value in metadata.items()}  # type: ignore[attr-defined]
    return cleaned


def _unwrapped(key: str) -> list[str]:
    return [part for part in key.split(".") if part not in _WRAPPERS]
