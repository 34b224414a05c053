"""Layouts: which element of a tile each of a thread's registers holds."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Layout:
    """A thread holds every pairing of `rows` and `columns`, in row-major order, counted from its own origin.

    An axis of None is one that the value does not vary along, so a scalar has None for both.
    """

    rows: tuple[int, ...] | None = None
    columns: tuple[int, ...] | None = None

    @cached_property
    def positions(self) -> list[tuple[int, int]]:
        return [(row, column) for row in self.rows or (0,) for column in self.columns or (0,)]

    @property
    def transposed(self) -> Layout:
        return Layout(self.columns, self.rows)

    def join(self, other: Layout) -> Layout:
        """The layout that both broadcast to."""
        for mine, theirs in ((self.rows, other.rows), (self.columns, other.columns)):
            if mine and theirs and mine != theirs:
                raise TypeError(f"tiles in {self} and {other} do not line up")
        return Layout(self.rows or other.rows, self.columns or other.columns)

    def indices_in(self, source: Layout) -> list[int]:
        """For each of this layout's elements, the index of the element of `source` that supplies it."""
        index = {position: i for i, position in enumerate(source.positions)}
        return [index[row if source.rows else 0, column if source.columns else 0] for row, column in self.positions]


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
