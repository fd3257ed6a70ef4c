"""Take an optimizer's state under the parameters' names, and put a stored one back.

What is loaded is laid out after the checkpoint, and not after the new optimizer. So whatever a scheduler or
the first step had added comes back, and no step is taken to find out.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim import Optimizer

from .._compat import without_trial_steps
from .._layout import is_dtensor

_Path = tuple[str | int, ...]


def state_of(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    with without_trial_steps():
        return get_optimizer_state_dict(model, optimizer)


class StoredOptimizer:
    """Holds `flat`, with a place to load each of the checkpoint's entries into."""

    def __init__(self, metadata: Metadata, weights: dict[str, Any]) -> None:
        self._entries, self._weights = metadata.state_dict_metadata, weights
        self._paths = {key: path for key, path in metadata.planner_data.items() if path[0] == "optimizer"}
        self.flat = {key: self._place_for(self._entries[key], path) for key, path in self._paths.items()}

    def _place_for(self, entry: Any, path: _Path) -> Tensor | None:
        if not hasattr(entry, "size"):
            return None
        dtype = entry.properties.dtype
        weight = self._weights.get(str(path[2])) if path[1] == "state" else None
        if weight is None or path[3] == "step" or (weight.ndim and not entry.size):
            return torch.zeros(entry.size, dtype=dtype, device="cpu")
        if dtype == self._entries[f"model.{path[2]}"].properties.dtype:  # type: ignore[union-attr]
            dtype = weight.dtype
        if entry.size == weight.shape:
            return torch.empty_like(weight, dtype=dtype)
        whole = torch.zeros(entry.size, dtype=dtype, device=weight.device)  # such as Adafactor's factors
        return type(weight).from_local(whole, weight.device_mesh) if is_dtensor(weight) else whole

    def nested(self, flat: dict[str, Any]) -> dict[str, Any]:
        tree: dict[Any, Any] = {"state": {}}
        for key, (_, *path, last) in self._paths.items():
            branch = tree
            for name in path:
                branch = branch.setdefault(name, {})
            branch[last] = flat[key]
        return {name: _with_lists(branch) for name, branch in tree.items()}


def _with_lists(tree: Any) -> Any:
    if type(tree) is not dict or not tree:
        return tree
    if all(type(key) is int for key in tree) and sorted(tree) == list(range(len(tree))):
        return [_with_lists(tree[index]) for index in range(len(tree))]
    return {key: _with_lists(item) for key, item in tree.items()}


def check_fit(stored: dict[str, Any], own_groups: list[dict[str, Any]], optimizer: Optimizer) -> None:
    """Refuse the state of other parameters, or of another kind of optimizer."""
    own = {name for group in own_groups for name in group["params"]}
    if extra := sorted(stored["state"].keys() - own):
        raise ValueError(
            f"This optimizer keeps no state for {extra[0]}, and the saved one did. Build the same."
        )
    groups = stored["param_groups"]
    if len(groups) < len(own_groups):
        raise ValueError(f"This optimizer has {len(own_groups)} groups, and the saved one had {len(groups)}.")
    # Switches such as `fused` come and go with torch's versions, and `__setstate__` fills them in.
    numbers = [key for key, value in optimizer.defaults.items() if not isinstance(value, bool | None)]
    if lacking := [key for key in numbers for group in groups if key not in group]:
        raise ValueError(
            f"The checkpoint is of another kind of optimizer, which had no {lacking[0]}. Build the same."
        )


def restore(model: nn.Module, optimizer: Optimizer, stored: dict[str, Any]) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    frozen = [each for each in parameters if not each.requires_grad and each.is_floating_point()]
    groups_before, given = optimizer.param_groups, list[dict[str, Any]]()
    with optimizer.register_load_state_dict_pre_hook(lambda _, state: given.append(state)):
        try:
            for parameter in frozen:  # torch would drop their state
                parameter.requires_grad = True
            with without_trial_steps():
                set_optimizer_state_dict(model, optimizer, stored, options=StateDictOptions(strict=False))
        finally:
            for parameter in frozen:
                parameter.requires_grad = False
    # torch gives all state its parameter's dtype, which would round fp32 statistics of bf16 weights.
    keys = [key for group in given[0]["param_groups"] for key in group["params"]] if given else []
    for parameter, key in zip(parameters, keys, strict=False):
        for name, exact in given[0]["state"].get(key, {}).items():
            cast = optimizer.state[parameter].get(name)
            if isinstance(exact, Tensor) and isinstance(cast, Tensor) and cast.dtype != exact.dtype:
                optimizer.state[parameter][name] = exact.to(cast.device)
    for group, before in zip(optimizer.param_groups, groups_before, strict=True):
        for name, value in before.items():
            if isinstance(value, Tensor) and isinstance(group.get(name), Tensor):
                group[name] = group[name].to(value.device)
            group.setdefault(name, value)
