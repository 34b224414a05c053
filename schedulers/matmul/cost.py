"""The matmul cost model. It prices all legal schedules at once, as arrays, in clocks of one SM."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from fuser.schedulers.choice import ceil_div
from fuser.schedulers.matmul.footprint import Footprint
from fuser.schedulers.matmul.hopper import HopperFootprint

Array: TypeAlias = NDArray[np.float64]

BOUNDS = ("the tensor cores", "shared memory", "L2", "latency", "memory")


@dataclass(frozen=True)
class Operand:
    bytes: int
    alignment: int
    """Of its lines, up to a cache line of 128 bytes."""


@dataclass(frozen=True)
class Work:
    """The sizes that a schedule is chosen for, with M along the tiles' rows."""

    batch: int
    m: int
    n: int
    k: int
    operands: tuple[Operand, ...]
    instructions: int
    """The epilogue's arithmetic for one element."""


@dataclass(frozen=True)
class Rates:
    """Clocks, unless stated. `python -m benchmarks.calibrate` fits them to a sweep."""

    launch: float = 8000
    cluster_launch: float = 500
    multiply: float = 1.2
    """The tensor cores' time as a multiple of their peak, which power limits put out of reach."""
    multiply_sync: float = 1.9
    shared_byte: float = 0.008
    step: float = 20
    lone_step: float = 60
    """Added to each step when no second consumer covers the first one's waits."""
    multicast_step: float = 20
    fetch_byte: float = 0.016
    """For each byte that an SM receives."""
    l2_byte: float = 0.00025
    """For each byte that L2 serves, to whichever SM."""
    straddle_64: float = 1.5
    straddle_32: float = 1.7
    straddle_16: float = 2.5
    """The cost of lines aligned to only so many bytes, as a multiple of that of whole cache lines."""
    latency: float = 1500
    memory: float = 1.15
    """Reading memory, as a multiple of the time at peak bandwidth."""
    memory_write: float = 0.7
    tile: float = 300
    slice: float = 150
    instruction: float = 1.2
    scattered_access: float = 10
    """For each element that a thread loads or stores by itself."""
    drain_byte: float = 0.0003
    exchange: float = 1200
    exchange_byte: float = 0.04
    sharpness: float = 4
    """The exponent of the norm that combines overlapping costs. Infinity would take their maximum."""


RATES = Rates()


