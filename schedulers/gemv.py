"""The GEMV scheduler, for matmuls with so few rows that reading the weights is all that takes time."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import ClassVar

from fuser.ir.dtypes import HALF, dtype_name
from fuser.ir.errors import ScheduleError
from fuser.ir.formats import Grouped, QuantizedFormat
from fuser.schedulers.access import Access, TileProgram
from fuser.schedulers.choice import AUTO, Candidate, Refusal, Schedule, ceil_div, fill, overlap, round_up
from fuser.schedulers.matmul.footprint import REGISTER_FILE
from fuser.schedulers.matmul.problem import MAX_EXTENT, K, M, N, Problem, arranged, as_lines, factor_lines, transposed
from fuser.schedulers.matmul.rates import RATES, Rates
from fuser.schedulers.segment import ALIGNMENT, Segment
from fuser.schedulers.target import Target
from fuser.schedulers.teams import WARP

BAND = 128
"""A tile takes neighbouring rows from each quarter of so many, whose tiled NVFP4 scales share their sectors."""
MOST_TOKENS = 16
"""Beyond this, Hopper's matmul is always faster."""
MOST_DECODED_TOKENS = 128
"""Other cards have no matmul that decodes. Beyond this, dequantizing first is faster."""
BOUNDS = ("memory", "decoding", "L1", "latency")


@dataclass(frozen=True, repr=False)
class GemvSchedule(Schedule):
    """A block takes a tile of the weight's rows at a time, and its warps divide K. Omitted fields are chosen."""

    warps: int = AUTO
    loads: int = AUTO
    """How many times in each step a thread loads 16 bytes of each of its rows."""
    tokens: int = AUTO
    """How many of the activations' rows a block takes: 8 or 16."""
    rows: int = AUTO
    """How many of the weight's rows a tile has: 32, or 64 to read the activations half as often."""


@dataclass(frozen=True)
class GemvDesign:
    """Everything that a GEMV kernel's code depends on. The program's rows are the weight's."""

    program: TileProgram
    schedule: GemvSchedule
    weights: tuple[Access, ...]
    factors: tuple[tuple[Access, ...], ...]
    """Each weight's scales and zero points."""
    activations: Access
    format: QuantizedFormat | None
    kind: ClassVar[str] = "gemv"

    @property
    def run(self) -> int:
        """The weights in 16 bytes."""
        return ALIGNMENT // self.weights[0].dtype.itemsize * self.weights[0].block[1]

    @property
    def warp_depth(self) -> int:
        """How much of K a warp takes in one step. Four lanes share each row."""
        return 4 * self.run * self.schedule.loads

    @property
    def posted_bytes(self) -> int:
        """One warp's sums for one tile."""
        return 4 * self.schedule.rows * self.schedule.tokens * len(self.weights)

    @property
    def shared_bytes(self) -> int:
        """Two tiles' sums, so that warps can post the next while the last is being added up."""
        return 2 * self.schedule.warps * self.posted_bytes

    @property
    def registers(self) -> int:
        """An estimate: two steps' weights, scales and activations, and the sums."""
        s, groups = self.schedule, sum(ceil_div(self.run, x.block[1]) for x in self.factors[0])
        weights = len(self.weights) * s.rows // 32 * (s.loads * (32 + 3 * groups) + s.tokens)
        return 48 + weights + s.loads * 20 * (not self.format) + s.loads * s.tokens // 8 * self.run


