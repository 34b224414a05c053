"""The Hopper matmul kernel: persistent blocks, in which one thread feeds a ring by TMA and warpgroups multiply."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fuser.codegen import vocabulary as v
from fuser.codegen.builder import Builder, Value
from fuser.codegen.emitters.epilogue import HopperEpilogue
from fuser.codegen.emitters.feed import Feed
from fuser.codegen.emitters.ring import BarrierRing
from fuser.codegen.emitters.steps import Place, step_for
from fuser.codegen.emitters.tensors import Parameters, clear_paddings
from fuser.codegen.emitters.tiles import consumer_corner, locate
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
        block.consume()
        clear_paddings(k, p, design.program, range(WARPGROUP, block.footprint.threads))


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
        # With half an SM, threads have L2 fetch their first weights before they wait for the previous kernel.
        (v.admit_next_kernel if self.schedule.half_sm else v.overlap_launches)()

    @property
    def first_k_tile(self) -> Any:
        """Blocks that split K take equal numbers of stages. Whatever lies past K reads as zeros."""
        return v.block_index() % self.schedule.split_k * self.p["k_tiles"] if self.schedule.split_k > 1 else 0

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
            if schedule.half_sm:
                with k.when(tile == self.first_tile), k.loop("k_tile", v.u32(0), p["warm_tiles"]) as k_tile:
                    for feed in feeds[: self.footprint.demands.counts[0]]:
                        feed.prefetch(self.first_k_tile + k_tile)
                v.await_previous_kernel()
            with k.loop("k_tile", v.u32(0), p["k_tiles"]) as k_tile, self.ring.produce(expected) as (slot, landed):
                for feed, part in zip(feeds, self.footprint.parts, strict=True):
                    feed.load(self.first_k_tile + k_tile, slot, landed, policies[part.side])
        if schedule.multicast_size > 1:
            self.ring.outlive_readers()

    def consume(self) -> None:
        k, p, footprint, ring = self.k, self.p, self.footprint, self.ring
        group = k.let("group", self.warp // 4 - 1)
        own, step = consumer_corner(self.design, group), step_for(k, p, self.design, group)
        first, stride = self.first_tile, self.clusters
        if self.schedule.ping_pong:
            first, stride = first + group * stride, 2 * stride
            ring.skip(group * p["k_tiles"])

        with k.loop("tile", first, p["tiles"], stride) as tile:

            @functools.cache
            def place() -> Place:
                batch, top, left = locate(k, p, self.design, tile, self.place)
                top, left = k.let("top", top + own[0] + self.warp % 4 * WARP_ROWS), k.let("left", left + own[1])
                return Place(batch, top, left, self.first_k_tile)

            @functools.cache
            def epilogue() -> HopperEpilogue:
                return HopperEpilogue(k, p, self.design, *place()[:3])

            with self._turn(group, tile):
                finish = step.mainloop(ring, place, meanwhile=epilogue)
            total = finish()
            epilogue().finish_in(total, self.smem, self.warp - 4)
        if self.schedule.half_sm:
            v.await_previous_kernel()  # The next kernel only waits for this one, so this one must not end first.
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
