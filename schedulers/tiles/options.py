"""Lists the schedules worth trying for a problem, as arrays with one element for each, and the rules they obey."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fuser.ir.blocks import WHOLE
from fuser.schedulers.access import Access
from fuser.schedulers.choice import Refusal, ceil_div
from fuser.schedulers.matmul.footprint import REGISTER_FILE
from fuser.schedulers.segment import ALIGNMENT
from fuser.schedulers.target import Target
from fuser.schedulers.teams import WARP
from fuser.schedulers.tiles.schedule import ReductionSchedule, TileSchedule

Array: TypeAlias = NDArray[Any]

MAX_THREADS = 1024
MAX_ELEMENTS = 128
"""The most elements that one thread may hold of each tensor."""
SPARE_REGISTERS = 20
REGISTER_ROOM = 1.1


@dataclass(frozen=True)
class Work:
    """All that the choice of a schedule depends on."""

    shape: tuple[int, int, int]
    """The matrices, rows and columns. Sizes that tiles need not fit exactly are rounded up, to compile less often."""
    accesses: tuple[Access, ...]
    reads: int
    """How many of the accesses, from the first, are reads."""
    late: frozenset[str]
    """The reads that no reduction needs."""
    folds: tuple[tuple[int, ...], ...]
    """Each reduction's block, along rows and along columns."""
    fold_words: int
    """The registers that one element of a reduction takes."""
    axis: int | None
    streams: bool
    instructions: tuple[tuple[tuple[int, ...], int], ...]
    """For each size of block that values are computed for, what one block's arithmetic costs."""

    def spans_whole(self, axis: int) -> bool:
        return any(block[axis] == WHOLE for block in self.folds)

    def is_held(self, axis: int) -> bool:
        """Whether one cluster's tiles must cover the axis."""
        return self.spans_whole(axis) and not self.streams


