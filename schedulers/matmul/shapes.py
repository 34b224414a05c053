"""The tiles that are worth listing for `wgmma`. Its rules then throw out those that do not fit."""

from typing import TypeAlias

from fuser.schedulers.matmul.footprint import SWIZZLE_BYTES, WARPGROUP, Demands
from fuser.schedulers.matmul.problem import PROMOTION_DEPTH
from fuser.schedulers.matmul.schedule import MatmulSchedule, Tile, divisions

Shape: TypeAlias = tuple[Tile, Tile, bool]
"""A CTA tile, a warp tile, and whether the consumers play ping-pong."""

_CONSUMER_GRIDS = ((1, 1), (2, 1), (3, 1), (1, 2), (2, 2), (4, 1))
_ROLES = ((64, 64, True), (64, 64, False), (128, 64, False), (128, 128, True), (192, 64, False), (256, 128, False))
"""The rows of a block and of a consumer, and whether the consumers play ping-pong."""
_DECODING_ROLES = ((64, 64, 2), (64, 64, 4), (128, 64, 1), (128, 64, 2), (192, 64, 1), (256, 64, 1), (256, 128, 1))
"""The rows of a block and of a consumer, and how many consumers divide K. It takes two to keep up with memory."""


def stage_depths(demands: Demands) -> list[int] | None:
    """What a CTA tile's K may be, if the operands restrict that.

    A sparse stage has whole tiles of metadata, and at least two instructions. An FP8 stage has one scale.
    """
    if demands.is_promoted:
        has_room = demands.sparse and all(x.block[1] > PROMOTION_DEPTH for own in demands.factors for x in own)
        depths = [PROMOTION_DEPTH, *[2 * PROMOTION_DEPTH] * bool(has_room)]
    elif demands.decoded or demands.sparse:
        depths = [64, 128, 256, 512]
    else:
        return None
    least = max(demands.sparse.tile_columns, 2 * demands.step) if demands.sparse else 0
    return [depth for depth in depths if depth >= least]


def tile_shapes(pins: MatmulSchedule, demands: Demands) -> list[Shape]:
    """Every shape that has the pinned tiles, or if none is pinned, the usual ones."""
    line = max(SWIZZLE_BYTES // demands.dtype.itemsize, demands.sparse.tile_columns if demands.sparse else 0)
    if pins.cta_tile:
        tiles = divisions(pins, _CONSUMER_GRIDS)
    elif pins.warp_tile or pins.instruction_tile:
        warps = [pins.warp_tile or (m, pins.instruction_tile[1], line) for m in (64, 128)]
        tiles = [((m * i, n * j, k), (m, n, k)) for m, n, k in dict.fromkeys(warps) for i, j in _CONSUMER_GRIDS]
    else:
        return _decoding_shapes() if demands.decoded else _usual_shapes(demands, line)
    return [(cta, warp, turns) for cta, warp in tiles for turns in (False, True)]


def _usual_shapes(demands: Demands, line: int) -> list[Shape]:
    """A narrow tile is bound by latency, so it may also be deeper. A sparse one fills its lines at twice the depth."""
    widths = range(8, 257, 8) if demands.k_major[1] and not demands.sparse else (8, *range(16, 257, 16))
    sizes = [(n, line) for n in widths] + [(n, 2 * line) for n in widths if demands.sparse]
    sizes += [(n, (4 if demands.sparse else 2) * line) for n in (8, 16, 32, 48, 64)]
    # The epilogue's inputs need registers too, most of all for the addresses of those that are not contiguous.
    most_sums = 208 if not demands.reads else 184 if demands.swapped else 200
    if any(x.is_full and x.column_stride is None for x in demands.reads) and demands.dtype.itemsize > 1:
        most_sums = 128 if demands.sparse else 48
    return [
        ((m, n, k), (rows, n, k), turns)
        for m, rows, turns in _ROLES
        for n, k in sizes
        if (m <= 128 or k == line or demands.sparse) and rows * n <= most_sums * WARPGROUP
    ]


def _decoding_shapes() -> list[Shape]:
    return [
        ((m, n, k), (rows, n, k // groups), False)
        for m, rows, groups in _DECODING_ROLES
        for n in (8, 16, 24, *range(32, 257, 16))
        for k in ((256, 512) if n <= 16 else (128, 256, 512) if n <= 32 else (128, 256) if n <= 96 else (64, 128, 256))
        if groups == 1 or n <= 128 or m == 64
    ]
