"""Layouts: which element of a tile each of a thread's registers holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

from fuser.ir.blocks import WHOLE

_Axis: TypeAlias = tuple[tuple[int, ...] | None, int]
"""A layout's offsets along one axis, and the size of the blocks that they count."""


@dataclass(frozen=True)
class Layout:
    """A thread holds every pairing of `rows` and `columns`, in row-major order, counted from its own origin.

    An axis of None is one that the value does not vary along, so a scalar has None for both. A value that is the same
    throughout each `block` has one register for a block, and counts its rows and columns in blocks.
    """

    rows: tuple[int, ...] | None = None
    columns: tuple[int, ...] | None = None
    block: tuple[int, int] = (1, 1)
    is_aligned: bool = field(default=False, repr=False)
    """Whether threads' origins have no bit in common with these offsets."""

    @cached_property
    def positions(self) -> list[tuple[int, int]]:
        return [(row, column) for row in self.rows or (0,) for column in self.columns or (0,)]

    @property
    def transposed(self) -> Layout:
        return Layout(self.columns, self.rows, self.block[::-1])

    def join(self, other: Layout) -> Layout:
        """The layout that both broadcast to."""
        axes = []
        for mine, theirs in zip(self._axes, other._axes, strict=True):
            fine, coarse = sorted((mine, theirs), key=lambda axis: axis[1] if axis[0] else math.inf)
            if coarse[0] and _in_blocks(*fine, coarse[1]) != coarse:
                raise TypeError(f"tiles in {self} and {other} do not line up")
            axes.append(fine)
        return _layout(*axes)

    def indices_in(self, source: Layout) -> list[int]:
        """For each of this layout's elements, the index of the element of `source` that supplies it."""
        rows, columns = (
            [theirs.index(offset * own // size) if theirs else 0 for offset in mine or (0,)]
            for (mine, own), (theirs, size) in zip(self._axes, source._axes, strict=True)
        )
        return [row * len(source.columns or (0,)) + column for row in rows for column in columns]

    @property
    def _axes(self) -> tuple[_Axis, _Axis]:
        return (self.rows, self.block[0]), (self.columns, self.block[1])


def in_blocks(layout: Layout, block: Sequence[int]) -> Layout:
    """The layout of a value for each block. Threads' origins must lie so that all group their elements alike."""
    axes = (_in_blocks(*axis, size) for axis, size in zip(layout._axes, block, strict=True))
    return replace(_layout(*axes), is_aligned=layout.is_aligned)


def _in_blocks(offsets: tuple[int, ...] | None, own: int, size: int) -> _Axis:
    if offsets is None or size == WHOLE:
        return None, 1
    return tuple(dict.fromkeys(offset * own // size for offset in offsets)), size


def _layout(rows: _Axis, columns: _Axis) -> Layout:
    return Layout(rows[0], columns[0], (rows[1], columns[1]))


SCALAR = Layout()


def fragment(rows: int, columns: int, height: int = 64, run: int = 2) -> Layout:
    """A warp's sums from instructions `height` rows high. Lane l's origin is (l // 4, run (l % 4)) in the warp's rows.

    The tensor cores give runs of 2 columns. Longer ones are what `trade_in_quads` makes of those.
    """
    return Layout(
        tuple(top + half for top in range(0, rows, height) for half in (0, 8)),
        tuple(left + i for left in range(0, columns, 4 * run) for i in range(run)),
    )


def strips(threads: tuple[int, int], run: int, repeats: tuple[int, int]) -> Layout:
    """Neighbouring threads hold neighbouring runs. The origin of thread (i, j) is (i repeats[0], j run)."""
    step = threads[1] * run
    return Layout(tuple(range(repeats[0])), tuple(i * step + j for i in range(repeats[1]) for j in range(run)))


def runs(rows: Sequence[int], run: int, count: int = 1) -> Layout:
    """In each of these rows, `count` runs of columns. The three lanes beside this one hold the runs in between."""
    return Layout(tuple(rows), tuple(4 * run * i + j for i in range(count) for j in range(run)), is_aligned=True)
