"""Give a transformer class of your own a chunked output and the fused loss, by inheritance."""

from typing import Any, TypeGuard

import torch.nn.functional as F
from torch import Tensor, nn

from .._checks import check_chunk_bytes, check_number
from .._compat import (
    DYNAMO_TRACES_TENSOR_SUBCLASSES,
    compiled_if_dynamo_traces_subclasses,
    has_hooks,
    is_ordinary,
    never_compiled,
    runs_while_tracing,
)
from .._deferred.head_pass import HeadPass
from .._deferred.logit_losses import chunked_cross_entropy
from .._loss.linear_losses import linear_cross_entropy
from .projection import call_deferring, join_projections


class ChunkedHeadMixin:
    """Adds a chunked projection and the fused loss to an `nn.Module`. It needs no ``__init__`` call.

    The head is ``get_output_embeddings()``, ``self.output``, ``self.lm_head`` or ``self.head``. Override
    `output_head` for another; for a tied head, return the `nn.Embedding`. `chunked_output` is never compiled,
    since torch 2.4 would compile it again for each length.
    """

    num_output_chunks: int = 0

    def output_head(self) -> nn.Module:
        """Return the module that makes the logits, or the `nn.Embedding` whose weight a tied head shares.

        By default ``get_output_embeddings()``, ``self.output``, ``self.lm_head`` or ``self.head``.
        Override it for any other.
        """
        head = self.get_output_embeddings() if hasattr(self, "get_output_embeddings") else None
        for name in ("output", "lm_head", "head"):
            if head is None:
                head = getattr(self, name, None)
        if not callable(head):
            raise AttributeError(
                f"{type(self).__name__} has no `output`, `lm_head` or `head`. Override output_head() to "
                "return the module that makes the logits, or the embedding that the head is tied to."
            )
        return head  # type: ignore[no-any-return]

    def set_num_output_chunks(self, num_output_chunks: int) -> None:
        """Set how many chunks `chunked_output` makes. 0, the default, tells your forward not to chunk."""
        if type(num_output_chunks) is not int or num_output_chunks < 0:
            raise ValueError(f"num_output_chunks must be a whole number from 0, got {num_output_chunks!r}.")
        self.num_output_chunks = num_output_chunks

    # Workaround (no fix up to torch 2.16): Dynamo guards on the sizes of uneven chunks, so new sequence
    # lengths recompile until the cache limit ends the run. For `chunk`, see
    # https://github.com/pytorch/pytorch/issues/139936.
    @never_compiled
    def chunked_output(self, hidden: Tensor) -> list[Tensor]:
        """Return the logits of ``(..., tokens, width)`` as a list that divides the tokens.

        `chunked_cross_entropy` takes that list. With fewer tokens than chunks, the last chunks are empty.
        """
        head = self.output_head()
        chunks = hidden.tensor_split(max(1, self.num_output_chunks), dim=-2)
        return [
            F.linear(chunk, head.weight) if isinstance(head, nn.Embedding) else head(chunk)
            for chunk in chunks
        ]

    def fused_loss(self, hidden: Tensor, target: Tensor, **options: Any) -> Tensor:
        """Return the cross-entropy of the head on `hidden`, holding neither the logits nor a list of them.

        Takes the options of `linear_cross_entropy`, except `group`. Adapters and hooks on the head apply.
        """
        if DYNAMO_TRACES_TENSOR_SUBCLASSES:  # Dynamo must then not see the head before its class changes.
            _join_head(self)
        head = self.output_head()
        if isinstance(head, nn.Embedding):
            return linear_cross_entropy(hidden, head.weight, target, **options)
        if _is_bare_linear(head):
            return linear_cross_entropy(hidden, head.weight, target, head.bias, **options)
        if not isinstance(head, nn.Module):
            raise TypeError(
                f"fused_loss needs the head to be an nn.Module, not a {type(head).__name__}. For a tied "
                "head, override output_head() to return the embedding."
            )
        return _module_loss(head, hidden, target, **options)


def _is_bare_linear(head: object) -> TypeGuard[nn.Linear]:
    return type(head) is nn.Linear and is_ordinary(head.weight) and not has_hooks(head)


@runs_while_tracing
def _join_head(model: ChunkedHeadMixin) -> None:
    head = model.output_head()
    if isinstance(head, nn.Module) and not isinstance(head, nn.Embedding) and not _is_bare_linear(head):
        join_projections(head)


@compiled_if_dynamo_traces_subclasses
def _module_loss(
    head: nn.Module,
    hidden: Tensor,
    target: Tensor,
    *,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    chunk_bytes: int | None = None,
    **options: Any,
) -> Tensor:
    check_chunk_bytes(chunk_bytes)
    check_number("logit_scale", logit_scale, positive=True)
    if not DYNAMO_TRACES_TENSOR_SUBCLASSES:
        join_projections(head)
    head_pass = HeadPass(chunk_bytes, for_loss=True, reported=[])
    logits = call_deferring(head, head_pass, head, (hidden,), {})
    if logit_scale != 1:
        logits = logits * logit_scale
    if softcap is not None:
        check_number("softcap", softcap, positive=True)
        logits = (logits / softcap).tanh() * softcap
    return chunked_cross_entropy(logits, target, **options)
