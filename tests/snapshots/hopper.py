"""A kernel that fuser generated for sm_90a."""

from fuser.codegen.vocabulary import (
    F16, OperandTile, Wgmma, await_stores, await_turn, barrier_arrive, barrier_expect, barrier_wait, barriers_init,
    block_count, block_index, cluster_rendezvous, commit_stores, elect_one, f16, f32, fence_barrier_init, fragment,
    gelu, give_turn, grow_registers, l2_policy, lane_index, load, minimum, next_stage, overlap_launches, prefetch_map,
    primitive, publish_to_tma, share_row, shared_base, shrink_registers, skip_stages, stage_tile, strips, take,
    tma_load, tma_store, u32, walk_bands, warp_index, wgmma, wgmma_retire_previous, wgmma_start, wgmma_wait, where,
)

STAGES = 6
STAGE_BYTES = 32768
A_TILE = OperandTile(extent=128, depth=64, k_major=True, element_bytes=2)
B_TILE = OperandTile(extent=128, depth=64, k_major=True, element_bytes=2)
MMA = Wgmma(F16, (0, 64), 128, 64, A_TILE, B_TILE)
ROW = strips((1, 32), 2, (1, 2))
SLICE_64 = fragment(16, 64)


@primitive
def epilogue(acc, bias):
    return f16(gelu(acc + f32(bias)))


def mlp_matmul(
    x_map, x_edge, w_map, w_edge, out_map64, tiles, once_a, once_b, bias_start, rows, columns, tiles_down, tiles_across,
    band, k_tiles,
):
    smem = shared_base()
    warp = warp_index()
    stage, phase = u32(0), u32(0)
    full = smem + 229376
    empty = full + 48
    first_tile, clusters = block_index() // 2, block_count() // 2
    place_m = block_index() % 2
    if warp == 0:
        if elect_one():
            barriers_init(full, STAGES, 1)
            barriers_init(empty, STAGES, 8)
            fence_barrier_init()
    if warp == 1:
        prefetch_map(x_map)
        prefetch_map(x_edge)
        prefetch_map(w_map)
        prefetch_map(w_edge)
        prefetch_map(out_map64)
    cluster_rendezvous()
    overlap_launches()
    if warp < 4:
        # The producer: one thread keeps the ring full.
        shrink_registers(40)
        if warp == 0:
            if elect_one():
                a_policy = l2_policy(once_a)
                b_policy = l2_policy(once_b)
                tile = first_tile
                while tile < tiles:
                    down, across = walk_bands(tile, tiles_down, tiles_across, band)
                    top, left = (down * 2 + place_m) * 128, across * 128
                    x_lines = minimum(rows - minimum(top, rows), 128)
                    x_needed = x_lines > 0
                    x_box = where(x_lines >= 128, x_map, x_edge)
                    w_lines = minimum(columns - minimum(left, columns), 128)
                    w_needed = w_lines > place_m * 64
                    w_box = where(w_lines >= place_m * 64 + 64, w_map, w_edge)
                    expected = u32(x_lines * 128 + w_lines * 128)
                    k_tile = u32(0)
                    while k_tile < k_tiles:
                        barrier_wait(empty + 8 * stage, phase ^ 1)
                        landed = full + 8 * stage
                        barrier_expect(landed, expected)
                        slot = smem + stage * STAGE_BYTES
                        if x_needed:
                            tma_load(slot, x_box, (k_tile * 64, top), landed, a_policy)
                        if w_needed:
                            tma_load(slot + 16384 + place_m * 64 * 128, w_box, (k_tile * 64, left + place_m * 64), landed, b_policy, u32(3))
                        stage, phase = next_stage(stage, phase, STAGES)
                        k_tile += 1
                    tile += clusters
                drained = u32(0)
                while drained < STAGES:
                    barrier_wait(empty + 8 * stage, phase ^ 1)
                    stage, phase = next_stage(stage, phase, STAGES)
                    drained += 1
    else:
        # The consumers: each warpgroup multiplies, then finishes its part of the tile.
        grow_registers(232)
        group = warp // 4 - 1
        stage, phase = skip_stages(stage, phase, STAGES, group * k_tiles)
        tile = first_tile + group * clusters
        while tile < tiles:
            if tile != first_tile:
                await_turn(1 + group, 256)
            barrier_wait(full + 8 * stage, phase)
            acc = wgmma_start(MMA, smem + stage * STAGE_BYTES, smem + stage * STAGE_BYTES + 16384)
            held = stage
            stage, phase = next_stage(stage, phase, STAGES)
            # Under the first products: fetch what the epilogue reads.
            down, across = walk_bands(tile, tiles_down, tiles_across, band)
            top = (down * 2 + place_m) * 128 + warp % 4 * 16
            left = across * 128
            lane = lane_index()
            bias = (bias_start, 0, 1)
            bias_tile = load(F16, 2, bias, ROW, (top, left + lane * 2), (rows, columns))
            # One stage's products are always in flight, so each stage is released a step late.
            k_tile = u32(1)
            while k_tile < k_tiles:
                barrier_wait(full + 8 * stage, phase)
                acc = wgmma(MMA, acc, smem + stage * STAGE_BYTES, smem + stage * STAGE_BYTES + 16384)
                wgmma_retire_previous()
                barrier_arrive(empty + 8 * held, 2)
                held = stage
                stage, phase = next_stage(stage, phase, STAGES)
                k_tile += 1
            if tile + clusters < tiles:
                give_turn(2 - group, 256)
            stage, phase = skip_stages(stage, phase, STAGES, k_tiles)
            total = wgmma_wait(acc)
            barrier_arrive(empty + 8 * held, 2)
            buffers = smem + 196608 + (warp - 4) * 4096
            # From row 0: columns 0 to 63.
            out_tile = epilogue(take(total, (0, 16), (0, 64)), share_row(bias_tile, SLICE_64, 0))
            await_stores(1)
            stage_tile(buffers, SLICE_64, out_tile)
            publish_to_tma()
            if elect_one():
                tma_store(out_map64, (left, top), buffers)
                commit_stores()
            # From row 0: columns 64 to 127.
            out_tile = epilogue(take(total, (0, 16), (64, 128)), share_row(bias_tile, SLICE_64, 64))
            await_stores(1)
            stage_tile(buffers + 2048, SLICE_64, out_tile)
            publish_to_tma()
            if elect_one():
                tma_store(out_map64, (left + 64, top), buffers + 2048)
                commit_stores()
            # From row 64: columns 0 to 63.
            out_tile = epilogue(take(total, (64, 80), (0, 64)), share_row(bias_tile, SLICE_64, 0))
            await_stores(1)
            stage_tile(buffers, SLICE_64, out_tile)
            publish_to_tma()
            if elect_one():
                tma_store(out_map64, (left, top + 64), buffers)
                commit_stores()
            # From row 64: columns 64 to 127.
            out_tile = epilogue(take(total, (64, 80), (64, 128)), share_row(bias_tile, SLICE_64, 64))
            await_stores(1)
            stage_tile(buffers + 2048, SLICE_64, out_tile)
            publish_to_tma()
            if elect_one():
                tma_store(out_map64, (left + 64, top + 64), buffers + 2048)
                commit_stores()
            tile += 2 * clusters
        await_stores(0)
