"""Schedules for `wgmma`: which are worth listing, the rules that they obey, and the resources that they take."""

import itertools
from collections.abc import Iterator
from functools import cached_property

from fuser.schedulers.access import Access
from fuser.schedulers.choice import fill, round_up
from fuser.schedulers.matmul.footprint import (
    REGISTER_FILE,
    SPARE_REGISTERS,
    SWIZZLE_BYTES,
    TILE_ALIGNMENT,
    WARP_ROWS,
    Demands,
    Footprint,
    Verdicts,
)
from fuser.schedulers.matmul.schedule import MatmulSchedule

WARPGROUP = 128
BARRIER_BYTES = 8
MAX_CLUSTER = 8
USEFUL_STAGES = 12
MAX_STAGED_BYTES = 8
"""Store buffers hold at most this much for each element. Further results are stored from registers."""
INSTRUCTION_REGISTERS = 26
"""What ptxas wants beside one `wgmma`'s sums. It checks this against the launch, before any `setmaxnreg`."""

_WIDTHS = (8, *range(16, 257, 16))
_SPLITS = ((1, 1), (2, 1), (3, 1), (1, 2), (2, 2), (4, 1))


def store_swizzle(line_bytes: int) -> int:
    """The swizzle of a store buffer. A tile's last slice may have a width that no swizzle fits."""
    return line_bytes if line_bytes in (32, 64, 128) else 0


