"""The matmul cost model. It prices all legal schedules at once, as arrays, in clocks of one SM."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fuser.schedulers.choice import ceil_div, overlap
from fuser.schedulers.matmul.footprint import Clustering, Footprint
from fuser.schedulers.matmul.hopper import HopperFootprint
from fuser.schedulers.matmul.problem import CACHE_LINE
from fuser.schedulers.matmul.rates import RATES, Rates

Array: TypeAlias = NDArray[np.float64]

BOUNDS = ("the tensor cores", "L2", "latency", "memory")
CALIBRATED_SMS = 132
"""Other cards are taken to have L2 bandwidth in proportion to their SMs."""
WARM_BYTES = 96 * 1024
"""What a block that starts early has L2 fetch. All of them together must not push out the running kernel's."""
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


class Features(NamedTuple):
    """What the model reads of a schedule: numbers for one, or arrays for many."""

    m: Any
    n: Any
    k: Any
    rows: Any
    columns: Any
    warp_m: Any
    warp_n: Any
    consumers: Any
    ping_pong: Any
    stages: Any
    a_bytes: Any
    b_bytes: Any
    slices: Any
    streamed: Any
    scattered: Any
    transposed: Any
    k_groups: Any
    half_sm: Any
    scale_loads: Any
    scale_lines: Any

    @classmethod
    def of(cls, footprint: Footprint) -> "Features":
        s, (a, b) = footprint.schedule, footprint.operands
        return cls(
            *(*s.cta_tile, *footprint.result_tile, *s.warp_tile[:2], s.consumers, s.ping_pong, s.stages),
            a_bytes=a.bytes + footprint.metadata_bytes,
            b_bytes=b.bytes,
            slices=len(footprint.slices),
            streamed=len(footprint.streamed),
            scattered=sum(x not in footprint.staged and x.vector == 1 for x in footprint.demands.full),
            transposed=sum(x.column_stride != 1 for x in footprint.staged),
            k_groups=s.k_groups,
            half_sm=s.half_sm,
            scale_loads=footprint.scale_loads if isinstance(footprint, HopperFootprint) else 0,
            scale_lines=sum(x.lines for x in footprint.scale_tiles if x.is_row_major),
        )


