"""Schedules for `mma.sync`: which are worth listing, the rules that they obey, and the resources that they take."""

import itertools
from collections.abc import Iterator

import torch

from fuser.ir.dtypes import HALF, dtype_name
from fuser.schedulers.choice import fill
from fuser.schedulers.matmul.footprint import REGISTER_FILE, SPARE_REGISTERS, Demands, Footprint, Part
from fuser.schedulers.matmul.schedule import MatmulSchedule, divisions
from fuser.schedulers.segment import ALIGNMENT
from fuser.schedulers.teams import WARP

_WARP_TILES = ((64, 64), (64, 32), (32, 64), (32, 32), (16, 32), (16, 16))
_SPLITS = ((2, 2), (4, 2), (2, 4), (1, 4), (4, 1), (1, 2), (2, 1), (1, 1))


class AmpereFootprint(Footprint):
    """Every warp both loads and multiplies. Shared memory holds only the ring."""

    consumer_threads = WARP

    @classmethod
    def schedules(cls, pins: MatmulSchedule, demands: Demands) -> Iterator[MatmulSchedule]:
        unit = 32 // demands.dtype.itemsize
        if pins.cta_tile:
            tiles = divisions(pins, _SPLITS)
        else:
            width = demands.group * demands.products
            shapes, count = (_WARP_TILES, 4) if width <= 64 else (((32, width), (16, width)), 5)
            warps = [pins.warp_tile] if pins.warp_tile else [(m, n, k * unit) for m, n in shapes for k in (2, 4)]
            tiles = [((m * i, n * j, k), (m, n, k)) for (m, n, k), (i, j) in itertools.product(warps, _SPLITS[:count])]
        for cta, warp in tiles:
            yield fill(
                pins,
                cta_tile=cta,
                warp_tile=warp,
                instruction_tile=(16, 16, unit),
                cluster=(1, 1),
                ping_pong=False,
                split_k=1,
                swap=demands.swapped,
                async_loads=True,
                double_buffer_reads=True,
                half_sm=False,
            )

    def instruction_fault(self) -> str | None:
        """nvFuser calls a pair of m16n8k16 instructions 16 x 16 x 16. Both names give the same code."""
        s, dtype = self.schedule, self.demands.dtype
        if (format := self.demands.sparse or self.demands.decoded) or dtype not in (*HALF, torch.int8):
            return f"mma.sync matmuls take float16, bfloat16 or two int8 operands, not {format or dtype_name(dtype)}"
        if s.instruction_tile not in (shapes := [(16, n, 32 // dtype.itemsize) for n in (16, 8)]):
            return f"mma.sync computes {shapes[0]} or {shapes[1]}, not {s.instruction_tile}"
        if s.warp_tile[0] % 16 or s.warp_tile[1] % 16:
            return f"a warp tile's M and N must be multiples of 16, not {s.warp_tile}"
        return None

    def role_fault(self) -> str | None:
        s = self.schedule
        if s.cluster_size > 1 or s.ping_pong:
            return "clusters, split-K and ping-pong belong to wgmma kernels (sm_90a), not to mma.sync ones (sm_80)"
        if s.k_groups > 1 or s.half_sm or self.demands.counts[0] > 1:
            return "mma.sync kernels neither divide K between warps, nor keep to half an SM, nor swap two products"
        if self.threads > 1024:
            return f"CTA tile {s.cta_tile} needs {s.consumers} warps of {s.warp_tile}; a block has room for 32"
        return None

    def part_fault(self, part: Part) -> str | None:
        at_once, panel = self.threads * ALIGNMENT // part.tile.swizzle, part.tile.panel_width
        if part.lines % at_once or at_once % 8 or part.width % panel:
            return (
                f"{self.threads} threads copy {at_once} lines of {panel} at a time, which must be "
                f"a multiple of 8 lines and divide a tile of {part.lines} lines of {part.width}"
            )
        return None

    def register_fault(self) -> str | None:
        if self.free_registers < 0:
            return (
                f"warp tile {self.schedule.warp_tile} needs {self._needed_registers} registers a thread, "
                f"{self.accumulator_registers} of them for sums, "
                f"but each of {self.threads} threads can have {self._limit}"
            )
        return None

    @property
    def natural_stages(self) -> int:
        """Up to four, or eight small ones, while leaving room for eight warps on an SM."""
        return min(
            4 if self.stage_bytes >= 16384 else 8,
            self.target.shared_bytes * min(self.threads, 256) // 256 // self.stage_bytes,
        )

    @property
    def threads(self) -> int:
        return WARP * self.schedule.consumers

    @property
    def shared_bytes(self) -> int:
        return self.schedule.stages * self.stage_bytes

    @property
    def free_registers(self) -> int:
        """Enough for a bias and some scales. More would cost a resident block."""
        return min(8, self._limit - self._needed_registers)

    @property
    def blocks_per_sm(self) -> int:
        by_registers = REGISTER_FILE // (self.threads * (self._needed_registers + SPARE_REGISTERS))
        return max(1, min(self.target.shared_bytes // self.shared_bytes, by_registers, 8))

    @property
    def concurrent_clusters(self) -> int:
        return self.target.sms * self.blocks_per_sm

    @property
    def _limit(self) -> int:
        return min(255, REGISTER_FILE // self.threads)

    @property
    def _needed_registers(self) -> int:
        s = self.schedule
        fragments = (s.warp_tile[0] + s.warp_tile[1]) // 4 * (1 + s.double_buffer_reads)
        return self.accumulator_registers + fragments + SPARE_REGISTERS
