"""Targets, the segmenter and the schedulers. Nothing here needs a GPU or a compiler."""

from fuser.schedulers.choice import Candidate, Schedule
from fuser.schedulers.matmul import MatmulSchedule
from fuser.schedulers.pointwise import PointwiseSchedule
from fuser.schedulers.target import TARGETS, Target

__all__ = ["TARGETS", "Candidate", "MatmulSchedule", "PointwiseSchedule", "Schedule", "Target"]
