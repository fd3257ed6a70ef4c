"""Lay out what is loaded after the checkpoint, and not after the new optimizer or module.

So whatever a scheduler or the first step had added comes back, and no step is taken to find out.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata

from .._layout import is_dtensor
from .values import unwrapped

_Path = tuple[str | int, ...]


class StoredTree:
    """Holds `flat`, with a place to load each of the checkpoint's `chosen` entries into."""

    def __init__(self, metadata: Metadata, weights: dict[str, Any], chosen: Callable[[_Path], bool]) -> None:
        self._entries = metadata.state_dict_metadata
        self._weights = weights
        self._paths = {key: path for key, path in metadata.planner_data.items() if chosen(path)}
        self.flat = {key: self._place_for(self._entries[key], path) for key, path in self._paths.items()}

    def _place_for(self, entry: Any, path: _Path) -> Tensor | None:
        if not hasattr(entry, "size"):
            return None
        dtype = entry.properties.dtype
        weight = self._weights.get(str(path[2])) if path[:2] == ("optimizer", "state") else None
        if weight is None or path[3] == "step" or (weight.ndim and not entry.size):
            return torch.zeros(entry.size, dtype=dtype, device="cpu")
        if dtype == self._entries[f"model.{path[2]}"].properties.dtype:  # type: ignore[union-attr]
            dtype = weight.dtype
        if entry.size == weight.shape:
            return torch.empty_like(weight, dtype=dtype)
        # Adafactor's factors are of this kind.
        whole = torch.zeros(entry.size, dtype=dtype, device=weight.device)
        return type(weight).from_local(whole, weight.device_mesh) if is_dtensor(weight) else whole

    def nested(self, flat: dict[str, Any]) -> dict[str, Any]:
        tree: dict[Any, Any] = {}
        for key, (_, *path, last) in self._paths.items():
            branch = tree
            for name in path:
                branch = branch.setdefault(name, {})
            branch[last] = unwrapped(flat[key])
        return {name: _with_lists(branch) for name, branch in tree.items()}


def _with_lists(tree: object) -> Any:
    if type(tree) is not dict or not tree:
        return tree
    if all(type(key) is int for key in tree) and sorted(tree) == list(range(len(tree))):
        return [_with_lists(tree[index]) for index in range(len(tree))]
    return {key: _with_lists(item) for key, item in tree.items()}
