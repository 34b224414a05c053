"""A kernel's launch: its size and its parameters. This needs no compiler, so a cached kernel can run without one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fuser.codegen.boundary import Geometry, TensorMap
from fuser.codegen.formats import F64, FORMATS, I64, OPERAND_FORMATS, PRED, TF32, U32, U64, Format
from fuser.ir import Node
from fuser.ir.assembly import Tiling
from fuser.ir.dtypes import compute_dtype
from fuser.ir.node import Constant, Number, Strided
from fuser.ir.sparsity import TILE_ROWS
from fuser.schedulers.access import Access
from fuser.schedulers.choice import ceil_div
from fuser.schedulers.gemv import ScheduledGemv
from fuser.schedulers.matmul import ScheduledMatmul
from fuser.schedulers.matmul.cost import WARM_BYTES
from fuser.schedulers.matmul.footprint import WARP_ROWS, MetadataTile, ScaleTile
from fuser.schedulers.matmul.hopper import HopperFootprint, store_swizzle
from fuser.schedulers.matmul.problem import as_stored, batch_step
from fuser.schedulers.segment import ALIGNMENT, Buffer, Segment, Window
from fuser.schedulers.teams import WARP
from fuser.schedulers.tiles import ScheduledTiles


@dataclass(frozen=True)
class Fixed:
    """A number known once the shapes are."""

    format: Format
    value: Number


@dataclass(frozen=True)
class FloatArgument:
    node: Node
    format: Format = F64


@dataclass(frozen=True)
class Address:
    buffer: Buffer
    offset: int
    format: Format = I64


@dataclass(frozen=True)
class Mapped:
    """A tensor map, passed by value. The record's address counts from the buffer's start."""

    buffer: Buffer
    record: TensorMap
    format: Format = I64


Argument: TypeAlias = Fixed | FloatArgument | Address | Mapped


@dataclass(frozen=True)
class Launch:
    geometry: Geometry
    arguments: dict[str, Argument]
    cluster: int = 1
    blocks_per_sm: int | None = None
    """How many blocks the schedule counts on an SM holding, which limits their registers."""


def bind(scheduled: ScheduledMatmul | ScheduledGemv | ScheduledTiles) -> Launch:
    if isinstance(scheduled, ScheduledMatmul):
        return _bind_matmul(scheduled)
    return _bind_gemv(scheduled) if isinstance(scheduled, ScheduledGemv) else _bind_tiles(scheduled)


def _bind_gemv(scheduled: ScheduledGemv) -> Launch:
    segment, design = scheduled.segment, scheduled.design
    operands = [*design.weights, *(x for own in design.factors for x in own), design.activations]
    arguments = _addressed(scheduled.windows | segment.reads | segment.writes, [*operands, *design.program.accesses])
    arguments |= _numbers(segment) | _sizes(segment, scheduled.tile_counts)
    counts = {"depth": scheduled.problem.depth, "tiles": scheduled.tiles, "steps": scheduled.steps}
    arguments |= {name: Fixed(U32, count) for name, count in counts.items()}
    geometry = Geometry(
        (math.prod(scheduled.tile_counts), 1, 1), (WARP * design.schedule.warps, 1, 1), design.shared_bytes
    )
    return Launch(geometry, arguments, blocks_per_sm=1)


def _bind_tiles(scheduled: ScheduledTiles) -> Launch:
    segment, design = scheduled.segment, scheduled.design
    arguments = _addressed(segment.reads | segment.writes, design.program.accesses)
    arguments |= _numbers(segment) | _sizes(segment, scheduled.tile_counts) | {"wave": Fixed(U32, scheduled.wave)}
    arguments["inverse"] = Fixed(U64, ceil_div(2**63, scheduled.tile_counts[-1]))
    if design.axis is not None and design.streams:
        index, step = arguments["rows"].format, scheduled.tile_counts[design.axis - 2] * design.spans[design.axis]
        last = (segment.shape[design.axis - 2] - 1) // step * step
        arguments |= {"step": Fixed(index, step), "last_step": Fixed(index, last)}
    blocks, threads = math.prod(scheduled.tile_counts) * design.cluster, math.prod(design.schedule.threads)
    geometry = Geometry((blocks, 1, 1), (threads, 1, 1), design.shared_bytes)
    return Launch(geometry, arguments, design.cluster, scheduled.blocks_per_sm if design.program.folds else None)


def _bind_matmul(scheduled: ScheduledMatmul) -> Launch:
    segment, design, schedule = scheduled.segment, scheduled.design, scheduled.best.schedule
    footprint, program = design.footprint, design.program
    tiles, depth = math.prod(scheduled.tile_counts), scheduled.problem.mnk[2]
    accesses, clusters, k_tiles = (
        list(program.accesses),
        tiles,
        ceil_div(depth, schedule.cta_tile[2] * schedule.split_k),
    )
    if isinstance(footprint, HopperFootprint):
        arguments = _tensor_maps(scheduled, footprint) | {"tiles": Fixed(U32, tiles)}
        arguments |= {f"once_{side}": Fixed(PRED, once) for side, once in zip("ab", scheduled.read_once, strict=True)}
        accesses = [x for x in accesses if x not in footprint.mapped]
        if schedule.partial_sums == 1:
            clusters = min(tiles, footprint.concurrent_clusters)
        if schedule.half_sm:
            arguments["warm_tiles"] = Fixed(U32, min(k_tiles, WARM_BYTES // footprint.operands[0].bytes))
            clusters = max(clusters, footprint.concurrent_clusters)  # Or two of the next kernel's would share an SM.
        if footprint.demands.decoded or footprint.demands.is_promoted:
            factors = [x for own in footprint.demands.factors for x in own if x not in footprint.demands.fed]
            arguments |= _addressed(scheduled.factor_lines, factors) | {"depth": Fixed(U32, depth)}
    else:
        arguments = _addressed(scheduled.operand_lines, design.operands) | {"depth": Fixed(U32, depth)}
    arguments |= _addressed(segment.reads | segment.writes, accesses)
    arguments |= _numbers(segment) | _sizes(segment, scheduled.tile_counts)
    arguments["band"] = Fixed(U32, min(schedule.band, scheduled.tile_counts[-2]))
    arguments["k_tiles"] = Fixed(U32, k_tiles)
    geometry = Geometry((clusters * schedule.cluster_size, 1, 1), (footprint.threads, 1, 1), footprint.shared_bytes)
    return Launch(geometry, arguments, schedule.cluster_size, footprint.blocks_per_sm)


def _tensor_maps(scheduled: ScheduledMatmul, footprint: HopperFootprint) -> dict[str, Argument]:
    arguments: dict[str, Argument] = {}
    for (name, window), part in zip(scheduled.operand_lines.items(), footprint.parts, strict=True):
        box = part.tile.panel_width, footprint.share(part)
        is_tf32 = OPERAND_FORMATS.get(window.buffer.dtype) == TF32
        arguments |= {f"{name}_map": _mapped(window, box, part.tile.swizzle, is_tf32)} | _batch_steps(name, window)
        if part.tile.k_major:
            edge = box[0], footprint.last_share(part, window.layout.shape[-2])
            arguments[f"{name}_edge"] = _mapped(window, edge, part.tile.swizzle, is_tf32)
    for name, window in scheduled.metadata_tiles.items():
        assert footprint.metadata
        arguments |= {f"{name}_map": _mapped_metadata(window, footprint.metadata)} | _batch_steps(name, window)
    for tile in footprint.scale_tiles:
        name, window = tile.access.name, scheduled.factor_lines[tile.access.name]
        arguments |= {f"{name}_map": _mapped_scales(window, tile)} | _batch_steps(name, window)
    for access in footprint.mapped:
        window = as_stored(scheduled.segment.writes[access.name])
        for width in sorted({part.width for part in footprint.slices}):
            box = (width, WARP_ROWS) if access.column_stride == 1 else (WARP_ROWS, width)
            arguments[f"{access.name}_map{width}"] = _mapped(window, box, store_swizzle(box[0] * window.element_bytes))
        arguments |= _batch_steps(access.name, window)
    return arguments


def _sizes(segment: Segment, tile_counts: tuple[int, ...]) -> dict[str, Argument]:
    *batch, rows, columns = segment.shape
    index = U32 if max(rows, columns) < 2**31 - 2**16 else I64  # The last tile may overhang.
    return {
        "rows": Fixed(index, rows),
        "columns": Fixed(index, columns),
        "tiles_down": Fixed(U32, tile_counts[-2]),
        "tiles_across": Fixed(U32, tile_counts[-1]),
        **{f"batch{axis}": Fixed(U32, extent) for axis, extent in enumerate(batch) if axis},
    }


def _addressed(windows: Mapping[str, Window], accesses: Sequence[Access]) -> dict[str, Argument]:
    """The parameters of tensors that threads address themselves."""
    arguments: dict[str, Argument] = {}
    for access in accesses:
        name, window = access.name, windows[access.name]
        *batch, row_stride, column_stride = window.strides
        size = 1 if access.is_counter else window.element_bytes
        offset = window.layout.offset * size
        arguments[f"{name}_start"] = Fixed(I64, offset) if access.is_counter else Address(window.buffer, offset)
        if access.batched:
            arguments |= {f"{name}_step{axis}": Fixed(I64, stride * size) for axis, stride in enumerate(batch)}
        if access.row_stride is None:
            arguments[f"{name}_row_stride"] = Fixed(I64, row_stride)
        if access.column_stride is None:
            arguments[f"{name}_column_stride"] = Fixed(I64, column_stride)
        if window.padding:
            arguments |= {f"{name}_{field}": Fixed(U32, size) for field, size in window.padding._asdict().items()}
    return arguments


def _numbers(segment: Segment) -> dict[str, Argument]:
    def argument(node: Node) -> Argument:
        format = FORMATS[compute_dtype(node.dtype)]
        return Fixed(format, node.op.value) if isinstance(node.op, Constant) else FloatArgument(node)

    return {f"{name}_value": argument(node) for name, node in segment.numbers.items()}


def _mapped(matrices: Window, box: tuple[int, int], swizzle: int, is_tf32: bool = False) -> Mapped:
    """A map of columns, and of rows."""
    size, (*_, rows, columns) = matrices.element_bytes, matrices.layout.shape
    record = TensorMap(0, size, (columns, rows), (matrices.strides[-2] * size,), box, swizzle, is_tf32)
    return _batched(matrices, record)


def _mapped_metadata(tiles: Window, stage: MetadataTile) -> Mapped:
    """A map of the 8-byte words of a tile, of tiles along M, and of tiles along K."""
    words, (*_, rows, depth) = TILE_ROWS * stage.block_k // 64, tiles.layout.shape
    shape = words, ceil_div(rows, TILE_ROWS), ceil_div(depth, stage.block_k)
    box = words, stage.rows // TILE_ROWS, stage.depth // stage.block_k
    return _batched(tiles, TensorMap(0, 8, shape, tiles.strides[-2:], box, 0))


def _mapped_scales(scales: Window, stage: ScaleTile) -> Mapped:
    """A map of lines and groups; or if they are tiled, of a tile's 8-byte words, of tiles along K, and along M."""
    size, lines, groups = (
        scales.element_bytes,
        scales.layout.shape[-2],
        ceil_div(scales.layout.shape[-1], scales.block(-1)),
    )
    if stage.is_row_major:
        record = TensorMap(0, size, (groups, lines), (scales.strides[-2] * size,), (stage.groups, stage.lines), 0)
        return _batched(scales, record)
    if not scales.pitch:
        return _batched(scales, TensorMap(0, size, (lines, groups), (scales.strides[-1] * size,), (stage.lines, 1), 0))
    height, width = Tiling.tile
    shape = height * width // 8, groups // width, ceil_div(lines, height)
    box = shape[0], stage.groups // width, stage.lines // height
    return _batched(scales, TensorMap(0, 8, shape, (height * width, height * scales.pitch), box, 0))


def _batched(matrices: Window, record: TensorMap) -> Mapped:
    """The map of the first matrix, with one more axis that steps through all the batch axes."""
    size, layout = matrices.element_bytes, matrices.layout
    strides = tuple(x or ALIGNMENT for x in record.strides)  # An axis of size 1 has no stride, but TMA wants one.
    record = record._replace(address=layout.offset * size, strides=strides)
    if step := batch_step(matrices):
        count = ceil_div(Strided(layout.shape[:-2], layout.strides[:-2]).span, step)
        record = record._replace(shape=(*record.shape, count), strides=(*strides, step * size), box=(*record.box, 1))
    return Mapped(matrices.buffer, record)


def _batch_steps(name: str, matrices: Window) -> dict[str, Argument]:
    step = batch_step(matrices)
    return {f"{name}_step{i}": Fixed(U32, stride // step) for i, stride in enumerate(matrices.strides[:-2]) if step}
