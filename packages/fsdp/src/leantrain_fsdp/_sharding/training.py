"""Accumulate gradients, count tokens and clip, alike in all modes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat import reshard
from .._layout import layout_of, local_part, wrapper_of
from .gradient_sync import GradientSync


@contextmanager
def no_sync(model: nn.Module, enabled: bool = True) -> Iterator[None]:
    """Return a context in which a sharded `model` sends no gradients, if `enabled`.

    Put the forward pass inside too. Each rank keeps its whole sum, which the next backward outside reduces,
    unless `zero_grad` drops it first. Until then ``.grad`` does not show it, and stepping or clipping raises.
    """
    gradient_sync = _gradient_sync_of(model)
    if not enabled or not gradient_sync.syncs:
        yield
        return
    gradient_sync.syncs = False
    try:
        with gradient_sync.no_sync():
            yield
    finally:
        gradient_sync.syncs = True


def _gradient_sync_of(model: nn.Module) -> GradientSync:
    layout_of(model)  # This refuses a model that is not sharded.
    gradient_sync: GradientSync = next(
        vars(part)["_gradient_sync"] for part in model.modules() if "_gradient_sync" in vars(part)
    )
    return gradient_sync


def token_denominator(model: nn.Module, tokens: int | Tensor) -> Tensor:
    """Return the divisor that turns this rank's *summed* loss into its share of the mean of all tokens.

    That is the mean count of the ranks, because gradients are averaged over them.

    Args:
        model: a sharded model.
        tokens: this rank's targets in the whole step, which may be none.
    """
    layout = layout_of(model)
    total = torch.as_tensor(tokens).to(layout.device, torch.int64, copy=True)
    if total.numel() != 1:
        raise ValueError("tokens must be one count, such as (labels != -100).sum().")
    for group in layout.groups:
        dist.all_reduce(total, group=group)
    return total.reshape(()).clamp(min=1) / layout.mesh.size()


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scale the gradients of a sharded `model` to a 2-norm of at most `max_norm`. Return the norm before."""
    layout = layout_of(model)
    gradient_sync = _gradient_sync_of(model)
    reshard(model)
    parameters = list(wrapper_of(model).parameters())
    gradient_sync.refuse_if_held_back(parameters)
    local = [local_part(parameter.grad) for parameter in parameters if parameter.grad is not None]
    wide = [torch.promote_types(part.dtype, torch.float32) for part in local]
    norms = [
        torch.linalg.vector_norm(part, dtype=dtype).float() for part, dtype in zip(local, wide, strict=True)
    ]
    squares = torch.stack([torch.zeros((), device=layout.device), *norms]).square().sum()
    dist.all_reduce(squares, group=layout.shard_group)
    norm = squares.sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for part in local:
        part.mul_(factor)
    return norm
