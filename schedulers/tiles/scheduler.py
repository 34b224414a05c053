"""Turns a segment with no matmul into a design for its kernel: list the options, rank them, take the first."""

import functools
import math
from collections import Counter
from dataclasses import dataclass, replace

import networkx as nx
import numpy as np

from fuser.ir import Node
from fuser.ir.blocks import WHOLE
from fuser.ir.errors import ScheduleError
from fuser.schedulers.access import TileProgram, instructions_of
from fuser.schedulers.choice import Candidate, Refusal, ceil_div, next_power_of_two, round_up
from fuser.schedulers.folds import Fold, fold_nodes
from fuser.schedulers.segment import Segment
from fuser.schedulers.target import Target
from fuser.schedulers.teams import Team
from fuser.schedulers.tiles.cost import BOUNDS, estimate
from fuser.schedulers.tiles.options import Array, Options, Work, legal_options
from fuser.schedulers.tiles.problem import Problem, analyse, in_two_stages
from fuser.schedulers.tiles.schedule import PointwiseSchedule, ReductionSchedule, TileSchedule


@dataclass(frozen=True)
class TileDesign:
    """Everything that a pointwise or reduction kernel's code depends on."""

    program: TileProgram
    schedule: TileSchedule
    """Its splits are left to the launch."""
    axis: int | None
    """The reduced axis that a cluster lies along, 0 or 1."""
    streams: bool
    """Whether the kernel loops over that axis."""

    @property
    def kind(self) -> str:
        return "reduction" if self.program.folds else "pointwise"

    @property
    def cluster(self) -> int:
        return getattr(self.schedule, "cluster", 1)

    @property
    def spans(self) -> tuple[int, ...]:
        """The rows and columns of a cluster's tiles together."""
        return tuple(n * (self.cluster if axis == self.axis else 1) for axis, n in enumerate(self.schedule.tile))

    @functools.cached_property
    def _shared_memory(self) -> tuple[list[Team], int]:
        """Each reduction has its own part, in which every thread posts its results once for each exchange."""
        schedule, teams, used = self.schedule, [], 0
        own = Options.of([schedule])
        for node, block in zip(fold_nodes(self.program.body), self.program.folds, strict=True):
            team = Team.of(block, schedule.threads, schedule.steps, self.program.multiples)
            cluster = self.cluster if self.axis is not None and block[self.axis] == WHOLE else 1
            teams.append(team := replace(team, cluster=cluster, scratch=used))
            used += team.exchanges * math.prod(schedule.threads) * int(own.held(block)[0]) * max(4, node.dtype.itemsize)
        return teams, used

    @property
    def teams(self) -> list[Team]:
        return self._shared_memory[0]

    @property
    def shared_bytes(self) -> int:
        return self._shared_memory[1]


