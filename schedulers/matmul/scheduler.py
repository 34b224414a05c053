"""Turns a matmul problem into a design for its kernel: list the legal schedules, rank them, take the first."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch

from fuser.ir.blocks import MAX_GROUP, WHOLE
from fuser.ir.dtypes import FP8S, dtype_name
from fuser.ir.errors import ScheduleError
from fuser.ir.sparsity import Sparse24, values_format
from fuser.schedulers.access import Access, TileProgram, instructions_of
from fuser.schedulers.choice import AUTO, Candidate, Refusal, next_power_of_two, round_up
from fuser.schedulers.matmul.cost import BOUNDS, BRIEF, CostModel, Operand, Work, choose_band, cluster_counts
from fuser.schedulers.matmul.footprint import Demands, Footprint
from fuser.schedulers.matmul.hopper import HopperFootprint
from fuser.schedulers.matmul.legality import legal_footprints
from fuser.schedulers.matmul.problem import (
    CACHE_LINE,
    MAX_EXTENT,
    K,
    M,
    N,
    Problem,
    analyse,
    as_lines,
    as_stored,
    factor_lines,
    is_decoded,
    is_fed,
    is_mappable,
    metadata_tiles,
    transposed,
    weight_of,
)
from fuser.schedulers.matmul.schedule import MatmulSchedule
from fuser.schedulers.segment import ALIGNMENT, Segment, Window
from fuser.schedulers.target import Target

BUCKETS = (
    8,
    16,
    32,
    64,
    96,
    128,
    160,
    192,
    256,
    320,
    *range(384, 1024, 128),
    *range(1024, 2048, 256),
    *range(2048, 4097, 512),
)
"""Neighbours often choose alike, so these make about 20 kernels. Each later doubling of M adds 8 more buckets."""


@dataclass(frozen=True)
class MatmulDesign:
    """Everything that a matmul kernel's code depends on."""

    program: TileProgram
    footprint: Footprint
    operands: tuple[Access, ...]
    """A, then each B, as matrices whose rows are their lines in memory."""
    metadata: tuple[Access, ...]
    """For each A, if they are sparse."""
    kind: ClassVar[str] = "matmul"


@dataclass(frozen=True)
class Orientation:
    """The problem one way round, with its legal schedules."""

    segment: Segment
    program: TileProgram
    model: CostModel
    work: Work


