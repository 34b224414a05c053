"""Reads a matmul's batch, M, N and K from its broadcast pattern, and its operands' layouts from their strides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from fuser.ir.assembly import Tiling
from fuser.ir.errors import ScheduleError
from fuser.ir.formats import Grouped
from fuser.ir.node import Strided
from fuser.ir.sparsity import Sparse24
from fuser.schedulers.choice import Refusal, ceil_div, round_up
from fuser.schedulers.segment import ALIGNMENT, Buffer, Segment, Window, copy_segment

M, N, K = -3, -2, -1
"""The last axes of an arranged operand. Each operand has size 1 on the other's axis."""

MAX_EXTENT = 2**31 - 2**16
"""TMA coordinates are signed 32-bit numbers, and the last tile may overhang."""

CACHE_LINE = 128
PROMOTION_DEPTH = 128
"""The tensor cores keep only about 14 bits of an FP8 sum, so after this many terms it is added to one in fp32."""


@dataclass(frozen=True)
class Problem:
    """A segment of shape (*batch, M, N) with one K axis, whose operands have aligned lines once `copies` have run.

    An operand that is sparse, or has 4-bit codes, counts its K in stored elements.
    """

    segment: Segment
    depth: int
    k_major: tuple[bool, ...]
    """For A and for B: whether K is the contiguous axis."""
    copies: tuple[Segment, ...]
    notes: tuple[str, ...]

    @property
    def batch(self) -> int:
        return math.prod(self.segment.shape[:-2])

    @property
    def mnk(self) -> tuple[int, int, int]:
        return self.segment.shape[-2], self.segment.shape[-1], self.depth

    @property
    def layout(self) -> str:
        """nvFuser's names: TT is A[M,K] B[K,N], TN is A[M,K] B[N,K], NT is A[K,M] B[K,N]."""
        return "NT"[self.k_major[0]] + "TN"[self.k_major[1]]


def transposed(segment: Segment) -> Segment:
    """The same work with M and N exchanged. The operand that was first comes last."""
    *batch, rows, columns, summed = ([axis] for axis in range(len(segment.shape) + 1))
    return _exchange_operands(segment).regrouped([*batch, columns, rows], [summed])


def is_decoded(segment: Segment) -> bool:
    """Whether an operand's codes become 16-bit values on their way to the tensor cores."""
    return {window.element_bytes for window in segment.operands.values()} == {1, 2}


def weight_of(segment: Segment) -> str | None:
    """The first operand that can only be the tensor cores' A, because it is decoded or sparse."""
    return next((name for name, x in segment.codings.items() if x.metadata or is_decoded(segment)), None)


def metadata_tiles(segment: Segment) -> dict[str, Window]:
    """The metadata of each A, as batches of matrices of tiles."""
    return {x.metadata: as_lines(segment.factors[x.metadata], M, True) for x in segment.codings.values() if x.metadata}


def factor_lines(segment: Segment, sides: Sequence[int]) -> list[dict[str, Window]]:
    """Each operand's scales and zero points, as batches of matrices of its own axis by K."""
    names = (segment.codings[name].factors if name in segment.codings else () for name in segment.operands)
    return [
        {x: as_lines(segment.factors[x], (M, N)[side], True) for x in own}
        for own, side in zip(names, sides, strict=False)
    ]


def is_fed(segment: Segment, scales: Window) -> bool:
    """Whether TMA can fetch scales: NVFP4's in whole tiles, FP8's group-major ones, or a weight's aligned rows."""
    block = scales.block(-2), scales.block(-1)
    if scales.pitch:  # Anything at all may lie in a tile's padding.
        groups = ceil_div(scales.layout.shape[-1], block[1])
        return scales.buffer.alignment == ALIGNMENT and groups % Tiling.tile[1] == 0 and scales.strides[-1] == 1
    contiguous = -1 if is_decoded(segment) else -2
    is_aligned = (
        all(scales.strides[-2:]) and scales.strides[contiguous] == 1 and scales.alignment(contiguous) == ALIGNMENT
    )
    return is_aligned and block[0] == 1 and (block[1] >= 32 if is_decoded(segment) else block[1] == PROMOTION_DEPTH)


