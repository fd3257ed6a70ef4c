"""Compute cross-entropy and log-probabilities: on the fused path for a linear head, else in chunks."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .._checks import (
    check_chunk_bytes,
    check_class_weight,
    check_number,
    check_reduction,
    check_target,
    check_traced_target,
)
from .._chunked.chunks import map_chunks
from .._chunked.formula import Formula
from .._compat import is_traced
from .._counting import Expectation, over_counted
from .._fused.autograd import fused_loss_sum, fused_values, sums_at_once
from .._fused.sweep import Operands
from .._precision import accumulation_dtype
from .._tiles.settings import Settings
from .._tiles.summary import TokenValues, cross_entropy, target_weights, token_values, values_of_logits
from .linear_head import LinearHead, as_linear_head

Reduction = Literal["mean", "sum", "none"]


class TokenScores(NamedTuple):
    """Holds per-token results in the shape of the target. Those that were not asked for are None."""

    logprobs: Tensor
    entropy: Tensor | None
    prediction: Tensor | None


class Witness:
    """Holds what a loss found for each token, and tells whether the head would still give that."""

    def __init__(
        self, head: LinearHead | Formula, target: Tensor, settings: Settings, kept: Tensor | TokenValues
    ) -> None:
        self._head = head
        self._target = target.clone()
        self._settings = settings
        self._kept = kept if isinstance(kept, Tensor) else TokenValues(*[each.detach() for each in kept])

    @torch.no_grad()
    def still_holds(self) -> bool:
        then = token_values(self._kept) if isinstance(self._kept, Tensor) else self._kept
        now = _values(self._head, self._target, None, self._settings)[0]
        dtype = self._settings.dtype
        # Another kernel may round a 16-bit logit the other way, or sum a wider one in another order.
        rounding = torch.finfo(dtype).eps * (4 if dtype.itemsize == 2 else 64)
        tolerance = rounding * (1 + then.logprob.abs() + then.logsumexp.abs())
        return not ((now.logprob - then.logprob).abs() > tolerance).any()


def head_cross_entropy(
    head: LinearHead | Formula,
    target: Tensor,
    *,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    z_loss: float = 0.0,
    denominator: float | Tensor | None = None,
    chunk_bytes: int | None = None,
    expectation: Expectation | None = None,
    keep: Callable[[Witness], None] | None = None,
) -> Tensor:
    """Return the loss. `keep` gets a witness of the head as it is now."""
    check_reduction(reduction, denominator)
    check_number("label_smoothing", label_smoothing, most=1)
    check_number("z_loss", z_loss)
    head, flat = _prepare(head, target, class_weight, chunk_bytes)
    settings = _settings(head, ignore_index, chunk_bytes, label_smoothing=label_smoothing, z_loss=z_loss)
    if class_weight is not None:
        # Backward reads it, so it must not change.
        class_weight = class_weight.to(accumulation_dtype(settings.dtype), copy=True)
    weights = target_weights(flat, class_weight, ignore_index)
    if expectation is not None:
        expectation.apply_to(flat)
    kept: Tensor | TokenValues
    operands = _operands(head, flat, class_weight) if isinstance(head, LinearHead) else None
    if operands is not None and reduction != "none" and sums_at_once(operands, settings):
        losses, kept = fused_loss_sum(operands, settings)
    else:
        kept = _values(head, flat, class_weight, settings)[0]
        losses = cross_entropy(kept, weights, settings)
    if keep is not None:
        keep(Witness(head, flat, settings, kept))
    if reduction == "none":
        return losses.reshape(target.shape)
    return losses.sum() if reduction == "sum" else mean_over(losses, weights, denominator)


def head_logprobs(
    head: LinearHead | Formula,
    target: Tensor,
    ignore_index: int,
    entropy: bool,
    prediction: bool,
    chunk_bytes: int | None,
) -> Tensor | TokenScores:
    head, flat = _prepare(head, target, None, chunk_bytes)
    settings = _settings(head, ignore_index, chunk_bytes, entropy=entropy, predict=prediction)
    values, predicted = _values(head, flat, None, settings)
    # The result is no view, so that callers may write to it.
    logprobs = values.logprob.reshape(target.shape).clone()
    if not (entropy or prediction):
        return logprobs
    return TokenScores(
        logprobs,
        values.entropy.reshape(target.shape).clone() if entropy else None,
        predicted.where(flat != ignore_index, ignore_index).reshape(target.shape) if prediction else None,
    )


def head_report(
    formula: Formula,
    target: Tensor,
    chunk_bytes: int | None,
    expectation: Expectation | None,
    *,
    entropy: bool = False,
    mean: bool = False,
    predict: bool = False,
) -> tuple[TokenValues, Tensor]:
    """Return log-probabilities to train on, and more values for metrics, all in the shape of `target`.

    With `mean`, ``logsumexp - smoothed`` is the mean logit. A gradient for the metrics is right, but slower.
    """
    head, flat = _prepare(formula, target, None, chunk_bytes)
    if expectation is not None:
        expectation.apply_to(flat)
    # A compiled backward gets a gradient for every value.
    only_reports = not torch.compiler.is_compiling()
    settings = _settings(
        head,
        -100,
        chunk_bytes,
        label_smoothing=float(mean),
        entropy=entropy,
        predict=predict,
        only_reports=only_reports,
    )
    values, predicted = _values(head, flat, None, settings)
    return TokenValues(*[each.reshape(target.shape).clone() for each in values]), predicted.reshape(
        target.shape
    )


def mean_over(losses: Tensor, weights: Tensor, denominator: float | Tensor | None) -> Tensor:
    """Divide the summed losses by `denominator`, or by the sum of the weights.

    The mean over nothing is zero, with zero gradients, so that an empty batch cannot poison a run.
    """
    total = losses.sum()
    if denominator is None:
        count = weights.sum()
    elif isinstance(denominator, Tensor):
        count = denominator.reshape(()).to(total.device)
    else:
        count = total.new_ones(()) * denominator
    count = count.to(total.dtype)
    return total / count.where(count != 0, 1)


def _prepare(
    head: LinearHead | Formula, target: Tensor, class_weight: Tensor | None, chunk_bytes: int | None
) -> tuple[LinearHead | Formula, Tensor]:
    if isinstance(head, Formula):
        shape = head.shape
        device = head.device
        classes = head.classes
        linear = as_linear_head(head)
    else:
        shape = head.hidden.shape
        device = head.hidden.device
        linear = head
        classes = head.weight.shape[0]
    check_chunk_bytes(chunk_bytes)
    check_target(target, shape[:-1], device)
    # The size of a sharded vocabulary is only known once the ranks have compared theirs.
    check_class_weight(class_weight, device, classes if linear is None or linear.group is None else None)
    return head if linear is None else linear, target.reshape(-1).long()


def _settings(
    head: LinearHead | Formula,
    ignore_index: int,
    chunk_bytes: int | None,
    *,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    entropy: bool = False,
    predict: bool = False,
    only_reports: bool = False,
) -> Settings:
    if not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index must be an int, got {ignore_index!r}.")
    scale, softcap, group = (
        (head.scale, head.softcap, head.group) if isinstance(head, LinearHead) else (1.0, None, None)
    )
    return Settings(
        head.dtype,
        ignore_index,
        label_smoothing,
        z_loss,
        scale,
        softcap,
        entropy,
        predict,
        chunk_bytes,
        group,
        only_reports,
    )


def _operands(head: LinearHead, target: Tensor, class_weight: Tensor | None) -> Operands:
    hidden = head.hidden.reshape(target.shape[0], head.weight.shape[1])
    return Operands(hidden, head.weight, head.bias, target, class_weight)


def _values(
    head: LinearHead | Formula, target: Tensor, class_weight: Tensor | None, settings: Settings
) -> tuple[TokenValues, Tensor]:
    if isinstance(head, LinearHead):
        return fused_values(_operands(head, target, class_weight), settings)

    def values_of(logits: Tensor, column: Tensor) -> Tensor:
        logits = logits.to(accumulation_dtype(logits.dtype))
        values = values_of_logits(logits, column, class_weight, settings)
        predicted = logits.argmax(-1) if settings.predict else torch.zeros_like(values.logprob)
        return torch.stack([*values, predicted.to(logits.dtype)], -1)

    columns = Formula.of(target.clamp(0, head.classes - 1).reshape((*head.shape[:-1], 1)))
    temporaries = 6 if settings.entropy or settings.z_loss else 3

    def over(counted: Tensor) -> Tensor:
        formulas = [head, columns]
        return map_chunks(values_of, formulas, settings.chunk_bytes, counted=counted, temporaries=temporaries)

    if is_traced(target):
        check_traced_target(target, head.classes, settings.ignore_index)
        stacked = over(target != settings.ignore_index)
    else:
        stacked = over_counted(target, settings.ignore_index, head.classes, over)
    columns_of_values = stacked.reshape(-1, 5).unbind(-1)
    return TokenValues(*columns_of_values[:4]), columns_of_values[4].long()
