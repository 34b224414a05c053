"""Frames: where a node's elements lie in a kernel's iteration space, as strides over its row-major positions."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise

from fuser.ir.layouts import frame_of
from fuser.ir.node import Shape, Strided
from fuser.ir.views import Expand, Reshape


def own_frame(shape: Shape) -> Strided:
    return frame_of(Strided.dense(shape))


def edges_of(frame: Strided) -> set[int]:
    """The positions at which an axis of the frame starts or ends."""
    return {step * n for extent, step in zip(frame.shape, frame.strides, strict=True) if step for n in (1, extent)}


def nest(edges: Iterable[int]) -> bool:
    """Whether one iteration space can have an axis between each two of these."""
    return not any(outer % inner for inner, outer in pairwise(sorted(edges)))


def joint_frame(shape: Shape, operands: Sequence[Strided], size: int) -> Strided | None:
    """The frame in which an elementwise op finds each operand's element in its own place, in a space of `size`.

    Axes that no operand has must fill the rest of the space, as a softmax's row does when it meets its maximum.
    """
    steps = [set(axis) - {0} for axis in zip(*(Expand(shape).apply(x).strides for x in operands), strict=True)]
    if any(len(axis) > 1 for axis in steps):
        return None
    strides = [max(axis, default=0) for axis in steps]
    rest, reach = Strided((), ()), 1
    for step, extent in [*sorted((step, n) for step, n in zip(strides, shape, strict=True) if step), (size, 1)]:
        if step % reach:
            return None
        rest, reach = Strided((step // reach, *rest.shape), (reach, *rest.strides)), step * extent
    missing = [axis for axis, extent in enumerate(shape) if extent > 1 and not strides[axis]]
    if missing:
        wanted = tuple(shape[axis] for axis in missing)
        filled = Reshape(wanted).apply(rest) if math.prod(wanted) == math.prod(rest.shape) else None
        if filled is None:
            return None
        for axis, step in zip(missing, filled.strides, strict=True):
            strides[axis] = step
    return Strided(shape, tuple(strides))


def restated(layout: Strided, frame: Strided, edges: Sequence[int]) -> Strided:
    """Turn a layout over a frame's axes into one over the iteration space, whose axes lie between `edges`."""
    shape, strides = [], []
    for outer, unit in pairwise(edges):
        axis = next((i for i, step in enumerate(frame.strides) if step <= unit < step * frame.shape[i]), None)
        varies = axis is not None and layout.shape[axis] > 1
        shape.append(outer // unit if varies or axis is None else 1)
        strides.append(layout.strides[axis] * (unit // frame.strides[axis]) if axis is not None else 0)
    return Strided(tuple(shape), tuple(strides), layout.offset)
