"""Offer the losses of logits: deferred ones, a list of chunks, or an ordinary tensor."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .._checks import (
    check_choice,
    check_class_weight,
    check_number,
    check_reduction,
    check_target,
    check_tensor,
)
from .._chunked.chunks import map_chunks
from .._chunked.formula import Formula
from .._compat import never_compiled
from .._loss.objectives import Reduction, TokenScores, head_cross_entropy, head_logprobs, mean_over
from .._precision import accumulation_dtype
from .._tiles.summary import target_weights
from .head_pass import HeadPass
from .source import LogitsSource
from .tensor import DeferredLogits

Divergence = Literal["forward_kl", "reverse_kl", "jensen_shannon"]


def chunked_cross_entropy(
    logits: Tensor | Sequence[Tensor],
    target: Tensor,
    *,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    z_loss: float = 0.0,
    denominator: float | Tensor | None = None,
) -> Tensor:
    """Return the cross-entropy of logits ``(..., classes)``, upcast to fp32 a chunk at a time.

    `target`, `reduction`, `ignore_index`, `label_smoothing`, `class_weight`, `z_loss`, `denominator`, the
    result and the errors are those of `linear_cross_entropy`.

    Args:
        logits: those of a chunked model, an ordinary tensor, or the list that
            `ChunkedHeadMixin.chunked_output` returns, whose chunks divide the last dimension of `target`.
    """
    options: dict[str, Any] = {
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
        "class_weight": class_weight,
        "z_loss": z_loss,
    }
    if isinstance(logits, (list, tuple)):
        return _list_cross_entropy(logits, target, reduction, denominator, options)
    formula, source = formula_and_source("logits", logits)
    loss = head_cross_entropy(
        formula,
        target,
        reduction=reduction,
        denominator=denominator,
        **source.loss_options(),
        **options,
    )
    return source.hand_out(loss)


# Chunk lengths fall into a new pattern of equalities at almost every length, and each would recompile.
@never_compiled
def _list_cross_entropy(
    chunks: Sequence[Tensor],
    target: Tensor,
    reduction: Reduction,
    denominator: float | Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    check_reduction(reduction, denominator)
    if not chunks or not all(isinstance(chunk, Tensor) and chunk.ndim >= 2 for chunk in chunks):
        raise ValueError("logits must be a non-empty list of tensors of the shape (..., tokens, classes).")
    lengths = [chunk.shape[-2] for chunk in chunks]
    check_target(target, (*chunks[0].shape[:-2], sum(lengths)), chunks[0].device)
    check_class_weight(options["class_weight"], target.device, chunks[0].shape[-1])
    parts = zip(chunks, target.split(lengths, -1), strict=True)
    losses = torch.cat([chunked_cross_entropy(*part, reduction="none", **options) for part in parts], -1)
    if reduction == "mean":
        weights = target_weights(target.long(), options["class_weight"], options["ignore_index"])
        return mean_over(losses, weights.to(losses.dtype), denominator)
    return losses.sum() if reduction == "sum" else losses


def chunked_logprobs(
    logits: Tensor,
    target: Tensor,
    *,
    temperature: float = 1.0,
    entropy: bool = False,
    prediction: bool = False,
    ignore_index: int = -100,
) -> Any:
    """Return what `token_logprobs` does, for the `logits` of a chunked model or for an ordinary tensor.

    `target`, `temperature`, `entropy`, `prediction`, `ignore_index` and the errors are as there.
    """
    check_number("temperature", temperature, positive=True)
    formula, source = formula_and_source("logits", logits)
    result = head_logprobs(
        tempered(formula, temperature),
        target,
        ignore_index,
        entropy,
        prediction,
        source.head_pass.chunk_bytes,
    )
    for tensor in result if isinstance(result, TokenScores) else [result]:
        if tensor is not None:
            source.hand_out(tensor)
    return result


def distillation_loss(
    student: Tensor,
    teacher: Tensor,
    *,
    divergence: Divergence = "forward_kl",
    temperature: float = 1.0,
    beta: float = 0.5,
    mask: Tensor | None = None,
    reduction: Reduction = "mean",
    denominator: float | Tensor | None = None,
) -> Tensor:
    """Return the divergence between two heads' distributions, without the full logits of either.

    The heads may differ in width. A chunk holds whole rows, so one row is the least memory. `reduction` and
    `denominator` are those of `linear_cross_entropy`.

    Args:
        student: logits ``(..., classes)`` from a chunked model or `linear_logits`.
        teacher: the same. It gets a gradient only if it requires one.
        divergence: ``"forward_kl"`` is KL(teacher || student), and ``"reverse_kl"`` the converse.
            ``"jensen_shannon"`` is ``beta KL(teacher || m) + (1 - beta) KL(student || m)``.
        temperature: divides both logits. The loss is not multiplied by its square.
        beta: the teacher's share in the mixture ``m``.
        mask: ``(...)``, true for the tokens that count. The others cost no work.

    Raises:
        ValueError: the logits differ in shape or device.
    """
    check_choice("divergence", divergence, ("forward_kl", "reverse_kl", "jensen_shannon"))
    check_number("temperature", temperature, positive=True)
    check_reduction(reduction, denominator)
    if not 0 < beta < 1:
        raise ValueError(f"beta must lie strictly between 0 and 1, got {beta}; its limits are the two KLs.")
    (students, student_source) = formula_and_source("student", student)
    (teachers, teacher_source) = formula_and_source("teacher", teacher)
    if teachers.shape != students.shape or teachers.device != students.device:
        raise ValueError(
            f"teacher is {teachers.shape} on {teachers.device} but student is {students.shape} on "
            f"{students.device}; slice a padded vocabulary with [..., :classes], or use .to(device)."
        )
    if mask is None:
        mask = torch.ones(students.shape[:-1], dtype=torch.bool, device=students.device)
    check_tensor("mask", mask, students.device)
    if mask.dtype != torch.bool or tuple(mask.shape) != students.shape[:-1]:
        raise ValueError(f"mask must be bool {students.shape[:-1]}, got {mask.dtype} {tuple(mask.shape)}.")

    def diverge(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
        dtype = accumulation_dtype(student_logits.dtype)
        log_q = student_logits.log_softmax(-1, dtype)
        log_p = teacher_logits.log_softmax(-1, dtype)
        if divergence != "jensen_shannon":
            return _kl(log_p, log_q) if divergence == "forward_kl" else _kl(log_q, log_p)
        mixture = torch.lerp(log_q.exp(), log_p.exp(), beta)
        log_m = mixture.clamp(min=torch.finfo(dtype).tiny).log()
        return beta * _kl(log_p, log_m) + (1 - beta) * _kl(log_q, log_m)

    formulas = [tempered(students, temperature), tempered(teachers, temperature)]
    temporaries = 12 if divergence == "jensen_shannon" else 6
    losses = map_chunks(
        diverge, formulas, student_source.head_pass.chunk_bytes, counted=mask, temporaries=temporaries
    )
    if reduction != "none":
        losses = losses.sum() if reduction == "sum" else mean_over(losses, mask, denominator)
    return teacher_source.hand_out(student_source.hand_out(losses))


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    p = log_p.exp()
    # A class that p rules out adds nothing, whatever q says of it.
    return (p * (log_p - log_q).where(p > 0, 0)).sum(-1)


def tempered(formula: Formula, temperature: float) -> Formula:
    if temperature == 1:
        return formula
    wide = Formula.call("cast", _widen, [formula])
    return Formula.call("div", torch.div, [wide, temperature])


def _widen(logits: Tensor) -> Tensor:
    return logits.to(accumulation_dtype(logits.dtype))


def formula_and_source(name: str, logits: Any) -> tuple[Formula, LogitsSource]:
    check_tensor(name, logits)
    if isinstance(logits, DeferredLogits):
        source = logits.pending_source()
        if source is not None:
            source.head_pass.accounted_for = True
            return source.checked_formula(), source
        logits = logits.compute("one of their views was written to")
    if logits.ndim == 0 or not logits.is_floating_point():
        raise TypeError(f"{name} must be floats (..., classes), got {logits.dtype} {tuple(logits.shape)}.")
    formula = Formula.of(logits)
    return formula, LogitsSource(formula, [], HeadPass(None, for_loss=False, reported=[]))
