"""How a Hopper consumer gets the scales and zero points that change along K."""

from typing import Any

from fuser.codegen import vocabulary as v
from fuser.codegen.builder import Builder, Value, call
from fuser.codegen.emitters.tensors import Parameters, Region, Tensors
from fuser.codegen.emitters.tiles import Place
from fuser.ir.assembly import Tiling
from fuser.schedulers.access import Access
from fuser.schedulers.matmul.footprint import Footprint, ScaleTile

_SECTOR = 32


def lane_share(footprint: Footprint) -> int:
    """How much of a stage's K a lane holds A's factors for, if the four lanes of a row divide them."""
    depth, factors = footprint.schedule.warp_tile[2], footprint.demands.factors[0]
    return depth // 4 if factors and depth >= 8 * factors[0].block[1] else 0


class Scales:
    """Those of one warp for one tile. Whatever TMA cannot bring through the ring, threads load a stage ahead."""

    def __init__(self, k: Builder, p: Parameters, footprint: Footprint, place: Place, k_group: Any) -> None:
        self._k, self._p, self._footprint, self._place, self._k_group = k, p, footprint, place, k_group
        demands = footprint.demands
        self._fed = {tile.access: tile for tile in footprint.scale_tiles}
        self._sides = {x: side for side, own in zip(demands.sides, demands.factors, strict=True) for x in own}
        self._tensors = {
            x: Tensors(k, p, [x], place.batch, (("rows", "columns")[side], "depth")) for x, side in self._sides.items()
        }
        self._loaded = [x for x in self._sides if x not in self._fed]

    def warm(self) -> None:
        """Have L2 fetch all of the weights' factors, since one stage is not time enough to wait for memory."""
        k, place, lane, stage = self._k, self._place, v.lane_index(), self._footprint.schedule.cta_tile[2]
        for x in (x for x in self._loaded if self._footprint.demands.swapped and self._sides[x] == 0):
            in_a_sector = Tiling.tile[1] if x.is_tiled else _SECTOR // x.dtype.itemsize if x.column_stride == 1 else 1
            step = x.block[1] * in_a_sector
            first, stop = (
                v.u32(place.first_k_tile * stage) // step * step,
                (place.first_k_tile + self._p["k_tiles"]) * stage,
            )
            with k.loop("warmed", first + lane % 4 * step, stop, 4 * step) as depth:
                self._tensors[x].prefetch(x, Region(self._layout(0, 1), (place.top + lane // 4, depth), 1))

    def start(self) -> None:
        self._words = {x: self._k.let(f"{x.name}_words", self._start_load(x, 0)) for x in self._loaded}

    def take(self, slot: Value, k_tile: Any) -> list[list[Value]]:
        """Each operand's factors for this stage. Those for the next start to load."""
        tiles = {x: self._read(tile, slot, k_tile) for x, tile in self._fed.items()}
        for x, words in self._words.items():
            tiles[x] = self._tensors[x].finish_load(x, self._region(x, 0, 0), words)
            self._k.assign(words, self._start_load(x, k_tile + 1))
        return [[tiles[x] for x in own] for own in self._footprint.demands.factors]

    def _start_load(self, x: Access, k_tile: Any) -> Value:
        place, stage = self._place, self._footprint.schedule.cta_tile[2]
        region = self._region(x, (place.top, place.left)[self._sides[x]], (place.first_k_tile + k_tile) * stage)
        return self._tensors[x].start_load(x, region)

    def _read(self, tile: ScaleTile, slot: Value, k_tile: Any) -> Value:
        x, line = tile.access, self._place.within[tile.side]
        if x.is_tiled:  # The box starts at a whole tile of scales, which a block's rows may not.
            line += (self._place.top - line) % Tiling.tile[0]
        across = self._k.constant("TILING", Tiling()) if x.is_tiled else 1
        strides = (tile.groups, across) if x.column_stride == 1 else (1, tile.lines)
        stage = self._footprint.schedule.cta_tile[2]
        depth = (self._place.first_k_tile + k_tile) * stage % tile.depth if tile.depth > stage else 0
        return self._tensors[x].load_shared(x, (slot + tile.offset, *strides), self._region(x, line, depth))

    def _region(self, x: Access, line: Any, depth: Any) -> Region:
        """Of an operand's own lines by K: the lines that the thread has sums for, and its share of a stage."""
        side, lane, share = self._sides[x], v.lane_index(), lane_share(self._footprint)
        own = self._footprint.schedule.warp_tile[2]
        depth = v.u32(depth) + self._k_group * own + (lane % 4 * share if share else 0)
        return Region(
            self._layout(side, share or own), (line + (lane % 4 * 2 if side else lane // 4), depth), share or own
        )

    def _layout(self, side: int, run: int) -> Value:
        extent, step, pair = self._footprint.consumer_tile[side], (64, 8)[side], ((0, 8), (0, 1))[side]
        lines = [first + i for first in range(0, extent, step) for i in pair]
        return self._k.constant("AB"[side] + "_FACTORS", call(self._k.imported("runs"), lines, run))
