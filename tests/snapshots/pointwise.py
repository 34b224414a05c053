"""A kernel that fuser generated for sm_90a."""

from fuser.codegen.vocabulary import (
    F16, block_index, divide, f16, f32, load, overlap_launches, primitive, store, strips, thread_index,
)

TILE = strips((1, 32), 8, (1, 2))


@primitive
def compute(x, bias, constant):
    return f16(f32(x) * constant + f32(bias))


def scale_pointwise(
    x_start, x_row_stride, bias_start, out_start, out_row_stride, constant_value, rows, columns, tiles_down,
    tiles_across,
):
    down, across = divide(block_index(), tiles_across)
    i, j = divide(thread_index(), 32)
    row = down + i
    column = across * 512 + j * 8
    x = (x_start, x_row_stride, 1)
    bias = (bias_start, 0, 1)
    out = (out_start, out_row_stride, 1)
    overlap_launches()
    x_tile = load(F16, 8, x, TILE, (row, column), (rows, columns))
    bias_tile = load(F16, 8, bias, TILE, (row, column), (rows, columns))
    out_tile = compute(x_tile, bias_tile, constant_value)
    store(out_tile, 8, out, TILE, (row, column), (rows, columns))
