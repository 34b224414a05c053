"""What a matmul schedule takes of shared memory and registers. The kernel's offsets come from the same plan."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import torch

from fuser.ir.assembly import Tiling
from fuser.ir.dtypes import FP8S
from fuser.ir.formats import Grouped, QuantizedFormat
from fuser.ir.sparsity import Sparse24
from fuser.schedulers.access import Access
from fuser.schedulers.choice import Refusal, ceil_div, next_power_of_two, round_up
from fuser.schedulers.matmul.schedule import MatmulSchedule
from fuser.schedulers.segment import ALIGNMENT
from fuser.schedulers.target import Target

REGISTER_FILE = 65536
SWIZZLE_BYTES = 128
TILE_ALIGNMENT = 1024
"""The period of the widest swizzle: 8 rows of 128 bytes."""
WARPGROUP = 128
WARP_ROWS = 16
"""The rows of one instruction's result that one warp holds."""
SPARE_REGISTERS = 32
"""What a consumer needs beside its sums and operands, for addresses, loop state and one slice of the epilogue."""


@dataclass(frozen=True)
class OperandTile:
    """One operand's part of a stage. Its contiguous axis is cut into panels, each as wide as the swizzle."""

    extent: int
    """The size along M or N."""
    depth: int
    """The size along K. 4-bit codes count in bytes, and of a sparse operand only the kept values count."""
    k_major: bool
    element_bytes: int = 2

    @property
    def width(self) -> int:
        return self.depth if self.k_major else self.extent

    @property
    def lines(self) -> int:
        return self.extent if self.k_major else self.depth

    @property
    def swizzle(self) -> int:
        return max(32, min(SWIZZLE_BYTES, next_power_of_two(self.width * self.element_bytes)))

    @property
    def panel_width(self) -> int:
        return self.swizzle // self.element_bytes

    @property
    def panels(self) -> int:
        return ceil_div(self.width, self.panel_width)

    @property
    def panel_bytes(self) -> int:
        return self.lines * self.swizzle

    @property
    def bytes(self) -> int:
        return self.panels * self.panel_bytes

    def offset(self, index: Any, k: Any) -> Any:
        """The byte offset, before swizzling, of element `index` along M or N at depth `k`.

        They may be ints, or a kernel's own values.
        """
        line, position = (index, k) if self.k_major else (k, index)
        panel, within = position // self.panel_width, position % self.panel_width
        return panel * self.panel_bytes + line * self.swizzle + within * self.element_bytes