def refuse_operands(segment: Segment) -> Refusal | None:
    """Why no kernel can read a matmul's quantized operands as they lie, or None if one can."""
    if not segment.codings:
        return None
    segment = arranged(segment)[0]
    if len(segment.windows[0].strides) != len(segment.shape) + 1:
        return Refusal("the matmul does not sum over exactly one axis", is_decoding=True)
    faults = [window.block_fault() for own in factor_lines(segment, (0, 1, 1)) for window in own.values()]
    # An FP8 stage has one scale, and whole tiles of metadata.
    tiles = [x.format.tile_columns for x in segment.codings.values() if isinstance(x.format, Sparse24)]
    least_group = 8 if is_decoded(segment) else max([PROMOTION_DEPTH, *tiles])
    for name, coding in segment.codings.items():
        codes, factors = segment.operands[name], [segment.factors[x] for x in coding.factors]
        is_halved, metadata = isinstance(coding.format, Grouped | Sparse24), segment.factors.get(coding.metadata or "")
        if (
            math.prod(codes.blocks[:K]) > 1
            or codes.block(K) != 1 + is_halved
            or (is_decoded(segment) and codes.strides[K] > 1)
        ):
            faults.insert(0, "the matmul does not sum over the axis that its codes are contiguous along")
        elif metadata and (math.prod(metadata.blocks[:M]) > 1 or metadata.buffer.alignment < ALIGNMENT):
            faults.insert(
                0, f"the matmul's tiles are not those of its metadata, or that is not aligned to {ALIGNMENT} bytes"
            )
        elif any(x.block(K) < least_group for x in factors):
            faults.insert(0, "its scales change too often along the summed axis")
    return Refusal(fault, is_decoding=True) if (fault := next(filter(None, faults), None)) else None


def as_lines(operand: Window, own_axis: int, k_major: bool) -> Window:
    """An operand as a batch of matrices with contiguous rows."""
    batch = ([axis] for axis in range(len(operand.strides) + M))
    return operand.regrouped([*batch, *([[own_axis], [K]] if k_major else [[K], [own_axis]])])


def as_stored(result: Window) -> Window:
    """A result as a batch of matrices, with its last two axes exchanged if it lies transposed."""
    *batch, rows, columns = ([axis] for axis in range(len(result.strides)))
    return result if result.strides[-1] == 1 else result.regrouped([*batch, columns, rows])


def batch_step(matrices: Window) -> int:
    """The stride of a tensor map's one batch axis, which divides the strides of all the batch axes."""
    return math.gcd(*matrices.strides[:-2])


def is_mappable(result: Window) -> bool:
    """Whether TMA can store a result. It writes whole, aligned groups of 16 bytes."""
    result = as_stored(result)
    whole_groups = result.layout.shape[-1] * result.element_bytes % ALIGNMENT == 0
    aligned = result.strides[-1] == 1 and result.alignment(-1) == ALIGNMENT
    return whole_groups and aligned and _batch_fits(result)


def arranged(segment: Segment) -> tuple[Segment, tuple[str, ...]]:
    """The segment with the shape (*batch, M, N), and what to tell the user about that."""
    a, b, *others = segment.operands.values()

    def owners(axis: int) -> tuple[bool, bool]:
        return a.layout.shape[axis] > 1, b.layout.shape[axis] > 1

    groups = segment.coalesced_axes(lambda outer, inner: owners(outer) == owners(inner))
    rows = _tiled_group([g for g in groups if owners(g[0]) == (True, False)], a)
    columns = _tiled_group([g for g in groups if owners(g[0]) == (False, True)], b)
    if (
        groups and not segment.is_plain and owners(groups[-1][0]) == (False, True)
    ):  # Groups lie along the result's last axis.
        columns = groups[-1]
    batch = [group for group in groups if group is not rows and group is not columns]
    notes = []
    if rows and rows is groups[-1] and not others:
        notes.append("A and B change places, so that the result is contiguous along N")
        rows, columns, segment = columns, rows, _exchange_operands(segment)

    summed = sorted(range(len(segment.shape), len(a.strides)), key=lambda axis: -a.strides[axis])
    return segment.regrouped([*batch, rows, columns], [[axis] for axis in summed]), tuple(notes)


