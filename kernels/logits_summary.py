"""Extend each token's summary by a tile of logits, and overwrite the tile with its exponentials.

One of two kernels summarizes each *part* of the tile, a block of its columns: `pass_kernel` reads what a GEMM
has written, and `epilogue_kernel` is that GEMM. `merge_kernel` then joins the parts.
"""

import triton
import triton.language as tl

from .gemm import place_of
from .logits import LOWEST, scale_and_cap, shift_for, summarize_block


@triton.jit(do_not_specialize=["rows", "start"])
def pass_kernel(
    tile_ptr, target_ptr, smoothing_ptr, earlier_ptr, parts_ptr,
    rows, columns, row_stride, start, scale, softcap,
    CAPPED: tl.constexpr, ENTROPY: tl.constexpr, PREDICT: tl.constexpr, OVERWRITES: tl.constexpr,
    STEP: tl.constexpr, HEADROOM: tl.constexpr, PART_COLUMNS: tl.constexpr,
):  # fmt: skip
    """One program for each row and part."""
    row, part = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.program_id(1)
    column = part * PART_COLUMNS + tl.arange(0, PART_COLUMNS)
    pointer, inside = tile_ptr + row[:, None] * row_stride + column[None, :], column[None, :] < columns
    exponentials = summarize_block(
        scale_and_cap(tl.load(pointer, mask=inside, other=0.0), scale, softcap, CAPPED),
        row, rows, column, columns, start, softcap, target_ptr, smoothing_ptr, earlier_ptr,
        parts_ptr + part.to(tl.int64) * 7 * rows, CAPPED, ENTROPY, PREDICT, STEP, HEADROOM,
    )  # fmt: skip
    if OVERWRITES:
        tl.store(pointer, exponentials.to(tile_ptr.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["rows", "start"])
def epilogue_kernel(
    hidden, weight, tile, target_ptr, earlier_ptr, parts_ptr, rows, columns, width, start, scale, softcap,
    CAPPED: tl.constexpr, OVERWRITES: tl.constexpr, STEP: tl.constexpr, HEADROOM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, PART_COLUMNS: tl.constexpr, BLOCK_WIDTH: tl.constexpr, GROUP_ROWS: tl.constexpr,
):  # fmt: skip
    """One program for each block of rows and part. The three matrices are tensor descriptors."""
    _, row_block, part = place_of(
        tl.program_id(0), tl.cdiv(rows, BLOCK_ROWS), tl.cdiv(columns, PART_COLUMNS), GROUP_ROWS
    )
    top, left = row_block * BLOCK_ROWS, part * PART_COLUMNS
    block = tl.zeros((BLOCK_ROWS, PART_COLUMNS), tl.float32)
    for feature in range(0, width, BLOCK_WIDTH):
        block = tl.dot(hidden.load([top, feature]), weight.load([left, feature]).T, block)
    # Rounded like the GEMM with which backward projects again, so that both see the same logits.
    exponentials = summarize_block(
        scale_and_cap(block.to(tile.dtype), scale, softcap, CAPPED),
        top + tl.arange(0, BLOCK_ROWS), rows, left + tl.arange(0, PART_COLUMNS), columns, start, softcap,
        target_ptr, None, earlier_ptr, parts_ptr + part.to(tl.int64) * 7 * rows,
        CAPPED, False, False, STEP, HEADROOM,
    )  # fmt: skip
    if OVERWRITES:
        tile.store([top, left], exponentials.to(tile.dtype))


@triton.jit(do_not_specialize=["rows", "parts"])
def merge_kernel(
    earlier_ptr, parts_ptr, summary_ptr, shift_ptr, tile_ptr, weighted_ptr,
    rows, parts, columns, row_stride, width,
    SMOOTHED: tl.constexpr, ENTROPY: tl.constexpr, PREDICT: tl.constexpr, STEP: tl.constexpr,
    HEADROOM: tl.constexpr, PART_COLUMNS: tl.constexpr, PLACES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program for each row. It touches the tile and the weighted sum only if the shift has risen."""
    row = tl.program_id(0).to(tl.int64)
    # The earlier summary comes first, as its columns do.
    place = tl.arange(0, PLACES)
    present = place <= parts
    pointer = tl.where(place == 0, earlier_ptr + row, parts_ptr + (place.to(tl.int64) - 1) * 7 * rows + row)
    peaks = tl.load(pointer, mask=present, other=LOWEST)
    totals = tl.load(pointer + rows, mask=present, other=0.0)
    peak = tl.max(peaks, 0)
    drops = peak - peaks
    rescales = tl.exp(-drops)
    mass, gap, moment, predicted = 0.0, 0.0, 0.0, 0.0
    if SMOOTHED:
        masses = tl.load(pointer + 3 * rows, mask=present, other=0.0)
        mass = tl.sum(masses, 0)
        gap = tl.sum(tl.load(pointer + 4 * rows, mask=present, other=0.0) + drops * masses, 0)
    if ENTROPY:
        moments = tl.load(pointer + 5 * rows, mask=present, other=0.0)
        moment = tl.sum(rescales * moments - rescales * drops * totals, 0)
    if PREDICT:
        predicted = tl.min(tl.load(pointer + 6 * rows, mask=present & (peaks == peak), other=2.0**30), 0)
    tl.store(summary_ptr + row, peak)
    tl.store(summary_ptr + row + rows, tl.sum(rescales * totals, 0))
    tl.store(summary_ptr + row + 2 * rows, tl.sum(tl.load(pointer + 2 * rows, mask=present, other=0.0), 0))
    tl.store(summary_ptr + row + 3 * rows, mass)
    tl.store(summary_ptr + row + 4 * rows, gap)
    tl.store(summary_ptr + row + 5 * rows, moment)
    tl.store(summary_ptr + row + 6 * rows, predicted)

    if shift_ptr is not None:
        shift, earlier_peak = shift_for(peak, STEP, HEADROOM), tl.load(earlier_ptr + row)
        tl.store(shift_ptr + row, shift)
        lowest = tl.maximum(earlier_peak, tl.min(tl.where(present & (place > 0), peaks, peak), 0))
        if shift_for(lowest, STEP, HEADROOM) != shift:
            for first in range(0, columns, BLOCK):
                column = first + tl.arange(0, BLOCK)
                part_ptr = parts_ptr + (column // PART_COLUMNS).to(tl.int64) * 7 * rows + row
                part_peak = tl.load(part_ptr, mask=column < columns, other=LOWEST)
                used = shift_for(tl.maximum(earlier_peak, part_peak), STEP, HEADROOM)
                _multiply(tile_ptr + row * row_stride + column, column < columns, tl.exp(used - shift))
        if weighted_ptr is not None:
            rise = shift - shift_for(earlier_peak, STEP, HEADROOM)
            if rise != 0:
                for first in range(0, width, BLOCK):
                    feature = first + tl.arange(0, BLOCK)
                    _multiply(weighted_ptr + row * width + feature, feature < width, tl.exp(-rise))


@triton.jit
def _multiply(pointer, mask, factor):
    product = tl.load(pointer, mask=mask, other=0.0).to(tl.float32) * factor
    tl.store(pointer, product.to(pointer.dtype.element_ty), mask=mask)
