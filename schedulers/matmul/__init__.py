"""The matmul scheduler: it lists the legal schedules for a problem and ranks them with a cost model."""

from fuser.schedulers.matmul.problem import analyse
from fuser.schedulers.matmul.schedule import MatmulSchedule
from fuser.schedulers.matmul.scheduler import ScheduledMatmul, refuse_epilogue, refuse_matmul

__all__ = ["MatmulSchedule", "ScheduledMatmul", "analyse", "refuse_epilogue", "refuse_matmul"]
