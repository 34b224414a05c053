"""What a Hopper consumer does with each stage of the ring: multiply it, decode it first, or scale its product."""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from fuser.codegen import vocabulary as v
from fuser.codegen.builder import Builder, Value, call
from fuser.codegen.emitters.ring import BarrierRing
from fuser.codegen.emitters.tensors import Parameters, Region, Tensors
from fuser.codegen.emitters.tiles import consumer_corner, operand_tiles
from fuser.codegen.formats import F32, FORMATS, OPERAND_FORMATS
from fuser.ir.quantization import QuantizedFormat, Scaled
from fuser.schedulers.matmul.hopper import HopperFootprint
from fuser.schedulers.matmul.scheduler import MatmulDesign


class Place(NamedTuple):
    """Where a warp's part of a tile lies."""

    batch: Sequence[Value]
    top: Value
    left: Value
    first_k_tile: Any


def decoder_for(k: Builder, format: QuantizedFormat | None, codes: torch.dtype, to: torch.dtype) -> Value:
    kind = "Plain" if format is None else "Byte" if isinstance(format, Scaled) else type(format).__name__
    return k.constant("DECODER", call(k.imported(f"{kind}Decoder"), FORMATS[codes], FORMATS[to]))


def step_for(k: Builder, p: Parameters, design: MatmulDesign, group: Value) -> "Step":
    demands = design.footprint.demands
    return (DecodingStep if demands.decoded else PromotingStep if demands.is_promoted else Step)(k, p, design, group)


