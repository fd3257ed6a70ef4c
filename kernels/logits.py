"""Hold what all kernels on logits share: the scale and soft-cap, the shift, and a block's summary.

A summary is seven fp32 rows of one value per token: peak, total, target, mass, gap, moment and predicted.
`leantrain_head._tiles` defines them, the shift and the exponentials.
"""

import triton
import triton.language as tl

# A finite floor keeps columns of -inf from turning into NaN.
LOWEST = tl.constexpr(-3.0e38)


@triton.jit
def scale_and_cap(projections, scale, softcap, CAPPED: tl.constexpr):
    logits = projections.to(tl.float32) * scale
    if CAPPED:
        # tanh, from operations that every back end and the interpreter have
        decay = tl.exp(-2.0 * tl.abs(logits) / softcap)
        magnitude = softcap * (1.0 - decay) / (1.0 + decay)
        logits = tl.where(logits < 0, -magnitude, magnitude)
    return logits


@triton.jit
def shift_for(peak, STEP: tl.constexpr, HEADROOM: tl.constexpr):
    return STEP * tl.ceil((peak - HEADROOM) / STEP)


@triton.jit
def summarize_block(
    logits, row, rows, column, columns, start, softcap, target_ptr, smoothing_ptr, earlier_ptr, part_ptr,
    CAPPED: tl.constexpr, ENTROPY: tl.constexpr, PREDICT: tl.constexpr,
    STEP: tl.constexpr, HEADROOM: tl.constexpr,
):  # fmt: skip
    """Store the summary of a block of a tile's logits, and return its exponentials.

    Their shift follows from the peak of this block and of the earlier tiles, so they cannot overflow.
    Where another block of the row needs a higher one, `merge_kernel` puts that right.
    """
    present, inside = row < rows, (column < columns)[None, :]
    target = (tl.load(target_ptr + row, mask=present, other=-1) - start).to(tl.int32)
    is_target = column[None, :] == tl.where(target < columns, target, -1)[:, None]
    at_target = tl.sum(tl.where(is_target, logits, 0.0), 1)
    masked = tl.where(inside, logits, float("-inf"))
    peak = tl.maximum(tl.max(masked, 1), LOWEST)
    shifted = masked - peak[:, None]
    exponentials = tl.exp(shifted)

    pointer = part_ptr + row
    tl.store(pointer, peak, mask=present)
    tl.store(pointer + rows, tl.sum(exponentials, 1), mask=present)
    tl.store(pointer + 2 * rows, at_target, mask=present)
    if smoothing_ptr is not None:
        weights = tl.load(smoothing_ptr + column, mask=column < columns, other=0.0)
        gap = -tl.sum(weights[None, :] * tl.where(inside, shifted, 0.0), 1)
        tl.store(pointer + 3 * rows, tl.zeros_like(gap) + tl.sum(weights, 0), mask=present)
        tl.store(pointer + 4 * rows, gap, mask=present)
    if ENTROPY:
        tl.store(pointer + 5 * rows, tl.sum(exponentials * tl.maximum(shifted, LOWEST), 1), mask=present)
    if PREDICT:
        first_best = tl.min(tl.where(masked == peak[:, None], column[None, :], columns), 1)
        tl.store(pointer + 6 * rows, (start + first_best).to(tl.float32), mask=present)

    shift = shift_for(tl.maximum(peak, tl.load(earlier_ptr + row, mask=present, other=0.0)), STEP, HEADROOM)
    exponentials *= tl.exp(peak - shift)[:, None]
    if CAPPED:
        ratio = logits / softcap
        exponentials *= 1.0 - ratio * ratio
    return tl.where(is_target, 0.0, exponentials)
