"""Accumulate gradients, count tokens and clip, alike in all modes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _compat
from .._layout import is_dtensor, layout_of, reshard, wrapper_of
from .traced import hold_gradients_back

_held_back: list[nn.Module] = []


@contextmanager
def no_sync(model: nn.Module, enabled: bool = True) -> Iterator[None]:
    """Backward passes in here send no gradients: each rank keeps their whole sum. The next one outside
    reduces it. Put the forward pass inside too."""
    mode, root = layout_of(model).mode, wrapper_of(_compat.uncompiled(model))
    if not enabled or root in _held_back:
        yield
        return
    _held_back.append(root)
    try:
        if mode == "fsdp1":
            with root.no_sync():
                yield
            return
        if mode == "fsdp2":
            root.set_requires_gradient_sync(False)
        else:
            hold_gradients_back(root, syncs=lambda: root not in _held_back)
        yield
    finally:
        _held_back.remove(root)
        if mode == "fsdp2":
            root.set_requires_gradient_sync(True)


def token_denominator(model: nn.Module, tokens: int | Tensor) -> Tensor:
    """Return the divisor that turns this rank's *summed* loss into its share of the mean of all tokens.

    `tokens` counts this rank's targets in the whole step. The result is the mean count of the ranks,
    because gradients are averaged over them.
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
    """Scale the gradients to a 2-norm of at most `max_norm`. Returns the norm before, alike on all ranks."""
    layout = layout_of(model)
    reshard(model)
    parameters = wrapper_of(model).parameters()
    gradients: list[Any] = [parameter.grad for parameter in parameters if parameter.grad is not None]
    local = [gradient.to_local() if is_dtensor(gradient) else gradient for gradient in gradients]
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
