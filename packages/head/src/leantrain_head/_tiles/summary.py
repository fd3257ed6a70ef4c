"""Define the *summary*: the few numbers per token from which every loss, and its gradient, follows.

A summary of some columns of the logits merges with a summary of other columns, whether those come from
another tile or from another rank. It gives the *token values* that losses are made of, and the *coefficients*
that turn logits into their gradient. All sums are taken relative to the row's largest logit, so a large
common offset costs no precision.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .settings import Settings


class Summary(NamedTuple):
    """Names the rows of a ``(7, tokens)`` tensor, over logits ``z`` and label-smoothing weights ``w``."""

    peak: Tensor  # max z
    total: Tensor  # sum exp(z - peak)
    target: Tensor  # z at the target, or 0 if it lies in other columns
    mass: Tensor  # sum w
    gap: Tensor  # sum w (peak - z)
    moment: Tensor  # sum exp(z - peak) (z - peak)
    predicted: Tensor  # argmax z; a float holds it exactly up to 2**24 classes


SUMMARY_ROWS = len(Summary._fields)


class TokenValues(NamedTuple):
    """Holds the differentiable quantities of each token, or the gradients that arrive for them."""

    logprob: Tensor  # log p at the target
    logsumexp: Tensor
    smoothed: Tensor  # -sum w log p
    entropy: Tensor


class Coefficients(NamedTuple):
    """Names the rows of a ``(6, tokens)`` tensor that turns logits into their gradient.

    With ``s = z - peak``, it is ``exp(s) (softmax + entropy s) + onehot [column is target] + smoothing w``.
    """

    peak: Tensor
    target: Tensor
    softmax: Tensor
    entropy: Tensor
    onehot: Tensor
    smoothing: Tensor


def blank_summary(tokens: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the summary of ignored tokens, whose token values are zero."""
    summary = torch.zeros(SUMMARY_ROWS, tokens, dtype=dtype, device=device)
    Summary(*summary).total.fill_(1)
    return summary


def merge(summaries: Tensor) -> Tensor:
    """Reduce ``(parts, 7, tokens)``, with the parts in column order, to ``(7, tokens)``."""
    if len(summaries) == 1:
        return summaries[0]
    parts = Summary(*summaries.unbind(1))
    peak, best_part = parts.peak.max(0)
    drop = peak - parts.peak
    rescale = torch.exp(-drop)
    merged = Summary(
        peak=peak,
        total=(rescale * parts.total).sum(0),
        target=parts.target.sum(0),
        mass=parts.mass.sum(0),
        gap=(parts.gap + drop * parts.mass).sum(0),
        moment=(rescale * parts.moment - rescale * drop * parts.total).sum(0),
        predicted=parts.predicted.gather(0, best_part[None])[0],
    )
    return torch.stack(merged)


def token_values(summary: Tensor) -> TokenValues:
    rows = Summary(*summary.unbind())
    log_total = rows.total.log()
    return TokenValues(
        logprob=(rows.target - rows.peak) - log_total,
        logsumexp=rows.peak + log_total,
        smoothed=rows.gap + rows.mass * log_total,
        entropy=log_total - rows.moment / rows.total,
    )


def values_of_logits(
    logits: Tensor, column: Tensor, class_weight: Tensor | None, settings: Settings
) -> TokenValues:
    """Compute token values from whole rows, for autograd to differentiate. `column` holds the targets."""
    logprobs = logits.log_softmax(-1)
    logprob = logprobs.gather(-1, column)[:, 0]
    smoothed = entropy = torch.zeros_like(logprob)
    # This only serves to detect a changed weight.
    logsumexp = (logits.gather(-1, column)[:, 0] - logprob).detach().nan_to_num(0, 0, 0)
    if settings.z_loss:
        logsumexp = logits.logsumexp(-1)
    if settings.label_smoothing:
        smoothed = -(logprobs if class_weight is None else logprobs * class_weight).mean(-1)
    if settings.entropy:
        entropy = -(logprobs.exp() * logprobs.clamp(min=-1e3)).sum(-1)
    return TokenValues(logprob, logsumexp, smoothed, entropy)


def coefficients(summary: Tensor, upstream: TokenValues, scale: float) -> Coefficients:
    """Apply the chain rule from the token values back to the logits, as they were before `scale`."""
    rows = Summary(*summary)
    softmax = upstream.logsumexp - upstream.logprob + upstream.smoothed * rows.mass
    softmax = softmax + upstream.entropy * rows.moment / rows.total
    return Coefficients(
        peak=rows.peak,
        target=rows.target,
        softmax=scale * softmax / rows.total,
        entropy=-scale * upstream.entropy / rows.total,
        onehot=scale * upstream.logprob,
        smoothing=-scale * upstream.smoothed,
    )


def with_whole_target(by: Coefficients, softcap: float | None) -> Coefficients:
    """Put all of the target's gradient but the smoothing into `onehot`, since exponentials are zero there."""
    whole = torch.addcmul(by.onehot, by.softmax, (by.target - by.peak).exp())
    return by._replace(onehot=whole if softcap is None else whole * (1 - (by.target / softcap).square()))


def target_weights(target: Tensor, class_weight: Tensor | None, ignore_index: int) -> Tensor:
    """Return what each token counts for in a mean: its class weight, or 1; and 0 if it is ignored."""
    counted = target != ignore_index
    if class_weight is None:
        return counted
    # Clamped so that a bad target reaches the check that names it.
    return class_weight[target.clamp(0, class_weight.shape[0] - 1)] * counted


def cross_entropy(values: TokenValues, weights: Tensor, settings: Settings) -> Tensor:
    loss = -(1 - settings.label_smoothing) * values.logprob * weights
    if settings.label_smoothing:
        loss = loss + settings.label_smoothing * values.smoothed
    if settings.z_loss:
        loss = loss + settings.z_loss * values.logsumexp.square()
    return loss


def cross_entropy_upstream(values: TokenValues, weights: Tensor, settings: Settings) -> TokenValues:
    """Return the derivative of `cross_entropy` with respect to `values`."""
    ones = torch.ones_like(values.logprob)
    return TokenValues(
        logprob=-(1 - settings.label_smoothing) * ones * weights,
        logsumexp=2 * settings.z_loss * values.logsumexp,
        smoothed=settings.label_smoothing * ones,
        entropy=0 * ones,
    )
