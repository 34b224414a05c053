"""How a producer fetches one tensor's part of each stage by TMA."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from fuser.codegen import vocabulary as v
from fuser.codegen.builder import Builder, Value
from fuser.codegen.emitters.tensors import Parameters, batch_offset
from fuser.ir.assembly import Tiling
from fuser.ir.sparsity import TILE_ROWS
from fuser.schedulers.access import Access
from fuser.schedulers.matmul.footprint import Part, ScaleTile
from fuser.schedulers.matmul.hopper import HopperFootprint
from fuser.schedulers.matmul.scheduler import MatmulDesign


def _matrix(k: Builder, p: Parameters, access: Access, batch: Sequence[Value]) -> list[Value]:
    """The last coordinate in a tensor's map, if it has a batch."""
    return [k.let(f"{access.name}_matrix", batch_offset(p, access.name, batch))] if access.batched else []


@dataclass(frozen=True)
class SmallFeed:
    """Metadata or scales. They are so small that each block of a cluster fetches its own."""

    side: int
    bytes: int
    offset: int
    tensor_map: Value
    corner: Callable[[Value], Sequence[Value]]
    """Of the box for the n-th stage."""
    is_reread: bool = False
    """Whether later stages need the same cache lines, which must then stay in L2."""

    def load(self, k_tile: Value, slot: Value, landed: Value, policy: Value) -> None:
        policy = v.l2_policy(v.pred(False)) if self.is_reread else policy
        v.tma_load(slot + self.offset, self.tensor_map, self.corner(k_tile), landed, policy)

    def prefetch(self, k_tile: Value) -> None:
        v.tma_prefetch(self.tensor_map, self.corner(k_tile))


def small_feeds(
    k: Builder, p: Parameters, design: MatmulDesign, batch: Sequence[Value], corner: Sequence[Value]
) -> list[SmallFeed]:
    """For the tile whose first row and column are `corner`."""
    footprint = design.footprint

    def feed(access: Access, side: int, size: int, offset: int, at: Callable[[Value], Sequence[Value]]) -> SmallFeed:
        matrix = _matrix(k, p, access, batch)
        return SmallFeed(side, size, offset, p[f"{access.name}_map"], lambda k_tile: (*at(k_tile), *matrix))

    def metadata(number: int, access: Access) -> SmallFeed:
        tile = footprint.metadata
        assert tile
        offset, across = footprint.metadata_offset + tile.offset(0, 0, number), tile.depth // tile.block_k
        return feed(access, 0, tile.bytes, offset, lambda n: (v.u32(0), corner[0] // TILE_ROWS, n * across))

    def scales(tile: ScaleTile) -> SmallFeed:
        first, (height, width) = corner[tile.side], Tiling.tile

        def at(n: Value) -> Sequence[Value]:
            if tile.access.is_tiled:
                return v.u32(0), n * (tile.groups // width), first // height
            stages = tile.depth // footprint.schedule.cta_tile[2]
            return (n // stages * tile.groups, first) if tile.is_row_major else (first, n)

        return replace(feed(tile.access, tile.side, tile.bytes, tile.offset, at), is_reread=tile.is_row_major)

    return [*itertools.starmap(metadata, enumerate(design.metadata)), *map(scales, footprint.scale_tiles)]


class Feed:
    """One part of the tile that starts at `index` along M or N, for the block at `place` in its cluster.

    Blocks that need the same part each fetch a share of its lines, and multicast it to the others.
    """

    def __init__(
        self,
        k: Builder,
        p: Parameters,
        footprint: HopperFootprint,
        part: Part,
        access: Access,
        batch: Sequence[Value],
        index: Value,
        place: Sequence[Any],
    ) -> None:
        name, cluster, side = access.name, footprint.schedule.cluster, part.side
        self._k, self._part, self._index, self._map = k, part, index, p[f"{name}_map"]
        self._matrix, self.side = _matrix(k, p, access, batch), side
        sharers, share = cluster[1 - side], footprint.share(part)
        # A block's rank in its cluster is place_m + place_n * cluster[0].
        own_step, sharer_step = (cluster[0], 1) if side else (1, cluster[0])
        mask = sum(1 << i * sharer_step for i in range(sharers))
        self._receivers = [v.u32(mask) << place[side] * own_step] if sharers > 1 else []
        nominal, overlap = place[1 - side] * share, share * sharers - part.lines
        self._first = k.let(f"{name}_first", v.minimum(nominal, part.lines - share)) if overlap else nominal

        lines: Any = share * sharers
        self._needed: Value | None = None
        if part.tile.k_major:
            # Lines past the tensor's edge only reach results that are not stored, and when many blocks ask for them
            # they are far slower than real ones. So a second map, with a shorter box, fetches the last real share.
            extent = p["columns" if side else "rows"]
            lines = k.let(f"{name}_lines", v.minimum(extent - v.minimum(index, extent), part.lines))
            self._needed = k.let(f"{name}_needed", lines > nominal)
            self._map = k.let(f"{name}_box", v.where(lines >= self._first + share, self._map, p[f"{name}_edge"]))
            if overlap:  # The last share that is needed at all starts early, if it would otherwise overhang.
                last = (part.lines - 1) // share * share
                lines = v.where(lines > last, lines + (last + share - part.lines), lines)
        self.bytes = lines * (part.panels * part.tile.swizzle)
        """What lands in each block for one stage."""

    def load(self, k_tile: Value, slot: Value, landed: Value, policy: Value) -> None:
        part, tile = self._part, self._part.tile
        with self._when_needed():
            for panel, at in enumerate(self._corners(k_tile)):
                to = slot + (part.offset + panel * tile.panel_bytes) + self._first * tile.swizzle
                v.tma_load(to, self._map, at, landed, policy, *self._receivers)

    def prefetch(self, k_tile: Value) -> None:
        with self._when_needed():
            for at in self._corners(k_tile):
                v.tma_prefetch(self._map, at)

    def _when_needed(self) -> AbstractContextManager[None]:
        return nullcontext() if self._needed is None else self._k.when(self._needed)

    def _corners(self, k_tile: Value) -> list[tuple[Value, ...]]:
        tile = self._part.tile
        line, along = (self._index, k_tile * tile.depth) if tile.k_major else (k_tile * tile.depth, self._index)
        return [
            (along + panel * tile.panel_width, line + self._first, *self._matrix) for panel in range(self._part.panels)
        ]