class ScheduledGemv:
    def __init__(self, segment: Segment, target: Target, pins: GemvSchedule) -> None:
        problem = _analyse(segment)
        if isinstance(problem, Refusal):
            raise ScheduleError(f"{pins} is not possible: {problem.reason}")
        self.problem, self.segment, self._target = problem, problem.segment, target
        *weights, activations = self.segment.operands
        lines = {
            name: as_lines(window, N if name == activations else M, True)
            for name, window in self.segment.operands.items()
        }
        factors = factor_lines(self.segment, [0] * len(weights))
        self.windows = lines | {name: window for own in factors for name, window in own.items()}

        def access(name: str) -> Access:
            """A kernel for one row serves for several too."""
            own = Access.of(name, self.windows[name], is_write=False)
            return replace(own, row_stride=None, vector_down=1, column_stride=1 if own.column_stride == 1 else None)

        coding = self.segment.codings.get(weights[0])
        accesses = tuple(map(access, weights)), tuple(tuple(map(access, own)) for own in factors), access(activations)
        base = GemvDesign(TileProgram.of(self.segment), pins, *accesses, coding and coding.format)
        designs = [replace(base, schedule=schedule) for schedule in _schedules(pins, self.segment.shape[-1])]
        faults = [_fault(design, target) for design in designs]
        if all(faults):
            raise ScheduleError(f"{pins} is not possible on {target.name}: {faults[0]}")
        self.designs = [design for design, fault in zip(designs, faults, strict=True) if not fault]
        ranked = sorted(((self.estimate(x), x) for x in self.designs), key=lambda pair: pair[0].microseconds)
        self.candidates = tuple(candidate for candidate, _ in ranked)
        self.best, self.design = ranked[0]
        self.tiles, self.steps, self.tile_counts = self._partition(self.design)
        if (blocks := math.prod(self.tile_counts)) > MAX_EXTENT:
            raise ScheduleError(f"{problem.batch} GEMVs make {blocks} blocks; the limit is {MAX_EXTENT}")

    @property
    def notes(self) -> tuple[str, ...]:
        (n, m, k), design = self.problem.mnk, self.design
        kind = dtype_name(design.activations.dtype) + f" from {design.format}," * bool(design.format)
        width, best = f"2 x {n}" if len(design.weights) > 1 else n, self.best
        return (
            f"{kind} batch {self.problem.batch}, M {m}, N {width}, K {k}",
            f"the best of {len(self.candidates)} schedules: about {best.microseconds:.1f} us, bound by {best.bound}",
            f"{self.tile_counts[-2]} blocks share {self.tiles} tiles of {self.steps} steps each",
        )

    def _partition(self, design: GemvDesign) -> tuple[int, int, tuple[int, ...]]:
        """The weight's tiles, the steps in each, and the blocks along each axis. There is one block for each SM."""
        (*batch, rows, tokens), s = self.segment.shape, design.schedule
        tiles, across = round_up(rows, BAND) // s.rows, ceil_div(tokens, s.tokens)
        down = min(tiles, max(1, self._target.sms // (math.prod(batch) * across)))
        return tiles, ceil_div(self.problem.depth, s.warps * design.warp_depth), (*batch, down, across)

    def estimate(self, design: GemvDesign, rates: Rates = RATES) -> Candidate[GemvSchedule]:
        """In the terms of the matmul's model, so that the two can be compared."""
        target, s, (tiles, steps, counts) = self._target, design.schedule, self._partition(design)
        own_tiles = ceil_div(tiles, counts[-2]) * ceil_div(math.prod(counts), target.sms)
        loads = own_tiles * steps * s.warps * s.loads  # Of 64 bytes of each of a tile's rows.
        codes, tokens = loads * len(design.weights) * s.rows * 4 * design.run, min(self.segment.shape[-1], s.tokens)
        decode = (
            0
            if not design.format
            else rates.gemv_decode_4
            if isinstance(design.format, Grouped)
            else rates.gemv_decode_8
        )
        narrow = ALIGNMENT // (design.weights[0].vector * design.weights[0].dtype.itemsize)
        activation_loads = design.run // min(design.run, design.activations.vector)
        memory = rates.gemv_memory * sum(x.bytes for x in self.windows.values()) / target.bandwidth * target.clock
        costs = [
            memory,
            (codes * (decode + rates.gemv_multiply * s.tokens) + rates.gemv_step * loads / s.loads)
            * (1 + rates.gemv_alone / s.warps),
            loads
            * (
                rates.gemv_weights * len(design.weights) * s.rows / 32 * narrow
                + rates.gemv_token * tokens * activation_loads
            ),
            own_tiles * (rates.gemv_tile + steps * rates.gemv_latency),
        ]
        clocks = rates.gemv_launch + overlap(costs, rates.gemv_sharpness)
        return Candidate(s, clocks / target.clock * 1e6, BOUNDS[costs.index(max(costs))])


def suits_gemv(segment: Segment, target: Target) -> bool:
    """Whether a GEMV is possible, and has few enough tokens to be worth pricing."""
    problem = _analyse(segment)
    most = MOST_DECODED_TOKENS if segment.codings and not target.is_hopper else MOST_TOKENS
    return not isinstance(problem, Refusal) and problem.mnk[1] <= most


def _analyse(segment: Segment) -> Problem | Refusal:
    """The problem with the weights' rows as its own. A GEMV reads its operands as they lie, so there are no copies."""
    segment, notes = arranged(segment)
    first, *others = segment.operands
    if not segment.is_plain:
        return Refusal("a GEMV's epilogue has no reductions or blocks")
    if any(coding.metadata for coding in segment.codings.values()):
        return Refusal("a GEMV's weights are not sparse")
    if len(segment.windows[0].strides) != len(segment.shape) + 1 or max(segment.shape) > MAX_EXTENT:
        return Refusal(f"a GEMV sums over exactly one axis, and its sizes are at most {MAX_EXTENT}")
    is_first_larger = first in segment.codings or (not segment.codings and segment.shape[-2] > segment.shape[-1])
    if is_first_larger and len(others) > 1:
        return Refusal("of two products in a GEMV, the shared operand must be the activations")
    segment = segment if is_first_larger else transposed(segment)
    *weights, activations = segment.operands.values()
    if activations.buffer.dtype not in HALF:
        return Refusal(f"a GEMV's activations are float16 or bfloat16, not {dtype_name(activations.buffer.dtype)}")
    depth = max(window.layout.shape[K] for window in (*weights, activations))
    if any(window.strides[K] != 1 for window in weights) or depth > MAX_EXTENT:
        return Refusal("a GEMV's weights must be contiguous along K")
    return Problem(segment, depth, (True, True), (), notes)


def _schedules(pins: GemvSchedule, tokens: int) -> list[GemvSchedule]:
    options, own = itertools.product((4, 8, 12, 16), (1, 2), (32, 64)), 8 if tokens <= 8 else 16
    return list(dict.fromkeys(fill(pins, warps=w, loads=n, tokens=own, rows=rows) for w, n, rows in options))


def _fault(design: GemvDesign, target: Target) -> str | None:
    s = design.schedule
    if s.tokens not in (8, 16) or s.rows not in (32, 64) or s.warps > 32 or s.loads.bit_count() > 1:
        return "a block takes 8 or 16 tokens and 32 or 64 rows, with at most 32 warps and a power of two of loads"
    if design.registers > (limit := min(255, REGISTER_FILE // (WARP * round_up(s.warps, 4)))):
        return f"a thread needs about {design.registers} registers, but can have {limit}"
    if design.shared_bytes > (limit := target.shared_bytes):
        return f"the warps' sums need {design.shared_bytes} bytes of shared memory, but a block can have {limit}"
    return None
