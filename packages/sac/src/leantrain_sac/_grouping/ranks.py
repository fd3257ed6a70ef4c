"""Agree on the number of groups among ranks that gather a holder's weights together."""

import torch
import torch.distributed as dist
from torch import nn

from .. import _compat


def most_of_all_ranks(holder: nn.Module | None, count: int) -> int:
    """Return the largest count among the ranks that shard this holder. Under DDP each rank keeps its own."""
    if holder is None or not (dist.is_available() and dist.is_initialized()):
        return count
    for mesh in _compat.fsdp_meshes_of(_compat.fsdp_units_in(holder)):
        with _compat.without_modes():
            most = torch.tensor(count, device=mesh.device_type)
            for group in mesh.get_all_groups():
                dist.all_reduce(most, dist.ReduceOp.MAX, group)
            count = int(most)
    return count
