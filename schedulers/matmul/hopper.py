"""Schedules for `wgmma`: which are worth listing, the rules that they obey, and the resources that they take."""

import itertools
from collections.abc import Iterator
from functools import cached_property

import torch

from fuser.schedulers.access import Access
from fuser.schedulers.choice import AUTO, ceil_div, fill, round_up
from fuser.schedulers.matmul.footprint import (
    REGISTER_FILE,
    SPARE_REGISTERS,
    SWIZZLE_BYTES,
    TILE_ALIGNMENT,
    WARP_ROWS,
    WARPGROUP,
    Clustering,
    Demands,
    Footprint,
    Part,
)
from fuser.schedulers.matmul.schedule import MatmulSchedule
from fuser.schedulers.matmul.shapes import stage_depths, tile_shapes

BARRIER_BYTES = 8
MAX_CLUSTER = 8
RESERVED_BYTES = 1024
"""Of shared memory, for each block on an SM."""
USEFUL_STAGES = 12
MAX_STAGED_BYTES = 8
"""Store buffers hold at most this much for each element. Further results are stored from registers."""
INSTRUCTION_REGISTERS = 26
"""What ptxas wants beside one `wgmma`'s sums. It checks this against the launch, before any `setmaxnreg`."""

# A cluster sits inside one group of SMs, so large ones strand some. From cuOccupancyMaxActiveClusters on an H100 SXM.
_CLUSTERS_ON_132_SMS = {1: 132, 2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 7: 15, 8: 15}
_MULTICASTS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4))
_K_SPLITS = (2, 3, 4, 5, 6, 8)


def store_swizzle(line_bytes: int) -> int:
    """The swizzle of a store buffer. A tile's last slice may have a width that no swizzle fits."""
    return line_bytes if line_bytes in (32, 64, 128) else 0


