"""Take an optimizer's state under the parameters' names, and put a stored one back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim import Optimizer

from .._compat import without_trial_steps
from .._flat_steps import add_own_counters, take_own_counters
from .ranks import on_each_rank


def state_of(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    # FSDP1 refuses a trained parameter without state, such as one that has never been used.
    parameters = list(model.parameters())
    shares = on_each_rank(
        lambda: {index for index, each in enumerate(parameters) if optimizer.state.get(each)}
    )
    with_state = set().union(*shares)
    without = [
        each for index, each in enumerate(parameters) if each.requires_grad and index not in with_state
    ]
    with _trained(without, False), without_trial_steps():
        state: dict[str, Any] = get_optimizer_state_dict(model, optimizer)
    add_own_counters(model, optimizer, state["state"])
    return state


@contextmanager
def _trained(parameters: list[Any], for_now: bool) -> Iterator[None]:
    try:
        for parameter in parameters:
            parameter.requires_grad = for_now
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad = not for_now


def check_fit(stored: dict[str, Any], own_groups: list[dict[str, Any]], optimizer: Optimizer) -> None:
    """Refuse the state of other parameters, or of another kind of optimizer."""
    own = {name for group in own_groups for name in group["params"]}
    if extra := sorted(stored["state"].keys() - own):
        raise ValueError(
            f"This optimizer keeps no state for {extra[0]}, and the saved one did. Build the same."
        )
    groups = stored["param_groups"]
    homes = {name: index for index, group in enumerate(groups) for name in group.get("params", ())}
    is_merged = any(len({homes[name] for name in own["params"] if name in homes}) > 1 for own in own_groups)
    if is_merged or len(groups) < len(own_groups):
        raise ValueError("This optimizer's parameter groups are not those of the saved one. Build the same.")
    # Switches such as `fused` come and go with torch's versions, and `__setstate__` fills them in.
    numbers = [key for key, value in optimizer.defaults.items() if not isinstance(value, bool | None)]
    if lacking := [key for key in numbers for group in groups if key not in group]:
        raise ValueError(
            f"The checkpoint is of another kind of optimizer, which had no {lacking[0]}. Build the same."
        )


def restore(model: nn.Module, optimizer: Optimizer, stored: dict[str, Any]) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    frozen = [each for each in parameters if not each.requires_grad and each.is_floating_point()]
    take_own_counters(model, optimizer, stored["state"])
    groups_before = optimizer.param_groups
    given = list[dict[str, Any]]()
    for name in (
        (name for group in stored["param_groups"] for name in group["params"]) if stored["state"] else ()
    ):
        stored["state"].setdefault(name, {})  # Older versions want an entry for each.
    # torch would drop the state of frozen parameters.
    watching = optimizer.register_load_state_dict_pre_hook(lambda _, state: given.append(state))
    with watching, _trained(frozen, True), without_trial_steps():
        set_optimizer_state_dict(model, optimizer, stored, options=StateDictOptions(strict=False))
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
