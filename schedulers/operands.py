"""A matmul's operands as windows, and which quantized ones it reads as they are stored."""

import math
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch

from fuser.ir import Node
from fuser.ir.arithmetic import MultiplySum, common_shape
from fuser.ir.dtypes import HALF
from fuser.ir.errors import ScheduleError
from fuser.ir.formats import FP8, Int8, QuantizedFormat, Scaled
from fuser.ir.node import Input, Op, Strided, View
from fuser.ir.quantization import Dequantize
from fuser.ir.sparsity import Sparse24, values_format
from fuser.ir.views import Expand
from fuser.schedulers.frames import edges_of, own_frame
from fuser.schedulers.placement import views_between
from fuser.schedulers.segment import Buffer, Window
from fuser.schedulers.target import Target
from fuser.schedulers.windows import storage_of, window_in_space


def reads_parts(matmul: Node, target: Target, decoded: MutableMapping[Op, str]) -> tuple[bool, bool]:
    """Whether each operand stays encoded. Those in `decoded` do not, and any others that do not are added to it.

    Two 8-bit operands go to the tensor cores as they are. Otherwise the kernel reads the parts of the weight: the
    sparse operand, or else the larger one.
    """
    if not all(x.numel for x in matmul.inputs):
        return False, False
    found = {side: x.base.op for side, x in enumerate(matmul.inputs) if isinstance(x.base.op, Dequantize)}
    ops = {side: op for side, op in reversed(found.items()) if op not in decoded}
    if not ops:
        return False, False
    weight = max(ops, key=lambda side: (isinstance(ops[side].format, Sparse24), matmul.inputs[side].numel))
    format, dtype = ops[weight].format, matmul.inputs[0].dtype
    if isinstance(format, Sparse24) and not target.is_hopper:
        raise ScheduleError(f"a matmul with an operand in {format} needs sm_90a, but {target.name} is {target.arch}")
    if len(ops) == 2 and _multiply_directly(values_format(format), ops[1 - weight].format, target):
        return True, True
    if isinstance(format, Sparse24) and not format.values:
        fault = None if format.code_dtype == dtype != torch.float32 else "sparse kernels take 8-bit and 16-bit values"
    else:
        fault = None if dtype in HALF else "kernels only decode to float16 and bfloat16"
    if fault:
        decoded.update(dict.fromkeys(ops.values(), fault))
        return False, False
    return weight == 0, weight == 1


def _multiply_directly(a: QuantizedFormat | None, b: QuantizedFormat, target: Target) -> bool:
    if isinstance(a, Int8) and isinstance(b, Int8):
        return max(*a.block, *b.block) <= 1
    return isinstance(a, FP8) and isinstance(b, FP8) and a.dtype == b.dtype and target.is_hopper


@dataclass(frozen=True)
class Operand:
    """Its windows have the iteration space's axes, with size 1 on those that it lacks, and then the summed axes."""

    codes: Window
    format: QuantizedFormat | None
    inner: Sequence[Window]
    """The scales and zero points that the mainloop needs."""
    outer: Sequence[Window]
    """The scales that can wait for the epilogue. These have only the iteration space's axes."""
    metadata: Window | None = None
    """Of a sparse operand: the first byte of each tile."""


def operand_of(node: Node, matmul: Node, buffers: Mapping[Node, Buffer], edges: Sequence[int]) -> Operand:
    """`edges` bound the iteration space's axes, among the positions of the matmul's result."""
    assert isinstance(matmul.op, MultiplySum)
    shape, summed = common_shape(matmul.op.name, matmul.inputs), matmul.op.axes
    depths = own_frame(tuple(shape[axis] for axis in summed))
    depth, kept, inner = math.prod(depths.shape), iter(own_frame(matmul.shape).strides), iter(depths.strides)
    frame = Strided(shape, tuple(next(inner) if axis in summed else next(kept) * depth for axis in range(len(shape))))
    all_edges, rank = sorted({*(edge * depth for edge in edges), *edges_of(depths), 1}, reverse=True), len(edges) - 1

    def window(part: Node, views: Sequence[View]) -> Window:
        stored, below = storage_of(part, buffers)
        whole = Window(buffers[stored], buffers[stored].layout)
        return window_in_space(whole, (*below, *views, Expand(node.shape)), frame, all_edges)

    if not isinstance(op := node.base.op, Dequantize):
        return Operand(window(node, ()), None, (), ())
    above = storage_of(node, dict.fromkeys([node.base]))[1]  # type: ignore[arg-type]
    paths = op.parts(list(zip(node.base.inputs, _paths(op, node.base.inputs), strict=True))).present()
    parts = {name: window(part, (*views, *above)) for name, (part, views) in paths.items()}
    codes, metadata = parts.pop("codes"), parts.pop("metadata", None)
    space = tuple(outer // inner for outer, inner in pairwise(edges))
    waits = {
        name: (name == "tensor_scale" or isinstance(values_format(op.format), Scaled)) and not any(x.strides[rank:])
        for name, x in parts.items()
    }
    outer = [x.regrouped([[axis] for axis in range(rank)]) for name, x in parts.items() if waits[name]]
    outer = [
        replace(x, layout=replace(x.layout, shape=space), blocks=x.blocks if set(x.blocks) - {1} else ()) for x in outer
    ]
    return Operand(codes, op.format, [x for name, x in parts.items() if not waits[name]], outer, metadata)


def _paths(op: Dequantize, parts: Sequence[Node]) -> list[tuple[View, ...]]:
    """For each part, the views through which the format's own decoding reads it."""
    stand_ins = [Node(Input("part", x.shape, x.dtype)) for x in parts]

    def walk(node: Node, views: tuple[View, ...]) -> Iterator[tuple[Node, tuple[View, ...]]]:
        yield node, views
        for x in node.inputs:
            yield from walk(x, views_between(x, node) + views)

    found = dict(walk(op.expanded(*stand_ins), ()))
    if isinstance(op.format, Sparse24):
        for view in op.format.as_blocks(op.parts(stand_ins), op.shape):
            found.update(walk(view, ()))
    return [found[x] for x in stand_ins]