class ScheduledMatmul:
    """A matmul under its first candidate, or under the one at `timed_rank` if timing has shown that to be faster."""

    def __init__(self, problem: Problem, target: Target, pins: MatmulSchedule, timed_rank: int | None = None) -> None:
        self.problem, self._target, self._pins, self._timed_rank = problem, target, pins, timed_rank
        self.orientations = _orientations(problem, target, replace(pins, band=AUTO))
        estimates = [way.model.estimate(way.work) for way in self.orientations]
        self._times, self._bounds = (np.concatenate(column) for column in zip(*estimates, strict=True))
        self._ranking = np.argsort(self._times, kind="stable")
        self.best = self._candidate(self._ranking[timed_rank or 0])

        chosen, footprint = self._find(self._ranking[timed_rank or 0])
        self.segment = chosen.segment
        self.operand_lines = {
            name: as_lines(window, (M, N)[part.side], part.tile.k_major)
            for (name, window), part in zip(self.segment.operands.items(), footprint.parts, strict=True)
        }
        operands = tuple(_operand_access(name, window, footprint) for name, window in self.operand_lines.items())
        self.factor_lines = {
            name: x for own in factor_lines(self.segment, footprint.demands.sides) for name, x in own.items()
        }
        self.metadata_tiles = metadata_tiles(self.segment)
        metadata = tuple(_operand_access(name, window, footprint) for name, window in self.metadata_tiles.items())
        self.design = MatmulDesign(chosen.program, footprint, operands, metadata)
        *batch, m, n = self.segment.shape
        self.tile_counts = (*batch, *cluster_counts(footprint, m, n))
        """The clusters' tiles along each axis."""
        if (blocks := self._tiles * footprint.schedule.cluster_size) > MAX_EXTENT:
            raise ScheduleError(f"{problem.batch} matmuls of {m} x {n} make {blocks} tiles; the limit is {MAX_EXTENT}")

    @functools.cached_property
    def candidates(self) -> tuple[Candidate[MatmulSchedule], ...]:
        return tuple(map(self._candidate, self._ranking))

    @property
    def read_once(self) -> tuple[bool, bool]:
        """For A and for B, whether all the blocks that need an element read it at about the same time."""
        (*batch, down, across), band = self.tile_counts, self.best.schedule.band
        at_once = self.design.footprint.concurrent_clusters
        spreads = min(band, down) * (across - 1) + 1, down if band >= down else down * across
        if self.best.schedule.split_k > 1:  # Nothing keeps these blocks in step, so several readers drift apart.
            return across <= 2, down <= 2
        a, b = (
            self._tiles <= at_once or (BRIEF * spread <= at_once and all(window.strides[: len(batch)]))
            for spread, window in zip(spreads, _one_of_each_side(self.segment), strict=True)
        )
        return a, b

    @property
    def candidate_count(self) -> int:
        return len(self._ranking)

    @property
    def ranking_key(self) -> str:
        """Everything that the candidates and their order depend on."""
        return repr([(way.program, way.work, way.model.demands, self._target, self._pins) for way in self.orientations])

    def choosing(self, rank: int) -> "ScheduledMatmul":
        return ScheduledMatmul(self.problem, self._target, self._pins, rank)

    @property
    def notes(self) -> tuple[str, ...]:
        problem, footprint, target = self.problem, self.design.footprint, self._target
        (m, n, k), schedule, products = problem.mnk, footprint.schedule, footprint.demands.products
        operands = "tf32" if footprint.demands.dtype == torch.float32 else dtype_name(footprint.demands.dtype)
        formats = dict.fromkeys(coding.format for coding in self.segment.codings.values())
        operands += f" from {' and '.join(map(repr, formats))}," if formats else ""
        width = f"{products} x {n}" if products > 1 else n
        place = "the best" if self._timed_rank is None else f"the fastest when timed, and number {self._timed_rank + 1}"
        return (
            f"{operands} {problem.layout}, batch {problem.batch}, M {m}, N {width}, K {k}",
            *problem.notes,
            f"{place} of {self.candidate_count} legal schedules for M up to {bucket(m)}: "
            f"about {self.best.microseconds:.1f} us, bound by {self.best.bound}",
            f"{self._tiles * schedule.multicast_size} tiles make "
            f"{self._tiles / footprint.concurrent_clusters:.2f} waves on {target.sms} SMs",
            f"{schedule.stages} stages of {footprint.stage_bytes} bytes; "
            f"{footprint.shared_bytes} of {target.shared_bytes} bytes of shared memory in all",
        )

    @property
    def _tiles(self) -> int:
        return math.prod(self.tile_counts)

    def _find(self, index: int) -> tuple[Orientation, Footprint]:
        first, last = self.orientations[0], self.orientations[-1]
        way, index = (first, index) if index < len(first.model) else (last, index - len(first.model))
        return way, way.model.footprint(index)

    def _candidate(self, index: int) -> Candidate[MatmulSchedule]:
        way, footprint = self._find(index)
        schedule = replace(footprint.schedule, band=self._pins.band or choose_band(footprint, way.work))
        return Candidate(schedule, float(self._times[index]), BOUNDS[self._bounds[index]])


def refuse_matmul(dtype: torch.dtype, target: Target, tf32: bool) -> Refusal | None:
    """Why a matmul with operands of `dtype` gets no kernel, or None if it does. `tf32` is torch's setting."""
    if dtype == torch.float32 and not tf32:
        return Refusal("float32 operands only use the tensor cores if torch allows tf32")
    if dtype == torch.float32 and not target.is_hopper:
        return Refusal(f"the tf32 kernel needs sm_90a, but {target.name} is {target.arch}")
    if dtype in FP8S and not target.is_hopper:
        return Refusal(f"the FP8 kernel needs sm_90a, but {target.name} is {target.arch}")
    if dtype == torch.float64:
        return Refusal(f"the matmul kernels take 8-bit, 16-bit and tf32 operands, not {dtype_name(dtype)}")
    return None


def refuse_epilogue(segment: Segment, target: Target) -> Refusal | None:
    """Why a matmul's kernel cannot do the reductions of a segment or address its blocks, or None if it can."""
    problem = analyse(segment)
    columns = problem.segment.shape[-1]
    for index, fold in enumerate(problem.segment.folds):
        if set(fold.block[:-1]) != {1} or (fold.block[-1] == WHOLE and columns > MAX_GROUP):
            rule = f"at most {MAX_GROUP} neighbours along a matmul's N"
            return Refusal(f"{fold.label} spans several of the matmul's tiles; an epilogue reduces {rule}", fold=index)
    if fault := problem.segment.block_fault():
        return Refusal(fault)
    answer = _orient(problem, _ways(problem, MatmulSchedule())[0], target, MatmulSchedule())
    if not isinstance(answer, Refusal):
        return None
    return replace(answer, is_decoding=True) if segment.is_plain else replace(answer, fold=0)


