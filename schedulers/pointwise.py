"""The pointwise scheduler: elementwise work outside an epilogue, and copies."""

import math
from dataclasses import dataclass

from fuser.ir.errors import ScheduleError
from fuser.schedulers.access import TileProgram
from fuser.schedulers.choice import AUTO, Candidate, Schedule, ceil_div, fill, next_power_of_two, sizes
from fuser.schedulers.segment import ALIGNMENT, COUNTER, Segment
from fuser.schedulers.target import Target

THREADS = 128
MAX_ELEMENTS = 64
"""The most elements that one thread may hold of each tensor."""
LAUNCH_MICROSECONDS = 2.0


@dataclass(frozen=True, repr=False)
class PointwiseSchedule(Schedule):
    """How a block covers its tile of rows and columns. Omitted fields are chosen by the scheduler."""

    threads: tuple[int, int] = sizes(2)
    """The block's threads along rows and along columns."""
    run: int = AUTO
    """How many neighbouring columns a thread takes at once."""
    repeats: tuple[int, int] = sizes(2)
    """How many rows, and how many runs in each, a thread takes."""

    @property
    def tile(self) -> tuple[int, int]:
        return self.threads[0] * self.repeats[0], self.threads[1] * self.run * self.repeats[1]


@dataclass(frozen=True)
class PointwiseDesign:
    """Everything that a pointwise kernel's code depends on."""

    program: TileProgram
    schedule: PointwiseSchedule


@dataclass(frozen=True)
class ScheduledPointwise:
    segment: Segment
    design: PointwiseDesign
    candidates: tuple[Candidate[PointwiseSchedule], ...]
    notes: tuple[str, ...]

    @property
    def best(self) -> Candidate[PointwiseSchedule]:
        return self.candidates[0]

    @property
    def tile_counts(self) -> tuple[int, ...]:
        *batch, rows, columns = self.segment.shape
        return *batch, *map(ceil_div, (rows, columns), self.design.schedule.tile)


def schedule_pointwise(segment: Segment, target: Target, pins: PointwiseSchedule) -> ScheduledPointwise:
    *outer, columns = segment.coalesced_axes() or [[]]

    def merit(group: list[int]) -> tuple[bool, int]:
        """The tile's other axis is the one that a transposed input is contiguous along, or else the longest."""
        transposes = any(w.strides[group[-1]] == 1 and w.strides[columns[-1]] > 1 for w in segment.reads.values())
        return transposes, math.prod(segment.shape[axis] for axis in group)

    rows = max(outer, key=merit, default=[])
    segment = segment.regrouped([*(group for group in outer if group is not rows), rows, columns])
    program = TileProgram.of(segment)
    schedule = _choose(segment, program, pins)

    moved = sum(w.layout.span * w.element_bytes for w in segment.windows if w.buffer is not COUNTER)
    candidate = Candidate(schedule, LAUNCH_MICROSECONDS + moved / target.bandwidth * 1e6, "memory")
    note = f"{' x '.join(map(str, segment.shape))} elements in tiles of {schedule.tile[0]} x {schedule.tile[1]}"
    scheduled = ScheduledPointwise(segment, PointwiseDesign(program, schedule), (candidate,), (note,))
    if math.prod(scheduled.tile_counts) >= 2**31:
        raise ScheduleError(f"{note} make {math.prod(scheduled.tile_counts)} blocks; a grid holds fewer than 2^31")
    return scheduled


def _choose(segment: Segment, program: TileProgram, pins: PointwiseSchedule) -> PointwiseSchedule:
    """Neighbouring threads take neighbouring runs, each as long as every contiguous tensor can move at once."""
    contiguous = [x for x in (*program.reads, *program.writes) if x.column_stride == 1 and not x.is_counter]
    widest = max((x.dtype.itemsize for x in contiguous), default=ALIGNMENT)
    run = pins.run or min([ALIGNMENT // widest, *(x.vector for x in contiguous if x.varies_by_row)])
    # Each thread keeps several loads in flight. Their number depends on no size, so that few kernels are compiled.
    loads = max(1, min(8, 16 // run))
    rows, columns = segment.shape[-2:]
    runs = next_power_of_two(ceil_div(columns, run)) if rows > 1 else THREADS * loads
    transposes = any(w.strides[-2] == 1 and w.strides[-1] > 1 for w in segment.reads.values())
    # To transpose, each thread takes a small block, and a warp covers whole sectors both down and across.
    across = min(runs, 8 if transposes else THREADS)
    threads = pins.threads or (THREADS // across, across)
    along = 1 if transposes else min(loads, next_power_of_two(ceil_div(runs, threads[1])))
    down = max(run, 4, *(x.vector_down for x in program.reads if x.vector_down * run <= MAX_ELEMENTS))
    repeats = (min(down, max(1, MAX_ELEMENTS // run)) if transposes else max(1, loads // along), along)
    schedule = fill(pins, threads=threads, run=run, repeats=repeats)

    if math.prod(threads) > 1024:
        raise ScheduleError(f"threads {threads} make a block of {math.prod(threads)}; the limit is 1024")
    if run != next_power_of_two(run):
        raise ScheduleError(f"run must be a power of two, not {run}")
    if (elements := math.prod(schedule.repeats) * run) > MAX_ELEMENTS:
        raise ScheduleError(f"{schedule} gives each thread {elements} elements; the limit is {MAX_ELEMENTS}")
    return schedule