class CostModel:
    """The features of some footprints, which share their demands and target, with one array element for each."""

    def __init__(self, footprints: Sequence[Footprint]) -> None:
        self.footprints = footprints
        self._demands, self._target = footprints[0].demands, footprints[0].target
        self._uses_wgmma = isinstance(footprints[0], HopperFootprint)
        features = np.array([_features(footprint) for footprint in footprints], dtype=np.float64).T
        self._m, self._n, self._k, self._columns, self._warp_m, self._warp_n, self._consumers = features[:7]
        self._stages, self._ping_pong, self._split, self._down, self._across, self._slots = features[7:13]
        self._a_bytes, self._b_bytes, self._slices, self._scattered = features[13:]

    def estimate(self, work: Work, rates: Rates = RATES) -> tuple[Array, NDArray[np.intp]]:
        """Each schedule's time in microseconds, and the index in `BOUNDS` of what bounds it."""
        target, size = self._target, self._down * self._across * self._split
        down, across = np.ceil(work.m / (self._m * self._down)), np.ceil(work.n / (self._columns * self._across))
        clusters = work.batch * down * across
        waves = np.ceil(clusters / self._slots)
        # Blocks of an mma.sync kernel that share an SM take turns at everything but waiting.
        rounds = waves if self._uses_wgmma else np.ceil(clusters / target.sms)
        filled = work.m / (down * self._m * self._down), work.n / (across * self._columns * self._across)
        costs = self._step_costs(work, rates, filled, clusters * size / rounds, waves / rounds)
        mainloop = np.ceil(work.k / (self._k * self._split)) * _overlap(costs, rates.sharpness)

        per_thread = self._warp_m * self._warp_n / self._demands.products / (128 if self._uses_wgmma else 32)
        sharing = np.where(self._ping_pong, 1, self._consumers / (1 if self._uses_wgmma else 4))
        per_element = rates.instruction * (work.instructions + 1) + rates.scattered_access * self._scattered
        epilogue = rates.tile + (self._slices * rates.slice + per_thread * sharing * per_element) / self._split
        epilogue += (self._split > 1) * (rates.exchange + rates.exchange_byte * 4 * self._m * self._n)
        hidden = (rounds - 1) * _overlap([mainloop, (mainloop + epilogue) / 2 * 0.999], 4 * rates.sharpness) + mainloop
        busy = np.where(self._ping_pong, hidden, rounds * (mainloop + epilogue) - epilogue)

        full = [x for x in (*self._demands.reads, *self._demands.writes) if x.is_full]
        result_bytes = work.batch * work.m * work.n * sum(x.dtype.itemsize for x in full if not x.is_counter)
        moved = rates.memory * sum(x.bytes for x in work.operands) + rates.memory_write * result_bytes * (1 - 1 / waves)
        memory = moved / target.bandwidth * target.clock
        tail = epilogue + rates.drain_byte * result_bytes / waves
        clocks = rates.launch + (size > 1) * rates.cluster_launch + _overlap([busy, memory], rates.sharpness) + tail
        return clocks / target.clock * 1e6, np.where(memory > busy, len(costs), np.argmax(costs, axis=0))

    def _step_costs(
        self, work: Work, rates: Rates, filled: Sequence[Array], busy_sms: Array, exposure: Array
    ) -> list[Array]:
        """What one stage costs of each resource in `BOUNDS`. `filled` is the tiles' share in bounds, by axis."""
        size = self._demands.dtype.itemsize
        peak = self._m * self._n * self._k * size / self._target.flops_per_clock
        multiply = peak * (rates.multiply_sync if self._target.is_hopper and not self._uses_wgmma else rates.multiply)
        multiply += rates.step + rates.multicast_step * (self._down * self._across > 1)
        multiply += rates.lone_step * (self._ping_pong + (self._consumers == 1))
        # Each instruction's worth of rows reads all of its consumer's columns, and its own rows.
        height = 64 if self._uses_wgmma else self._warp_m
        shared = self._m * self._n / (height * self._warp_n) * (height + self._warp_n) * self._k * size
        straddles = np.array([rates.straddle_16, rates.straddle_32, rates.straddle_64, 1])
        served = []
        sides = zip((self._a_bytes, self._b_bytes), (self._m, self._columns), (self._across, self._down), strict=True)
        for side, (tile_bytes, extent, sharers) in enumerate(sides):
            step = 128 if self._demands.k_major[side] else (extent * size).astype(np.int64)
            straddle = straddles[np.log2(np.gcd(step, work.operands[side].alignment) // 16).astype(np.intp)]
            served.append(tile_bytes * filled[side] * straddle / sharers)
        l2 = _overlap(
            [rates.fetch_byte * (self._a_bytes + self._b_bytes), rates.l2_byte * busy_sms * sum(served)],
            rates.sharpness,
        )
        return [multiply, rates.shared_byte * shared, l2, rates.latency * exposure / (self._stages - 1)]


def _features(footprint: Footprint) -> tuple[int, ...]:
    s, demands = footprint.schedule, footprint.demands
    full = [x for x in (*demands.reads, *demands.writes) if x.is_full]
    scattered = sum(x not in footprint.staged and x.vector == 1 and not x.is_counter for x in full)
    return (
        *(*s.cta_tile, footprint.result_tile[1], *s.warp_tile[:2], s.consumers),
        *(s.stages, s.ping_pong, s.split_k, *s.cluster, footprint.concurrent_clusters),
        *(*(tile.bytes for tile in footprint.operands), len(footprint.slices), scattered),
    )


def _overlap(costs: Sequence[Array], sharpness: float) -> Array:
    """The time of costs that overlap: their maximum, and somewhat more where two are close."""
    return np.sum([cost**sharpness for cost in costs], axis=0) ** (1 / sharpness)


def cluster_counts(footprint: Footprint, m: int, n: int) -> tuple[int, int]:
    """How many clusters' tiles cover the result, along M and along N."""
    (rows, columns), cluster = footprint.result_tile, footprint.schedule.cluster
    return ceil_div(m, rows * cluster[0]), ceil_div(n, columns * cluster[1])


def choose_band(footprint: Footprint, work: Work) -> int:
    """Make the tiles that run at once cover a square, since that reads the fewest operand bytes."""
    s, at_once = footprint.schedule, footprint.concurrent_clusters
    down, across = cluster_counts(footprint, work.m, work.n)
    square = math.sqrt(at_once * (s.cta_tile[1] * s.cluster[1]) / (s.cta_tile[0] * s.cluster[0]))
    return ceil_div(down, max(1, round(down / max(square, at_once / across))))