def bucket(m: int) -> int:
    """Round M, which varies from call to call, up to one of a few sizes, so that few schedules are ever chosen."""
    return next((size for size in BUCKETS if m <= size), round_up(m, max(1, next_power_of_two(m) // 16)))


def _operand_access(name: str, lines: Window, footprint: Footprint) -> Access:
    """Only threads' own copies care whether lines end on 16 bytes. TMA's kernels must not vary with that."""
    run = ALIGNMENT // lines.element_bytes
    whole = isinstance(footprint, HopperFootprint) or lines.layout.shape[-1] % run == 0
    return Access(name, lines.buffer.dtype, None, 1, any(lines.strides[:-2]), run if whole else 1)


def _one_of_each_side(segment: Segment) -> tuple[Window, Window]:
    first, *_, last = segment.operands.values()
    return first, last


def _ways(problem: Problem, pins: MatmulSchedule) -> list[bool]:
    """Whether to swap the operands: the answers that are possible, or worth trying."""
    segment = problem.segment
    if weight := weight_of(segment):
        possible, rule = [weight != next(iter(segment.operands))], "a decoded or sparse operand must be A"
    else:
        possible, rule = [False, True][: 1 + segment.is_plain], "an epilogue's groups must lie along N"
    if pins.swap is not AUTO and pins.swap not in possible:
        raise ScheduleError(f"{pins} is not possible: {rule}")
    is_large_pair = len(segment.operands) > 2 and problem.mnk[0] > 64
    return [pins.swap] if pins.swap is not AUTO else possible[: 1 if is_large_pair else 2]


def _orientations(problem: Problem, target: Target, pins: MatmulSchedule) -> Sequence[Orientation]:
    found = [_orient(problem, swap, target, pins) for swap in _ways(problem, pins)]
    if isinstance(refusal := found[0], Refusal) and not isinstance(found[-1], Orientation):
        raise ScheduleError(f"{pins} is not possible on {target.name}: {refusal.reason}")
    return [way for way in found if isinstance(way, Orientation)]


def _orient(problem: Problem, swap: bool, target: Target, pins: MatmulSchedule) -> Orientation | Refusal:
    segment, k_major = (
        (transposed(problem.segment), problem.k_major[::-1]) if swap else (problem.segment, problem.k_major)
    )
    program, products = TileProgram.of(segment), len(segment.operands) - 1
    mappable = tuple(
        x
        for x, window in zip(program.writes, segment.writes.values(), strict=True)
        if x.is_dense and is_mappable(window)
    )
    groups = [next_power_of_two(segment.shape[-1]) if size == WHOLE else size for _, size in program.folds]
    group = max([*groups, *(x.block[1] for x in program.accesses)])
    lines = factor_lines(segment, [0] * (products if swap else 1) + [1] * products)
    factors = tuple(tuple(Access.of(name, x, is_write=False) for name, x in own.items()) for own in lines)
    weight = segment.codings[name].format if (name := weight_of(segment)) else None
    demands = Demands(
        _one_of_each_side(segment)[1].buffer.dtype,
        *(k_major, products, swap, program.reads, program.writes, mappable, group),
        decoded=values_format(weight) if is_decoded(segment) else None,
        sparse=weight if isinstance(weight, Sparse24) else None,
        factors=factors,
        fed=tuple(
            x for own, windows in zip(factors, lines, strict=True) for x in own if is_fed(segment, windows[x.name])
        ),
    )
    model = _cost_model(demands, target, pins)
    if isinstance(model, Refusal):
        return model

    return Orientation(segment, program, model, work_of(segment, model.demands, bucket(problem.mnk[0])))


def work_of(segment: Segment, demands: Demands, m: int) -> Work:
    """What the cost model is told about a problem, if its M were `m`."""
    (a, b), (*batch, rows, columns) = _one_of_each_side(segment), segment.shape
    sizes, operands = (rows, m) if demands.swapped else (m, columns), []
    for side, (window, own, count) in enumerate(zip((a, b), (M, N), demands.counts, strict=True)):
        count *= math.prod(n for n, stride in zip(batch, window.strides, strict=False) if stride)
        depth = window.layout.shape[K]
        pitch = (window.strides[own] or depth) if demands.k_major[side] else window.strides[K]
        alignment = max(ALIGNMENT, math.gcd(CACHE_LINE, pitch * window.element_bytes))
        line_bytes = depth * window.element_bytes + (depth // 4 if demands.sparse and not side else 0)
        operands.append(Operand(count * sizes[side] * line_bytes, alignment))
    result = as_stored(segment.leading)
    result_alignment = math.gcd(CACHE_LINE, (result.strides[-2] or result.layout.shape[-1]) * result.element_bytes)
    instructions = sum(map(instructions_of, segment.body.graph()))
    return Work(math.prod(batch), *sizes, b.layout.shape[K], tuple(operands), result_alignment, instructions)


@functools.lru_cache(maxsize=64)
def _cost_model(demands: Demands, target: Target, pins: MatmulSchedule) -> CostModel | Refusal:
    footprints = legal_footprints(demands, target, pins)
    if isinstance(footprints, Refusal):
        return footprints
    return CostModel([(footprint, footprint.clusterings(pins)) for footprint in footprints])
