"""Make sure that what is saved beside the tensors can be loaded without running code."""

import io
import json
import pickle
from collections import Counter, OrderedDict
from typing import Any

import torch
from torch import Tensor

_WHOLE = "leantrain-fsdp: a dict in one piece"


def loadable(value: Any, path: str) -> Any:
    """Return `value` in Python's own types, or raise if it holds an object that would not load."""
    if isinstance(value, dict):
        items = {loadable(key, path): loadable(item, f"{path}[{key!r}]") for key, item in value.items()}
        return type(value)(items) if type(value) in (OrderedDict, Counter) else items
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        parts = [loadable(item, f"{path}[{index}]") for index, item in enumerate(value)]
        return parts if isinstance(value, list) else tuple(parts)
    if isinstance(value, str | int | float):
        return value if type(value) in (str, int, float, bool) else json.loads(json.dumps(value))
    if type(value).__module__ == "numpy" and getattr(value, "ndim", 1) == 0:
        return value.item()
    if isinstance(value, Tensor):
        return _without_partial_sums(value)
    if value is not None:
        try:
            torch.save(value, stored := io.BytesIO())
            torch.load(io.BytesIO(stored.getvalue()), weights_only=True)
        except (pickle.PickleError, AttributeError, TypeError):
            raise TypeError(
                f"{path} is of the type {type(value).__name__}, which could not be loaded without running "
                "code. Store only tensors, what JSON holds, and Python's containers of those."
            ) from None
    return value


def in_one_piece(value: object) -> Any:
    """Wrap the dicts that torch would take apart and not put together again. It leaves tuples whole."""
    if type(value) is dict and value and all(isinstance(key, str) for key in value):
        return {key: in_one_piece(item) for key, item in value.items()}
    has_dicts = isinstance(value, list) and any(isinstance(item, dict) for item in value)
    return (_WHOLE, value) if isinstance(value, dict) or has_dicts else value


def unwrapped(value: Any) -> Any:
    is_wrapped = type(value) is tuple and len(value) == 2 and isinstance(value[0], str) and value[0] == _WHOLE
    return value[1] if is_wrapped else value


def as_json(value: object) -> tuple[Any, bool]:
    """Return as much of `value` as JSON holds, and whether that is all."""
    try:
        approximation = json.loads(json.dumps(value))
    except TypeError:
        return None, False
    return approximation, repr(approximation) == repr(value)


def _without_partial_sums(tensor: Any) -> Any:
    if not any(placement.is_partial() for placement in getattr(tensor, "placements", ())):
        return tensor
    from torch.distributed.tensor import Replicate

    return tensor.redistribute(placements=[Replicate() if p.is_partial() else p for p in tensor.placements])
