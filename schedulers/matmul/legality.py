"""Lists the schedules that agree with a user's pins, and holds each to the hardware's rules."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

from fuser.ir.errors import ScheduleError
from fuser.schedulers.matmul.resources import SPARE_REGISTERS, Demands, Footprint
from fuser.schedulers.matmul.schedule import MatmulSchedule
from fuser.schedulers.target import Target

USEFUL_STAGES = 12
INSTRUCTION_REGISTERS = 26
"""What ptxas wants beside one `wgmma`'s sums. It checks this against the launch, before any `setmaxnreg`."""

_HEIGHTS = (64, 128)
_WIDTHS = (8, *range(16, 257, 16))
_SPLITS = ((1, 1), (2, 1), (3, 1))
_OTHER_SPLITS = ((1, 2), (2, 2), (4, 1))
_CLUSTERS = ((1, 1), (2, 1), (1, 2))


@functools.lru_cache(maxsize=256)
def legal_footprints(demands: Demands, target: Target, pins: MatmulSchedule) -> tuple[Footprint, ...]:
    """Every legal schedule, with the tile order left open. If there is none, the nearest miss explains why."""
    legal, nearest = [], (-1, "")
    for schedule in _schedules(pins):
        footprint = Footprint(schedule, demands, target.shared_bytes)
        passed = 0
        for broken in _rules(footprint, target):
            if broken:
                nearest = max(nearest, (passed, broken), key=lambda miss: miss[0])
                break
            passed += 1
        else:
            legal.append(_with_stages(footprint))
    if not legal:
        raise ScheduleError(f"{pins} is not possible on {target.name}: {nearest[1]}")
    return tuple(legal)


def _schedules(pins: MatmulSchedule) -> Iterator[MatmulSchedule]:
    """Fill in the tiles, the cluster and the consumers' roles in every way that is worth trying."""
    splits = _SPLITS + _OTHER_SPLITS if pins.cta_tile or pins.warp_tile else _SPLITS
    if pins.cta_tile and pins.warp_tile:
        tiles = [(pins.cta_tile, pins.warp_tile)]
    elif pins.cta_tile:
        m, n, k = pins.cta_tile
        tiles = [(pins.cta_tile, (m // i, n // j, k)) for i, j in splits if m % i == n % j == 0]
    else:
        widths = [pins.instruction_tile[1]] if pins.instruction_tile else _WIDTHS
        warp_tiles = [pins.warp_tile] if pins.warp_tile else [(m, n, 64) for m in _HEIGHTS for n in widths]
        tiles = [((m * i, n * j, k), (m, n, k)) for m, n, k in warp_tiles for i, j in splits]
    clusters = [pins.cluster] if pins.cluster else _CLUSTERS
    for (cta, warp), cluster in itertools.product(tiles, clusters):
        for ping_pong in [pins.ping_pong] if pins.ping_pong is not None else [False, True][: 1 + (cta == warp)]:
            instruction = pins.instruction_tile or (64, warp[1], 16)
            yield MatmulSchedule(cta, warp, instruction, pins.stages, cluster, ping_pong)


def _with_stages(footprint: Footprint) -> Footprint:
    """As many stages as fit. An epilogue that the tensor cores wait for first gets a second store buffer."""
    schedule = footprint.schedule
    stages = schedule.stages or max(2, min(USEFUL_STAGES, footprint.most_stages(1 if schedule.ping_pong else 2)))
    return replace(footprint, schedule=replace(schedule, stages=stages))


def _rules(footprint: Footprint, target: Target) -> Iterator[str | bool]:
    """Yield, for each rule in turn, False if it holds and otherwise what is wrong. Later rules assume earlier ones."""
    s = footprint.schedule
    cta, warp, instruction = s.cta_tile, s.warp_tile, s.instruction_tile
    yield (instruction[0] != 64 or instruction[1] % 8 > 0 or instruction[1] > 256 or instruction[2] != 16) and (
        f"wgmma computes 64 x N x 16 with N a multiple of 8 up to 256, not {instruction}"
    )
    yield (warp[0] % 64 > 0 or warp[1] != instruction[1]) and (
        f"a warp tile is a multiple of 64 rows high and one instruction ({instruction[1]}) wide, not {warp}"
    )
    yield (cta[0] % warp[0] > 0 or cta[1] % warp[1] > 0 or cta[2] != warp[2]) and (
        f"warp tile {warp} must divide CTA tile {cta}, with the same K"
    )
    yield cta[2] not in (16, 32, 64, 128, 192, 256) and (
        f"a tile's K must be 16, 32 or a multiple of 64 up to 256 to fill swizzled lines, not {cta[2]}"
    )
    yield s.ping_pong and cta != warp and f"ping-pong consumers take whole tiles, but {warp} is part of {cta}"
    yield s.consumers > 4 and f"CTA tile {cta} needs {s.consumers} consumers of {warp}; a block has room for 4"
    yield max(s.cluster) > 2 and f"a cluster is 1 or 2 blocks each way, not {s.cluster}"
    for tile, sharers, own in zip(footprint.operands, reversed(s.cluster), warp, strict=False):
        yield (tile.lines % (8 * sharers) > 0 or tile.lines > 256 * sharers) and (
            f"each of {sharers} blocks loads whole groups of 8 lines, 256 at most, but a tile has {tile.lines} lines"
        )
        yield (
            not tile.k_major
            and own < tile.extent
            and own % tile.panel_width > 0
            and (
                f"consumers can only split an operand that is not K-major at multiples of {tile.panel_width}, not at {own}"
            )
        )
    needed = s.accumulator_registers + SPARE_REGISTERS
    yield needed > footprint.consumer_registers and (
        f"warp tile {warp} needs {needed} registers a thread, {s.accumulator_registers} of them for sums, "
        f"but each of {s.consumers} consumers can have {footprint.consumer_registers}"
    )
    needed = instruction[1] // 2 + INSTRUCTION_REGISTERS
    yield needed > footprint.launch_registers and (
        f"ptxas needs {needed} registers a thread at launch for instruction {instruction}, "
        f"but a block of {footprint.threads} threads starts with {footprint.launch_registers}"
    )
    filled = _with_stages(footprint)
    stages = filled.schedule.stages
    yield stages < 2 and f"the ring needs at least 2 stages, not {stages}"
    yield filled.shared_bytes > target.shared_bytes and (
        f"{stages} stages of {cta} need {filled.shared_bytes} bytes of shared memory, "
        f"but a block can have {target.shared_bytes}"
    )
