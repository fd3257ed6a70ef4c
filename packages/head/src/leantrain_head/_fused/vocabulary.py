"""Locate this rank's part of a sharded *vocabulary*, and merge its results with those of the other parts."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import process_group_named
from .._tiles.summary import merge


@dataclass(frozen=True)
class Vocabulary:
    start: int  # This is the class of this process's first weight row.
    size: int  # This counts the whole vocabulary.
    widest: int  # This is the most classes on any rank. Tiling by it keeps the ranks in step.
    group: "dist.ProcessGroup | None" = None

    @classmethod
    def locate(cls, weight: Tensor, target: Tensor, group_name: str | None) -> "Vocabulary":
        if group_name is None:
            return cls(0, len(weight), len(weight))
        group = process_group_named(group_name)
        checksum = (target * torch.arange(1, len(target) + 1, device=target.device)).sum()
        facts = torch.cat([target.new_tensor([len(weight), len(target)]), checksum[None]])
        sizes, counts, checksums = _gather(facts, group).T.tolist()
        if len(set(zip(counts, checksums, strict=True))) > 1:
            raise ValueError(
                "target differs between the ranks that shard the vocabulary; they must all see the same "
                "tokens. If weight is sharded for data parallelism (FSDP), use chunk_head on the model."
            )
        if min(sizes) == 0:
            raise ValueError(f"weight has shards of {sizes} classes; give every rank at least one.")
        return cls(sum(sizes[: group.rank()]), sum(sizes), max(sizes), group)

    def merge_ranks(self, summary: Tensor) -> Tensor:
        return summary if self.group is None else merge(_gather(summary, self.group))

    def sum_ranks(self, tensor: Tensor) -> None:
        if self.group is not None:
            dist.all_reduce(tensor, group=self.group)


def _gather(tensor: Tensor, group: "dist.ProcessGroup") -> Tensor:
    parts = tensor.new_empty(group.size(), *tensor.shape)
    dist.all_gather(list(parts), tensor.contiguous(), group=group)
    return parts
