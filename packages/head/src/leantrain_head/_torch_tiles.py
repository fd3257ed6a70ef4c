"""Per-tile work in plain torch operations: the path for any device, and the kernels' reference."""

import torch
from torch import Tensor

from ._settings import Settings, accumulation_dtype
from ._summary import SUMMARY_ROWS, Coefficients, Summary


def summarize(tile: Tensor, target: Tensor, smoothing: Tensor | None, settings: Settings) -> Tensor:
    """Summarize a tile of projections and leave it unchanged. Columns count from the tile's first."""
    logits = _logits(tile, settings)
    summary = logits.new_zeros(SUMMARY_ROWS, len(tile))
    rows = Summary(*summary)
    lowest = torch.finfo(logits.dtype).min
    # A floor keeps a tile of -inf from turning into NaN.
    torch.clamp(logits.amax(1), min=lowest, out=rows.peak)
    column, inside = _locate(target, tile)
    rows.target.copy_(logits.gather(1, column).where(inside, 0)[:, 0])
    if settings.predict:
        rows.predicted.copy_(logits.argmax(1))
    shifted = logits - rows.peak[:, None]
    if smoothing is not None:
        rows.mass.copy_(smoothing.sum())
        rows.gap.sub_(shifted.mv(smoothing))
    if settings.entropy:
        exponentials = shifted.exp()
        torch.sum(shifted.clamp_(min=lowest).mul_(exponentials), 1, out=rows.moment)
    else:
        exponentials = shifted.exp_()
    torch.sum(exponentials, 1, out=rows.total)
    return summary


def write_gradient(
    tile: Tensor, target: Tensor, smoothing: Tensor | None, coefficients: Tensor, settings: Settings
) -> None:
    """Overwrite a tile of projections with their gradient."""
    by = Coefficients(*coefficients[:, :, None])
    logits = _logits(tile, settings)
    slope = None if settings.softcap is None else logits.div(settings.softcap).square_().neg_().add_(1)
    shifted = logits.sub_(by.peak)
    factor = by.softmax
    if settings.entropy:
        # exp() is zero long before the floor, which keeps -inf out of the product.
        factor = shifted.clamp(min=-1e3).mul_(by.entropy).add_(by.softmax)
    gradient = shifted.exp_().mul_(factor)
    column, inside = _locate(target, tile)
    gradient.scatter_add_(1, column, by.onehot.where(inside, 0))
    if smoothing is not None:
        gradient.addcmul_(by.smoothing, smoothing)
    if slope is not None:
        gradient.mul_(slope)
    if gradient is not tile:
        tile.copy_(gradient)


def _logits(tile: Tensor, settings: Settings) -> Tensor:
    """The scaled and capped logits, which are the tile itself if there is nothing to do."""
    logits = tile.to(accumulation_dtype(tile.dtype))
    if settings.softcap is not None:
        return logits.mul(settings.scale / settings.softcap).tanh_().mul_(settings.softcap)
    return logits if settings.scale == 1 else logits * settings.scale


def _locate(target: Tensor, tile: Tensor) -> tuple[Tensor, Tensor]:
    column = target.clamp(0, tile.shape[1] - 1)
    return column[:, None], (column == target)[:, None]
