"""Online softmax statistics of each row of logits: read from a tile, or projected on the fly.

A summary is seven fp32 rows of one value per token: peak, total, target, mass, gap, moment and
predicted, as `leantrain_head._tiles.summary.Summary` defines them.
"""

import triton
import triton.language as tl

from .logits import scale_and_cap

# A finite floor keeps columns of -inf from turning into NaN.
LOWEST = tl.constexpr(-3.0e38)


@triton.jit
def _blank(ROWS: tl.constexpr):
    zeros = tl.zeros((ROWS,), tl.float32)
    return zeros + LOWEST, zeros, zeros, zeros, zeros, zeros, zeros


@triton.jit
def _absorb(
    peak, total, mass, gap, moment, predicted,
    logits, column, inside, smoothing_ptr,
    ENTROPY: tl.constexpr, PREDICT: tl.constexpr,
):  # fmt: skip
    """Extend a summary by a block of logits, whose columns are `column` where `inside`."""
    logits = tl.where(inside[None, :], logits, float("-inf"))
    block_peak = tl.max(logits, 1)
    if PREDICT:
        first_best = tl.min(tl.where(logits == block_peak[:, None], column[None, :], 2**30), 1)
        predicted = tl.where(block_peak > peak, first_best.to(tl.float32), predicted)
    new_peak = tl.maximum(peak, block_peak)
    drop = new_peak - peak
    rescale = tl.exp(-drop)
    shifted = logits - new_peak[:, None]
    exponentials = tl.exp(shifted)
    if ENTROPY:
        moment = rescale * moment - rescale * drop * total
        moment += tl.sum(exponentials * tl.maximum(shifted, LOWEST), 1)
    total = rescale * total + tl.sum(exponentials, 1)
    if smoothing_ptr is not None:
        weights = tl.load(smoothing_ptr + column, mask=inside, other=0.0)
        gap += drop * mass - tl.sum(weights[None, :] * tl.where(inside[None, :], shifted, 0.0), 1)
        mass += tl.sum(weights, 0)
    return new_peak, total, mass, gap, moment, predicted


@triton.jit
def _store(summary_ptr, row, rows, peak, total, at_target, mass, gap, moment, predicted):
    pointer, present = summary_ptr + row, row < rows
    tl.store(pointer, peak, mask=present)
    tl.store(pointer + rows, total, mask=present)
    tl.store(pointer + 2 * rows, at_target, mask=present)
    tl.store(pointer + 3 * rows, mass, mask=present)
    tl.store(pointer + 4 * rows, gap, mask=present)
    tl.store(pointer + 5 * rows, moment, mask=present)
    tl.store(pointer + 6 * rows, predicted, mask=present)


@triton.jit(do_not_specialize=["rows"])
def tile_summary_kernel(
    tile_ptr, target_ptr, smoothing_ptr, summary_ptr,
    rows, columns, row_stride, scale, softcap,
    CAPPED: tl.constexpr, ENTROPY: tl.constexpr, PREDICT: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """One program for each row of the tile."""
    row = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    target = tl.load(target_ptr + row)
    peak, total, at_target, mass, gap, moment, predicted = _blank(1)
    # One load, where a search in the loop would make this kernel wait for arithmetic instead of memory.
    projection = tl.load(tile_ptr + row * row_stride + target, (target >= 0) & (target < columns), other=0.0)
    at_target += scale_and_cap(projection, scale, softcap, CAPPED)
    for start in range(0, columns, BLOCK_COLUMNS):
        column = start + tl.arange(0, BLOCK_COLUMNS)
        inside = column < columns
        block = tl.load(tile_ptr + row[:, None] * row_stride + column[None, :], inside[None, :], other=0.0)
        peak, total, mass, gap, moment, predicted = _absorb(
            peak, total, mass, gap, moment, predicted,
            scale_and_cap(block, scale, softcap, CAPPED), column, inside, smoothing_ptr, ENTROPY, PREDICT,
        )  # fmt: skip
    _store(summary_ptr, row, rows, peak, total, at_target, mass, gap, moment, predicted)


@triton.jit(do_not_specialize=["rows"])
def projection_summary_kernel(
    hidden_ptr, weight_ptr, bias_ptr, target_ptr, smoothing_ptr, summary_ptr,
    rows, columns, width, columns_per_part, scale, softcap,
    CAPPED: tl.constexpr, ENTROPY: tl.constexpr, PREDICT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
):  # fmt: skip
    """One program for each block of rows and part of the vocabulary. Logits never leave the registers."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    part = tl.program_id(1)
    target = tl.load(target_ptr + row, mask=row < rows, other=-1).to(tl.int32)
    # Rows and columns past the end read the last one, which keeps their masks out of the inner loop.
    hidden_rows = hidden_ptr + tl.minimum(row, rows - 1)[:, None] * width
    peak, total, at_target, mass, gap, moment, predicted = _blank(BLOCK_ROWS)
    first = part * columns_per_part
    for start in range(first, tl.minimum(first + columns_per_part, columns), BLOCK_COLUMNS):
        column = start + tl.arange(0, BLOCK_COLUMNS)
        inside = column < columns
        weight_rows = weight_ptr + tl.minimum(column, columns - 1).to(tl.int64)[None, :] * width
        block = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        for offset in range(0, width, BLOCK_WIDTH):
            feature = offset + tl.arange(0, BLOCK_WIDTH)
            hidden = tl.load(hidden_rows + feature[None, :], mask=feature[None, :] < width, other=0.0)
            weight = tl.load(weight_rows + feature[:, None], mask=feature[:, None] < width, other=0.0)
            block = tl.dot(hidden, weight, block, input_precision="ieee")
        if bias_ptr is not None:
            block += tl.load(bias_ptr + column, mask=inside, other=0.0).to(tl.float32)[None, :]
        # Rounded like the GEMM with which backward projects again, so that both see the same logits.
        logits = scale_and_cap(block.to(hidden_ptr.dtype.element_ty), scale, softcap, CAPPED)
        at_target += tl.sum(tl.where((column[None, :] == target[:, None]) & inside[None, :], logits, 0.0), 1)
        peak, total, mass, gap, moment, predicted = _absorb(
            peak, total, mass, gap, moment, predicted, logits, column, inside, smoothing_ptr, ENTROPY, PREDICT
        )  # fmt: skip
    summary_ptr += part.to(tl.int64) * 7 * rows
    _store(summary_ptr, row, rows, peak, total, at_target, mass, gap, moment, predicted)
