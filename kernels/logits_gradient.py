"""Turn a tile of projections, or of exponentials, into its gradient.

The coefficients are six fp32 rows of one value per token: peak, target, softmax, entropy, onehot and
smoothing, as `leantrain_head._tiles.summary.Coefficients` defines them.
"""

import triton
import triton.language as tl

from .logits import scale_and_cap


@triton.jit(do_not_specialize=["rows", "start"])
def logits_gradient_kernel(
    tile_ptr, target_ptr, smoothing_ptr, coefficients_ptr,
    rows, columns, row_stride, start, scale, softcap,
    CAPPED: tl.constexpr, ENTROPY: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """One program for each row and block of columns."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    inside = column < columns
    pointer = tile_ptr + row * row_stride + column
    coefficient = coefficients_ptr + row

    logits = scale_and_cap(tl.load(pointer, mask=inside, other=0.0), scale, softcap, CAPPED)
    # Another GEMM may have made the summary. In p - 1, one differently rounded bit would be a large error.
    is_target = column == tl.load(target_ptr + row) - start
    logits = tl.where(is_target, tl.load(coefficient + rows), logits)
    shifted = tl.where(inside, logits - tl.load(coefficient), 0.0)

    factor = tl.load(coefficient + 2 * rows)
    if ENTROPY:
        # exp() is zero long before the floor, which keeps -inf out of the product.
        factor = factor + tl.load(coefficient + 3 * rows) * tl.maximum(shifted, -1.0e3)
    gradient = tl.exp(shifted) * factor + tl.where(is_target, tl.load(coefficient + 4 * rows), 0.0)
    if smoothing_ptr is not None:
        gradient += tl.load(coefficient + 5 * rows) * tl.load(smoothing_ptr + column, mask=inside, other=0.0)
    if CAPPED:
        ratio = logits / softcap
        gradient *= 1.0 - ratio * ratio
    tl.store(pointer, gradient.to(tile_ptr.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["rows", "start"])
def finish_kernel(
    tile_ptr, target_ptr, smoothing_ptr, coefficients_ptr, shift_ptr, hidden_ptr, scaled_ptr,
    rows, columns, row_stride, start, width, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program for each row. It multiplies a row of the tile by its factor, or else that of `hidden`."""
    row = tl.program_id(0).to(tl.int64)
    coefficient = coefficients_ptr + row
    factor = tl.load(coefficient + 2 * rows) * tl.exp(tl.load(shift_ptr + row) - tl.load(coefficient))
    target = tl.load(target_ptr + row) - start
    end = columns
    if scaled_ptr is not None:
        holds_target = (target >= 0) & (target < columns)
        end = tl.where(holds_target, columns, 0)
        for first in range(0, width, BLOCK):
            feature = first + tl.arange(0, BLOCK)
            hidden = tl.load(hidden_ptr + row * width + feature, mask=feature < width).to(tl.float32)
            scaled = (hidden * tl.where(holds_target, 1.0, factor)).to(scaled_ptr.dtype.element_ty)
            tl.store(scaled_ptr + row * width + feature, scaled, mask=feature < width)
    for first in range(0, end, BLOCK):
        column = first + tl.arange(0, BLOCK)
        pointer, inside = tile_ptr + row * row_stride + column, column < columns
        gradient = tl.load(pointer, mask=inside, other=0.0).to(tl.float32) * factor
        gradient += tl.where(column == target, tl.load(coefficient + 4 * rows), 0.0)
        if smoothing_ptr is not None:
            gradient += tl.load(coefficient + 5 * rows) * tl.load(
                smoothing_ptr + column, mask=inside, other=0.0
            )
        tl.store(pointer, gradient.to(tile_ptr.dtype.element_ty), mask=inside)
