"""Reads a matmul's batch, M, N and K from its broadcast pattern, and its operands' layouts from their strides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from fuser.ir.errors import ScheduleError
from fuser.ir.node import Strided
from fuser.schedulers.choice import Refusal, round_up
from fuser.schedulers.segment import ALIGNMENT, Buffer, Segment, Window, copy_segment

M, N, K = -3, -2, -1
"""The last axes of an arranged operand. Each operand has size 1 on the other's axis."""

MAX_EXTENT = 2**31 - 1024
"""TMA coordinates are signed 32-bit numbers, and the last tile may overhang."""


@dataclass(frozen=True)
class Problem:
    """A segment of shape (*batch, M, N) with one K axis, whose operands TMA can address once `copies` have run."""

    segment: Segment
    k_major: tuple[bool, ...]
    copies: tuple[Segment, ...]
    notes: tuple[str, ...]

    @property
    def batch(self) -> int:
        return math.prod(self.segment.shape[:-2])

    @property
    def mnk(self) -> tuple[int, int, int]:
        return self.segment.shape[-2], self.segment.shape[-1], self.segment.windows[0].layout.shape[K]

    @property
    def layout(self) -> str:
        """nvFuser's names: TT is A[M,K] B[K,N], TN is A[M,K] B[N,K], NT is A[K,M] B[K,N]."""
        return "NT"[self.k_major[0]] + "TN"[self.k_major[1]]


def batch_step(window: Window, axes: int) -> int:
    """The stride of a tensor map's one batch axis: it divides the strides of the window's first `axes` axes."""
    return math.gcd(*window.strides[:axes])


def analyse(segment: Segment) -> Problem:
    (a_name, a), (b_name, b) = segment.operands.items()

    def owners(axis: int) -> tuple[bool, bool]:
        return a.layout.shape[axis] > 1, b.layout.shape[axis] > 1

    groups = segment.coalesced_axes(lambda outer, inner: owners(outer) == owners(inner))
    rows = _tiled_group([g for g in groups if owners(g[0]) == (True, False)], a)
    columns = _tiled_group([g for g in groups if owners(g[0]) == (False, True)], b)
    batch = [group for group in groups if group is not rows and group is not columns]
    notes = []
    if rows and rows is groups[-1]:
        notes.append("the operands are swapped, so that the result is contiguous along N")
        rows, columns, segment = columns, rows, replace(segment, operands={b_name: b, a_name: a})

    summed = sorted(range(len(segment.shape), len(a.strides)), key=lambda axis: -a.strides[axis])
    depths = [max(a.layout.shape[axis], b.layout.shape[axis]) for axis in summed]
    segment = segment.regrouped([*batch, rows, columns], [[axis] for axis in summed])
    if max(*segment.shape, math.prod(depths)) > MAX_EXTENT:
        raise ScheduleError(
            f"a matmul's sizes must be at most {MAX_EXTENT}, not {segment.shape} by {math.prod(depths)}"
        )

    operands, k_major, copies = {}, [], []
    for (name, window), own_axis in zip(segment.operands.items(), (M, N), strict=True):
        window = Window(window.buffer, replace(window.layout, shape=(*window.layout.shape[: len(batch) + 2], *depths)))
        major = _tma_major(window, len(batch), own_axis)
        if isinstance(major, Refusal):
            copy, window = _repack(window, len(batch), own_axis, f"{name}: {major.reason}")
            copies.append(copy)
            major = _tma_major(window, len(batch), own_axis)
        operands[name] = _with_one_k_axis(window, len(batch))
        k_major.append(major is True)
    return Problem(replace(segment, operands=operands), tuple(k_major), tuple(copies), tuple(notes))


def _tiled_group(groups: Sequence[list[int]], operand: Window) -> list[int]:
    """Of an operand's own axes, the group to tile; the rest become batch axes. A contiguous one saves a copy."""

    def merit(group: list[int]) -> tuple[int, bool, int]:
        extent = math.prod(operand.layout.shape[axis] for axis in group)
        return min(extent, 64), operand.strides[group[-1]] == 1, extent

    return max(reversed(groups), key=merit, default=[])


def _with_one_k_axis(window: Window, batch_rank: int) -> Window:
    axes = range(len(window.strides))
    return window.regrouped([*([axis] for axis in axes[: batch_rank + 2]), axes[batch_rank + 2 :]])


def _tma_major(window: Window, batch_rank: int, own_axis: int) -> bool | Refusal:
    """Whether TMA reads the operand with K contiguous rather than its own axis, or why it cannot read it at all."""
    if not all(window.joins(*pair) for pair in pairwise(range(batch_rank + 2, len(window.strides)))):
        return Refusal("TMA needs the summed axes to be evenly spaced in memory")
    window = _with_one_k_axis(window, batch_rank)
    shape, strides = window.layout.shape, window.strides
    if any(shape[axis] > 1 and not strides[axis] for axis in (K, own_axis)):
        return Refusal("TMA cannot repeat the elements of an expanded axis")
    contiguous = [axis for axis in (K, own_axis) if strides[axis] == 1 or shape[axis] == 1]
    if not contiguous:
        return Refusal(f"TMA needs a contiguous axis, but the strides are {strides[own_axis]} and {strides[K]}")
    aligned = [axis for axis in contiguous if window.alignment(axis) == ALIGNMENT]
    if not aligned:
        found = window.alignment(contiguous[0])
        return Refusal(f"TMA needs every row to start on a multiple of {ALIGNMENT} bytes, not of {found}")
    if window.layout.span > MAX_EXTENT * (batch_step(window, batch_rank) or window.layout.span):
        return Refusal("the batch strides are too far apart for TMA's 32-bit coordinates")
    return aligned[0] == K


def _repack(window: Window, batch_rank: int, own_axis: int, reason: str) -> tuple[Segment, Window]:
    """A copy of an operand with padded rows. It keeps the contiguous axis, so that it need not transpose."""
    shape = [1 if axis < batch_rank and not window.strides[axis] else n for axis, n in enumerate(window.layout.shape)]
    own, summed = [batch_rank + (own_axis - M)], list(range(batch_rank + 2, len(shape)))
    inner, outer = (own, summed) if window.strides[own[0]] == 1 else (summed, own)
    strides, step = [0] * len(shape), 1
    for group in (inner, [*range(batch_rank), *outer]):
        for axis in reversed(group):
            strides[axis] = step if shape[axis] > 1 else 0
            step *= shape[axis]
        step = round_up(step, 128 // window.element_bytes)  # Whole cache lines, which TMA fetches fastest.
    buffer = Buffer(f"{window.buffer.name}_aligned", window.buffer.dtype, Strided((step,), (1,)))
    source = Window(window.buffer, replace(window.layout, shape=tuple(shape)))
    copy = copy_segment(source, Window(buffer, Strided(tuple(shape), tuple(strides))), reason)
    return copy, Window(buffer, Strided(window.layout.shape, tuple(strides)))
