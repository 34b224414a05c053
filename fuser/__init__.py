"""fuser turns a few lines of PyTorch into scheduled numba.cuda kernels."""

from fuser import ir, nn, ops, schedulers
from fuser.benchmarking.report import Benchmark, benchmark
from fuser.benchmarking.sweeping import Sweep, sweep
from fuser.ir.errors import (
    ArgumentError,
    CheckpointError,
    CompileError,
    FuserError,
    IRError,
    LaunchError,
    ScheduleError,
    TraceError,
)
from fuser.ir.formats import FP8, MXFP4, NVFP4, Int8, UInt4
from fuser.ir.sparsity import Sparse24
from fuser.jitted import Jitted, jit
from fuser.plan import Kernel, Plan
from fuser.quantized import QuantizedTensor, quantize
from fuser.runtime.devices import simulate
from fuser.schedulers import GemvSchedule, MatmulSchedule, PointwiseSchedule, ReductionSchedule, Target
from fuser.sparse import SparseTensor, sparsify
from fuser.tracing.ir_ops import broadcast, fused_multiply_sum

__all__ = [
    "FP8",
    "MXFP4",
    "NVFP4",
    "ArgumentError",
    "Benchmark",
    "CheckpointError",
    "CompileError",
    "FuserError",
    "GemvSchedule",
    "IRError",
    "Int8",
    "Jitted",
    "Kernel",
    "LaunchError",
    "MatmulSchedule",
    "Plan",
    "PointwiseSchedule",
    "QuantizedTensor",
    "ReductionSchedule",
    "ScheduleError",
    "Sparse24",
    "SparseTensor",
    "Sweep",
    "Target",
    "TraceError",
    "UInt4",
    "benchmark",
    "broadcast",
    "fused_multiply_sum",
    "ir",
    "jit",
    "nn",
    "ops",
    "quantize",
    "schedulers",
    "simulate",
    "sparsify",
    "sweep",
]
