"""The cost model of pointwise and reduction kernels. It prices all options at once, in clocks of one SM."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuser.ir.blocks import WHOLE
from fuser.schedulers.access import Access
from fuser.schedulers.choice import ceil_div, overlap
from fuser.schedulers.target import Target
from fuser.schedulers.teams import WARP
from fuser.schedulers.tiles.options import Array, Options, Work

BOUNDS = ("memory", "arithmetic", "the load and store units", "starting blocks", "latency")
SECTOR, LINE = 32, 128


@dataclass(frozen=True)
class Rates:
    """Clocks, unless stated. `python -m benchmarks.calibrate` fits them together, so none stands alone."""

    launch: float = 1860
    second_launch: float = 2030
    partial_byte: float = 0.00028
    partial: float = 32.4  # For each doubling of the partial results that the second kernel combines.
    cluster_launch: float = 268

    # Memory, as multiples of the time at peak bandwidth.
    read: float = 0.897
    write: float = 1.05
    narrow: float = 24.4  # The stretch of a row, in bytes, at which a block moves twice as much.
    narrowing: float = 1.69  # The exponent by which that falls for longer stretches.
    look_ahead: float = 0.042  # Added when so much is fetched ahead that some leaves L2 before it is read.

    # An SM's own work.
    block: float = 243  # Starting a block.
    thread: float = 90.6  # Instructions that each thread runs once.
    instruction: float = 0.624  # A multiple of the arithmetic's nominal count.
    access: float = 12.2  # Instructions for each load or store.
    shuffle: float = 3.42
    line: float = 1.28  # For each cache line of a warp's access.
    load_sector: float = 0.0612  # For each sector that it fetches, and that it stores.
    store_sector: float = 1.38

    # One block's waits.
    start: float = 11.5
    fetch: float = 228
    fetch_ahead: float = 0.0522  # A multiple, if L2 has been asked for the tile already.
    shuffle_wait: float = 1.61
    exchange: float = 15.6
    cluster_exchange: float = 1080
    own_work: float = 0.0364  # The share of a block's own work that its neighbours on the SM do not hide.
    own_memory: float = 0.0577  # Likewise for its share of the memory's time.
    memory_ahead: float = 0.294  # A multiple of that, if L2 has been asked for the tile already.
    serial: float = 0.98  # For each instruction of a thread.
    part_wave: float = 0.649  # How much the last wave's being only partly full counts, against 1 for whole waves.
    tail: float = 0.0556  # The share of a block's life that the last ones run alone.

    sharpness: float = 7.78  # The exponent of the norm that combines overlapping costs.
    latency_sharpness: float = 0.978


RATES = Rates()


def tile_counts(o: Options, work: Work) -> list[Array]:
    """How many clusters' tiles cover the rows and the columns."""
    return [ceil_div(work.shape[1 + axis], o.tile[axis] * (o.cluster if axis == work.axis else 1)) for axis in (0, 1)]


def estimate(o: Options, work: Work, target: Target, rates: Rates = RATES) -> tuple[Array, Array]:
    """Each option's time in microseconds, and the index in `BOUNDS` of what bounds it."""
    counts, steps = tile_counts(o, work), 1
    if work.streams and work.axis is not None:
        steps, counts[work.axis] = ceil_div(counts[work.axis], o.splits), np.minimum(o.splits, counts[work.axis])
    blocks, warps = work.shape[0] * counts[0] * counts[1] * o.cluster, ceil_div(o.threads, WARP)
    partials = math.prod(counts[axis] for axis in (0, 1) if work.spans_whole(axis))
    results = work.shape[0] * math.prod(work.shape[1 + axis] for axis in (0, 1) if not work.spans_whole(axis))

    arithmetic = rates.instruction * sum(o.held(block) * count for block, count in work.instructions)
    memory, traffic = np.zeros((2, len(o)))
    for index, access in enumerate(work.accesses):
        is_read = index < work.reads
        requests, lines, sectors = _requests(o, access)
        once = work.streams and work.axis is not None and access.spans[work.axis] == WHOLE
        share = 0 if access.is_counter else 1 / steps if once else 1
        arithmetic += share * rates.access * requests
        per_sector = rates.load_sector * access.is_full if is_read else rates.store_sector
        traffic += share * requests * (rates.line * lines + per_sector * sectors)
        memory += (not access.is_counter) * _bytes(o, work, access, rates) * (rates.read if is_read else rates.write)
    shuffles, waits = _teamwork(o, work, rates)

    own = [warps / 4 * (rates.thread + steps * arithmetic + rates.shuffle * shuffles), warps * steps * traffic]
    per_sm, resident = ceil_div(blocks, target.sms), o.blocks_per_sm(work, target).clip(1)
    waves, memory = np.ceil(per_sm / resident), memory / target.bandwidth * target.clock
    is_ahead = o.look_ahead & (waves > 1)
    # A block waits for its own bytes too, and cannot hide all of its own work behind other blocks'.
    life = rates.start + steps * rates.fetch * np.where(is_ahead, rates.fetch_ahead, 1) + waits
    life += rates.own_work * (own[0] + own[1]) + rates.serial * (steps * arithmetic + rates.shuffle * shuffles)
    life += rates.own_memory * memory / per_sm * np.where(is_ahead, rates.memory_ahead, 1)
    costs = [
        memory * (1 + rates.look_ahead * is_ahead * np.minimum(1, resident / per_sm * memory / 1e4) ** 2),
        per_sm * own[0],
        per_sm * own[1],
        rates.block * blocks / target.sms,
        (waves + rates.part_wave * np.maximum(1, per_sm / resident)) / (1 + rates.part_wave) * life,
    ]
    partial_bytes = 4 * work.fold_words * len(work.folds) * partials * results
    second = (rates.second_launch + rates.partial_byte * partial_bytes + rates.partial * np.log2(partials)) * (
        partials > 1
    )
    clocks = rates.launch + rates.cluster_launch * np.log2(o.cluster) + second
    clocks += (
        overlap([overlap(costs[:-1], rates.sharpness), costs[-1]], rates.latency_sharpness) + rates.tail * life / steps
    )
    return clocks / target.clock * 1e6, np.argmax(costs, axis=0)


