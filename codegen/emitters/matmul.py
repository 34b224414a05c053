"""The Hopper matmul kernel: persistent blocks, in which one thread feeds a ring by TMA and warpgroups multiply."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from fuser.codegen import vocabulary as v
from fuser.codegen.builder import Builder, Value, call
from fuser.codegen.emitters.epilogue import Epilogue
from fuser.codegen.emitters.ring import Ring
from fuser.codegen.emitters.tensors import Parameters, batch_offset, split_batch
from fuser.codegen.formats import FORMATS
from fuser.schedulers.matmul.resources import WARP_ROWS, WARPGROUP
from fuser.schedulers.matmul.scheduler import MatmulDesign


@dataclass(frozen=True)
class Block:
    """What the producer and the consumers of one block share."""

    k: Builder
    p: Parameters
    design: MatmulDesign
    smem: Value
    warp: Value
    ring: Ring
    first_tile: Value
    clusters: Value
    place: tuple[Any, Any]
    """The block's position in its cluster, along M and along N."""


def emit_matmul(k: Builder, p: Parameters, design: MatmulDesign, tensor_maps: Sequence[str]) -> None:
    footprint, schedule = design.footprint, design.footprint.schedule
    smem, warp = k.let("smem", v.shared_base()), k.let("warp", v.warp_index())
    ring = Ring(k, footprint, smem)
    with k.when(warp == 0), k.when(v.elect_one()):
        ring.initialise()
    with k.when(warp == 1):
        for name in tensor_maps:
            v.prefetch_map(p[name])
    (v.cluster_sync if schedule.cluster_size > 1 else v.block_sync)()

    size, (down, across) = schedule.cluster_size, schedule.cluster
    first_tile, clusters = k.unpack(["first_tile", "clusters"], (v.block_index() // size, v.block_count() // size))
    place = (
        k.let("place_m", v.block_index() % down) if down > 1 else 0,
        k.let("place_n", v.block_index() // down % across) if across > 1 else 0,
    )
    block = Block(k, p, design, smem, warp, ring, first_tile, clusters, place)
    v.overlap_launches()
    with k.when(warp < 4):
        k.comment("The producer: one thread keeps the ring full.")
        if footprint.register_split:
            v.shrink_registers(footprint.register_split[0])
        with k.when(warp == 0), k.when(v.elect_one()):
            _produce(block)
    with k.otherwise():
        k.comment("The consumers: each warpgroup multiplies, then finishes its part of the tile.")
        if footprint.register_split:
            v.grow_registers(footprint.register_split[1])
        _consume(block)


def _locate(block: Block, tile: Value) -> tuple[list[Value], Value, Value]:
    """The batch indices, first row and first column of this block's part of a cluster's tile."""
    k, p, schedule = block.k, block.p, block.design.footprint.schedule
    batch, within = split_batch(k, p, block.design.program.batch_rank, tile)
    indices = k.unpack(["down", "across"], v.walk_bands(within, p["tiles_down"], p["tiles_across"], p["band"]))
    top, left = (
        (index * blocks + place) * extent
        for index, blocks, place, extent in zip(indices, schedule.cluster, block.place, schedule.cta_tile, strict=False)
    )
    return batch, top, left


def _produce(block: Block) -> None:
    k, p, design = block.k, block.p, block.design
    schedule = design.footprint.schedule
    with k.loop("tile", block.first_tile, p["tiles"], block.clusters) as tile:
        batch, *corner = _locate(block, tile)
        corner = k.unpack(["top", "left"], corner)
        matrices = [
            [k.let(f"{name}_matrix", batch_offset(p, name, batch))] if batched else []
            for name, batched in zip(design.operand_names, design.operands_batched, strict=True)
        ]
        with k.loop("k_tile", v.u32(0), p["k_tiles"]) as k_tile, block.ring.produce() as (slot, landed):
            for operand in (0, 1):
                _load_operand(
                    block, operand, corner[operand], k_tile * schedule.cta_tile[2], matrices[operand], slot, landed
                )
    if schedule.cluster_size > 1:
        block.ring.outlive_readers()


def _load_operand(
    block: Block, operand: int, index: Value, depth: Value, matrix: list[Value], slot: Value, landed: Value
) -> None:
    """Blocks that need the same operand tile each fetch a share of its lines, and multicast it to the others."""
    footprint, name = block.design.footprint, block.design.operand_names[operand]
    tile, cluster = footprint.operands[operand], footprint.schedule.cluster
    sharers, share = cluster[1 - operand], block.place[1 - operand]
    # A block's rank in its cluster is place_m + place_n * cluster[0].
    own_step, sharer_step = (1, cluster[0]) if operand == 0 else (cluster[0], 1)
    mask = sum(1 << i * sharer_step for i in range(sharers))
    receivers = [v.u32(mask) << block.place[operand] * own_step] if sharers > 1 else []
    lines = tile.lines // sharers
    along, line = (depth, index) if tile.k_major else (index, depth)
    for panel in range(tile.panels):
        to = slot + (footprint.operand_offsets[operand] + panel * tile.panel_bytes) + share * (lines * tile.swizzle)
        at = along + panel * tile.panel_width, line + share * lines, *matrix
        v.tma_load(to, block.p[f"{name}_map"], at, landed, *receivers)


def _consume(block: Block) -> None:
    k, p, footprint = block.k, block.p, block.design.footprint
    schedule = footprint.schedule
    rows, columns, _ = schedule.warp_tile
    group = k.let("group", block.warp // 4 - 1)
    split_m, split_n = schedule.split
    part = group % split_m if split_m > 1 else 0, group // split_m if split_n > 1 else 0
    offsets = [
        start + index * tile.offset(extent, 0)
        for start, index, tile, extent in zip(
            footprint.operand_offsets, part, footprint.operands, (rows, columns), strict=True
        )
    ]
    buffers = block.smem + footprint.buffers_offset + (block.warp - 4) * (footprint.buffers * footprint.buffer_bytes)
    buffers = k.let("buffers", buffers)

    first, step = block.first_tile, block.clusters
    if schedule.ping_pong:
        first, step = first + group * step, 2 * step
        block.ring.skip(group * p["k_tiles"])
    with k.loop("tile", first, p["tiles"], step) as tile:
        with _turn(block, group, tile):
            acc, held = _start_sum(block, offsets)
            k.comment("Under the first products: find the tile, and fetch what its epilogue reads.")
            batch, top, left = _locate(block, tile)
            top, left = top + part[0] * rows + block.warp % 4 * WARP_ROWS, left + part[1] * columns
            epilogue = Epilogue(k, p, block.design, batch, top, left)
            _continue_sum(block, offsets, acc, held)
        total = k.let("total", v.wgmma_wait(acc))
        block.ring.release(held)
        epilogue.finish(total, buffers)
    if footprint.demands.staged:
        v.await_stores(0)


@contextmanager
def _turn(block: Block, group: Value, tile: Value) -> Iterator[None]:
    """Ping-pong consumers use the ring and the tensor cores in turn. Named barrier 0 is the block's own."""
    if not block.design.footprint.schedule.ping_pong:
        yield
        return
    with block.k.when(tile != block.first_tile):
        v.await_turn(1 + group, 2 * WARPGROUP)
    yield
    with block.k.when(tile + block.clusters < block.p["tiles"]):
        v.give_turn(2 - group, 2 * WARPGROUP)
    block.ring.skip(block.p["k_tiles"])


def _instruction(block: Block) -> Value:
    footprint = block.design.footprint
    a, b = (block.k.constant(name, tile) for name, tile in zip(("A_TILE", "B_TILE"), footprint.operands, strict=True))
    record = block.k.imported("Wgmma")
    return block.k.constant(
        "MMA", call(record, FORMATS[footprint.demands.dtype], *footprint.schedule.warp_tile[:2], a, b)
    )


def _start_sum(block: Block, offsets: list[Any]) -> tuple[Value, Value]:
    """The first stage overwrites the accumulator, so it needs no zeroing and is dead between tiles."""
    with block.ring.consume() as (slot, stage):
        acc = block.k.let("acc", v.wgmma_start(_instruction(block), *(slot + offset for offset in offsets)))
        return acc, block.k.let("held", stage)


def _continue_sum(block: Block, offsets: list[Any], acc: Value, held: Value) -> None:
    """One stage's products are always in flight, so each stage is released a step late."""
    k = block.k
    with k.loop("k_tile", v.u32(1), block.p["k_tiles"]), block.ring.consume() as (slot, stage):
        k.assign(acc, v.wgmma(_instruction(block), acc, *(slot + offset for offset in offsets)))
        v.wgmma_retire_previous()
        block.ring.release(held)
        k.assign(held, stage)
