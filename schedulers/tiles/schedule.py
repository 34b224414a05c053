"""The decisions that make up the schedule of a pointwise or a reduction kernel."""

from dataclasses import dataclass, field

from fuser.schedulers.choice import AUTO, Schedule, sizes


@dataclass(frozen=True, repr=False)
class TileSchedule(Schedule):
    """How a block covers its tile of rows and columns. Omitted fields are chosen by the scheduler."""

    threads: tuple[int, int] = sizes(2)
    """The block's threads along rows and along columns."""
    run: int = AUTO
    """How many neighbouring columns a thread takes at once."""
    repeats: tuple[int, int] = sizes(2)
    """How many rows, and how many runs in each, a thread takes."""
    look_ahead: bool = field(default=AUTO, kw_only=True)
    """Whether a block has L2 fetch the tile of the one that will take its place, so that memory never waits for it."""

    @property
    def tile(self) -> tuple[int, int]:
        return self.threads[0] * self.repeats[0], self.threads[1] * self.run * self.repeats[1]

    @property
    def steps(self) -> tuple[int, int]:
        """How far apart neighbouring threads start, along rows and along columns."""
        return self.repeats[0], self.run


@dataclass(frozen=True, repr=False)
class PointwiseSchedule(TileSchedule):
    """For a kernel in which every element is independent."""


@dataclass(frozen=True, repr=False)
class ReductionSchedule(TileSchedule):
    """For a kernel with sums, norms or quantizers."""

    cluster: int = AUTO
    """How many blocks lie side by side along the reduced axis, and combine their results in shared memory."""
    splits: int = AUTO
    """How many clusters divide the reduced axis between them. With more than one, a second kernel finishes."""