def _requests(o: Options, access: Access) -> tuple[Array, Any, Any]:
    """A thread's loads or stores of one tensor, and the cache lines and sectors that each of its warp's touches."""
    size, (down, across) = access.dtype.itemsize, access.spans
    lanes_across = np.minimum(o.across, WARP)
    counts = [
        1 if down == WHOLE else np.ceil(WARP // lanes_across * np.minimum(1, o.rows / down)),
        1 if across == WHOLE else np.ceil(lanes_across * np.minimum(1, o.run / across)),
    ]
    own = np.ceil(o.rows / abs(down)), np.ceil(o.run / abs(across))
    axis = 1 if access.column_stride == 1 else 0 if access.vector_down > 1 or across == WHOLE else None
    if axis is None:
        return o.held(access.spans), counts[0] * counts[1], counts[0] * counts[1]
    vector = np.gcd((access.vector_down, access.vector)[axis], own[axis].astype(int))
    stretch = counts[axis] * own[axis] * size
    lines, sectors = (counts[1 - axis] * np.minimum(counts[axis], np.ceil(stretch / unit)) for unit in (LINE, SECTOR))
    return o.held(access.spans) / vector, lines, sectors


def _bytes(o: Options, work: Work, access: Access, rates: Rates) -> Array:
    """What memory moves for a tensor. Short stretches of its rows are slower than their bytes say."""
    counts = [1 if size == WHOLE else ceil_div(n, size) for size, n in zip(access.spans, work.shape[1:], strict=True)]
    axis = int(access.vector_down == 1)
    stretch = np.minimum(o.tile[axis], work.shape[1 + axis]) * access.dtype.itemsize / abs(access.spans[axis])
    is_strip = access.is_full and access.block[1] <= 2 and counts[1 - axis] > 1
    waste = (rates.narrow / stretch) ** rates.narrowing * (o.tile[axis] < work.shape[1 + axis]) * is_strip
    return (work.shape[0] if access.batched else 1) * math.prod(counts) * access.dtype.itemsize * (1 + waste)


def _teamwork(o: Options, work: Work, rates: Rates) -> tuple[Array | int, Array | int]:
    """A thread's shuffles, and how long it waits for its teams."""
    shuffles, waits = 0, 0
    for block in work.folds:
        down, across = (
            n if size == WHOLE else np.clip(size // step, 1, n)
            for size, n, step in zip(block, (o.down, o.across), (o.rows, o.run), strict=True)
        )
        lanes = np.minimum(down, np.maximum(1, WARP // o.across)) * np.minimum(across, WARP)
        cluster = o.cluster if work.axis is not None and block[work.axis] == WHOLE else 1
        warps = down * across / lanes
        rounds = np.log2(lanes) + sum(
            (n > 1) * (np.ceil(n / lanes) + np.log2(np.minimum(n, lanes))) for n in (warps, cluster)
        )
        shuffles += rounds * o.held(block) * work.fold_words
        waits += rounds * rates.shuffle_wait + (warps > 1) * rates.exchange + (cluster > 1) * rates.cluster_exchange
    return shuffles, waits
