"""Work on a tile in plain torch operations: the path for any device, and the kernels' reference."""

import torch
from torch import Tensor

from .._precision import accumulation_dtype
from .settings import Settings
from .summary import SUMMARY_ROWS, Coefficients, Summary


def summarize(tile: Tensor, target: Tensor, smoothing: Tensor | None, settings: Settings) -> Tensor:
    """Summarize a tile of projections and leave it unchanged. Columns count from the tile's first."""
    return exponentiate(tile.to(accumulation_dtype(tile.dtype), copy=True), target, smoothing, settings)


def exponentiate(tile: Tensor, target: Tensor, smoothing: Tensor | None, settings: Settings) -> Tensor:
    """Summarize an fp32 or fp64 tile, and overwrite it with ``exp(logits - peak)``."""
    logits = _to_logits(tile, settings)
    summary = logits.new_zeros(SUMMARY_ROWS, len(tile))
    rows = Summary(*summary)
    lowest = torch.finfo(logits.dtype).min
    # A floor keeps a tile of -inf from turning into NaN.
    torch.clamp(logits.amax(1), min=lowest, out=rows.peak)
    column, inside = _locate(target, tile)
    rows.target.copy_(logits.gather(1, column).where(inside, 0)[:, 0])
    if settings.predict:
        rows.predicted.copy_(logits.argmax(1))
    shifted = logits.sub_(rows.peak[:, None])
    if smoothing is not None:
        rows.mass.copy_(smoothing.sum())
        rows.gap.sub_(shifted.mv(smoothing))
    floored = shifted.clamp(min=lowest) if settings.entropy else None
    torch.sum(shifted.exp_(), 1, out=rows.total)
    if floored is not None:
        torch.sum(floored.mul_(tile), 1, out=rows.moment)
    return summary


def write_gradient(
    tile: Tensor, target: Tensor, smoothing: Tensor | None, coefficients: Tensor, settings: Settings
) -> None:
    """Overwrite a tile of projections with their gradient."""
    by = Coefficients(*coefficients[:, :, None])
    logits = _to_logits(tile.to(accumulation_dtype(tile.dtype)), settings)
    slope = None if settings.softcap is None else logits.div(settings.softcap).square_().neg_().add_(1)
    shifted = logits.sub_(by.peak)
    factor = by.softmax
    if settings.entropy:
        # exp() is zero long before the floor, which keeps -inf out of the product.
        factor = shifted.clamp(min=-1e3).mul_(by.entropy).add_(by.softmax)
    gradient = _add_targets(shifted.exp_().mul_(factor), target, smoothing, by)
    if slope is not None:
        gradient.mul_(slope)
    if gradient is not tile:
        tile.copy_(gradient)


def exponentials_to_gradient(
    tile: Tensor, peak: Tensor, target: Tensor, smoothing: Tensor | None, coefficients: Tensor
) -> None:
    """Do `write_gradient` for a tile that `exponentiate` left with this `peak`.

    Soft-caps and entropy need the logits themselves.
    """
    by = Coefficients(*coefficients[:, :, None])
    _add_targets(tile.mul_((peak[:, None] - by.peak).exp_().mul_(by.softmax)), target, smoothing, by)


def narrow(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return ``gradient * factor`` in `dtype`. This may overwrite `gradient`."""
    return gradient.mul_(factor).to(dtype)


def _add_targets(gradient: Tensor, target: Tensor, smoothing: Tensor | None, by: Coefficients) -> Tensor:
    column, inside = _locate(target, gradient)
    gradient.scatter_add_(1, column, by.onehot.where(inside, 0))
    return gradient if smoothing is None else gradient.addcmul_(by.smoothing, smoothing)


def _to_logits(tile: Tensor, settings: Settings) -> Tensor:
    if settings.softcap is not None:
        return tile.mul_(settings.scale / settings.softcap).tanh_().mul_(settings.softcap)
    return tile if settings.scale == 1 else tile.mul_(settings.scale)


def _locate(target: Tensor, tile: Tensor) -> tuple[Tensor, Tensor]:
    column = target.clamp(0, tile.shape[1] - 1)
    return column[:, None], (column == target)[:, None]