class Step:
    """The tensor cores read both operands from shared memory, and keep the sum."""

    def __init__(self, k: Builder, p: Parameters, design: MatmulDesign, group: Value) -> None:
        assert isinstance(design.footprint, HopperFootprint)
        self._k, self._p, self._design, self._footprint = k, p, design, design.footprint
        footprint, s = design.footprint, design.footprint.schedule
        rows, (_, columns, depth) = footprint.consumer_tile[0], s.warp_tile
        parts = range(0, s.cta_tile[0], footprint.result_tile[0])
        tops, format = (
            [part + top for part in parts for top in range(0, rows, 64)],
            OPERAND_FORMATS[footprint.demands.dtype],
        )
        self._mma = k.constant(
            "MMA", call(k.imported("Wgmma"), format, tops, columns, depth, *operand_tiles(k, design))
        )
        self._k_group: Any = group // (s.consumers // s.k_groups) if s.k_groups > 1 else 0
        # A consumer's share of an operand starts at a whole line or a whole panel, so its offset is proportional.
        sides = zip(
            footprint.operand_offsets, consumer_corner(design, group), footprint.operands, (rows, columns), strict=True
        )
        self._offsets = [
            start
            + index * (tile.offset(extent, 0) // extent)
            + tile.offset(0, self._k_group * (tile.depth // s.k_groups))
            for start, index, tile, extent in sides
        ]

    def mainloop(
        self, ring: BarrierRing, place: Callable[[], Place], meanwhile: Callable[[], object]
    ) -> Callable[[], Value]:
        """Issue one tile's products. Returns what then waits for their sums.

        `place` finds the tile, which is put off for as long as it can be. `meanwhile` runs under the first products.
        """
        k = self._k
        self._start(place)
        # The first stage overwrites the accumulator, which so needs no zeroing and is dead between tiles.
        with self._stage(0), ring.consume() as (slot, stage):
            acc = k.let("acc", self._multiply(slot, None))
            held = k.let("held", stage)
        k.comment("Under the first products: fetch what the epilogue reads.")
        meanwhile()
        k.comment("One stage's products are always in flight, so each stage is released a step late.")
        with (
            k.loop("k_tile", v.u32(1), self._p["k_tiles"]) as k_tile,
            self._stage(k_tile),
            ring.consume() as (slot, stage),
        ):
            k.assign(acc, self._multiply(slot, acc))
            v.wgmma_retire_previous()
            ring.release(held)
            k.assign(held, stage)

        def finish() -> Value:
            total = k.let("total", v.wgmma_wait(acc))
            ring.release(held)
            return total

        return finish

    def _start(self, place: Callable[[], Place]) -> None:
        """Before a tile's first stage."""
        if self._footprint.schedule.half_sm:
            v.await_previous_kernel()

    @contextmanager
    def _stage(self, k_tile: Any) -> Iterator[None]:
        """Around each stage."""
        yield

    def _multiply(self, slot: Value, acc: Value | None) -> Value:
        a, b = (slot + offset for offset in self._offsets)
        return v.wgmma_start(self._mma, a, b) if acc is None else v.wgmma(self._mma, acc, a, b)


class _ScaledStep(Step, ABC):
    """Consumers load the operands' scales themselves, a stage ahead. Their layouts are too many and too narrow for TMA."""

    def _start(self, place: Callable[[], Place]) -> None:
        k, demands, self._place = self._k, self._footprint.demands, place()
        self._sources = [
            (side, Tensors(k, self._p, own, self._place.batch, (("rows", "columns")[side], "depth")), own)
            for side, own in zip(demands.sides, demands.factors, strict=True)
        ]
        if any(demands.factors[: demands.counts[0]]) and demands.swapped:
            k.comment("Have L2 fetch all of the tile's scales, since one stage is not time enough to wait for memory.")
            with k.loop("k_tile", v.u32(0), self._p["k_tiles"]) as k_tile:
                for side, tensors, own in self._sources[: demands.counts[0]]:
                    for access in own:
                        tensors.prefetch(access, self._region(side, k_tile))
        super()._start(place)
        self._factors = k.let("factors", self._prepared(self._load(0)))

    def _load(self, k_tile: Any) -> list[list[Value]]:
        return [[tensors.load(x, self._region(side, k_tile)) for x in own] for side, tensors, own in self._sources]

    @abstractmethod
    def _prepared(self, tiles: list[list[Value]]) -> list[Value]:
        """From each operand's factors to what the products need."""

    @contextmanager
    def _stage(self, k_tile: Any) -> Iterator[None]:
        upcoming = self._load(k_tile + 1)
        yield
        self._k.assign(self._factors, self._prepared(upcoming))

    def _region(self, side: int, k_tile: Any) -> Region:
        """Of an operand's own lines by K: the lines that the thread has sums for, and its share of a stage."""
        k, s, extent, lane = self._k, self._footprint.schedule, self._footprint.consumer_tile[side], v.lane_index()
        lines = [first + i for first in range(0, extent, (64, 8)[side]) for i in ((0, 8), (0, 1))[side]]
        run = self._share or s.warp_tile[2]
        layout = k.constant("AB"[side] + "_FACTORS", call(k.imported("runs"), lines, run))
        line = self._place.left + lane % 4 * 2 if side else self._place.top + lane // 4
        depth = v.u32((self._place.first_k_tile + k_tile) * s.cta_tile[2]) + self._k_group * s.warp_tile[2]
        return Region(layout, (line, depth + lane % 4 * run if self._share else depth), run)

    @property
    def _share(self) -> int:
        """How much of a stage's K a lane holds the factors for, if the four lanes of a row divide them."""
        depth, factors = self._footprint.schedule.warp_tile[2], self._footprint.demands.factors[0]
        return depth // 4 if factors and depth >= 8 * factors[0].block[1] else 0


class DecodingStep(_ScaledStep):
    """A is a tile of codes, which the consumer turns into the tensor cores' registers."""

    def mainloop(
        self, ring: BarrierRing, place: Callable[[], Place], meanwhile: Callable[[], object]
    ) -> Callable[[], Value]:
        k, demands = self._k, self._footprint.demands
        self._decoder = decoder = decoder_for(k, demands.decoded, self._design.operands[0].dtype, demands.dtype)
        self._decoding = k.constant(
            "DECODING", call(k.imported("Decoding"), decoder, self._footprint.decoding_depth, self._share)
        )
        finish = super().mainloop(ring, place, meanwhile)
        return lambda: k.let("total", v.at_full_scale(decoder, finish()))

    def _multiply(self, slot: Value, acc: Value | None) -> Value:
        addresses = (slot + offset for offset in self._offsets)
        return v.wgmma_decoded(self._mma, self._decoding, *addresses, self._factors, *([] if acc is None else [acc]))

    def _prepared(self, tiles: list[list[Value]]) -> list[Value]:
        return [v.prepare(self._decoder, own) for own in tiles[:-1]]


class PromotingStep(_ScaledStep):
    """FP8: each stage's product is scaled and added to a total in fp32."""

    def mainloop(
        self, ring: BarrierRing, place: Callable[[], Place], meanwhile: Callable[[], object]
    ) -> Callable[[], Value]:
        k, footprint = self._k, self._footprint
        self._start(place)
        meanwhile()
        total = k.let(
            "total", v.zeros(F32, k.constant("SUMS", call(k.imported("fragment"), *footprint.schedule.warp_tile[:2])))
        )
        with (
            k.loop("k_tile", v.u32(0), self._p["k_tiles"]) as k_tile,
            self._stage(k_tile),
            ring.consume() as (slot, stage),
        ):
            addresses = (slot + offset for offset in self._offsets)
            k.assign(total, v.wgmma_promoted(self._mma, total, *addresses, self._factors, footprint.consumer_tile))
            ring.release(stage)
        return lambda: total

    def _prepared(self, tiles: list[list[Value]]) -> list[Value]:
        """One tile of scales for each product."""
        sides: list[list[list[Value]]] = [[], []]
        for side, own in zip(self._footprint.demands.sides, tiles, strict=True):
            sides[side].append([v.f32(v.along(side, x)) for x in own])
        return [functools.reduce(operator.mul, a + b) if a + b else v.f32(1) for a in sides[0] for b in sides[1]]
