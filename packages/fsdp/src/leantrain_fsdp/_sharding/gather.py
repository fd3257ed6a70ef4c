"""Gather parameters in one collective, and reduce their gradients in one, as code that Dynamo traces.

A *bucket* is the parameters of one unit that share a dtype, and are all trained or all frozen.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat import all_gather, all_reduce, reduce_scatter_sum

GATHER_MARK = "gather"


class Bucket(NamedTuple):
    """Describes parameters that travel together.

    Each is cut into equal runs of rows, and the last are padded.
    """

    shapes: tuple[tuple[int, ...], ...]
    shards: int
    shard_group: str
    replicas: int
    replica_group: str
    dtype: torch.dtype
    param_dtype: torch.dtype
    reduce_dtype: torch.dtype

    def rows(self, shape: Sequence[int]) -> int:
        return -(-shape[0] // self.shards)

    def sizes(self) -> list[int]:
        return [self.rows(shape) * math.prod(shape[1:]) for shape in self.shapes]

    def gather(self, local: Sequence[Tensor]) -> Tensor:
        padded = [_padded(part, self.rows(shape)) for part, shape in zip(local, self.shapes, strict=True)]
        packed = torch.cat([part.flatten() for part in padded]).to(self.param_dtype)
        return all_gather(packed, self.shards, self.shard_group)

    def unpack(self, gathered: Tensor) -> tuple[Tensor, ...]:
        whole = []
        for part, shape in zip(
            gathered.view(self.shards, -1).split(self.sizes(), 1), self.shapes, strict=True
        ):
            padded = part.clone(memory_format=torch.contiguous_format).view(
                self.shards * self.rows(shape), *shape[1:]
            )
            whole.append(padded[: shape[0]] if shape[0] % self.shards else padded)
        return tuple(whole)

    def pack_gradients(self, gradients: Sequence[Tensor]) -> Tensor:
        padded = [_padded(gradient, self.shards * self.rows(gradient.shape)) for gradient in gradients]
        return torch.cat([part.reshape(self.shards, -1) for part in padded], 1).flatten()

    def average(self, packed: Tensor, local_rows: Sequence[int]) -> list[Tensor]:
        """Average over the ranks, and return this rank's part of each gradient, as views of one tensor."""
        ranks = self.shards * self.replicas
        may_overflow = packed.dtype == torch.float16
        total = reduce_scatter_sum(packed / ranks if may_overflow else packed, self.shards, self.shard_group)
        total = total if self.replicas == 1 else all_reduce(total, self.replica_group)
        mean = total.to(self.dtype) if may_overflow else total.to(self.dtype) / ranks
        parts = zip(mean.split(self.sizes()), self.shapes, local_rows, strict=True)
        return [part.view(self.rows(shape), *shape[1:])[:rows] for part, shape, rows in parts]


class Gather(torch.autograd.Function):
    """Gathers a bucket in forward, and reduces its gradient in backward.

    With `unreduced`, the gradient goes there instead of to the shards, and nothing is sent.
    """

    @staticmethod
    def forward(ctx: Any, bucket: Bucket, unreduced: Tensor | None, *local: Tensor) -> Tensor:
        ctx.bucket = bucket
        ctx.reduces = unreduced is None
        ctx.rows = [part.shape[0] for part in local]
        return bucket.gather(local)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient = gradient.to(ctx.bucket.reduce_dtype)
        if ctx.reduces:
            return None, None, *ctx.bucket.average(gradient, ctx.rows)
        return None, gradient, *[None for _ in ctx.rows]


class Unpack(torch.autograd.Function):
    """Splits a gathered bucket, as a node of its own, so that gradients are freed before the collective.

    A parameter that this rank did not use gets zeros, so all ranks reduce alike.
    """

    @staticmethod
    def forward(ctx: Any, bucket: Bucket, gathered: Tensor) -> tuple[Tensor, ...]:
        ctx.bucket = bucket
        return bucket.unpack(gathered)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        return None, ctx.bucket.pack_gradients(gradients)


class NoteUse(torch.autograd.Function):
    """Gives an empty `marker` a gradient if a weight gets one, which shows outside a compiled graph too."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, marker: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: object, gradient: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        return gradient, None if gradient is None else gradient.new_empty(0, dtype=torch.float32)


def _padded(tensor: Tensor, rows: int) -> Tensor:
    missing = rows - tensor.shape[0]
    return F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, missing)) if missing else tensor


def always_recomputed(region: Callable[[], Any]) -> Any:
    """Run `region` in a compiled graph such that backward runs it again, whatever a policy around it says."""
    # The compiler ignores `preserve_rng_state`, so it can mark this as none of the user's checkpoints.
    return torch.utils.checkpoint.checkpoint(
        region, use_reentrant=False, context_fn=_must_recompute, preserve_rng_state=GATHER_MARK
    )


def _must_recompute() -> Any:
    level = torch.utils.checkpoint.CheckpointPolicy.MUST_RECOMPUTE
    return torch.utils.checkpoint.create_selective_checkpoint_contexts(lambda *_, **__: level)


_must_recompute.cache_hash = "must recompute everything"  # type: ignore[attr-defined]
