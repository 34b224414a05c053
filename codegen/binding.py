"""A kernel's launch: its size and its parameters. This needs no compiler, so a cached kernel can run without one."""

import math
from dataclasses import dataclass
from typing import TypeAlias

from fuser.codegen.formats import F64, FORMATS, I64, U32, Format
from fuser.ir import Node
from fuser.ir.dtypes import compute_dtype
from fuser.ir.node import Constant, Number
from fuser.runtime.boundary import Geometry, TensorMap
from fuser.schedulers.access import Access
from fuser.schedulers.choice import ceil_div
from fuser.schedulers.matmul import ScheduledMatmul
from fuser.schedulers.matmul.problem import K, M, N, batch_step
from fuser.schedulers.matmul.resources import WARP_ROWS, store_swizzle
from fuser.schedulers.pointwise import ScheduledPointwise
from fuser.schedulers.segment import ALIGNMENT, Buffer, Segment, Window
from fuser.schedulers.target import Target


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
    """Stated only by a kernel that shares out the register file itself."""


def bind_pointwise(scheduled: ScheduledPointwise) -> Launch:
    segment, program = scheduled.segment, scheduled.design.program
    arguments = _tensors(segment, (*program.reads, *program.writes)) | _sizes(segment, scheduled.tile_counts)
    threads = math.prod(scheduled.design.schedule.threads)
    return Launch(Geometry((math.prod(scheduled.tile_counts), 1, 1), (threads, 1, 1), 0), arguments)


def bind_matmul(scheduled: ScheduledMatmul, target: Target) -> Launch:
    segment, footprint, program = scheduled.segment, scheduled.design.footprint, scheduled.design.program
    schedule, staged = scheduled.candidates[0].schedule, footprint.demands.staged
    arguments: dict[str, Argument] = {}
    for (name, window), tile, own, sharers in zip(
        segment.operands.items(), footprint.operands, (M, N), reversed(schedule.cluster), strict=True
    ):
        box = tile.panel_width, tile.lines // sharers
        arguments[f"{name}_map"] = _mapped(
            window, program.batch_rank, (K, own) if tile.k_major else (own, K), box, tile.swizzle
        )
        arguments |= _batch_steps(name, window, program.batch_rank)
    for access in staged:
        window = segment.writes[access.name]
        for width in sorted({width for _, _, width in footprint.slices}):
            swizzle = store_swizzle(width * window.element_bytes)
            arguments[f"{access.name}_map{width}"] = _mapped(
                window, program.batch_rank, (-1, -2), (width, WARP_ROWS), swizzle
            )
        arguments |= _batch_steps(access.name, window, program.batch_rank)
    arguments |= _tensors(segment, tuple(x for x in (*program.reads, *program.writes) if x not in staged))
    arguments |= _sizes(segment, scheduled.tile_counts)

    tiles = math.prod(scheduled.tile_counts)
    k_tiles = ceil_div(segment.windows[0].layout.shape[K], schedule.cta_tile[2])
    band = min(schedule.band, scheduled.tile_counts[-2])
    arguments |= {"band": Fixed(U32, band), "tiles": Fixed(U32, tiles), "k_tiles": Fixed(U32, k_tiles)}
    blocks = min(tiles, target.sms // schedule.cluster_size) * schedule.cluster_size
    geometry = Geometry((blocks, 1, 1), (footprint.threads, 1, 1), footprint.shared_bytes)
    return Launch(geometry, arguments, schedule.cluster_size, blocks_per_sm=1)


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


def _tensors(segment: Segment, accesses: tuple[Access, ...]) -> dict[str, Argument]:
    """The parameters of tensors that threads address themselves, and of the segment's numbers."""
    arguments: dict[str, Argument] = {}
    windows = segment.reads | segment.writes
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
    for name, node in segment.numbers.items():
        format = FORMATS[compute_dtype(node.dtype)]
        arguments[f"{name}_value"] = (
            Fixed(format, node.op.value) if isinstance(node.op, Constant) else FloatArgument(node)
        )
    return arguments


def _mapped(window: Window, batch_rank: int, axes: tuple[int, int], box: tuple[int, int], swizzle: int) -> Mapped:
    """A map of two axes, the contiguous one first, and of one more that steps through all the batch axes."""
    size, layout = window.element_bytes, window.layout
    shape = [layout.shape[axis] for axis in axes]
    strides = [layout.strides[axes[1]] * size or ALIGNMENT]  # An axis of size 1 has no stride, but TMA wants one.
    if step := batch_step(window, batch_rank):
        last = sum((layout.shape[axis] - 1) * layout.strides[axis] for axis in range(batch_rank))
        shape.append(last // step + 1)
        strides.append(step * size)
    record = TensorMap(layout.offset * size, size, tuple(shape), tuple(strides), (*box, 1)[: len(shape)], swizzle)
    return Mapped(window.buffer, record)


def _batch_steps(name: str, window: Window, batch_rank: int) -> dict[str, Argument]:
    step = batch_step(window, batch_rank)
    return {f"{name}_step{axis}": Fixed(U32, window.strides[axis] // step) for axis in range(batch_rank) if step}
