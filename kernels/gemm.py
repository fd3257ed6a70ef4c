"""out = alpha * scale_a * scale_b * (a @ b) + beta * addend: tiled, split along k, or persistent."""

import triton
import triton.language as tl


@triton.jit
def gemm_kernel(
    a_ptr, b_ptr, out_ptr, addend_ptr, scale_a_ptr, scale_b_ptr, alpha, beta, batch, m, n, k,
    a_batch, a_row, a_column, b_batch, b_row, b_column, out_batch, out_row,
    addend_batch, addend_row, addend_column, scale_a_row, scale_b_column,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_ROWS: tl.constexpr,
    SPLITS: tl.constexpr, PERSISTENT: tl.constexpr, PRECISION: tl.constexpr, NARROW_SUMS: tl.constexpr,
    EVEN_K: tl.constexpr, WIDE_OFFSETS: tl.constexpr,
):  # fmt: skip
    """The arguments from `a_batch` on are strides. With SPLITS, `out` holds that many partial results."""
    tile_rows, tile_columns = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    split = tl.program_id(1)
    turns = tl.cdiv(batch * tile_rows * tile_columns - tl.program_id(0), tl.num_programs(0))
    for turn in range(turns if PERSISTENT else 1):  # a loop of one turn is compiled away
        tile = tl.program_id(0) + turn * tl.num_programs(0)
        item, tile_row, tile_column = place_of(tile, tile_rows, tile_columns, GROUP_ROWS)
        rows = tile_row * BLOCK_M + tl.arange(0, BLOCK_M)
        columns = tile_column * BLOCK_N + tl.arange(0, BLOCK_N)
        depths = split * BLOCK_K + tl.arange(0, BLOCK_K)
        step = SPLITS * BLOCK_K
        if WIDE_OFFSETS:
            item, rows, columns = item.to(tl.int64), rows.to(tl.int64), columns.to(tl.int64)
            depths, step = depths.to(tl.int64), tl.cast(step, tl.int64)
        has_row, has_column = rows[:, None] < m, columns[None, :] < n
        a_ptrs = a_ptr + item * a_batch + rows[:, None] * a_row + depths[None, :] * a_column
        b_ptrs = b_ptr + item * b_batch + depths[:, None] * b_row + columns[None, :] * b_column
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for done in range(0, k, SPLITS * BLOCK_K):
            if EVEN_K:
                a = tl.load(a_ptrs, mask=has_row, other=0.0)
                b = tl.load(b_ptrs, mask=has_column, other=0.0)
            else:
                a = tl.load(a_ptrs, mask=has_row & (depths[None, :] < k - done), other=0.0)
                b = tl.load(b_ptrs, mask=has_column & (depths[:, None] < k - done), other=0.0)
            total = tl.dot(a, b, total, input_precision=PRECISION, max_num_imprecise_acc=NARROW_SUMS)
            a_ptrs += step * a_column
            b_ptrs += step * b_row

        total *= alpha
        if scale_a_ptr is not None:
            total *= tl.load(scale_a_ptr + rows[:, None] * scale_a_row, mask=has_row)
            total *= tl.load(scale_b_ptr + columns[None, :] * scale_b_column, mask=has_column)
        if addend_ptr is not None:
            offsets = item * addend_batch + rows[:, None] * addend_row + columns[None, :] * addend_column
            total += beta * tl.load(addend_ptr + offsets, mask=has_row & has_column).to(tl.float32)
        offsets = item * out_batch + rows[:, None] * out_row + columns[None, :]
        if SPLITS > 1:
            offsets += split * batch * m * n
        tl.store(out_ptr + offsets, total.to(out_ptr.dtype.element_ty), mask=has_row & has_column)


@triton.jit
def place_of(tile, tile_rows, tile_columns, GROUP_ROWS: tl.constexpr):
    """Tiles go down a few rows before they move right, so that neighbours read the same operands."""
    item, index = tile // (tile_rows * tile_columns), tile % (tile_rows * tile_columns)
    first_row = index // (GROUP_ROWS * tile_columns) * GROUP_ROWS
    height = tl.minimum(tile_rows - first_row, GROUP_ROWS)
    inside = index % (GROUP_ROWS * tile_columns)
    return item, first_row + inside % height, inside // height
