"""The tensor IR: a graph of broadcasts, fused multiply-sums, elementwise functions, reductions and views."""

from fuser.ir.arithmetic import FUNCTIONS
from fuser.ir.build import (
    broadcast,
    cast,
    concatenate,
    constant,
    copy,
    detach,
    elementwise,
    expand,
    fused_multiply_sum,
    iota,
    permute,
    reduce,
    reshape,
    slice_axis,
)
from fuser.ir.evaluate import evaluate
from fuser.ir.fusion import Fusion
from fuser.ir.node import Node
from fuser.ir.passes import run_passes
from fuser.ir.quantization import dequantize, quantize

__all__ = [
    "FUNCTIONS",
    "Fusion",
    "Node",
    "broadcast",
    "cast",
    "concatenate",
    "constant",
    "copy",
    "dequantize",
    "detach",
    "elementwise",
    "evaluate",
    "expand",
    "fused_multiply_sum",
    "iota",
    "permute",
    "quantize",
    "reduce",
    "reshape",
    "run_passes",
    "slice_axis",
]
