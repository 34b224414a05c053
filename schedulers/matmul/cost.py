"""The matmul cost model. It prices all legal schedules at once, as arrays, in clocks of one SM."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from fuser.schedulers.choice import ceil_div
from fuser.schedulers.matmul.footprint import Clustering, Footprint
from fuser.schedulers.matmul.hopper import HopperFootprint

Array: TypeAlias = NDArray[np.float64]

BOUNDS = ("the tensor cores", "L2", "latency", "memory")
BRIEF = 4
"""An operand counts as read once if each element's readers lie within this fraction of a wave of each other."""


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
    result_alignment: int
    """Of the result's rows."""
    instructions: int
    """The epilogue's arithmetic for one element."""


@dataclass(frozen=True)
class Rates:
    """Clocks, unless stated. `python -m benchmarks.calibrate` fits them to a sweep."""

    launch: float = 10900
    cluster_launch: float = 205
    """For each doubling of the cluster."""
    first_byte: float = 0.00176
    """For each byte of the first stage, which nothing overlaps."""
    multiply: float = 0.916
    """The time of `wgmma`, or of an older card's `mma.sync`, as a multiple of the peak's."""
    multiply_sync: float = 1.5
    """The same for `mma.sync` on Hopper."""
    power: float = 0.254
    """How much the power limit slows the products when every SM is busy."""
    shared_byte: float = 0.00456
    """For each byte that the tensor cores read from shared memory."""
    landed_byte: float = 0.000657
    """For each byte written to shared memory."""
    step: float = 1.86
    lone_step: float = 2.38
    """Added to each step when no second consumer covers the first one's waits."""
    multicast_step: float = 0.652
    receive_byte: float = 0.00171
    issue_byte: float = 0.0109
    """For each byte that an SM asks for."""
    issue_sharing: float = 0.235
    """The exponent by which multicast divides that."""
    issue_64: float = 0.414
    issue_32: float = 0.926
    issue_16: float = 1.06
    """The cost of lines aligned to only so many bytes, as a multiple of that of whole cache lines."""
    l2_byte: float = 0.000195
    """For each byte that L2 serves, to whichever SM."""
    serve_64: float = 1.33
    serve_32: float = 1.37
    serve_16: float = 1.73
    padding: float = 1
    """The same for what is fetched out of bounds."""
    latency: float = 2010
    memory: float = 3.07
    """Reading memory, as a multiple of the time at peak bandwidth."""
    memory_once: float = 1.32
    """The same for an operand that is read once, and so pushes nothing out of L2."""
    memory_shared: float = 0.236
    overfetch: float = 0.175
    memory_write: float = 0.422
    drain_byte: float = 0.000126
    tile: float = 311
    slice: float = 108
    store: float = 4.67
    """This and the next four are for each element of a thread, and each warp that shares its scheduler."""
    instruction: float = 0.627
    store_16: float = 6.02
    store_64: float = 0.587
    stream: float = 17.2
    scattered: float = 14
    transposed: float = 6.31
    turn: float = 0.453
    """The share of a ping-pong consumer's epilogue that still delays the other's products."""
    last_turn: float = 0.533
    exchange: float = 402
    exchange_byte: float = 0.0822
    exchange_block: float = 64.2
    sharpness: float = 6.99
    fetch_sharpness: float = 2.59
    """The exponents of the norms that combine overlapping costs. Infinity would take their maximum."""


RATES = Rates()


