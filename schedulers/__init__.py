"""Targets, the segmenter and the schedulers. Nothing here needs a GPU or a compiler."""

from fuser.schedulers.choice import Candidate, Schedule
from fuser.schedulers.gemv import GemvSchedule
from fuser.schedulers.matmul import MatmulSchedule
from fuser.schedulers.target import TARGETS, Target
from fuser.schedulers.tiles import PointwiseSchedule, ReductionSchedule

__all__ = [
    "TARGETS",
    "Candidate",
    "GemvSchedule",
    "MatmulSchedule",
    "PointwiseSchedule",
    "ReductionSchedule",
    "Schedule",
    "Target",
]
