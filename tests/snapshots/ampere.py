"""A kernel that fuser generated for sm_90a."""

from fuser.codegen.vocabulary import (
    F16, F32, Mma, OperandTile, Part, await_copies, block_index, block_sync, commit_copies, copy_part_async, f16, f32,
    fragment, gelu, lane_index, load, mma_sync, next_stage, overlap_launches, primitive, read_fragments, share_row,
    shared_base, store, strips, take, thread_index, trade_in_quads, u32, walk_bands, zeros,
)

A_TILE = OperandTile(extent=128, depth=32, k_major=True, element_bytes=2)
B_TILE = OperandTile(extent=128, depth=32, k_major=True, element_bytes=2)
A = Part(0, A_TILE, 128, 0)
B = Part(1, B_TILE, 128, 8192)
MMA = Mma(F16, 64, 64, (A, B))
STAGES = 3
STAGE_BYTES = 16384
ROW = strips((1, 32), 2, (1, 1))
SUMS = fragment(64, 64, 16)
SLICE_64 = fragment(16, 64)
WIDE_64 = fragment(16, 64, run=8)


@primitive
def epilogue(acc, bias):
    return f16(gelu(acc + f32(bias)))


def mlp_matmul(
    x_start, x_row_stride, w_start, w_row_stride, depth, bias_start, out_start, out_row_stride, rows, columns,
    tiles_down, tiles_across, band, k_tiles,
):
    down, across = walk_bands(block_index(), tiles_down, tiles_across, band)
    block_top, block_left = down * 128, across * 128
    x = (x_start, x_row_stride, 1)
    w = (w_start, w_row_stride, 1)
    warp_top, warp_left = thread_index() // 32 % 2 * 64, thread_index() // 32 // 2 % 2 * 64
    overlap_launches()
    smem = shared_base()
    stage, phase = u32(0), u32(0)
    k_tile = u32(0)
    while k_tile < 2:
        copy_part_async(smem + k_tile * STAGE_BYTES, A, F16, 8, x, (block_top, k_tile * 32), (rows, depth), 128)
        copy_part_async(smem + k_tile * STAGE_BYTES, B, F16, 8, w, (block_left, k_tile * 32), (columns, depth), 128)
        commit_copies()
        k_tile += 1
    free = smem + 32768
    top = block_top + warp_top
    left = block_left + warp_left
    lane = lane_index()
    bias = (bias_start, 0, 1)
    out = (out_start, out_row_stride, 1)
    bias_tile = load(F16, 2, bias, ROW, (top, left + lane * 2), (rows, columns))
    acc = zeros(F32, SUMS)
    await_copies(1)
    block_sync()
    fragments = read_fragments(MMA, smem + stage * STAGE_BYTES, (warp_top, warp_left), 0)
    k_tile = u32(0)
    while k_tile < k_tiles:
        upcoming = read_fragments(MMA, smem + stage * STAGE_BYTES, (warp_top, warp_left), 16)
        copy_part_async(free, A, F16, 8, x, (block_top, (k_tile + 2) * 32), (rows, depth), 128)
        copy_part_async(free, B, F16, 8, w, (block_left, (k_tile + 2) * 32), (columns, depth), 128)
        commit_copies()
        free = smem + stage * STAGE_BYTES
        acc = mma_sync(MMA, acc, fragments)
        fragments = upcoming
        stage, phase = next_stage(stage, phase, STAGES)
        await_copies(1)
        block_sync()
        upcoming = read_fragments(MMA, smem + stage * STAGE_BYTES, (warp_top, warp_left), 0)
        acc = mma_sync(MMA, acc, fragments)
        fragments = upcoming
        k_tile += 1
    await_copies(0)
    # From row 0: columns 0 to 63.
    out_tile = epilogue(take(acc, (0, 16), (0, 64)), share_row(bias_tile, SLICE_64, 0))
    store(trade_in_quads(out_tile, SLICE_64, WIDE_64), 8, out, WIDE_64, (top + lane // 4, left + lane % 4 * 8), (rows, columns))
    # From row 16: columns 0 to 63.
    out_tile = epilogue(take(acc, (16, 32), (0, 64)), share_row(bias_tile, SLICE_64, 0))
    store(trade_in_quads(out_tile, SLICE_64, WIDE_64), 8, out, WIDE_64, (top + 16 + lane // 4, left + lane % 4 * 8), (rows, columns))
    # From row 32: columns 0 to 63.
    out_tile = epilogue(take(acc, (32, 48), (0, 64)), share_row(bias_tile, SLICE_64, 0))
    store(trade_in_quads(out_tile, SLICE_64, WIDE_64), 8, out, WIDE_64, (top + 32 + lane // 4, left + lane % 4 * 8), (rows, columns))
    # From row 48: columns 0 to 63.
    out_tile = epilogue(take(acc, (48, 64), (0, 64)), share_row(bias_tile, SLICE_64, 0))
    store(trade_in_quads(out_tile, SLICE_64, WIDE_64), 8, out, WIDE_64, (top + 48 + lane // 4, left + lane % 4 * 8), (rows, columns))