class CostModel:
    """Schedules that share their demands and target, as arrays with one element for each.

    There are thousands, so each is kept as a footprint and a clustering, and only put together when asked for.
    """

    def __init__(self, options: Sequence[tuple[Footprint, Sequence[Clustering]]]) -> None:
        self._options = [(footprint, clustering) for footprint, clusterings in options for clustering in clusterings]
        first = options[0][0]
        self.demands, self._target, self._uses_wgmma = first.demands, first.target, isinstance(first, HopperFootprint)
        counts = [len(clusterings) for _, clusterings in options]
        self._tiles = Features(
            *np.repeat([Features.of(footprint) for footprint, _ in options], counts, axis=0).T.copy()
        )
        clusterings = np.array([(*x.cluster, x.split_k, x.at_once) for _, x in self._options], dtype=np.float64)
        self._down, self._across, self._split, self._at_once = clusterings.T.copy()

    def __len__(self) -> int:
        return len(self._options)

    def footprint(self, index: int) -> Footprint:
        footprint, clustering = self._options[index]
        return footprint.with_fields(cluster=clustering.cluster, split_k=clustering.split_k)

    def estimate(self, work: Work, rates: Rates = RATES) -> tuple[Array, NDArray[np.intp]]:
        """Each schedule's time in microseconds, and the index in `BOUNDS` of what bounds its first wave."""
        t, target, size = self._tiles, self._target, self._down * self._across * self._split
        down, across = np.ceil(work.m / (t.rows * self._down)), np.ceil(work.n / (t.columns * self._across))
        clusters, steps = work.batch * down * across, np.ceil(work.k / (t.k * self._split))
        # Blocks of an mma.sync kernel that share an SM take turns at everything but waiting.
        slots = self._at_once if self._uses_wgmma else target.sms
        waves = np.ceil(clusters / slots)
        latency = rates.latency / (t.stages - 1) * np.ceil(clusters / self._at_once) / waves

        filled = work.m / (down * t.rows * self._down), work.n / (across * t.columns * self._across)
        issued, served = self._fetch(work, rates, filled)
        result_bytes = work.batch * work.m * work.n * sum(x.dtype.itemsize for x in self.demands.full)
        # The last wave's results drain after its mainloop. Earlier ones compete with the operands.
        store_alignment = np.gcd(self._width(not self.demands.swapped), work.result_alignment)
        moved = (rates.memory_write + rates.memory_write_16 * (store_alignment < 32)) * result_bytes * (1 - 1 / waves)
        # Ping-pong consumers store under each other's mainloops, so their stores take a share of L2.
        store_rate = rates.serve_store + rates.serve_store_16 * (store_alignment < 32)
        served += t.ping_pong * (waves > 1) * store_rate * result_bytes / (clusters * size * steps)
        straddles = min(operand.alignment for operand in work.operands) < CACHE_LINE
        drift = rates.memory_shared + rates.memory_split * straddles * (self._split > 1)
        for side, readers in enumerate((across, down)):
            once = (waves == 1) | (BRIEF * readers <= slots)
            rate = np.where(once, rates.memory_once, rates.memory) + drift * np.log2(readers)
            rate += rates.overfetch * self._overfetch(work, side)
            if self.demands.k_major[side]:
                line = t.b_bytes / t.n if side else t.a_bytes / t.m
                rate *= 1 + rates.short_lines * (CACHE_LINE / line - 1)
            moved += work.operands[side].bytes * rate
        moved *= np.where(t.half_sm, rates.early_memory, 1)
        memory = moved / target.bandwidth * target.clock / (clusters * steps)
        # Blocks that divide K take one tile each, so with half an SM two waves run at once and hide their waits.
        together = 1 + t.half_sm * (self._split * t.k_groups > 1) * (waves > 1)
        products, epilogue = self._products(rates, together), self._epilogue(work, rates, store_alignment)
        sharpness = rates.decoded_sharpness if self.demands.decoded else rates.sharpness

        def wave(active: Array) -> tuple[Array, list[Array]]:
            busy = active * size / target.sms
            fetch = overlap(
                [issued, rates.l2_byte * CALIBRATED_SMS * busy**rates.l2_crowding * served], rates.fetch_sharpness
            )
            costs = [products * (1 + rates.power * busy), fetch, latency / together, memory * active]
            mainloop = steps * overlap(costs, sharpness)
            mainloop += rates.last_products * products  # Nothing is left to fetch under the last stage's.
            turns = overlap([mainloop + rates.turn * epilogue, (mainloop + epilogue) / 2], 8)
            return np.where(t.ping_pong, turns, mainloop + epilogue), costs

        last = clusters - (waves - 1) * slots
        (full_wave, costs), (last_wave, _) = wave(np.minimum(clusters, slots)), wave(last)
        tail = t.ping_pong * rates.last_turn * epilogue + rates.drain_byte * result_bytes * last / clusters
        clocks = rates.launch + rates.cluster_launch * np.log2(size) + (waves - 1) * full_wave + last_wave + tail
        clocks += rates.restart * (np.ceil(waves / together) - 1) * (self._split * t.k_groups > 1)
        # A kernel that keeps to half an SM usually starts, and fetches its first stages, under another like it.
        early = np.minimum(WARM_BYTES / t.a_bytes, steps) * memory * np.minimum(clusters, slots)
        busy = np.minimum(clusters, slots) * size / target.sms
        clocks -= t.half_sm * (rates.early_start * busy**2 + rates.early_fetch * early)
        clocks += t.half_sm * rates.crowding * (size > 2)
        if self.demands.decoded:
            clocks += t.half_sm * rates.crowded_decoding * steps * products * (together == 1)
        return clocks / target.clock * 1e6, np.argmax(costs, axis=0)

    def _products(self, rates: Rates, together: Array) -> Array:
        """One stage's products. Each instruction's worth of rows reads itself and all of its consumer's columns."""
        t, demands = self._tiles, self.demands
        depth, kept = t.k * demands.dtype.itemsize, 0.5 if demands.sparse else 1
        multiply = rates.multiply * t.m * t.n * depth * kept / self._target.flops_per_clock
        height = 64 if self._uses_wgmma else t.warp_m
        read = t.m * t.n / (height * t.warp_n) * (height * kept + t.warp_n) * depth
        if not self._uses_wgmma:
            return multiply + rates.sync_shared_byte * read + rates.sync_step
        shared, starved = rates.shared_byte * read, rates.starved * multiply * (t.stages == 2)
        if demands.sparse:
            multiply, shared = (
                multiply * rates.sparse_multiply,
                shared + rates.sparse_shared_byte * (t.a_bytes + t.b_bytes),
            )
        if demands.decoded:  # Consumers take turns at decoding, and each waits for its own products too.
            decode = (rates.decode_4 if demands.bits[0] == 4 else rates.decode_8) * t.m * t.k * kept
            decode = (decode + rates.decode_step * t.consumers) * (1 + rates.decode_alone / (t.consumers * together))
            loads_scales = len(demands.fed) < sum(map(len, demands.factors))
            costs = [multiply * rates.decoded_multiply, decode, rates.decode_latency * loads_scales]
            return overlap(costs, rates.decode_sharpness) + starved
        if demands.is_promoted:  # Each consumer adds up its products while the others' are made.
            adding = rates.promote * t.m * t.n + rates.promote_step * t.m / 64
            adding += rates.promote_scale * t.scale_loads * t.m / t.warp_m
            own = (multiply + adding) / np.where(t.ping_pong, 1, t.consumers)
            multiply = overlap([multiply + rates.promote_share * adding, own], rates.promote_sharpness)
        return overlap([multiply, shared], 4) * (1 + rates.shallow * (t.stages < 4)) + starved

    def _fetch(self, work: Work, rates: Rates, filled: Sequence[Array]) -> tuple[Array, Array]:
        """For one stage: the clocks that a block takes to fetch it, and the bytes that L2 serves for that.

        `filled` is the share of the tiles that is in bounds, along each axis. A block that starts early asks for its
        scales twice.
        """
        multiples = np.array([rates.serve_16, rates.serve_32, rates.serve_64, 1])
        clocks, served = np.zeros((2, len(self)))
        for side, (size, sharers) in enumerate(
            ((self._tiles.a_bytes, self._across), (self._tiles.b_bytes, self._down))
        ):
            alignment = self._alignment(work, side)
            clocks += (
                rates.issue_byte * size * np.where(alignment == 16, rates.issue_16, 1) / sharers**rates.issue_sharing
            )
            multiple = multiples[np.log2(alignment // 16).astype(np.intp)]
            padding = 0 if self.demands.k_major[side] and self._uses_wgmma else rates.padding
            multiple += rates.serve_overfetch * self._overfetch(work, side)
            served += size * (filled[side] * multiple + (1 - filled[side]) * padding) / sharers
        return clocks + rates.scale_line * self._tiles.scale_lines * (1 + self._tiles.half_sm), served

    def _width(self, side: int) -> NDArray[np.int64]:
        """The bytes that a tile spans along M or N."""
        return (self._tiles.columns if side else self._tiles.rows) * self.demands.dtype.itemsize

    def _alignment(self, work: Work, side: int) -> NDArray[np.int64]:
        """Of the lines that the tiles fetch."""
        return np.gcd(CACHE_LINE if self.demands.k_major[side] else self._width(side), work.operands[side].alignment)

    def _overfetch(self, work: Work, side: int) -> Array | int:
        """The share of an operand's cache lines that two neighbouring tiles both fetch."""
        return 0 if self.demands.k_major[side] else (CACHE_LINE - self._alignment(work, side)) / self._width(side)

    def _epilogue(self, work: Work, rates: Rates, alignment: NDArray[np.int64]) -> Array:
        t = self._tiles
        per_thread = t.warp_m * t.warp_n / self.demands.products / (128 if self._uses_wgmma else 32)
        sharing = np.where(t.ping_pong, 1, t.consumers / (1 if self._uses_wgmma else 4))
        per_element = rates.store + rates.store_64 * (alignment < CACHE_LINE) + rates.store_16 * (alignment < 32)
        per_element += rates.store_transposed * t.transposed + work.instructions
        per_element += rates.stream * t.streamed + rates.scattered * t.scattered
        own = (t.slices * rates.slice + per_thread * sharing * per_element) / (self._split * t.k_groups)
        exchange = (
            rates.exchange + rates.exchange_byte * 4 * t.m * t.n * t.k_groups + rates.exchange_block * self._split
        )
        exchange *= rates.decoded_exchange if self.demands.decoded else 1
        return rates.tile + own + (self._split * t.k_groups > 1) * exchange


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
