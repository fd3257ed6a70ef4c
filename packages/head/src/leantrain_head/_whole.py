"""Compute the full logits after all, and say so."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ._compat import runs_while_tracing


class FullLogitsWarning(UserWarning):
    """A head that was meant to be chunked computed all of its logits, or was bypassed."""


_chunked_losses = 0


def note_a_chunked_loss() -> None:
    global _chunked_losses
    _chunked_losses += 1


def chunked_losses() -> int:
    """Return a number that rises whenever a chunked loss runs forward or backward."""
    return _chunked_losses


@runs_while_tracing
def warn_of_full_logits(reason: str) -> None:
    warnings.warn(f"The full logits were computed, because {reason}.", FullLogitsWarning, stacklevel=2)


def backward_is_differentiated() -> bool:
    """Tell, in a backward, whether it was called with `create_graph`."""
    return not torch.compiler.is_compiling() and torch.is_grad_enabled()


def differentiable_gradients(
    function: Callable[..., Tensor], tensors: Sequence[Tensor], upstream: Tensor
) -> list[Tensor | None]:
    """Return the gradients of ``function(*tensors)`` with their own graph, which no sweep can give."""
    warn_of_full_logits("a second derivative needs them")
    # Through views, or the gradient of a tied weight would take in the path through the hidden states.
    views = [tensor.view_as(tensor) if tensor.requires_grad else tensor for tensor in tensors]
    wanted = [view for view in views if view.requires_grad]
    result = function(*views)
    if not result.requires_grad:
        return [None] * len(views)
    found = iter(torch.autograd.grad(result, wanted, upstream, create_graph=True, allow_unused=True))
    return [next(found) if view.requires_grad else None for view in views]
