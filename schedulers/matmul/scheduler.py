"""Turns a matmul segment into a design for its kernel: analyse, list the legal schedules, rank them."""

import functools
import math
from dataclasses import dataclass, replace

import torch

from fuser.ir.arithmetic import FUNCTIONS, Elementwise
from fuser.ir.dtypes import HALF, dtype_name
from fuser.ir.errors import ScheduleError
from fuser.schedulers.access import Access, TileProgram
from fuser.schedulers.choice import AUTO, Candidate, Refusal, next_power_of_two, round_up
from fuser.schedulers.matmul.cost import Work, choose_band, cluster_counts, estimate
from fuser.schedulers.matmul.legality import legal_footprints
from fuser.schedulers.matmul.problem import MAX_EXTENT, Problem, batch_step
from fuser.schedulers.matmul.resources import Demands, Footprint
from fuser.schedulers.matmul.schedule import MatmulSchedule
from fuser.schedulers.segment import ALIGNMENT, Segment
from fuser.schedulers.target import Target

MAX_STAGED_BYTES = 8
"""Store buffers hold at most this much for each element. Further results are stored by the threads."""


@dataclass(frozen=True)
class MatmulDesign:
    """Everything that a matmul kernel's code depends on."""

    program: TileProgram
    footprint: Footprint
    operand_names: tuple[str, ...]
    operands_batched: tuple[bool, ...]


@dataclass(frozen=True)
class ScheduledMatmul:
    segment: Segment
    design: MatmulDesign
    candidates: tuple[Candidate[MatmulSchedule], ...]
    notes: tuple[str, ...]

    @property
    def tile_counts(self) -> tuple[int, ...]:
        """The clusters' tiles along each axis."""
        *batch, m, n = self.segment.shape
        return *batch, *cluster_counts(self.design.footprint, m, n)


def refuse_matmul(dtype: torch.dtype, target: Target) -> Refusal | None:
    """Why a matmul with operands of `dtype` gets no kernel on this target, or None if it does get one."""
    if dtype not in HALF:
        return Refusal(f"the matmul kernel takes float16 and bfloat16 operands, not {dtype_name(dtype)}")
    if not target.is_hopper:
        return Refusal(f"the matmul kernel needs wgmma and TMA (sm_90a), but {target.name} is {target.arch}")
    return None


def bucket(size: int) -> int:
    """Round a size that varies from call to call up to one of a few, so that few schedules are ever chosen."""
    return round_up(size, max(64, min(256, next_power_of_two(size) // 8), next_power_of_two(size) // 16))


def schedule_matmul(problem: Problem, target: Target, pins: MatmulSchedule) -> ScheduledMatmul:
    segment = problem.segment
    program = TileProgram.of(segment)
    operands = list(segment.operands.values())
    demands = Demands(operands[0].buffer.dtype, problem.k_major, program.reads, _staged(segment, program))
    m, n, k = problem.mnk
    work = Work(problem.batch, bucket(m), n, k, _instructions(program), _bytes(program))
    candidates = _rank(demands, work, target, pins)
    footprint = Footprint(replace(candidates[0].schedule, band=AUTO), demands, target.shared_bytes)
    batched = tuple(any(window.strides[: program.batch_rank]) for window in operands)
    design = MatmulDesign(program, footprint, tuple(segment.operands), batched)
    scheduled = ScheduledMatmul(segment, design, candidates, ())
    if (tiles := math.prod(scheduled.tile_counts)) > MAX_EXTENT:
        raise ScheduleError(f"{problem.batch} matmuls of {m} x {n} make {tiles} tiles; the limit is {MAX_EXTENT}")
    return replace(scheduled, notes=_explain(problem, scheduled, target))


@functools.lru_cache(maxsize=256)
def _rank(demands: Demands, work: Work, target: Target, pins: MatmulSchedule) -> tuple[Candidate[MatmulSchedule], ...]:
    candidates = []
    for footprint in legal_footprints(demands, target, replace(pins, band=AUTO)):
        schedule = replace(footprint.schedule, band=pins.band or choose_band(footprint, work, target))
        candidates.append(Candidate(schedule, *estimate(footprint, work, target)))
    return tuple(sorted(candidates, key=lambda candidate: candidate.microseconds))


def _staged(segment: Segment, program: TileProgram) -> tuple[Access, ...]:
    """The results that TMA can store: it writes whole, aligned groups of 16 bytes."""
    staged, total = [], 0
    for access, window in zip(program.writes, segment.writes.values(), strict=True):
        size = access.dtype.itemsize
        in_range = window.layout.span <= MAX_EXTENT * (batch_step(window, program.batch_rank) or window.layout.span)
        if size in (2, 4) and access.vector * size == ALIGNMENT and in_range and total + size <= MAX_STAGED_BYTES:
            staged.append(access)
            total += size
    return tuple(sorted(staged, key=lambda access: -access.dtype.itemsize))  # The widest swizzle aligns first.


def _instructions(program: TileProgram) -> int:
    ops = [node.op for node in program.body.graph() if node.inputs]
    return sum(FUNCTIONS[op.function].instructions if isinstance(op, Elementwise) else 1 for op in ops)


def _bytes(program: TileProgram) -> int:
    full = [x for x in (*program.reads, *program.writes) if x.varies_by_row and x.varies_by_column]
    return sum(x.dtype.itemsize for x in full if not x.is_counter)


def _explain(problem: Problem, scheduled: ScheduledMatmul, target: Target) -> tuple[str, ...]:
    footprint, best = scheduled.design.footprint, scheduled.candidates[0]
    m, n, k = problem.mnk
    tiles = math.prod(scheduled.tile_counts) * best.schedule.cluster_size
    staged = {access.name for access in footprint.demands.staged}
    direct = [access.name for access in scheduled.design.program.writes if access.name not in staged]
    return (
        f"{dtype_name(footprint.demands.dtype)} {problem.layout}, batch {problem.batch}, M {m}, N {n}, K {k}",
        *problem.notes,
        f"the best of {len(scheduled.candidates)} legal schedules for M up to {bucket(m)}: "
        f"about {best.microseconds:.1f} us, bound by {best.bound}",
        f"{tiles} tiles make {tiles / target.sms:.2f} waves on {target.sms} SMs",
        f"{best.schedule.stages} stages of {footprint.stage_bytes} bytes and the store buffers take "
        f"{footprint.shared_bytes} of {target.shared_bytes} bytes of shared memory",
        *(f"threads store {name} themselves, because it cannot go through TMA" for name in direct),
    )
