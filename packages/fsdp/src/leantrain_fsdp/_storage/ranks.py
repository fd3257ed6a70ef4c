"""Do a piece of work on one rank or on all, such that all ranks get its result or its error."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist


def rank_and_count() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def on_first_rank(function: Callable[[], Any]) -> Any:
    return on_each_rank(function if rank_and_count()[0] == 0 else lambda: None)[0]


def on_each_rank(function: Callable[[], Any]) -> list[Any]:
    if not dist.is_initialized():
        return [function()]
    try:
        outcome = function()
    except Exception as error:
        outcome = error
    outcomes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, outcome)
    for each in outcomes:
        if isinstance(each, Exception):
            raise each
    return outcomes
