"""The tensor IR: a graph of broadcasts, fused multiply-sums, elementwise functions, casts and views."""

from fuser.ir.arithmetic import FUNCTIONS
from fuser.ir.build import (
    broadcast,
    cast,
    constant,
    copy,
    detach,
    elementwise,
    expand,
    fused_multiply_sum,
    iota,
    permute,
    reshape,
    slice_axis,
)
from fuser.ir.evaluate import evaluate
from fuser.ir.fusion import Fusion
from fuser.ir.node import Node
from fuser.ir.passes import run_passes

__all__ = [
    "FUNCTIONS",
    "Fusion",
    "Node",
    "broadcast",
    "cast",
    "constant",
    "copy",
    "detach",
    "elementwise",
    "evaluate",
    "expand",
    "fused_multiply_sum",
    "iota",
    "permute",
    "reshape",
    "run_passes",
    "slice_axis",
]
