"""Work on a tile in plain torch operations: the path for any device, and the kernels' reference."""

import torch
from torch import Tensor

from .._precision import accumulation_dtype
from .settings import Settings
from .summary import Coefficients, Summary, merge
from .tile import LOWEST, Running, Tile, project, shift_rule


def absorb(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, tile: Tile, running: Running, settings: Settings
) -> Running:
    """Project a tile and extend the summary by it. If `running` has a shift, leave the exponentials in it."""
    project(hidden, weight, bias, tile)
    values = tile.values
    overwrites = running.shift is not None
    logits = _to_logits(values.to(running.summary.dtype, copy=not overwrites), settings)
    slope = _slope(logits, settings) if overwrites else None
    part = torch.zeros_like(running.summary)
    rows = Summary(*part)
    best = logits.amax(1)
    torch.maximum(best, Summary(*running.summary).peak, out=rows.peak)
    column, inside = _locate(tile)
    rows.target.copy_(logits.gather(1, column).where(inside, 0)[:, 0])
    if settings.predict:
        rows.predicted.copy_(logits.argmax(1).add_(tile.start))
    shifted = logits.sub_(rows.peak[:, None])
    if tile.smoothing is not None:
        rows.mass.copy_(tile.smoothing.sum())
        rows.gap.sub_(shifted.mv(tile.smoothing))
    floored = shifted.clamp(min=LOWEST) if settings.entropy else None
    exponentials = shifted.exp_()
    torch.sum(exponentials, 1, out=rows.total)
    if floored is not None:
        torch.sum(floored.mul_(exponentials), 1, out=rows.moment)
    summary = merge(torch.stack([running.summary, part]))
    if running.shift is None:
        return Running(summary, None, None)

    if slope is not None:
        exponentials.mul_(slope)
    exponentials.scatter_(1, column, exponentials.gather(1, column).masked_fill_(inside, 0))
    shift = rows.peak.clone()
    if exponentials is not values:
        step, headroom = shift_rule(values.dtype)
        shift = step * ((shift - headroom) / step).ceil()
        torch.mul(exponentials, (rows.peak - shift).exp_()[:, None], out=values)
    if running.weighted is not None:
        running.weighted.mul_((running.shift - shift).exp_()[:, None])
    return Running(summary, shift, running.weighted)


def write_gradient(tile: Tile, coefficients: Tensor, settings: Settings) -> None:
    """Overwrite a tile of projections with their gradient."""
    by = Coefficients(*coefficients[:, :, None])
    logits = _to_logits(tile.values.to(coefficients.dtype), settings)
    slope = _slope(logits, settings)
    shifted = logits.sub_(by.peak)
    factor = by.softmax
    if settings.entropy:
        # exp() is zero long before the floor, which keeps -inf out of the product.
        factor = shifted.clamp(min=-1e3).mul_(by.entropy).add_(by.softmax)
    gradient = _add_targets(shifted.exp_().mul_(factor), tile, by)
    tile.values.copy_(gradient if slope is None else gradient.mul_(slope))


def finish(tile: Tile, shift: Tensor, coefficients: Tensor, hidden: Tensor, *, wholly: bool) -> Tensor:
    """Make ``tile.T @ result`` the weight's gradient, for a tile of exponentials.

    Here, and with `wholly` in any engine, the tile becomes the gradient of the logits.
    """
    by = Coefficients(*coefficients[:, :, None])
    factor = (shift[:, None] - by.peak).exp_().mul_(by.softmax)
    wide = tile.values.to(accumulation_dtype(tile.values.dtype))
    tile.values.copy_(_add_targets(wide.mul_(factor), tile, by))
    return hidden


def _add_targets(gradient: Tensor, tile: Tile, by: Coefficients) -> Tensor:
    column, inside = _locate(tile)
    gradient.scatter_add_(1, column, by.onehot.where(inside, 0))
    return gradient if tile.smoothing is None else gradient.addcmul_(by.smoothing, tile.smoothing)


def _to_logits(values: Tensor, settings: Settings) -> Tensor:
    if settings.softcap is not None:
        return values.mul_(settings.scale / settings.softcap).tanh_().mul_(settings.softcap)
    return values if settings.scale == 1 else values.mul_(settings.scale)


def _slope(logits: Tensor, settings: Settings) -> Tensor | None:
    return None if settings.softcap is None else logits.div(settings.softcap).square_().neg_().add_(1)


def _locate(tile: Tile) -> tuple[Tensor, Tensor]:
    target = tile.target - tile.start
    column = target.clamp(0, tile.values.shape[1] - 1)
    return column[:, None], (column == target)[:, None]
