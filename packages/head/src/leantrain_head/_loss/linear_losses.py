"""Offer the losses of a linear head on bare tensors."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from .linear_head import linear_head
from .objectives import Reduction, head_cross_entropy, head_logprobs

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    denominator: float | Tensor | None = None,
    chunk_bytes: int | None = None,
    group: "ProcessGroup | None" = None,
) -> Tensor:
    """Return ``F.cross_entropy(F.linear(hidden, weight, bias), target)`` without the full logits.

    The loss is fp32 (fp64 for fp64 inputs). If every token is ignored, it and its gradients are zero.

    Args:
        hidden: ``(..., width)``.
        weight: ``(classes, width)``; or this rank's classes, with `group` or as a ``Shard(0)`` DTensor.
        target: ``(...)``, the class of each token. It is not shifted.
        class_weight: ``(classes,)``, the `weight` argument of `F.cross_entropy`.
        logit_scale: multiplies the logits, bias included.
        softcap: after the scale, logits become ``softcap * tanh(logits / softcap)``.
        z_loss: adds this times the squared log-sum-exp to the loss of each token.
        denominator: divides the sum in place of the mean's own count. For gradient accumulation, pass
            the number of counted tokens in all micro-batches.
        chunk_bytes: the most memory for logits. By default 48 MiB on a CPU and 1 GiB elsewhere.
        group: the ranks that each hold a run of the classes, in rank order, and the same tokens.
    """
    return head_cross_entropy(
        linear_head(hidden, weight, bias, logit_scale, softcap, group),
        target,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        class_weight=class_weight,
        z_loss=z_loss,
        denominator=denominator,
        chunk_bytes=chunk_bytes,
    )


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    entropy: bool = False,
    prediction: bool = False,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    chunk_bytes: int | None = None,
    group: "ProcessGroup | None" = None,
) -> Any:
    """Return the log-probability of each target, without the full logits; 0 where the target is ignored.

    The other arguments are those of `linear_cross_entropy`.

    Args:
        temperature: divides the logits, after the scale and the soft-cap.
        entropy: also return each token's entropy, which is differentiable too.
        prediction: also return each token's most likely class; `ignore_index` where it is ignored.

    Returns:
        A tensor in the shape of `target`, or `TokenScores` if `entropy` or `prediction` is set.
    """
    head = linear_head(hidden, weight, bias, logit_scale, softcap, group, temperature)
    return head_logprobs(head, target, ignore_index, entropy, prediction, chunk_bytes)