class HopperFootprint(Footprint):
    """Shared memory holds the ring's stages, then each consumer warp's store buffers, then the barriers."""

    consumer_threads = WARPGROUP

    @classmethod
    def schedules(cls, pins: MatmulSchedule, demands: Demands) -> Iterator[MatmulSchedule]:
        """Where nothing is pinned, combinations that never win are left out."""
        line = SWIZZLE_BYTES // demands.dtype.itemsize
        free = not (pins.cta_tile or pins.warp_tile or pins.instruction_tile)
        if pins.cta_tile:
            m, n, k = pins.cta_tile
            warps = [(m // i, n // j, k) for i, j in _SPLITS if m % i == n % j == 0]
            tiles = [(pins.cta_tile, warp) for warp in ([pins.warp_tile] if pins.warp_tile else warps)]
        else:
            widths = [pins.instruction_tile[1]] if pins.instruction_tile else _WIDTHS
            warps = [(m, n, line) for m in (64, 128) for n in widths] + [(64, n, 2 * line) for n in widths if n <= 64]
            splits = _SPLITS if pins.warp_tile else _SPLITS[:3]
            tiles = [
                ((m * i, n * j, k), (m, n, k))
                for m, n, k in ([pins.warp_tile] if pins.warp_tile else warps)
                for i, j in splits
            ]
        for (cta, warp), ping_pong in itertools.product(
            tiles, (False, True) if pins.ping_pong is None else [pins.ping_pong]
        ):
            is_small = cta[0] * cta[1] < 64 * 64
            if free and (ping_pong != (cta == warp) if warp[0] > 64 else is_small and cta[0] > 128):
                continue
            multicasts = [(1, 1)] if free and is_small else [(1, 1), (2, 1), (1, 2)]
            shares = [] if ping_pong or (free and (cta[0] > 128 or cta[1] % 32 and cta[1] > 64)) else [2, 3, 4, 6, 8]
            clusters = dict.fromkeys(
                (pins.cluster or cluster, pins.split_k or split_k)
                for cluster, split_k in [*((c, 1) for c in multicasts), *(((1, 1), share) for share in shares)]
            )
            for cluster, split_k in clusters:
                yield fill(
                    pins,
                    cta_tile=cta,
                    warp_tile=warp,
                    instruction_tile=(64, warp[1], line // 4),
                    cluster=cluster,
                    ping_pong=ping_pong,
                    split_k=split_k,
                    swap=demands.swapped,
                    async_loads=True,
                    double_buffer_reads=False,
                )

    def rules(self) -> Verdicts:
        s = self.schedule
        cta, warp, instruction = s.cta_tile, s.warp_tile, s.instruction_tile
        depth = 32 // self.demands.dtype.itemsize
        yield (instruction[0] != 64 or instruction[1] % 8 > 0 or instruction[1] > 256 or instruction[2] != depth) and (
            f"wgmma computes 64 x N x {depth} with N a multiple of 8 up to 256, "
            f"and mma.sync 16 x 16 x 16, not {instruction}"
        )
        yield not self.target.is_hopper and f"wgmma needs sm_90a, but the target is {self.target.arch}"
        yield (not s.async_loads or s.double_buffer_reads) and (
            "wgmma reads shared memory itself, after asynchronous loads; those two fields only vary for mma.sync"
        )
        yield (warp[0] % 64 > 0 or warp[1] != instruction[1]) and (
            f"a warp tile is a multiple of 64 rows high and one instruction ({instruction[1]}) wide, not {warp}"
        )
        yield from self.tile_rules()
        yield s.ping_pong and cta != warp and f"ping-pong consumers take whole tiles, but {warp} is part of {cta}"
        yield s.consumers > 4 and f"CTA tile {cta} needs {s.consumers} consumers of {warp}; a block has room for 4"
        yield max(s.cluster) > 2 and f"a cluster is 1 or 2 blocks each way, not {s.cluster}"
        yield s.split_k > MAX_CLUSTER and f"a cluster can split K at most {MAX_CLUSTER} ways, not {s.split_k}"
        yield (
            s.split_k > 1
            and (s.ping_pong or s.multicast_size > 1)
            and (
                "blocks that split K take one tile each and share no loads, so they use neither ping-pong nor multicast"
            )
        )
        for part in self.parts:
            lines, sharers, own = part.shape.lines, s.cluster[1 - part.side], warp[part.side]
            yield (lines % (8 * sharers) > 0 or lines > 256 * sharers) and (
                f"each of {sharers} blocks loads whole groups of 8 lines, 256 at most, but a tile has {lines} lines"
            )
            yield (
                own < part.tile.extent
                and part.extent < part.tile.extent
                and ("consumers cannot divide N between them when products lie side by side")
            )
            yield (
                not part.tile.k_major
                and own < part.extent
                and own % part.tile.panel_width > 0
                and (
                    f"consumers can only divide an operand that is not K-major "
                    f"at multiples of {part.tile.panel_width}, not {own}"
                )
            )
        yield self.free_registers < 0 and (
            f"warp tile {warp} needs {self.accumulator_registers + SPARE_REGISTERS} registers a thread, "
            f"{self.accumulator_registers} of them for sums, "
            f"but each of {s.consumers} consumers can have {self._registers}"
        )
        needed = instruction[1] // 2 + INSTRUCTION_REGISTERS
        yield needed > self._launch_registers and (
            f"ptxas needs {needed} registers a thread at launch for instruction {instruction}, "
            f"but a block of {self.threads} threads starts with {self._launch_registers}"
        )
        yield from self.memory_rules()

    @property
    def natural_stages(self) -> int:
        """As many as fit. An epilogue that the tensor cores wait for first gets a second store buffer."""
        buffers = 1 if self.schedule.ping_pong else 2
        room = self.target.shared_bytes - buffers * self._buffer_round_bytes
        return min(USEFUL_STAGES, room // (self.stage_bytes + 2 * BARRIER_BYTES))

    @property
    def threads(self) -> int:
        return WARPGROUP * (1 + self.schedule.consumers)

    @property
    def concurrent_clusters(self) -> int:
        """A cluster sits inside one group of 16 or 18 SMs, or fewer on some cards, so larger ones strand some SMs."""
        size, sms = self.schedule.cluster_size, self.target.sms
        return max(1, (sms if size <= 2 else sms * 10 // 11) // size)

    @cached_property
    def staged(self) -> tuple[Access, ...]:
        """TMA takes these from shared memory if it can, and otherwise the warp stores them a row at a time."""
        staged, total = [], 0
        for access in self.demands.writes:
            if access.column_stride == 1 and access.dtype.itemsize in (2, 4):
                total += access.dtype.itemsize
                if total <= MAX_STAGED_BYTES:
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
        left = self.target.shared_bytes - self.buffers_offset - 2 * BARRIER_BYTES * self.schedule.stages
        return max(1, min(len(self.slices), left // max(self._buffer_round_bytes, 1)))

    @property
    def buffers_offset(self) -> int:
        """Blocks that split K leave their fp32 sums where the ring was."""
        s = self.schedule
        return max(s.stages * self.stage_bytes, 4 * s.cta_tile[0] * s.cta_tile[1] if s.split_k > 1 else 0)

    @property
    def barriers_offset(self) -> int:
        return self.buffers_offset + self.buffers * self._buffer_round_bytes

    @property
    def shared_bytes(self) -> int:
        return self.barriers_offset + 2 * BARRIER_BYTES * self.schedule.stages

    @property
    def register_split(self) -> tuple[int, int] | None:
        """Registers for a producer thread and a consumer thread, or None if an even share is already the most."""
        if self.schedule.consumers == 2:
            return (40, 232) if self.accumulator_registers <= 128 else (24, 240)
        return {1: None, 3: (32, 160), 4: (24, 112)}[self.schedule.consumers]

    @property
    def free_registers(self) -> int:
        return self._registers - self.accumulator_registers - SPARE_REGISTERS

    @property
    def _registers(self) -> int:
        return self.register_split[1] if self.register_split else self._launch_registers

    @property
    def _launch_registers(self) -> int:
        return min(255, REGISTER_FILE // self.threads // 8 * 8)

    @property
    def _buffer_round_bytes(self) -> int:
        return 4 * self.schedule.consumers * self.buffer_bytes