class CostModel:
    """Schedules that share their demands and target, as arrays of features with one element for each.

    There are thousands, so each is kept as a footprint and a clustering, and only put together when asked for.
    """

    def __init__(self, options: Sequence[tuple[Footprint, Sequence[Clustering]]]) -> None:
        self._options = [(footprint, clustering) for footprint, clusterings in options for clustering in clusterings]
        first = options[0][0]
        self.demands, self._target, self._uses_wgmma = first.demands, first.target, isinstance(first, HopperFootprint)
        counts = [len(clusterings) for _, clusterings in options]
        features = np.repeat([_features(footprint) for footprint, _ in options], counts, axis=0).T.astype(np.float64)
        self._m, self._n, self._k, self._columns, self._warp_m, self._warp_n, self._consumers = features[:7]
        self._stages, self._ping_pong, self._a_bytes, self._b_bytes, self._slices = features[7:12]
        self._streamed, self._scattered, self._transposed = features[12:]
        clusterings = np.array([(*x.cluster, x.split_k, x.at_once) for _, x in self._options], dtype=np.float64)
        self._down, self._across, self._split, self._slots = clusterings.T

    def __len__(self) -> int:
        return len(self._options)

    def footprint(self, index: int) -> Footprint:
        footprint, clustering = self._options[index]
        return footprint.with_fields(cluster=clustering.cluster, split_k=clustering.split_k)

    def estimate(self, work: Work, rates: Rates = RATES) -> tuple[Array, NDArray[np.intp]]:
        """Each schedule's time in microseconds, and the index in `BOUNDS` of what bounds its first wave."""
        target, size = self._target, self._down * self._across * self._split
        down, across = np.ceil(work.m / (self._m * self._down)), np.ceil(work.n / (self._columns * self._across))
        clusters, steps = work.batch * down * across, np.ceil(work.k / (self._k * self._split))
        # Blocks of an mma.sync kernel that share an SM take turns at everything but waiting.
        slots = self._slots if self._uses_wgmma else target.sms
        waves = np.ceil(clusters / slots)
        latency = rates.latency / (self._stages - 1) * np.ceil(clusters / self._slots) / waves

        filled = work.m / (down * self._m * self._down), work.n / (across * self._columns * self._across)
        issued, served = self._fetched_bytes(work, rates, filled)
        result_bytes = work.batch * work.m * work.n * sum(x.dtype.itemsize for x in self.demands.full)
        # The last wave's results drain after its mainloop. Earlier ones compete with the operands.
        moved = rates.memory_write * result_bytes * (1 - 1 / waves)
        for operand, readers, overfetch in zip(work.operands, (across, down), self._overfetch(work), strict=True):
            once = (waves == 1) | (BRIEF * readers <= slots)
            moved += (
                operand.bytes
                * (1 + rates.overfetch * overfetch)
                * np.where(once, rates.memory_once + rates.memory_shared * (readers > 1), rates.memory)
            )
        memory = moved / target.bandwidth * target.clock / (clusters * steps)
        arithmetic, epilogue = self._arithmetic(rates), self._epilogue(work, rates)

        def wave(active: Array) -> tuple[Array, list[Array]]:
            power = 1 + rates.power * active * size / target.sms
            fetch = _overlap([issued, rates.l2_byte * active * size * served], rates.fetch_sharpness)
            costs = [arithmetic * power, fetch, latency, memory * active]
            mainloop = steps * _overlap(costs, rates.sharpness)
            turns = _overlap([mainloop + rates.turn * epilogue, (mainloop + epilogue) / 2], 8)
            return np.where(self._ping_pong, turns, mainloop + epilogue), costs

        last = clusters - (waves - 1) * slots
        (full_wave, costs), (last_wave, _) = wave(np.minimum(clusters, slots)), wave(last)
        tail = self._ping_pong * rates.last_turn * epilogue + rates.drain_byte * result_bytes * last / clusters
        start = rates.launch + rates.cluster_launch * np.log2(size) + rates.first_byte * (self._a_bytes + self._b_bytes)
        clocks = start + (waves - 1) * full_wave + last_wave + tail
        return clocks / target.clock * 1e6, np.argmax(costs, axis=0)

    def _arithmetic(self, rates: Rates) -> Array:
        """One stage's products, which wait for the tensor cores or for their reads of shared memory."""
        size = self.demands.dtype.itemsize
        peak = self._m * self._n * self._k * size / self._target.flops_per_clock
        multiply = peak * (rates.multiply_sync if self._target.is_hopper and not self._uses_wgmma else rates.multiply)
        # Each instruction's worth of rows reads all of its consumer's columns, and its own rows.
        height = 64 if self._uses_wgmma else self._warp_m
        read = self._m * self._n / (height * self._warp_n) * (height + self._warp_n) * self._k * size
        shared = rates.shared_byte * read + rates.landed_byte * (self._a_bytes + self._b_bytes)
        alone, multicast = self._ping_pong + (self._consumers == 1), np.log2(self._down * self._across)
        return _overlap([multiply, shared], 4) + rates.step + rates.lone_step * alone + rates.multicast_step * multicast

    def _fetched_bytes(self, work: Work, rates: Rates, filled: Sequence[Array]) -> tuple[Array, Array]:
        """For one stage: the clocks that a block takes to fetch it, and the bytes that L2 serves for that.

        `filled` is the share of the tiles that is in bounds, along each axis.
        """
        for_block = np.array([rates.issue_16, rates.issue_32, rates.issue_64, 1])
        for_l2 = np.array([rates.serve_16, rates.serve_32, rates.serve_64, 1])
        clocks, served = rates.receive_byte * (self._a_bytes + self._b_bytes), np.zeros(len(self))
        sides = zip((self._a_bytes, self._b_bytes), (self._m, self._columns), (self._across, self._down), strict=True)
        for side, (tile_bytes, extent, sharers) in enumerate(sides):
            step = 128 if self.demands.k_major[side] else (extent * self.demands.dtype.itemsize).astype(np.int64)
            alignment = np.log2(np.gcd(step, work.operands[side].alignment) // 16).astype(np.intp)
            clocks += rates.issue_byte * tile_bytes * for_block[alignment] / sharers**rates.issue_sharing
            padding = 0 if self.demands.k_major[side] and self._uses_wgmma else rates.padding
            served += tile_bytes * (filled[side] * for_l2[alignment] + (1 - filled[side]) * padding) / sharers
        return clocks, served

    def _overfetch(self, work: Work) -> list[Array]:
        """For each operand, the share of its cache lines that two neighbouring tiles both fetch."""
        return [
            (not k_major) * (1 - np.gcd(width.astype(np.int64), operand.alignment) / 128) * 128 / width
            for k_major, operand, width in zip(self.demands.k_major, work.operands, self._widths(), strict=True)
        ]

    def _widths(self) -> tuple[Array, Array]:
        return self._m * self.demands.dtype.itemsize, self._columns * self.demands.dtype.itemsize

    def _epilogue(self, work: Work, rates: Rates) -> Array:
        per_thread = self._warp_m * self._warp_n / self.demands.products / (128 if self._uses_wgmma else 32)
        sharing = np.where(self._ping_pong, 1, self._consumers / (1 if self._uses_wgmma else 4))
        per_element = rates.store + rates.instruction * work.instructions + rates.stream * self._streamed
        per_element += rates.scattered * self._scattered + rates.transposed * self._transposed
        # Stores that end inside a sector or a cache line are slower.
        alignment = np.gcd(
            2 * (self._m if self.demands.swapped else self._columns).astype(np.int64), work.result_alignment
        )
        per_element += rates.store_16 * (alignment < 32) + rates.store_64 * (alignment < 128)
        own = (self._slices * rates.slice + per_thread * sharing * per_element) / self._split
        exchange = rates.exchange + rates.exchange_byte * 4 * self._m * self._n + rates.exchange_block * self._split
        return rates.tile + own + (self._split > 1) * exchange


def _features(footprint: Footprint) -> tuple[int, ...]:
    s = footprint.schedule
    scattered = sum(x not in footprint.staged and x.vector == 1 for x in footprint.demands.full)
    transposed = sum(x.column_stride != 1 for x in footprint.staged)
    return (
        *(*s.cta_tile, footprint.result_tile[1], *s.warp_tile[:2], s.consumers, s.stages, s.ping_pong),
        *(
            *(tile.bytes for tile in footprint.operands),
            len(footprint.slices),
            len(footprint.streamed),
            scattered,
            transposed,
        ),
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
    return 1 if across * square <= at_once else ceil_div(down, max(1, round(down / square)))
