"""fuser turns a few lines of PyTorch into scheduled numba.cuda kernels."""

from fuser import ir, schedulers
from fuser.benchmarking.report import Benchmark, benchmark
from fuser.benchmarking.sweeping import Sweep, sweep
from fuser.ir.errors import ArgumentError, CompileError, FuserError, IRError, LaunchError, ScheduleError, TraceError
from fuser.jitted import Jitted, jit
from fuser.plan import Kernel, Plan
from fuser.runtime.devices import simulate
from fuser.schedulers import MatmulSchedule, PointwiseSchedule, ReductionSchedule, Target
from fuser.tracing.ir_ops import broadcast, fused_multiply_sum

__all__ = [
    "ArgumentError",
    "Benchmark",
    "CompileError",
    "FuserError",
    "IRError",
    "Jitted",
    "Kernel",
    "LaunchError",
    "MatmulSchedule",
    "Plan",
    "PointwiseSchedule",
    "ReductionSchedule",
    "ScheduleError",
    "Sweep",
    "Target",
    "TraceError",
    "benchmark",
    "broadcast",
    "fused_multiply_sum",
    "ir",
    "jit",
    "schedulers",
    "simulate",
    "sweep",
]
