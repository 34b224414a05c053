"""The Hopper matmul kernel: persistent blocks, in which one thread feeds a ring by TMA and warpgroups multiply."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fuser.codegen import vocabulary as v
from fuser.codegen.builder import Builder, Value
from fuser.codegen.emitters.body import Body
from fuser.codegen.emitters.epilogue import HopperEpilogue
from fuser.codegen.emitters.feed import Feed, SmallFeed, small_feeds
from fuser.codegen.emitters.ring import BarrierRing
from fuser.codegen.emitters.steps import step_for
from fuser.codegen.emitters.tensors import Parameters, clear_paddings
from fuser.codegen.emitters.tiles import Place, consumer_corner, locate
from fuser.schedulers.matmul.footprint import WARP_ROWS, WARPGROUP
from fuser.schedulers.matmul.hopper import HopperFootprint
from fuser.schedulers.matmul.scheduler import MatmulDesign


def emit_hopper(k: Builder, p: Parameters, design: MatmulDesign, tensor_maps: Sequence[str]) -> None:
    block = _Block(k, p, design, tensor_maps)
    with k.when(block.warp < 4):
        k.comment("The producer: one thread keeps the ring full.")
        block.produce()
    with k.otherwise():
        k.comment("The consumers: each warpgroup multiplies, then finishes its part of the tile.")
        consumer = _Consumer(block)
        with k.loop("tile", consumer.first, p["tiles"], consumer.stride) as tile:
            consumer.multiply(tile)
            consumer.finish()
        consumer.leave()


def emit_hopper_pieces(
    k: Builder, p: Parameters, design: MatmulDesign, tensor_maps: Sequence[str], inputs: Sequence[str]
) -> None:
    """The same parts as device functions. `finish` takes the epilogue's arithmetic, a function of `inputs`."""
    with k.piece("start"):
        block = _Block(k, p, design, tensor_maps)
        k.give([k.variables, block.warp])
    with k.scope(), k.piece("produce"):
        block.produce()
    with k.piece("enter"):
        consumer = _Consumer(block)
        k.give([lasting := k.variables, consumer.first, p["tiles"], consumer.stride])
    with k.scope():
        with k.piece("multiply", "number") as (number,):
            consumer.multiply(k.let("tile", number))
            k.give(k.variables)
        with k.piece("finish", "arithmetic") as (arithmetic,):
            consumer.finish(Body(k, arithmetic, inputs))
            k.give(lasting)
    with k.piece("leave"):
        consumer.leave()


class _Block:
    """What the producer and the consumers of one block share."""

    def __init__(self, k: Builder, p: Parameters, design: MatmulDesign, tensor_maps: Sequence[str]) -> None:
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
        self._start(tensor_maps)

    def _start(self, tensor_maps: Sequence[str]) -> None:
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
        if registers := self.footprint.register_split:
            v.shrink_registers(registers[0])
        with self.k.when(self.warp == 0), self.k.when(v.elect_one()):
            self._fill_ring()

    def _fill_ring(self) -> None:
        k, p, schedule = self.k, self.p, self.schedule
        policies = [k.let(f"{side}_policy", v.l2_policy(p[f"once_{side}"])) for side in "ab"]
        with k.loop("tile", self.first_tile, p["tiles"], self.clusters) as tile:
            batch, *corner = locate(k, p, self.design, tile, self.place)
            corner = k.unpack(["top", "left"], corner)
            feeds: list[Feed | SmallFeed] = [
                Feed(k, p, self.footprint, part, access, batch, corner[part.side], self.place)
                for part, access in zip(self.footprint.parts, self.design.operands, strict=True)
            ]
            feeds += small_feeds(k, p, self.design, batch, corner)
            expected = k.let("expected", v.u32(sum(feed.bytes for feed in feeds)))
            if schedule.half_sm:
                with k.when(tile == self.first_tile), k.loop("k_tile", v.u32(0), p["warm_tiles"]) as k_tile:
                    for feed in (x for x in feeds if x.side == 0):
                        feed.prefetch(self.first_k_tile + k_tile)
                v.await_previous_kernel()
            with k.loop("k_tile", v.u32(0), p["k_tiles"]) as k_tile, self.ring.produce(expected) as (slot, landed):
                for feed in feeds:
                    feed.load(self.first_k_tile + k_tile, slot, landed, policies[feed.side])
        if schedule.multicast_size > 1:
            self.ring.outlive_readers()


class _Consumer:
    """A warpgroup that takes every `stride`-th tile from `first`."""

    def __init__(self, block: _Block) -> None:
        self._block, self._k, self._p = block, block.k, block.p
        if registers := block.footprint.register_split:
            v.grow_registers(registers[1])
        self._group = self._k.let("group", block.warp // 4 - 1)
        self._step = step_for(self._k, self._p, block.design, self._group)
        self.first, self.stride = block.first_tile, block.clusters
        if block.schedule.ping_pong:
            self.first, self.stride = self.first + self._group * self.stride, 2 * self.stride
            block.ring.skip(self._group * self._p["k_tiles"])

    def multiply(self, tile: Value) -> None:
        k, p, block = self._k, self._p, self._block

        @functools.cache
        def place() -> Place:
            batch, top, left = locate(k, p, block.design, tile, block.place)
            own = consumer_corner(block.design, self._group)
            own = own[0] + block.warp % 4 * WARP_ROWS, own[1]
            return Place(batch, k.let("top", top + own[0]), k.let("left", left + own[1]), own, block.first_k_tile)

        def start_epilogue() -> None:
            self._epilogue = HopperEpilogue(k, p, block.design, *place()[:3])

        with self._turn(tile):
            finish = self._step.mainloop(block.ring, place, meanwhile=start_epilogue)
        self._total = finish()

    def finish(self, body: Body | None = None) -> None:
        self._epilogue.finish_in(self._total, self._block.smem, self._block.warp - 4, body)

    def leave(self) -> None:
        footprint = self._block.footprint
        if footprint.schedule.half_sm:
            v.await_previous_kernel()  # The next kernel only waits for this one, so this one must not end first.
        if footprint.mapped:
            v.await_stores(0)
        clear_paddings(self._k, self._p, self._block.design.program, range(WARPGROUP, footprint.threads))

    @contextmanager
    def _turn(self, tile: Value) -> Iterator[None]:
        """Ping-pong consumers use the ring and the tensor cores in turn. Named barrier 0 is the block's own."""
        block = self._block
        if not block.schedule.ping_pong:
            yield
            return
        with self._k.when(tile != block.first_tile):
            v.await_turn(1 + self._group, 2 * WARPGROUP)
        yield
        with self._k.when(tile + block.clusters < self._p["tiles"]):
            v.give_turn(2 - self._group, 2 * WARPGROUP)
        block.ring.skip(self._p["k_tiles"])
