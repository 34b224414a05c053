"""The Hopper matmul kernel: persistent blocks, in which one thread feeds a ring by TMA and warpgroups multiply."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fuser.codegen import vocabulary as v
from fuser.codegen.builder import Builder, Value, call
from fuser.codegen.emitters.epilogue import HopperEpilogue
from fuser.codegen.emitters.feed import Feed
from fuser.codegen.emitters.ring import BarrierRing
from fuser.codegen.emitters.tensors import Parameters, clear_paddings
from fuser.codegen.emitters.tiles import consumer_corner, locate, operand_tiles
from fuser.codegen.formats import OPERAND_FORMATS
from fuser.schedulers.matmul.footprint import WARP_ROWS
from fuser.schedulers.matmul.hopper import WARPGROUP, HopperFootprint
from fuser.schedulers.matmul.scheduler import MatmulDesign


def emit_hopper(k: Builder, p: Parameters, design: MatmulDesign, tensor_maps: Sequence[str]) -> None:
    block = _Block(k, p, design)
    block.start(tensor_maps)
    registers = block.footprint.register_split
    with k.when(block.warp < 4):
        k.comment("The producer: one thread keeps the ring full.")
        if registers:
            v.shrink_registers(registers[0])
        with k.when(block.warp == 0), k.when(v.elect_one()):
            block.produce()
    with k.otherwise():
        k.comment("The consumers: each warpgroup multiplies, then finishes its part of the tile.")
        if registers:
            v.grow_registers(registers[1])
        clear_paddings(k, p, design.program, range(WARPGROUP, block.footprint.threads))
        block.consume()


class _Block:
    """What the producer and the consumers of one block share."""

    def __init__(self, k: Builder, p: Parameters, design: MatmulDesign) -> None:
        assert isinstance(design.footprint, HopperFootprint)
        self.k, self.p, self.design = k, p, design
        self.footprint, self.schedule = design.footprint, design.footprint.schedule
        self.smem, self.warp = k.let("smem", v.shared_base()), k.let("warp", v.warp_index())
        self.ring = BarrierRing(k, self.footprint, self.smem)
        size, (down, across) = self.schedule.cluster_size, self.schedule.cluster
        self.first_tile, self.clusters = k.unpack(
            ["first_tile", "clusters"], (v.block_index() // size, v.block_count() // size)
        )
        self.place: tuple[Any, Any] = (
            k.let("place_m", v.block_index() % down) if down > 1 else 0,
            k.let("place_n", v.block_index() // down % across) if across > 1 else 0,
        )
        """The block's position in its cluster, along M and along N."""

    def start(self, tensor_maps: Sequence[str]) -> None:
        with self.k.when(self.warp == 0), self.k.when(v.elect_one()):
            self.ring.initialise()
        with self.k.when(self.warp == 1):
            for name in tensor_maps:
                v.prefetch_map(self.p[name])
        (v.cluster_rendezvous if self.schedule.multicast_size > 1 else v.block_sync)()
        v.overlap_launches()

    def produce(self) -> None:
        k, p, schedule = self.k, self.p, self.schedule
        policies = [k.let(f"{side}_policy", v.l2_policy(p[f"once_{side}"])) for side in "ab"]
        with k.loop("tile", self.first_tile, p["tiles"], self.clusters) as tile:
            batch, *corner = locate(k, p, self.design, tile, self.place)
            corner = k.unpack(["top", "left"], corner)
            feeds = [
                Feed(k, p, self.footprint, part, access, batch, corner[part.side], self.place)
                for part, access in zip(self.footprint.parts, self.design.operands, strict=True)
            ]
            expected = k.let("expected", v.u32(sum(feed.bytes for feed in feeds)))
            # Blocks that split K take equal numbers of stages. Whatever lies past K reads as zeros.
            skipped = v.block_index() % schedule.split_k * p["k_tiles"] if schedule.split_k > 1 else 0
            with k.loop("k_tile", v.u32(0), p["k_tiles"]) as k_tile, self.ring.produce(expected) as (slot, landed):
                depth = k.let("depth", (skipped + k_tile) * schedule.cta_tile[2])
                for feed, part in zip(feeds, self.footprint.parts, strict=True):
                    feed.load(depth, slot, landed, policies[part.side])
        if schedule.multicast_size > 1:
            self.ring.outlive_readers()

    def consume(self) -> None:
        k, p, footprint, ring = self.k, self.p, self.footprint, self.ring
        shape, tiles = self.schedule.warp_tile[:2], operand_tiles(k, self.design)
        mma = k.constant("MMA", call(k.imported("Wgmma"), OPERAND_FORMATS[footprint.demands.dtype], *shape, *tiles))
        group = k.let("group", self.warp // 4 - 1)
        own = consumer_corner(self.design, group)
        # A consumer's share of an operand starts at a whole line or a whole panel, so its offset is proportional.
        offsets = [
            start + index * (tile.offset(extent, 0) // extent)
            for start, index, tile, extent in zip(
                footprint.operand_offsets, own, footprint.operands, shape, strict=True
            )
        ]
        first, step = self.first_tile, self.clusters
        if self.schedule.ping_pong:
            first, step = first + group * step, 2 * step
            ring.skip(group * p["k_tiles"])

        with k.loop("tile", first, p["tiles"], step) as tile:
            with self._turn(group, tile):
                # The first stage overwrites the accumulator, which so needs no zeroing and is dead between tiles.
                with ring.consume() as (slot, stage):
                    acc = k.let("acc", v.wgmma_start(mma, *(slot + offset for offset in offsets)))
                    held = k.let("held", stage)
                k.comment("Under the first products: find the tile, and fetch what its epilogue reads.")
                batch, top, left = locate(k, p, self.design, tile, self.place)
                epilogue = HopperEpilogue(
                    k, p, self.design, batch, top + own[0] + self.warp % 4 * WARP_ROWS, left + own[1]
                )
                k.comment("One stage's products are always in flight, so each stage is released a step late.")
                with k.loop("k_tile", v.u32(1), p["k_tiles"]), ring.consume() as (slot, stage):
                    k.assign(acc, v.wgmma(mma, acc, *(slot + offset for offset in offsets)))
                    v.wgmma_retire_previous()
                    ring.release(held)
                    k.assign(held, stage)
            total = k.let("total", v.wgmma_wait(acc))
            ring.release(held)
            epilogue.finish_in(total, self.smem, self.warp - 4)
        if footprint.mapped:
            v.await_stores(0)

    @contextmanager
    def _turn(self, group: Value, tile: Value) -> Iterator[None]:
        """Ping-pong consumers use the ring and the tensor cores in turn. Named barrier 0 is the block's own."""
        if not self.schedule.ping_pong:
            yield
            return
        with self.k.when(tile != self.first_tile):
            v.await_turn(1 + group, 2 * WARPGROUP)
        yield
        with self.k.when(tile + self.clusters < self.p["tiles"]):
            v.give_turn(2 - group, 2 * WARPGROUP)
        self.ring.skip(self.p["k_tiles"])
