"""The pointwise and reduction schedulers. Both cover rows and columns with tiles that threads hold in registers."""

from fuser.schedulers.tiles.schedule import PointwiseSchedule, ReductionSchedule, TileSchedule
from fuser.schedulers.tiles.scheduler import ScheduledTiles, TileDesign, refuse_tiles, schedule_kind

__all__ = [
    "PointwiseSchedule",
    "ReductionSchedule",
    "ScheduledTiles",
    "TileDesign",
    "TileSchedule",
    "refuse_tiles",
    "schedule_kind",
]
