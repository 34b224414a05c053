"""Which threads work together on a reduction, and what they need to do so."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fuser.ir.blocks import WHOLE

WARP = 32


@dataclass(frozen=True)
class Team:
    """The threads that hold parts of one block of a reduction. Thread t is at (t // `across`, t % `across`)."""

    block: tuple[int, ...]
    threads: tuple[int, ...]
    """How many of them lie along rows and along columns."""
    across: int
    masks: tuple[int, ...]
    """Along each axis, how many neighbours are in or out of bounds together; 0 if no block straddles the edge."""
    cluster: int = 1
    scratch: int = 0
    """The offset of its shared memory."""

    @classmethod
    def of(cls, block: Sequence[int], threads: Sequence[int], steps: Sequence[int], multiples: Sequence[int]) -> Team:
        """For `threads` whose first elements lie `steps` apart, in a space whose sizes have these factors."""
        sharing = (
            n if size == WHOLE else min(n, max(1, size // step))
            for size, n, step in zip(block, threads, steps, strict=True)
        )
        masks = (
            min(n, step) if size == WHOLE or n % size else 0
            for size, n, step in zip(block, multiples, (1, steps[1]), strict=True)
        )
        return cls(tuple(block), tuple(sharing), threads[1], tuple(masks))

    @property
    def lanes(self) -> tuple[int, int]:
        """Its threads in one warp, along rows and along columns."""
        return min(self.threads[0], max(1, WARP // self.across)), min(self.threads[1], WARP)

    @property
    def warps(self) -> tuple[int, int]:
        return self.threads[0] // self.lanes[0], self.threads[1] // self.lanes[1]

    @property
    def exchanges(self) -> int:
        """How often its results pass through shared memory: between warps, and between blocks."""
        return (self.warps != (1, 1)) + (self.cluster > 1)
