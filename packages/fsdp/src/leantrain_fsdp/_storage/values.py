"""Make sure that what is saved beside the tensors can be loaded without running code."""

import io
import json
import pickle
from typing import Any

import torch
from torch import Tensor


def loadable(value: Any, path: str) -> Any:
    """Return `value` with NumPy's numbers as Python's, or raise if it holds an object that would not load."""
    if type(value) is dict:
        return {key: loadable(item, f"{path}[{key!r}]") for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(loadable(item, f"{path}[{index}]") for index, item in enumerate(value))
    if type(value).__module__ == "numpy" and value.ndim == 0:
        return value.item()
    if isinstance(value, Tensor):
        return _without_partial_sums(value)
    if type(value) not in (str, int, float, bool, type(None)):
        try:
            torch.save(value, stored := io.BytesIO())
            torch.load(io.BytesIO(stored.getvalue()), weights_only=True)
        except (pickle.PickleError, AttributeError, TypeError):
            raise TypeError(
                f"{path} is of the type {type(value).__name__}, which could not be loaded without running "
                "code. Store only tensors, what JSON holds, and Python's containers of those."
            ) from None
    return value


def as_json(value: Any) -> tuple[Any, bool]:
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
