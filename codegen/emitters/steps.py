"""What a Hopper consumer does with each stage of the ring: multiply it, decode it first, or scale its product."""

import functools
import itertools
import operator
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from fuser.codegen import vocabulary as v
from fuser.codegen.builder import Builder, Value, call
from fuser.codegen.emitters.ring import BarrierRing
from fuser.codegen.emitters.scales import Scales, lane_share
from fuser.codegen.emitters.tensors import Parameters
from fuser.codegen.emitters.tiles import Place, consumer_corner, operand_tiles
from fuser.codegen.formats import F32, FORMATS, OPERAND_FORMATS
from fuser.ir.formats import QuantizedFormat, Scaled
from fuser.schedulers.matmul.hopper import HopperFootprint
from fuser.schedulers.matmul.scheduler import MatmulDesign

_NARROW = 64


def decoder_for(k: Builder, format: QuantizedFormat | None, codes: torch.dtype, to: torch.dtype) -> Value:
    kind = "Plain" if format is None else "Byte" if isinstance(format, Scaled) else type(format).__name__
    return k.constant("DECODER", call(k.imported(f"{kind}Decoder"), FORMATS[codes], FORMATS[to]))


def step_for(k: Builder, p: Parameters, design: MatmulDesign, group: Value) -> "Step":
    demands = design.footprint.demands
    kind = (
        DecodingStep
        if demands.decoded
        else PromotingStep
        if demands.is_promoted
        else SparseStep
        if demands.sparse
        else Step
    )
    return kind(k, p, design, group)


