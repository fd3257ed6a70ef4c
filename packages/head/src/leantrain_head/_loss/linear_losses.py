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

    It takes one GEMM without gradients, two for a frozen head, and three for a trained one in fp32. A 16-bit
    head or ``reduction="none"`` takes three if all logits fit `chunk_bytes`, and up to four if not. A
    checkpoint around the loss wastes the forward's work.

    Autocast applies. The softmax and all sums are in fp32, so the error is that of the plain loss, or up to
    1.3 times that while all logits are near zero. fp16 gradients do not underflow before a loss scale reaches
    them. A second derivative computes the full logits, with a warning, and raises under compile or with a
    sharded vocabulary. To the compiler the loss is one operator, which CUDA graphs leave out.

    Args:
        hidden: ``(..., width)``, in fp16, bf16, fp32 or fp64.
        weight: ``(classes, width)``; or this rank's classes, with `group` or as a ``Shard(0)`` DTensor.
        target: ``(...)``, the class of each token. It is not shifted.
        bias: ``(classes,)``.
        reduction: "mean", "sum", or "none" for a loss for each token.
        ignore_index: tokens with this target cost no work. Counting them makes the host wait for a GPU once.
        label_smoothing: as in `F.cross_entropy`.
        class_weight: ``(classes,)``, the `weight` argument of `F.cross_entropy`.
        logit_scale: multiplies the logits, bias included.
        softcap: after the scale, logits become ``softcap * tanh(logits / softcap)``.
        z_loss: adds this times the squared log-sum-exp to the loss of each token.
        denominator: divides the sum in place of the mean's own count. For gradient accumulation, pass the
            number of counted tokens in all micro-batches.
        chunk_bytes: the most memory for logits, which is held until backward. By default 48 MiB on a CPU and
            1 GiB elsewhere. Copies of a very long batch's hidden states come on top.
        group: the ranks that each hold some of the classes, in rank order, and all the same tokens. They
            exchange a few numbers for each token and the gradient of `hidden`, but never logits.

    Returns:
        The loss, in fp32 or for fp64 inputs in fp64. If every token is ignored, it and its gradients are
        zero, where `F.cross_entropy` gives NaN.

    Raises:
        IndexError: a target is neither a class nor `ignore_index`.
        ValueError: shapes or devices do not match.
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

    `hidden`, `weight`, `target`, `bias`, `ignore_index`, `logit_scale`, `softcap`, `chunk_bytes`, `group` and
    the errors are those of `linear_cross_entropy`.

    Args:
        temperature: divides the logits, after the scale and the soft cap.
        entropy: also return each token's entropy. Its gradient may cost one more GEMM.
        prediction: also return each token's most likely class; `ignore_index` where it is ignored.

    Returns:
        A tensor in the shape of `target`, or `TokenScores` if `entropy` or `prediction` is set.
    """
    head = linear_head(hidden, weight, bias, logit_scale, softcap, group, temperature)
    return head_logprobs(head, target, ignore_index, entropy, prediction, chunk_bytes)