def analyse(segment: Segment) -> Problem:
    segment, notes = arranged(segment)
    batch = segment.shape[:-2]
    depths = list(map(max, *(window.layout.shape[len(segment.shape) :] for window in segment.operands.values())))
    if max(*segment.shape, math.prod(depths)) > MAX_EXTENT:
        raise ScheduleError(
            f"a matmul's sizes must be at most {MAX_EXTENT}, not {segment.shape} by {math.prod(depths)}"
        )

    operands, copies = {}, []
    k_major: list[bool] = []
    for (name, window), own_axis in zip(segment.operands.items(), (M, N, N), strict=False):
        own_depths = [ceil_div(depth, window.block(K)) for depth in depths]
        window = Window(
            window.buffer, replace(window.layout, shape=(*window.layout.shape[: len(batch) + 2], *own_depths))
        )
        # wgmma only transposes 16-bit operands, and B operands that lie side by side must lie the same way.
        required = (
            k_major[1] if len(k_major) == 2 else True if window.element_bytes != 2 or name in segment.codings else None
        )
        major = _find_major(window, len(batch), own_axis, required)
        if isinstance(major, Refusal):
            reason = f"{name} with aligned lines, since {major.reason}"
            major = window.strides[len(batch) + own_axis - M] != 1 if required is None else required
            copy, window = _repack(window, len(batch), own_axis, major, reason)
            copies.append(copy)
        operands[name] = _with_one_k_axis(window, len(batch))
        k_major.append(major)
    return Problem(replace(segment, operands=operands), math.prod(depths), tuple(k_major[:2]), tuple(copies), notes)


def _exchange_operands(segment: Segment) -> Segment:
    first, *others = segment.operands.items()
    return replace(segment, operands=dict([*others, first]))


def _tiled_group(groups: Sequence[list[int]], operand: Window) -> list[int]:
    """Of an operand's own axes, the group to tile; the rest become batch axes. A contiguous one saves a copy."""

    def merit(group: list[int]) -> tuple[int, bool, int]:
        extent = math.prod(operand.layout.shape[axis] for axis in group)
        return min(extent, 64), operand.strides[group[-1]] == 1, extent

    return max(reversed(groups), key=merit, default=[])


def _with_one_k_axis(window: Window, batch_rank: int) -> Window:
    axes = range(len(window.strides))
    return window.regrouped([*([axis] for axis in axes[: batch_rank + 2]), axes[batch_rank + 2 :]])


def _batch_fits(matrices: Window) -> bool:
    return matrices.layout.span <= MAX_EXTENT * (batch_step(matrices) or matrices.layout.span)


def _find_major(window: Window, batch_rank: int, own_axis: int, required: bool | None) -> bool | Refusal:
    """Whether the operand is read with K contiguous rather than its own axis, or why it cannot be read in place."""
    if not all(window.joins(*pair) for pair in pairwise(range(batch_rank + 2, len(window.strides)))):
        return Refusal("its summed axes are not evenly spaced in memory")
    window = _with_one_k_axis(window, batch_rank)
    shape, strides = window.layout.shape, window.strides
    if any(shape[axis] > 1 and not strides[axis] for axis in (K, own_axis)):
        return Refusal("it repeats its elements along an expanded axis")
    allowed = (K, own_axis) if required is None else (K if required else own_axis,)
    contiguous = [axis for axis in allowed if strides[axis] == 1 or shape[axis] == 1]
    if not contiguous:
        axes = " or ".join("MNK"[axis] for axis in allowed)
        return Refusal(f"it must be contiguous along {axes}, but has strides {strides[own_axis]} and {strides[K]}")
    aligned = [axis for axis in contiguous if window.alignment(axis) == ALIGNMENT]
    if not aligned:
        return Refusal(f"its lines start on multiples of {window.alignment(contiguous[0])} bytes, not of {ALIGNMENT}")
    if not _batch_fits(as_lines(window, own_axis, k_major=True)):
        return Refusal("its batch strides are too far apart for 32-bit coordinates")
    return aligned[0] == K


def _repack(window: Window, batch_rank: int, own_axis: int, k_major: bool, reason: str) -> tuple[Segment, Window]:
    """A copy of an operand whose lines are padded to whole cache lines, which are the quickest to fetch."""
    shape = [1 if axis < batch_rank and not window.strides[axis] else n for axis, n in enumerate(window.layout.shape)]
    own, summed = [batch_rank + own_axis - M], list(range(batch_rank + 2, len(shape)))
    inner, outer = (summed, own) if k_major else (own, summed)
    strides, step = [0] * len(shape), 1
    for group in (inner, [*range(batch_rank), *outer]):
        for axis in reversed(group):
            strides[axis] = step if shape[axis] > 1 else 0
            step *= shape[axis]
        step = round_up(step, CACHE_LINE // window.element_bytes)
    buffer = Buffer(f"{window.buffer.name}_aligned", window.buffer.dtype, Strided((step,), (1,)))
    source = Window(window.buffer, replace(window.layout, shape=tuple(shape)))
    copy = copy_segment(source, Window(buffer, Strided(tuple(shape), tuple(strides))), reason)
    return copy, Window(buffer, Strided(window.layout.shape, tuple(strides)))