class ScheduledTiles:
    """A segment under its first candidate. If that only leaves partial results, `remainder` combines them."""

    def __init__(self, segment: Segment, target: Target, pins: TileSchedule) -> None:
        problem = analyse(segment)
        ranking = problem if isinstance(problem, Refusal) else _ranked(work := work_of(problem), target, pins)
        if isinstance(ranking, Refusal):
            raise ScheduleError(f"{pins} is not possible on {target.name}: {ranking.reason}")
        assert isinstance(problem, Problem)
        self.problem, self._ranking, self._kind = problem, ranking, type(pins)
        self.best = self._candidate(0)
        schedule, axis = self.best.schedule, problem.axis
        splits = getattr(schedule, "splits", 1)
        fixed = replace(schedule, splits=1) if isinstance(schedule, ReductionSchedule) else schedule
        design = TileDesign(problem.program, fixed, axis, problem.streams and axis is not None)

        self.blocks_per_sm = max(1, int(Options.of([schedule]).blocks_per_sm(work, target)[0]))
        self.wave = max(1, self.blocks_per_sm * target.sms // design.cluster) * design.cluster
        """How many blocks run at once."""
        self.segment, self.remainder = problem.segment, None
        counts = [*self.segment.shape[:-2], *map(ceil_div, self.segment.shape[-2:], design.spans)]
        if design.streams:
            counts[axis - 2] = min(counts[axis - 2], splits)  # type: ignore[operator]
        if math.prod(partials := [counts[reduced] for reduced in problem.reduced]) > 1:
            shares = dict(zip(problem.reduced, partials, strict=True))
            self.segment, self.remainder = in_two_stages(self.segment, shares, design.spans)
            design = replace(design, program=TileProgram.of(self.segment))
        self.design, self.tile_counts = design, tuple(counts)
        if (blocks := math.prod(counts) * design.cluster) >= 2**31:
            raise ScheduleError(f"{self.notes[0]} make {blocks} blocks; a grid holds fewer than 2^31")

    @functools.cached_property
    def candidates(self) -> tuple[Candidate[TileSchedule], ...]:
        return tuple(map(self._candidate, range(len(self._ranking[0]))))

    @property
    def notes(self) -> tuple[str, ...]:
        design, sizes = self.design, " x ".join(map(str, self.segment.shape))
        way = "accumulates tile by tile" if design.streams else "reads each element once and keeps it in registers"
        blocks = dict.fromkeys(
            " x ".join("all" if size == WHOLE else str(size) for size in block) for block in design.program.folds
        )
        return (
            f"{sizes} elements in tiles of {design.schedule.tile[0]} x {design.schedule.tile[1]}",
            *([f"reduces blocks of {' and '.join(blocks)}; {way}"] if blocks else []),
            f"the best of {len(self._ranking[0])} schedules: "
            f"about {self.best.microseconds:.1f} us, bound by {self.best.bound}",
        )

    def _candidate(self, rank: int) -> Candidate[TileSchedule]:
        options, times, bounds = self._ranking
        return Candidate(options.schedule(rank, self._kind), float(times[rank]), BOUNDS[bounds[rank]])


def refuse_tiles(segment: Segment, target: Target) -> Refusal | None:
    """Why no schedule of one kernel exists, if none does."""
    problem = analyse(segment)
    if isinstance(problem, Refusal):
        return problem
    ranking = _ranked(work_of(problem), target, schedule_kind(segment)())
    if not isinstance(ranking, Refusal):
        return None
    # If the reductions are all alike, none is more at fault than the first.
    return replace(ranking, fold=0) if len({x for x in problem.program.folds if WHOLE in x}) == 1 else ranking


def schedule_kind(segment: Segment) -> type[TileSchedule]:
    return ReductionSchedule if segment.folds else PointwiseSchedule


def work_of(problem: Problem) -> Work:
    program, (*batch, rows, columns) = problem.program, problem.segment.shape
    body, nodes = program.body, fold_nodes(program.body)
    graph, is_held = body.graph(), [axis in problem.reduced and not problem.streams for axis in (-2, -1)]
    is_width = is_held[1] or rows > 1  # Otherwise the columns may be all of a tensor's elements.
    early = {x for node in nodes for x in nx.ancestors(graph, node)}
    return Work(
        (_bucket(math.prod(batch)), rows if is_held[0] else _bucket(rows), columns if is_width else _bucket(columns)),
        program.accesses,
        len(program.reads),
        frozenset(x.op.label for x in body.inputs if nodes and x not in early),
        program.folds,
        max((ceil_div(node.dtype.itemsize, 4) for node in nodes), default=0),
        problem.axis,
        problem.streams,
        _instructions(program),
    )


def _bucket(n: int) -> int:
    """A model's widths are fixed. Other sizes vary from call to call, so only their first bits count."""
    return round_up(n, max(1, next_power_of_two(n) // 4))


def _instructions(program: TileProgram) -> tuple[tuple[tuple[int, ...], int], ...]:
    """A value that is the same throughout a block is computed once for it."""

    def finest(blocks: list[tuple[int, ...]]) -> tuple[int, ...]:
        return tuple(min(set(sizes) - {WHOLE}, default=WHOLE) for sizes in zip((WHOLE, WHOLE), *blocks, strict=True))

    spans = {x.name: x.spans for x in program.reads}
    blocks: dict[Node, tuple[int, ...]] = {}
    counts: Counter[tuple[int, ...]] = Counter()
    for node in program.body.nodes():
        operands = finest([blocks[x] for x in node.inputs])
        blocks[node] = (
            node.op.block[-2:]
            if isinstance(node.op, Fold)
            else operands
            if node.inputs
            else spans.get(node.op.label, operands)
        )
        counts[operands] += instructions_of(node)
    counts.update(x.spans for x in program.accesses if x.dtype.itemsize < 4)
    return tuple(sorted(counts.items()))


@functools.lru_cache(maxsize=256)
def _ranked(work: Work, target: Target, pins: TileSchedule) -> tuple[Options, Array, Array] | Refusal:
    options = legal_options(work, target, pins)
    if isinstance(options, Refusal):
        return options
    times, bounds = estimate(options, work, target)
    order = np.argsort(times, kind="stable")
    return options[order], times[order], bounds[order]
