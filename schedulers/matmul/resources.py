"""What a matmul schedule takes of shared memory and registers. The kernel's offsets come from the same plan."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch

from fuser.schedulers.access import Access
from fuser.schedulers.choice import ceil_div, next_power_of_two, round_up
from fuser.schedulers.matmul.schedule import MatmulSchedule

WARPGROUP = 128
REGISTER_FILE = 65536
SWIZZLE_BYTES = 128
TILE_ALIGNMENT = 1024
"""The period of the widest swizzle: 8 rows of 128 bytes."""
BARRIER_BYTES = 8
WARP_ROWS = 16
"""The rows of one `wgmma` result that one warp holds."""
SPARE_REGISTERS = 32
"""What a consumer needs beside its accumulator, for addresses, loop state and one slice of the epilogue."""


def store_swizzle(line_bytes: int) -> int:
    """The swizzle of a store buffer. A tile's last slice may have a width that no swizzle fits."""
    return line_bytes if line_bytes in (32, 64, 128) else 0


@dataclass(frozen=True)
class OperandTile:
    """One operand's part of a stage. Its contiguous axis is cut into panels, each as wide as the swizzle."""

    extent: int
    """The size along M or N."""
    depth: int
    """The size along K."""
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

    def offset(self, index: int, k: int) -> int:
        """The byte offset, before swizzling, of element `index` along M or N at depth `k`."""
        line, position = (index, k) if self.k_major else (k, index)
        panel, within = divmod(position, self.panel_width)
        return panel * self.panel_bytes + line * self.swizzle + within * self.element_bytes


@dataclass(frozen=True)
class Demands:
    """The facts about a matmul, other than its sizes, that decide which schedules are legal."""

    dtype: torch.dtype
    k_major: tuple[bool, ...]
    reads: tuple[Access, ...]
    staged: tuple[Access, ...]
    """The results that leave through shared memory and TMA. Threads store the others themselves."""

    @cached_property
    def staged_bytes(self) -> int:
        """The bytes that one element takes in all staged results together."""
        return sum(access.dtype.itemsize for access in self.staged)

    @cached_property
    def slice_width(self) -> int:
        """The columns that the epilogue finishes at a time: a swizzled line in all, but at least 16."""
        return max(16, SWIZZLE_BYTES // next_power_of_two(max(self.staged_bytes, 2)))


@dataclass(frozen=True)
class Footprint:
    """Shared memory holds the ring's stages, then each consumer warp's store buffers, then the barriers."""

    schedule: MatmulSchedule
    demands: Demands
    capacity: int

    @cached_property
    def operands(self) -> tuple[OperandTile, ...]:
        *extents, depth = self.schedule.cta_tile
        size = self.demands.dtype.itemsize
        return tuple(OperandTile(n, depth, major, size) for n, major in zip(extents, self.demands.k_major, strict=True))

    @cached_property
    def operand_offsets(self) -> tuple[int, int]:
        return 0, round_up(self.operands[0].bytes, TILE_ALIGNMENT)

    @cached_property
    def stage_bytes(self) -> int:
        return self.operand_offsets[1] + round_up(self.operands[1].bytes, TILE_ALIGNMENT)

    @property
    def slices(self) -> list[tuple[int, int, int]]:
        """The row, column and width of each part of a warp tile, in the order that the epilogue takes them."""
        (rows, columns, _), step = self.schedule.warp_tile, self.demands.slice_width
        return [(r, c, min(step, columns - c)) for r in range(0, rows, 64) for c in range(0, columns, step)]

    @property
    def buffer_bytes(self) -> int:
        """One store buffer, which holds one warp's rows of one slice."""
        return round_up(WARP_ROWS * self.demands.slice_width * self.demands.staged_bytes, TILE_ALIGNMENT)

    @cached_property
    def buffers(self) -> int:
        """Store buffers for each consumer warp. They take whatever the stages leave, and at least one is needed."""
        left = self.capacity - self.schedule.stages * (self.stage_bytes + 2 * BARRIER_BYTES)
        return max(1, min(len(self.slices), left // max(self._buffer_round_bytes, 1)))

    def most_stages(self, buffers: int) -> int:
        return (self.capacity - buffers * self._buffer_round_bytes) // (self.stage_bytes + 2 * BARRIER_BYTES)

    @property
    def _buffer_round_bytes(self) -> int:
        return 4 * self.schedule.consumers * self.buffer_bytes

    @property
    def buffers_offset(self) -> int:
        return self.schedule.stages * self.stage_bytes

    @property
    def barriers_offset(self) -> int:
        return self.buffers_offset + self.buffers * self._buffer_round_bytes

    @property
    def shared_bytes(self) -> int:
        return self.barriers_offset + 2 * BARRIER_BYTES * self.schedule.stages

    @property
    def threads(self) -> int:
        return WARPGROUP * (1 + self.schedule.consumers)

    @property
    def launch_registers(self) -> int:
        return min(255, REGISTER_FILE // self.threads // 8 * 8)

    @cached_property
    def register_split(self) -> tuple[int, int] | None:
        """Registers for a producer thread and a consumer thread, or None if an even share is already the most."""
        if self.schedule.consumers == 1:
            return None
        if self.schedule.consumers == 2:
            return (40, 232) if self.schedule.accumulator_registers <= 128 else (24, 240)
        return (32, 160) if self.schedule.consumers == 3 else (24, 112)

    @property
    def consumer_registers(self) -> int:
        return self.register_split[1] if self.register_split else self.launch_registers

    @cached_property
    def preloaded(self) -> tuple[Access, ...]:
        """The epilogue's inputs that fit in registers during the mainloop, which hides their latency."""
        rows, columns = self.schedule.warp_tile[0] // 32, self.schedule.warp_tile[1] // 4

        def registers(x: Access) -> int:
            # A warp holds a row only once, and its lanes pass the elements round when the epilogue needs them.
            along = 2 * ceil_div(columns, 16) if x.is_row else columns if x.varies_by_column else 1
            elements = (rows if x.varies_by_row else 1) * along
            packed = x.dtype.is_floating_point and x.varies_by_column
            return elements * max(x.dtype.itemsize, 2 if packed else 4) // 4

        left = self.consumer_registers - self.schedule.accumulator_registers - SPARE_REGISTERS
        chosen = []
        for access in sorted((x for x in self.demands.reads if not x.is_counter), key=registers):
            left -= registers(access)
            if left >= 0:
                chosen.append(access)
        return tuple(chosen)