class Step:
    """The tensor cores read both operands from shared memory, and keep the sum."""

    def __init__(self, k: Builder, p: Parameters, design: MatmulDesign, group: Value) -> None:
        assert isinstance(design.footprint, HopperFootprint)
        self._k, self._p, self._design, self._footprint = k, p, design, design.footprint
        footprint, s = design.footprint, design.footprint.schedule
        (rows, _), (_, columns, depth) = footprint.consumer_tile, s.warp_tile
        tiles, corner = operand_tiles(k, design), consumer_corner(design, group)
        tiles += [k.constant("METADATA", footprint.metadata)] if footprint.metadata else []
        format = OPERAND_FORMATS[footprint.demands.dtype]
        self._mma = k.constant("MMA", call(k.imported("Wgmma"), format, *self._instruction(), depth, *tiles))
        self._k_group: Any = group // (s.consumers // s.k_groups) if s.k_groups > 1 else 0
        # A consumer's share of an operand starts at a whole line or a whole panel, so its offset is proportional.
        sides = zip(footprint.operand_offsets, corner, footprint.operands, (rows, columns), strict=True)
        self._offsets = [
            start
            + index * (tile.offset(extent, 0) // extent)
            + tile.offset(0, self._k_group * (tile.depth // s.k_groups))
            for start, index, tile, extent in sides
        ]
        """Of the consumer's part of a stage's A, B and any metadata."""
        if footprint.metadata:
            self._offsets.append(
                footprint.metadata_offset + footprint.metadata.offset(corner[0], self._k_group * depth)
            )

    def mainloop(
        self, ring: BarrierRing, place: Callable[[], Place], meanwhile: Callable[[], object]
    ) -> Callable[[], Value]:
        """Issue one tile's products. Returns what then waits for their sums.

        `place` finds the tile, which is put off for as long as it can be. `meanwhile` runs under the first products.
        """
        k = self._k
        self._start(place)
        # The first stage overwrites the accumulator, which so needs no zeroing and is dead between tiles.
        with ring.consume() as (slot, stage):
            acc = k.let("acc", self._multiply(slot, 0, None))
            held = k.let("held", stage)
        k.comment("Under the first products: fetch what the epilogue reads.")
        meanwhile()
        k.comment("One stage's products are always in flight, so each stage is released a step late.")
        with k.loop("k_tile", v.u32(1), self._p["k_tiles"]) as k_tile, ring.consume() as (slot, stage):
            self._continue(acc, slot, k_tile, lambda: ring.release(held))
            k.assign(held, stage)

        def finish() -> Value:
            total = k.let("total", v.wgmma_wait(acc))
            ring.release(held)
            return total

        return finish

    def _instruction(self) -> tuple[list[int], int]:
        """What one issue multiplies: 64 rows from each of these in the consumer's share of A, by so many columns."""
        footprint = self._footprint
        parts = range(0, footprint.schedule.cta_tile[0], footprint.result_tile[0])
        return [
            part + top for part in parts for top in range(0, footprint.consumer_tile[0], 64)
        ], footprint.schedule.warp_tile[1]

    def _start(self, place: Callable[[], Place]) -> None:
        """Before a tile's first stage."""
        if self._footprint.schedule.half_sm:
            v.await_previous_kernel()

    def _continue(self, acc: Value, slot: Value, k_tile: Value, release_previous: Callable[[], None]) -> None:
        self._k.assign(acc, self._multiply(slot, k_tile, acc))
        v.wgmma_retire_previous()
        release_previous()

    def _multiply(self, slot: Value, k_tile: Any, acc: Value | None) -> Value:
        a, b = (slot + offset for offset in self._offsets)
        return v.wgmma_start(self._mma, a, b) if acc is None else v.wgmma(self._mma, acc, a, b)


class SparseStep(Step):
    """Metadata must stay in its registers while its products are in flight, so a stage goes in two halves."""

    def _continue(self, acc: Value, slot: Value, k_tile: Value, release_previous: Callable[[], None]) -> None:
        self._k.assign(acc, self._half(slot, 0, acc))
        v.wgmma_retire_previous()
        release_previous()
        self._k.assign(acc, self._half(slot, 1, acc))
        v.wgmma_retire_previous()

    def _multiply(self, slot: Value, k_tile: Any, acc: Value | None) -> Value:
        total = self._k.let("halves", self._half(slot, 1, self._half(slot, 0, acc)))
        v.wgmma_retire_previous()
        return total

    def _half(self, slot: Value, number: int, acc: Value | None) -> Value:
        (a, b, metadata), half = (slot + offset for offset in self._offsets), self._footprint.schedule.warp_tile[2] // 2
        operands = a, b, v.read_metadata(self._mma, metadata, number * half, (number + 1) * half)
        return v.wgmma_start(self._mma, *operands) if acc is None else v.wgmma(self._mma, acc, *operands)


class _ScaledStep(Step):
    def _start(self, place: Callable[[], Place]) -> None:
        self._scales = Scales(self._k, self._p, self._footprint, place(), self._k_group)
        self._scales.warm()
        super()._start(place)
        self._scales.start()


class DecodingStep(_ScaledStep):
    """A is a tile of codes, which the consumer turns into the tensor cores' registers."""

    def mainloop(
        self, ring: BarrierRing, place: Callable[[], Place], meanwhile: Callable[[], object]
    ) -> Callable[[], Value]:
        k, demands = self._k, self._footprint.demands
        self._decoder = decoder = decoder_for(k, demands.decoded, self._design.operands[0].dtype, demands.dtype)
        self._decoding = k.constant(
            "DECODING",
            call(k.imported("Decoding"), decoder, self._footprint.decoding_depth, lane_share(self._footprint)),
        )
        finish = super().mainloop(ring, place, meanwhile)
        return lambda: k.let("total", v.at_full_scale(decoder, finish()))

    def _continue(self, acc: Value, slot: Value, k_tile: Value, release_previous: Callable[[], None]) -> None:
        """Narrow products end sooner than a stage is decoded, so waiting for them frees their stage a step earlier."""
        if self._footprint.schedule.warp_tile[1] > _NARROW:
            return super()._continue(acc, slot, k_tile, release_previous)
        v.wgmma_retire_all()
        release_previous()
        return self._k.assign(acc, self._multiply(slot, k_tile, acc))

    def _multiply(self, slot: Value, k_tile: Any, acc: Value | None) -> Value:
        addresses = [slot + offset for offset in self._offsets]
        groups = self._k.let("groups", [v.prepare(self._decoder, own) for own in self._scales.take(slot, k_tile)[:-1]])
        return v.wgmma_decoded(self._mma, self._decoding, addresses, groups, *([] if acc is None else [acc]))


class PromotingStep(_ScaledStep):
    """FP8: each stage's product is scaled and added to a total in fp32.

    One set of registers serves for each 64 rows of each product in turn, while other consumers have the tensor cores.
    So that the gap is short, whatever else there is to do is done while a product is in flight.
    """

    def mainloop(
        self, ring: BarrierRing, place: Callable[[], Place], meanwhile: Callable[[], object]
    ) -> Callable[[], Value]:
        k, footprint, s = self._k, self._footprint, self._footprint.schedule
        (rows, columns), (down, across) = footprint.consumer_tile, footprint.demands.counts
        (a, b, *_), (a_tile, b_tile) = self._offsets, footprint.operands
        parts = list(itertools.product(range(down), range(0, rows, 64), range(across)))
        self._start(place)
        meanwhile()
        total = k.let("total", v.zeros(F32, k.constant("SUMS", call(k.imported("fragment"), *s.warp_tile[:2]))))
        ring.wait()
        words = [k.let("words", load) for load in self._metadata(ring.slot, 0, 0)]
        with k.loop("k_tile", v.u32(0), self._p["k_tiles"]) as k_tile:
            slot, stage = k.unpack(["slot", "held"], (ring.slot, ring.stage))
            for number, (i, top, j) in enumerate(parts):
                offsets = a + a_tile.offset(i * footprint.result_tile[0] + top, 0), b + b_tile.offset(j * columns, 0)
                if number:  # Or ptxas starts this product in other registers, and spills.
                    v.keep_order()
                pending = k.let("pending", v.wgmma_start(self._mma, *(slot + offset for offset in offsets), *words))
                if number == 0:
                    scales = self._product_scales(slot, k_tile)
                if is_last := number == len(parts) - 1:
                    ring.advance()
                    with k.when(has_next := k_tile + 1 < self._p["k_tiles"]):
                        ring.wait()
                product = k.let("product", v.wgmma_wait(pending))
                if is_last:
                    ring.release(stage)
                for word, load in zip(
                    words, self._metadata(ring.slot, *parts[(number + 1) % len(parts)][:2]), strict=True
                ):
                    with k.when(has_next) if is_last else nullcontext():
                        k.assign(word, load)
                k.assign(total, v.promote(total, product, (i * rows + top, j * columns), scales[i + j], top))
        return lambda: total

    def _metadata(self, slot: Value, product: int, top: int) -> list[Value]:
        """Its load for 64 rows, if A is sparse."""
        if not (tile := self._footprint.metadata):
            return []
        return [v.read_metadata(self._mma, slot + (self._offsets[2] + tile.offset(top, 0, product)), 0, tile.depth)]

    def _instruction(self) -> tuple[list[int], int]:
        return [0], self._footprint.consumer_tile[1]

    def _product_scales(self, slot: Value, k_tile: Value) -> list[Value]:
        """One tile for each product."""
        sides: list[list[list[Value]]] = [[], []]
        for side, own in zip(self._footprint.demands.sides, self._scales.take(slot, k_tile), strict=True):
            sides[side].append([v.f32(v.along(side, x)) for x in own])
        products = (a + b or [v.f32(1)] for a in sides[0] for b in sides[1])
        return [self._k.let("scale", functools.reduce(operator.mul, factors)) for factors in products]