class HopperFootprint(Footprint):
    """Shared memory holds the ring's stages, then each consumer warp's store buffers, then the barriers."""

    consumer_threads = WARPGROUP

    @classmethod
    def schedules(cls, pins: MatmulSchedule, demands: Demands) -> Iterator[MatmulSchedule]:
        shapes = tile_shapes(pins, demands)
        for (cta, warp, ping_pong), half_sm in itertools.product(
            shapes, [False, True] if pins.half_sm is AUTO else [pins.half_sm]
        ):
            is_sensible = not half_sm or pins.half_sm or (demands.swapped and cta[1] <= 64 and not ping_pong)
            if pins.ping_pong in (AUTO, ping_pong) and is_sensible:
                yield fill(
                    pins,
                    cta_tile=cta,
                    warp_tile=warp,
                    instruction_tile=(64, warp[1], demands.step),
                    cluster=(1, 1),
                    ping_pong=ping_pong,
                    split_k=1,
                    swap=demands.swapped,
                    async_loads=True,
                    double_buffer_reads=False,
                    half_sm=half_sm,
                )

    def clusterings(self, pins: MatmulSchedule) -> list[Clustering]:
        s = self.schedule
        m, n, _ = s.cta_tile
        multicasts = (
            _MULTICASTS[1 : 3 if n < 32 else None]
            if pins.cluster is AUTO and s.partial_sums == 1 and not s.half_sm
            else ()
        )
        can_split = not s.ping_pong and s.multicast_size == 1 and 4 * m * n * s.k_groups <= s.stages * self.stage_bytes
        splits = _K_SPLITS if pins.split_k is AUTO and can_split else ()
        if not (pins.cta_tile or pins.warp_tile or pins.instruction_tile):
            # Where no tile was asked for, keep the list short: a lone consumer is only there to split K.
            multicasts = () if s.consumers == 1 and pins.ping_pong is AUTO else multicasts
            splits = splits if m <= 128 and (n % 16 == 0 or n < 32) else ()
        options = [(s.cluster, s.split_k), *((cluster, 1) for cluster in multicasts), *(((1, 1), k) for k in splits)]
        return [Clustering(cluster, k, self._at_once(cluster[0] * cluster[1] * k)) for cluster, k in options]

    def instruction_fault(self) -> str | None:
        s, depth = self.schedule, self.demands.step
        m, n, k = s.instruction_tile
        if m != 64 or n % 8 or n > 256 or k != depth:
            return (
                f"wgmma computes 64 x N x {depth} with N a multiple of 8 up to 256, "
                f"and mma.sync 16 x 16 x 16, not {s.instruction_tile}"
            )
        if self.demands.dtype == torch.int8 and n > 32 and n % 16:
            return f"above 32, the N of an integer wgmma must be a multiple of 16, not {n}"
        if not self.target.is_hopper:
            return f"wgmma needs sm_90a, but the target is {self.target.arch}"
        if not s.async_loads or s.double_buffer_reads:
            return "wgmma reads shared memory itself, after asynchronous loads; those two fields only vary for mma.sync"
        if s.warp_tile[0] % (rows := 64 * self.demands.counts[0]) or s.warp_tile[1] != n or s.warp_tile[2] % k:
            return f"a warp tile is a multiple of {rows} rows high and one instruction ({n}) wide, not {s.warp_tile}"
        return None

    def role_fault(self) -> str | None:
        s = self.schedule
        if s.ping_pong and s.cta_tile != s.warp_tile:
            return f"ping-pong consumers take whole tiles, but {s.warp_tile} is part of {s.cta_tile}"
        if s.consumers > 4:
            return f"CTA tile {s.cta_tile} needs {s.consumers} consumers of {s.warp_tile}; a block has room for 4"
        if s.multicast_size > MAX_CLUSTER:
            return f"a cluster has at most {MAX_CLUSTER} blocks, not {s.cluster}"
        if s.split_k > MAX_CLUSTER:
            return f"a cluster can split K at most {MAX_CLUSTER} ways, not {s.split_k}"
        least = max(64, 2 * self.demands.step)
        if s.k_groups > 1 and (self.demands.is_promoted or s.warp_tile[2] < least or s.warp_tile[2].bit_count() > 1):
            return f"consumers that divide K each need a power of two of it from {least}, and no FP8, not {s.warp_tile}"
        if any(x.lines > 256 and not x.access.is_tiled for x in self.scale_tiles):
            return f"TMA moves the scales of at most 256 lines at once, not of {self.result_tile}"
        if any(self.demands.factors) and (tile := self.consumer_tile)[0] not in (64, 128):
            return f"a consumer that scales its operands finishes 64 or 128 rows, not {tile[0]}"
        for side, factors in zip(self.demands.sides, self.demands.factors, strict=True):
            for size in {x.block[0] for x in factors if x.varies_by_row}:
                if size % (own := self.consumer_tile[side]) and own % size:
                    return f"a consumer's {own} lines must be whole blocks of {size} that share a scale, or part of one"
        if s.partial_sums > 1 and (s.ping_pong or s.multicast_size > 1):
            return (
                "blocks that split K take one tile each and share no loads, so neither ping-pong nor multicast applies"
            )
        return None

    def part_fault(self, part: Part) -> str | None:
        own, panel = self.schedule.warp_tile[part.side], part.tile.panel_width
        if self.share(part) > 256:
            return f"TMA moves at most 256 lines at once, not {self.share(part)}"
        if part.side and max(own, part.extent) < part.tile.extent:
            return "consumers cannot divide N between them when products lie side by side"
        if not part.tile.k_major and not part.side and self.demands.counts[0] > 1:
            return "two products can only be swapped if their own operands are K-major"
        if not part.tile.k_major and own < part.extent and own % panel:
            return f"consumers can only divide an operand that is not K-major at multiples of {panel}, not {own}"
        return None

    def register_fault(self) -> str | None:
        s, sums = self.schedule, self.accumulator_registers
        if self.free_registers < 0:
            return (
                f"warp tile {s.warp_tile} needs {self._registers - self.free_registers} registers a thread, "
                f"{sums} of them for sums, but each of {s.consumers} consumers can have {self._registers}"
            )
        if (needed := s.instruction_tile[1] // 2 + INSTRUCTION_REGISTERS) > self._launch_registers:
            return (
                f"ptxas needs {needed} registers a thread at launch for instruction {s.instruction_tile}, "
                f"but a block of {self.threads} threads starts with {self._launch_registers}"
            )
        return None

    @property
    def depths(self) -> list[int]:
        return stage_depths(self.demands) or super().depths

    @property
    def blocks_per_sm(self) -> int:
        return 1 + self.schedule.half_sm

    @property
    def shared_limit(self) -> int:
        return (self.target.shared_bytes + RESERVED_BYTES) // self.blocks_per_sm - RESERVED_BYTES

    @cached_property
    def decoding_depth(self) -> int:
        """How much of K a consumer decodes while the products of the part before are in flight."""
        has_room = self._registers - self.accumulator_registers - SPARE_REGISTERS >= self._decoding_registers(64)
        return 64 if self.schedule.warp_tile[2] >= 128 and self.accumulator_registers <= 32 and has_room else 32

    def _decoding_registers(self, depth: int) -> int:
        """Two parts' codes and their decoded values, and a lane's scales for two stages."""
        (rows, _, stage), factors = self.schedule.warp_tile, self.demands.factors[0]
        groups = sum(ceil_div(stage, x.block[1] * (4 if stage >= 8 * x.block[1] else 1)) for x in factors)
        return rows // 64 * (depth // 2 + depth * self.demands.bits[0] // 8 + 2 * groups + 4) + 4

    @property
    def natural_stages(self) -> int:
        """As many as fit. An epilogue that the tensor cores wait for gets a second store buffer before a fifth."""
        one, two = (
            (self.shared_limit - buffers * self._buffer_round_bytes) // (self.stage_bytes + 2 * BARRIER_BYTES)
            for buffers in (1, 2)
        )
        return min(USEFUL_STAGES, one if self.schedule.ping_pong else max(two, min(one, 4)))

    def share(self, part: Part) -> int:
        """The lines of a part that one block fetches for its cluster: whole groups of 8, so shares may overlap."""
        return round_up(ceil_div(part.lines, self.schedule.cluster[1 - part.side]), 8)

    def last_share(self, part: Part, extent: int) -> int:
        """The lines of the share that holds the last of a K-major operand's `extent` lines."""
        lines, share = (extent - 1) % part.lines + 1, self.share(part)
        return lines - min((lines - 1) // share * share, part.lines - share)

    @property
    def threads(self) -> int:
        return WARPGROUP * (1 + self.schedule.consumers)

    @property
    def concurrent_clusters(self) -> int:
        return self._at_once(self.schedule.cluster_size)

    def _at_once(self, cluster_size: int) -> int:
        return max(1, _CLUSTERS_ON_132_SMS[cluster_size] * self.target.sms // 132)

    @cached_property
    def staged(self) -> tuple[Access, ...]:
        """TMA takes these from shared memory if it can, and otherwise the warp stores them a row at a time."""
        staged, total = [], 0
        for access in (x for x in self.demands.writes if x.is_dense):
            # A transposed 16-bit result gains from staging only if there is a good deal of it.
            transposes = access.vector_down == 8 and access in self.demands.mappable and self.consumer_tile[1] >= 32
            if (access.column_stride == 1 and access.dtype.itemsize in (2, 4)) or (
                transposes and access.dtype.itemsize == 2
            ):
                total += access.dtype.itemsize
                if total <= min(MAX_STAGED_BYTES, SWIZZLE_BYTES // self.demands.group):
                    staged.append(access)
        return tuple(sorted(staged, key=lambda access: -access.dtype.itemsize))  # The widest swizzle aligns first.

    @property
    def mapped(self) -> tuple[Access, ...]:
        """The results that TMA stores."""
        return tuple(access for access in self.staged if access in self.demands.mappable)

    @cached_property
    def buffer_bytes(self) -> int:
        """One store buffer, which holds one warp's rows of one slice."""
        return round_up(WARP_ROWS * self.slice_width * sum(x.dtype.itemsize for x in self.staged), TILE_ALIGNMENT)

    @cached_property
    def buffers(self) -> int:
        """Store buffers for each consumer warp. They take whatever the stages leave, and at least one is needed."""
        left = self.shared_limit - self.buffers_offset - 2 * BARRIER_BYTES * self.schedule.stages
        return max(1, min(len(self.slices), left // max(self._buffer_round_bytes, 1)))

    @property
    def buffers_offset(self) -> int:
        """Blocks that split K leave their fp32 sums where the ring was."""
        s = self.schedule
        return max(
            s.stages * self.stage_bytes, 4 * s.cta_tile[0] * s.cta_tile[1] * s.k_groups if s.partial_sums > 1 else 0
        )

    @property
    def barriers_offset(self) -> int:
        return self.buffers_offset + self.buffers * self._buffer_round_bytes

    @property
    def shared_bytes(self) -> int:
        return self.barriers_offset + 2 * BARRIER_BYTES * self.schedule.stages

    @property
    def register_split(self) -> tuple[int, int] | None:
        """Registers for a producer thread and a consumer thread, or None if an even share is already the most."""
        if self.schedule.half_sm:
            return {2: (24, 104), 3: (24, 72)}.get(self.schedule.consumers)
        if self.schedule.consumers == 2:
            return (40, 232) if self.accumulator_registers <= 128 and not self.demands.is_promoted else (24, 240)
        return {1: None, 3: (32, 160), 4: (24, 112)}[self.schedule.consumers]

    @property
    def free_registers(self) -> int:
        return self._registers - self.accumulator_registers - self._step_registers - SPARE_REGISTERS

    @property
    def _step_registers(self) -> int:
        """What the mainloop needs beside the sums: metadata, decoded operands or a partial sum, and scales."""
        demands, (rows, _, depth) = self.demands, self.schedule.warp_tile
        metadata = rows // 64 * depth // demands.step if demands.sparse else 0
        if demands.decoded:
            return metadata + self._decoding_registers(self.decoding_depth)
        scales = sum(count * (1 if x in demands.fed else 2) for x, count in self._own_scales.items())
        return metadata + (self.consumer_tile[1] // 2 + scales - 8 if demands.is_promoted else 0)

    @property
    def scale_loads(self) -> int:
        """What a thread of an FP8 kernel spends on a stage's scales, in loads from shared memory."""
        return sum(count * (1 if x in self.demands.fed else 4) for x, count in self._own_scales.items())

    @property
    def _own_scales(self) -> dict[Access, int]:
        sides = zip(self.demands.sides, self.demands.factors, strict=True)
        return {x: ceil_div(self.consumer_tile[side] // (32, 4)[side], x.block[0]) for side, own in sides for x in own}

    @property
    def _registers(self) -> int:
        return self.register_split[1] if self.register_split else self._launch_registers

    @property
    def _launch_registers(self) -> int:
        return min(255, REGISTER_FILE // self.blocks_per_sm // self.threads // 8 * 8)

    @property
    def _buffer_round_bytes(self) -> int:
        return 4 * self.schedule.consumers * self.buffer_bytes
