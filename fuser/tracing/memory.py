"""What a traced tensor and its views share, so that a write through one of them shows in all."""

from collections.abc import Container, Sequence
from typing import Any, TypeAlias

from fuser.ir import Node, build
from fuser.ir.arithmetic import Cast, Detach
from fuser.ir.dtypes import HALF
from fuser.ir.errors import TraceError
from fuser.ir.node import Input, Strided, View
from fuser.ir.quantization import Dequantize
from fuser.ir.views import Permute, Slice

Views: TypeAlias = tuple[Node, ...]
"""The way from a memory's whole value to one tensor: view and detach nodes, to be applied again after a write."""


def views_from(node: Node, sources: Container[Node]) -> tuple[Node, Views]:
    """Follow views and detaches back from `node`, as far as one of `sources`. Gives where that ends, and the steps."""
    views: Views = ()
    while node not in sources and isinstance(node.op, View | Detach):
        node, views = node.inputs[0], (node, *views)
    return node, views


def is_detached(views: Views) -> bool:
    return any(isinstance(view.op, Detach) for view in views)


class Memory:
    def __init__(self, node: Node, layout: Strided, argument: Node | None = None) -> None:
        self.node, self.layout, self.argument = node, layout, argument
        self.tensors: list[Any] = []
        """The symbolic tensors that look at it."""
        self.gradient_hidden = False
        """Whether a write was kept from autograd, which would go on differentiating the value that it replaced."""

    def layout_of(self, views: Views) -> Strided | None:
        """The strides that eager torch gives a view, or None if it would have to copy."""
        layout: Strided | None = self.layout
        for view in views:
            layout = layout and (view.op.apply(layout) if isinstance(view.op, View) else layout)
        return layout

    def read(self, views: Views, user: str, differentiably: bool) -> Node:
        node = self._through(views)[-1]
        if self.gradient_hidden and differentiably:
            raise TraceError(f"{user} needs the gradient of {node}, which was updated in place out of autograd's sight")
        return node

    def write(self, views: Views, value: Node, user: str) -> None:
        """Replace what `views` show. The new whole is `value`, joined at each slice to the old values around it."""
        for view, old in reversed(list(zip(views, self._through(views), strict=False))):
            if isinstance(view.op, Permute):
                value = build.permute(value, _inverse(view.op.order))
            elif view.numel == old.numel:
                value = build.reshape(value, old.shape)
            elif isinstance(view.op, Slice) and (view.op.indices.step == 1 or len(view.op.indices) < 2):
                value = _spliced(old, view.op, value)
            else:
                kind = "a slice with a step" if isinstance(view.op, Slice) else "an expanded view"
                raise TraceError(f"{user} writes to {old} through {kind}; use torch.where or torch.stack instead")
        self.node = value

    def round(self) -> None:
        """A cast to a tensor's own dtype returns the tensor itself, which from then on is rounded."""
        if self.node.dtype in HALF and not isinstance(self.node.base.op, Input | Cast | Dequantize):
            self.node = build.cast(self.node, self.node.dtype)

    def _through(self, views: Views) -> list[Node]:
        """The whole value, and then what each view shows of it."""
        nodes = [self.node]
        for view in views:
            nodes.append(view if view.inputs[0] is nodes[-1] else Node(view.op, nodes[-1]))
        return nodes


def _spliced(old: Node, part: Slice, value: Node) -> Node:
    axis, start = part.axis, part.indices.start
    before, after = (build.slice_axis(old, axis, x) for x in (slice(start), slice(start + len(part.indices), None)))
    return build.concatenate([x for x in (before, value, after) if x.numel], axis)


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]