@dataclass(frozen=True)
class Options:
    down: Array
    across: Array
    run: Array
    rows: Array
    runs: Array
    cluster: Array
    splits: Array
    look_ahead: Array

    @classmethod
    def of(cls, schedules: Sequence[TileSchedule]) -> Options:
        rows = [
            (*s.threads, s.run, *s.repeats, getattr(s, "cluster", 1), getattr(s, "splits", 1), s.look_ahead)
            for s in schedules
        ]
        return cls(*np.array(rows, dtype=np.int64).T)

    def __len__(self) -> int:
        return len(self.run)

    def __getitem__(self, kept: Array) -> Options:
        return Options(*(getattr(self, field.name)[kept] for field in fields(self)))

    def schedule(self, index: int, kind: type[TileSchedule]) -> TileSchedule:
        down, across, run, rows, runs, *rest, ahead = (int(getattr(self, field.name)[index]) for field in fields(self))
        return kind(
            (down, across), run, (rows, runs), *(rest if kind is ReductionSchedule else ()), look_ahead=bool(ahead)
        )

    @property
    def threads(self) -> Array:
        return self.down * self.across

    @property
    def tile(self) -> tuple[Array, Array]:
        return self.down * self.rows, self.across * self.run * self.runs

    def held(self, block: Sequence[int]) -> Array:
        """How many values a thread has, of something with one value for each block."""
        rows, columns = (np.inf if size == WHOLE else size for size in block)
        runs = np.ceil(self.runs * np.minimum(1, self.across * self.run / columns)).clip(1)
        return np.ceil(self.rows / rows).clip(1) * np.ceil(self.run / columns).clip(1) * runs

    def registers(self, work: Work) -> Array:
        """An estimate. Every load is issued first, and reductions that are held keep a wide value for each element."""
        loads = [
            (x.name in work.late, self.held(x.spans) * max(x.dtype.itemsize / 4, 1 / min(x.vector, 4)))
            for x in work.accesses[: work.reads]
            if not x.is_counter
        ]
        kept = self.held((1, 1)) * work.fold_words * (not work.streams) + sum(n for is_late, n in loads if is_late)
        totals = sum(self.held(block) for block in work.folds) * work.fold_words
        return SPARE_REGISTERS + totals + np.maximum(sum(n for _, n in loads), kept)

    def blocks_per_sm(self, work: Work, target: Target, room: float = REGISTER_ROOM) -> Array:
        """How many fit, if threads take `room` times the registers estimated. It is 0 if even one would spill."""
        registers = np.ceil(room * self.registers(work) / 8) * 8
        # Each of an SM's four schedulers has its own quarter of the registers.
        warps = np.minimum(target.threads_per_sm // WARP, REGISTER_FILE // 4 // (WARP * registers) * 4)
        blocks = np.minimum(warps // ceil_div(self.threads, WARP), 32 if target.threads_per_sm > 1536 else 16)
        return (blocks * (registers <= 256)).astype(int)


def legal_options(work: Work, target: Target, pins: TileSchedule) -> Options | Refusal:
    options = _listed(work, target, pins)
    for obeys, rule in _rules(work, target, options, pins):
        if not obeys(options).any():
            return Refusal(rule)
        options = options[obeys(options)]
    for is_sensible in _preferences(work, target):
        options = options[kept] if (kept := is_sensible(options)).any() else options
    return options


def _listed(work: Work, target: Target, pins: TileSchedule) -> Options:
    batch, rows, columns = work.shape
    widths = [n for n in range(1, MAX_THREADS + 1) if n.bit_count() == 1 or (work.is_held(1) and n % WARP == 0)]
    counts_along = ([1] if work.is_held(axis) else [1, 2, 4, 8, 16] for axis in (0, 1))
    usual: dict[str, Sequence[Any]] = {
        "threads": [(1 << i, n) for i in range(11) for n in widths if WARP <= n << i <= MAX_THREADS],
        "run": _runs(work),
        "repeats": list(itertools.product(*counts_along)),
        "cluster": [n for n in (1, 2, 4, 8, 16) if n <= _largest_cluster(work, target)],
        "look_ahead": [False, True] if any(map(work.is_held, (0, 1))) else [False],
    }
    lists = [[pins.pinned()[name]] if name in pins.pinned() else values for name, values in usual.items()]
    lists.append([0, 1, 2, 4, 8] if work.streams and "splits" not in pins.pinned() else [0])
    picks = np.indices([len(x) for x in lists]).reshape(len(lists), -1)
    (down, across), run, (own_rows, runs), cluster, ahead, per_sm = (
        np.array(x)[i].T for x, i in zip(lists, picks, strict=True)
    )
    shares = [cluster if axis == work.axis else 1 for axis in (0, 1)]
    if not pins.repeats:
        own_rows = ceil_div(rows, down * shares[0]) if work.is_held(0) else own_rows
        runs = ceil_div(columns, across * run * shares[1]) if work.is_held(1) else runs

    # The splits worth trying are those that give each SM a few blocks.
    counts = ceil_div(rows, down * own_rows * shares[0]), ceil_div(columns, across * run * runs * shares[1])
    along = 1 if work.axis is None else counts[work.axis]
    splits = np.minimum(along, per_sm * target.sms * along // (batch * counts[0] * counts[1] * cluster))
    splits = np.maximum(splits, pins.pinned().get("splits", 1))
    options = Options(down, across, run, own_rows, runs, cluster, splits, ahead)
    return options[(per_sm == 0) | ((splits > 1) & (cluster == 1))]


def _largest_cluster(work: Work, target: Target) -> int:
    return 1 if work.axis is None else target.largest_cluster


def _runs(work: Work) -> list[int]:
    """From the longest that every full tensor moves in one instruction, to the one that the narrowest needs."""
    tensors = [x for x in work.accesses if x.column_stride == 1 and not x.is_counter]
    large = [x for x in tensors if x.varies_by_row and x.block[1] <= 2] or tensors
    shortest = min((x.vector * x.block[1] for x in large), default=4)
    longest = max((x.vector * x.block[1] for x in large), default=4)
    return [
        n
        for n in (1, 2, 4, 8, 16, 32)
        if min(shortest // 2, ALIGNMENT) <= n <= longest and (n >= shortest or work.folds)
    ]


def _rules(work: Work, target: Target, first: Options, pins: TileSchedule) -> Iterator[tuple[Any, str]]:
    """What a kernel needs in order to be right, each with what to say if no schedule has it."""
    yield (
        lambda o: o.threads <= MAX_THREADS,
        f"threads {pins.threads} make a block of {first.threads[0]}; the limit is 1024",
    )
    yield lambda o: _is_power_of_two(o.run), f"run must be a power of two, not {pins.run}"
    if work.folds:
        yield (
            lambda o: (
                (o.threads % WARP == 0)
                & _is_power_of_two(o.down)
                & (_is_power_of_two(o.across) | (o.across % WARP == 0))
            ),
            f"a reduction needs whole warps, a power of two down and that or whole warps across, not {pins.threads}",
        )
    most = _largest_cluster(work, target)
    yield lambda o: o.cluster <= most, f"a cluster of this kernel has at most {most} blocks, not {first.cluster[0]}"
    yield (
        lambda o: (o.splits == 1) | (work.streams and work.axis is not None),
        "only plain sums and extrema can be split",
    )
    for block in {*work.folds, *(x.block for x in work.accesses)}:
        yield (
            lambda o, block=block: _line_up(o, block, must_cover=block in work.folds),
            f"tiles must be made of whole blocks of {block}, and threads' shares of whole blocks or parts of one",
        )
    for axis in filter(work.is_held, (0, 1)):
        yield (
            lambda o, axis=axis: o.tile[axis] * (o.cluster if axis == work.axis else 1) >= work.shape[1 + axis],
            f"a cluster's tiles must cover all {work.shape[1 + axis]} {('rows', 'columns')[axis]} that it reduces",
        )
    held = math.prod(work.shape[1 + axis] for axis in (0, 1) if work.is_held(axis))
    too_large = f"{held} elements that are reduced and then needed again do not fit in registers"
    yield (
        lambda o: o.held((1, 1)) <= MAX_ELEMENTS,
        f"each thread would hold {first.held((1, 1)).min():.0f} elements; the limit is {MAX_ELEMENTS}"
        if pins.pinned()
        else too_large,
    )
    if work.folds and not pins.pinned():
        yield lambda o: o.blocks_per_sm(work, target, room=1) > 0, too_large
    yield (
        lambda o: (
            8 * work.fold_words * o.threads * sum(o.held(x) for x in work.folds if _may_span_warps(x))
            <= target.shared_bytes
        ),
        "the reductions' results do not fit in shared memory",
    )


def _may_span_warps(block: Sequence[int]) -> bool:
    return block[0] != 1 or not 0 < block[1] <= WARP


def _line_up(o: Options, block: Sequence[int], must_cover: bool) -> Array:
    def nests(size: int, step: Array) -> Array:
        return (step % size == 0) | (size % step == 0)

    fits = np.full(len(o), True)
    for size, step, tile in zip(block, (o.rows, o.across * o.run), o.tile, strict=True):
        if size > 1:
            fits &= nests(size, step) & (tile % size == 0 if must_cover else nests(size, tile))
    return fits


def _preferences(work: Work, target: Target) -> Iterator[Any]:
    """What keeps the list short, wherever it leaves something on it."""
    _, rows, columns = work.shape
    yield lambda o: (o.blocks_per_sm(work, target, room=1.25) > 0) & (o.registers(work) <= 168)
    is_simple = not work.folds and all(x.vector_down == 1 for x in work.accesses)
    yield lambda o: o.held((1, 1)) <= (32 if is_simple else MAX_ELEMENTS if work.folds and not work.streams else 64)
    yield (
        lambda o: (
            (o.tile[0] * (o.cluster if work.axis == 0 else 1) < 2 * rows)
            | ((o.rows == 1) & (o.threads == WARP) & (o.cluster == 1))
        )
    )
    yield lambda o: o.tile[1] * (o.cluster if work.axis == 1 else 1) < 2 * columns


def _is_power_of_two(n: Array) -> Array:
    return n & n - 1 == 0
