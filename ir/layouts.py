"""The strides that eager torch gives each op's result. Results that go to memory take them too."""

from collections.abc import Mapping, Sequence

from fuser.ir.arithmetic import Cast, Copy, Detach, Elementwise
from fuser.ir.errors import ArgumentError
from fuser.ir.fusion import Fusion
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
    if isinstance(node.op, Copy) and node.op.strides:
        return Strided(node.shape, node.op.strides)
    if node.op == Copy(contiguous=True) or not isinstance(node.op, Elementwise | Cast | Copy | Detach):
        return row_major
    for layout in (x for x in inputs if x.shape == node.shape):
        if all(stride or extent == 1 for extent, stride in zip(layout.shape, layout.strides, strict=True)):
            return row_major if frame_of(layout) == frame_of(row_major) else Strided.dense(node.shape, layout.order)
    return row_major


def eager_layouts(fusion: Fusion, inputs: Mapping[Node, Strided]) -> dict[Node, Strided]:
    layouts = dict(inputs)
    for node in fusion.nodes():
        if node not in layouts:
            layouts[node] = eager_layout(node, [layouts[x] for x in node.inputs])
    return layouts


def require_writable(name: str, layout: Strided) -> None:
    """Where elements share memory, the result of an update would depend on the order of the writes."""
    reach = 1
    for axis in reversed(layout.order) if layout.span else ():
        if layout.shape[axis] > 1 and layout.strides[axis] < reach:
            raise ArgumentError(
                f"`{name}` is updated in place, so its elements must not share memory, "
                f"but it has shape {list(layout.shape)} and strides {list(layout.strides)}"
            )
        reach += (layout.shape[axis] - 1) * layout.strides[axis]


def are_disjoint(first: Strided, second: Strided) -> bool:
    """Whether two layouts in one buffer are sure to share no element, as two column slices of a matrix do not."""
    if not first.span or not second.span:
        return True
    beyond = max(first.offset + first.span, second.offset + second.span) - min(first.offset, second.offset)
    # Taken modulo a pitch, the axes whose strides it divides vanish. What is left of the two must not meet.
    for pitch in {beyond, *first.strides, *second.strides} - {0}:
        own, other = (Strided(x.shape, tuple(stride % pitch for stride in x.strides)).span for x in (first, second))
        if own <= (second.offset - first.offset) % pitch <= pitch - other:
            return True
    return False
