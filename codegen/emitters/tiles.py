"""What all matmul kernels share: where a block's tile lies, and the names of its parts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fuser.codegen import vocabulary as v
from fuser.codegen.builder import Builder, Value
from fuser.codegen.emitters.tensors import Parameters, split_batch
from fuser.schedulers.matmul.scheduler import MatmulDesign


class Place(NamedTuple):
    """Where a warp's part of a tile lies."""

    batch: Sequence[Value]
    top: Value
    left: Value
    within: tuple[Any, Any]
    """The same corner, counted from the block's."""
    first_k_tile: Any


def locate(
    k: Builder, p: Parameters, design: MatmulDesign, tile: Value, place: Sequence[Any] = (0, 0)
) -> tuple[list[Value], Value, Value]:
    """The batch indices, first row and first column of the block at `place` in a cluster's n-th tile."""
    footprint = design.footprint
    batch, within = split_batch(k, p, design.program.batch_rank, tile)
    indices = k.unpack(["down", "across"], v.walk_bands(within, p["tiles_down"], p["tiles_across"], p["band"]))
    top, left = (
        (index * blocks + own) * extent
        for index, blocks, own, extent in zip(
            indices, footprint.schedule.cluster, place, footprint.result_tile, strict=True
        )
    )
    return batch, top, left


def consumer_corner(design: MatmulDesign, consumer: Value) -> tuple[Any, Any]:
    """The first row and column of a consumer's part of the block's result."""
    (down, across), (rows, columns) = design.footprint.schedule.split, design.footprint.consumer_tile
    return consumer % down * rows if down > 1 else 0, consumer // down % across * columns if across > 1 else 0


def operand_tiles(k: Builder, design: MatmulDesign) -> list[Value]:
    return [k.constant(name, tile) for name, tile in zip(("A_TILE", "B_TILE"), design.footprint.operands, strict=True)]