@dataclass(frozen=True)
class MetadataTile:
    """Which values a stage of a sparse A holds: for each product, for each `block_k` of `depth`, all its `rows`."""

    rows: int
    depth: int
    block_k: int
    is_for_bytes: bool
    """Whether it has the order that goes with 8-bit values."""

    @property
    def bytes(self) -> int:
        """For one product. A byte describes 8 columns."""
        return self.rows * self.depth // 8

    def offset(self, row: Any, k: Any, product: int = 0) -> Any:
        """Of a band of 16 rows. They may be ints, or a kernel's own values."""
        return (
            product * self.bytes + (k // self.block_k * self.rows + row) * (self.block_k // 8) + k % self.block_k // 8
        )


@dataclass(frozen=True)
class ScaleTile:
    """One operand's scales in a stage, from `offset` bytes. They keep the order that they have in memory."""

    access: Access
    side: int
    lines: int
    groups: int
    """TMA moves at least 16 bytes of a row, so these may reach over several stages."""
    offset: int

    @property
    def depth(self) -> int:
        return self.groups * self.access.block[1]

    @property
    def is_row_major(self) -> bool:
        return self.access.column_stride == 1 and not self.access.is_tiled

    @property
    def bytes(self) -> int:
        return self.lines * self.groups * self.access.dtype.itemsize


@dataclass(frozen=True)
class Part:
    """What one tensor puts in a stage: `extent` along M or N of an operand tile, from `offset` bytes."""

    side: int
    """0 for A and 1 for B."""
    tile: OperandTile
    extent: int
    offset: int

    @property
    def lines(self) -> int:
        return self.extent if self.tile.k_major else self.tile.depth

    @property
    def width(self) -> int:
        return self.tile.depth if self.tile.k_major else self.extent

    @property
    def panels(self) -> int:
        """They are spaced as the whole tile's are."""
        return ceil_div(self.width, self.tile.panel_width)


class Clustering(NamedTuple):
    cluster: tuple[int, int]
    split_k: int
    at_once: int
    """How many such clusters the GPU runs at once."""


class Slice(NamedTuple):
    """What the epilogue finishes at a time of a consumer's tile: one instruction's rows, by `width` columns."""

    row: int
    column: int
    width: int


@dataclass(frozen=True)
class Demands:
    """The facts about a matmul, other than its sizes, that decide which schedules are legal."""

    dtype: torch.dtype
    """What the tensor cores multiply."""
    k_major: tuple[bool, ...]
    products: int
    """How many operands share the other. Their tiles lie side by side, and count together in a schedule's sizes."""
    swapped: bool
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    mappable: tuple[Access, ...]
    """The writes that a tensor map can describe."""
    group: int
    """The most neighbouring columns that the epilogue reduces, or that share a scale."""
    decoded: QuantizedFormat | None
    """The format of A, if its codes are decoded in registers."""
    sparse: Sparse24 | None
    """The format of A, if that is sparse."""
    factors: tuple[tuple[Access, ...], ...]
    """For each operand, the scales and zero points that change along K."""
    fed: tuple[Access, ...]
    """Those of them that TMA can bring through the ring."""

    @property
    def counts(self) -> tuple[int, int]:
        """How many operands there are on A's side and on B's."""
        return (self.products, 1) if self.swapped else (1, self.products)

    @property
    def sides(self) -> list[int]:
        return [side for side, count in enumerate(self.counts) for _ in range(count)]

    @property
    def bits(self) -> tuple[int, int]:
        """Of an element of A and of B, in memory."""
        own = 8 * self.dtype.itemsize
        return (4 if isinstance(self.decoded, Grouped) else 8) if self.decoded else own, own

    @property
    def step(self) -> int:
        """How much of K one instruction multiplies: 32 bytes of A."""
        return 32 // self.dtype.itemsize * (2 if self.sparse else 1)

    @property
    def is_promoted(self) -> bool:
        return self.dtype in FP8S

    @cached_property
    def full(self) -> list[Access]:
        """The tensors in memory that are as large as the result."""
        return [x for x in (*self.reads, *self.writes) if x.is_dense and not x.is_counter]


@dataclass(frozen=True)
class Footprint(ABC):
    """One schedule on one target. Each kind of tensor-core instruction has a subclass."""

    schedule: MatmulSchedule
    demands: Demands
    target: Target

    consumer_threads: ClassVar[int]

    @classmethod
    @abstractmethod
    def schedules(cls, pins: MatmulSchedule, demands: Demands) -> Iterator[MatmulSchedule]:
        """Every way worth trying to fill in what is not pinned, apart from stages, clusters and tile order."""

    @abstractmethod
    def instruction_fault(self) -> str | None: ...

    @abstractmethod
    def role_fault(self) -> str | None: ...

    @abstractmethod
    def part_fault(self, part: Part) -> str | None: ...

    @abstractmethod
    def register_fault(self) -> str | None: ...

    @property
    @abstractmethod
    def natural_stages(self) -> int:
        """The depth of the ring when it is not pinned."""

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @property
    @abstractmethod
    def free_registers(self) -> int:
        """What a consumer thread has left during the mainloop."""

    @property
    @abstractmethod
    def concurrent_clusters(self) -> int:
        """How many clusters, or blocks if there are no clusters, the GPU runs at once."""

    @property
    def blocks_per_sm(self) -> int:
        return 1

    @property
    def shared_limit(self) -> int:
        return self.target.shared_bytes

    @property
    def depths(self) -> list[int]:
        """What a CTA tile's K may be."""
        return [size // self.demands.dtype.itemsize for size in (32, 64, 128, 256, 384, 512)]

    @cached_property
    def staged(self) -> tuple[Access, ...]:
        """The results that leave through shared memory. Threads store the others straight from their registers."""
        return ()

    @classmethod
    def of(cls, schedule: MatmulSchedule, demands: Demands, target: Target) -> Self | Refusal:
        """The schedule with its stages filled in, or the first rule that it breaks."""
        footprint = cls(schedule, demands, target)
        for passed, fault in enumerate(footprint._faults()):
            if fault:
                return Refusal(fault, passed)
        return footprint._with_stages

    def _faults(self) -> Iterator[str | None]:
        """What each group of rules finds wrong. Later groups assume that the earlier ones found nothing."""
        yield self.instruction_fault()
        yield self._tile_fault()
        yield self.role_fault()
        yield from map(self.part_fault, self.parts)
        yield self.register_fault()
        yield self._with_stages._memory_fault()

    def _tile_fault(self) -> str | None:
        cta, warp, products = self.schedule.cta_tile, self.schedule.warp_tile, self.demands.counts[1]
        if any(whole % part for whole, part in zip(cta, warp, strict=True)):
            return f"warp tile {warp} must divide CTA tile {cta}"
        if cta[2] not in self.depths:
            return f"a tile's K must be one of {self.depths} for these operands, not {cta[2]}"
        unit = products * (16 if self.demands.k_major[1] else self.operands[1].panel_width)
        if products > 1 and (cta[1] % unit or warp[1] % (16 * products)):
            return (
                f"{products} products side by side need a CTA tile's N to be a multiple of {unit} "
                f"and a warp tile's of {16 * products}, not {cta[1]} and {warp[1]}"
            )
        if self.consumer_tile[1] % (group := self.demands.group):
            return f"a consumer must finish whole groups of {group} columns, not {self.consumer_tile[1]}"
        return None

    def _memory_fault(self) -> str | None:
        s, limit = self.schedule, self.shared_limit
        if s.stages < 2:
            return f"the ring needs at least 2 stages, not {s.stages}"
        if self.shared_bytes > limit:
            return (
                f"{s.stages} stages of {s.cta_tile} need {self.shared_bytes} bytes of shared memory, "
                f"but a block can have {limit}"
            )
        return None

    @cached_property
    def _with_stages(self) -> Self:
        return self.with_fields(stages=self.schedule.stages or max(2, self.natural_stages))

    def with_fields(self, **fields: Any) -> Self:
        return replace(self, schedule=replace(self.schedule, **fields))

    def clusterings(self, pins: MatmulSchedule) -> list[Clustering]:
        """The ways of grouping this footprint's blocks that are worth trying. All are as legal as it is."""
        return [Clustering(self.schedule.cluster, self.schedule.split_k, self.concurrent_clusters)]

    @cached_property
    def operands(self) -> tuple[OperandTile, ...]:
        (*extents, depth), demands = self.schedule.cta_tile, self.demands
        depths = depth // 2 if demands.sparse or demands.bits[0] == 4 else depth, depth
        return tuple(map(OperandTile, extents, depths, demands.k_major, [ceil_div(bits, 8) for bits in demands.bits]))

    @cached_property
    def metadata(self) -> MetadataTile | None:
        format, depth = self.demands.sparse, self.schedule.cta_tile[2]
        return MetadataTile(self.result_tile[0], depth, format.tile_columns, format.itemsize == 1) if format else None

    @cached_property
    def operand_offsets(self) -> tuple[int, int]:
        return 0, round_up(self.operands[0].bytes, TILE_ALIGNMENT)

    @cached_property
    def metadata_offset(self) -> int:
        return self.operand_offsets[1] + round_up(self.operands[1].bytes, TILE_ALIGNMENT)

    @cached_property
    def metadata_bytes(self) -> int:
        return self.demands.counts[0] * self.metadata.bytes if self.metadata else 0

    @cached_property
    def scale_tiles(self) -> list[ScaleTile]:
        tiles, offset, demands = [], self.metadata_offset + self.metadata_bytes, self.demands
        for side, own in zip(demands.sides, demands.factors, strict=True):
            for x in (x for x in own if x in demands.fed):
                lines = round_up(self.result_tile[side], Tiling.tile[0] if x.is_tiled else 1)
                tile = ScaleTile(x, side, lines, self.schedule.cta_tile[2] // x.block[1], offset)
                least = ALIGNMENT // x.dtype.itemsize if tile.is_row_major else 1
                tiles.append(replace(tile, groups=max(tile.groups, least)))
                offset += round_up(tiles[-1].bytes, SWIZZLE_BYTES)
        return tiles

    @cached_property
    def stage_bytes(self) -> int:
        ends = (tile.offset + tile.bytes for tile in self.scale_tiles)
        return round_up(max(ends, default=self.metadata_offset + self.metadata_bytes), TILE_ALIGNMENT)

    @cached_property
    def parts(self) -> list[Part]:
        """What each tensor that the mainloop reads contributes to a stage: each A, then each B."""
        sides = zip(self.operands, self.result_tile, self.operand_offsets, self.demands.counts, strict=True)
        return [
            Part(side, tile, extent, start + tile.offset(i * extent, 0))
            for side, (tile, extent, start, count) in enumerate(sides)
            for i in range(count)
        ]

    @cached_property
    def result_tile(self) -> tuple[int, int]:
        """The rows and columns of the result that one block finishes."""
        (m, n, _), (down, across) = self.schedule.cta_tile, self.demands.counts
        return m // down, n // across

    @cached_property
    def consumer_tile(self) -> tuple[int, int]:
        """The rows and columns of the result that one consumer finishes."""
        (m, n, _), (down, across) = self.schedule.warp_tile, self.demands.counts
        return m // down, n // across

    @property
    def accumulator_registers(self) -> int:
        return self.schedule.warp_tile[0] * self.schedule.warp_tile[1] // self.consumer_threads

    @cached_property
    def slice_width(self) -> int:
        """The columns that the epilogue finishes at a time: a swizzled line of all staged results, a group, or 16."""
        line = SWIZZLE_BYTES // next_power_of_two(max(2, sum(x.dtype.itemsize for x in self.staged)))
        return max(16, line, self.demands.group)

    @cached_property
    def slices(self) -> list[Slice]:
        (rows, columns), height, width = self.consumer_tile, self.schedule.instruction_tile[0], self.slice_width
        return [Slice(r, c, min(width, columns - c)) for r in range(0, rows, height) for c in range(0, columns, width)]

    @cached_property
    def held(self) -> tuple[Access, ...]:
        """The biases and scales that wait in registers through the mainloop, as far as they fit."""
        vectors = sorted(
            (x for x in self.demands.reads if not x.is_full and x.block == (1, 1) and not x.is_counter),
            key=self._held_registers,
        )
        totals = itertools.accumulate(map(self._held_registers, vectors))
        return tuple(x for x, total in zip(vectors, totals, strict=True) if total <= self.free_registers)

    @cached_property
    def streamed(self) -> tuple[Access, ...]:
        """The inputs as large as the result. They are loaded some slices ahead, as registers allow."""
        return tuple(x for x in self.demands.reads if x.is_dense and not x.is_counter)

    def slices_loaded(self, before: int) -> int:
        """How many slices' loads have been issued when slice `before` starts; for -1, during the mainloop."""
        each = sum(_registers(x, self.slice_width // 2) for x in self.streamed)
        freed = max(before, 0) * self.slice_width // 2 * self.demands.products
        room = max(0, self.free_registers - sum(map(self._held_registers, self.held)) + freed) // max(each, 1)
        return min(len(self.slices), room if before < 0 else before + max(room, 1))

    def _held_registers(self, access: Access) -> int:
        rows, columns = self.consumer_tile
        if access.is_row:  # A warp holds a row only once, and its lanes pass the elements round when they are needed.
            return _registers(access, 2 * ceil_div(columns, 64))
        return _registers(access, 2 * rows // self.schedule.instruction_tile[0] if access.varies_by_row else 1)


def _registers(access: Access, elements: int) -> int:
    """16-bit floats share a register with their neighbour along the row."""
    packed = access.dtype.is_floating_point and access.varies_by_column
    return elements * max(access.dtype.itemsize, 2 if packed else 4) // 4
