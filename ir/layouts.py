"""The strides that eager torch gives each op's result. Results that go to memory take them too."""

from collections.abc import Sequence

from fuser.ir.arithmetic import Copy, MultiplySum
from fuser.ir.node import Node, Strided, View
from fuser.ir.views import Expand


def frame_of(layout: Strided) -> Strided:
    """The layout with a zero stride on axes of size 1, so that equal walks compare equal."""
    return Expand(layout.shape).apply(layout)


def eager_layout(node: Node, inputs: Sequence[Strided]) -> Strided:
    """An elementwise result lies as its first operand of full size does."""
    row_major = Strided.dense(node.shape)
    if isinstance(node.op, View):
        return node.op.apply(inputs[0]) or row_major
    if node.op == Copy(contiguous=True) or isinstance(node.op, MultiplySum):
        return row_major
    for layout in (x for x in inputs if x.shape == node.shape):
        if all(stride or extent == 1 for extent, stride in zip(layout.shape, layout.strides, strict=True)):
            return row_major if frame_of(layout) == frame_of(row_major) else Strided.dense(node.shape, layout.order)
    return row_major
