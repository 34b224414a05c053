"""A kernel that fuser generated for sm_90a."""

from fuser.codegen.vocabulary import (
    F16, block_index, divide, divide_by_inverse, f16, f32, load, overlap_launches, prefetch, primitive, store, strips,
    thread_index,
)

TILE = strips((2, 128), 8, (1, 1))


@primitive
def compute(x, bias, constant):
    return f16(f32(x) * constant + f32(bias))


def scale_pointwise(
    x_start, x_row_stride, bias_start, out_start, out_row_stride, constant_value, rows, columns, tiles_down,
    tiles_across, wave, inverse,
):
    i, j = divide(thread_index(), 128)
    down, across = divide_by_inverse(block_index(), tiles_across, inverse)
    row = down * 2 + i
    column = across * 1024 + j * 8
    x = (x_start, x_row_stride, 1)
    bias = (bias_start, 0, 1)
    out = (out_start, out_row_stride, 1)
    # The first blocks may start under the previous kernel. Until that ends, they can only warm L2.
    if block_index() < wave:
        prefetch(F16, x, TILE, (row, column), (rows, columns))
        prefetch(F16, bias, TILE, (row, column), (rows, columns))
    overlap_launches()
    x_tile = load(F16, 8, x, TILE, (row, column), (rows, columns))
    bias_tile = load(F16, 8, bias, TILE, (row, column), (rows, columns))
    out_tile = compute(x_tile, bias_tile, constant_value)
    store(out_tile, 8, out, TILE, (row, column), (rows, columns))
