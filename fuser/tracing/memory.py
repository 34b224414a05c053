"""What a traced tensor and its views share, so that a write through one of them shows in all."""

from collections.abc import Container, Sequence
from typing import Any, TypeAlias

from fuser.ir import Node, build
from fuser.ir.arithmetic import Cast, Detach
from fuser.ir.dtypes import HALF
from fuser.ir.errors import TraceError
from fuser.ir.node import Input, Strided, View
from fuser.ir.views import Permute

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
        self.partly_written = False
        self.gradient_hidden = False
        """Whether a write was kept from autograd, which would go on differentiating the value that it replaced."""

    def layout_of(self, views: Views) -> Strided | None:
        """The strides that eager torch gives a view, or None if it would have to copy."""
        layout: Strided | None = self.layout
        for view in views:
            layout = layout and (view.op.apply(layout) if isinstance(view.op, View) else layout)
        return layout

    def read(self, views: Views, user: str, differentiably: bool) -> Node:
        node = self.node
        for view in views:
            node = view if view.inputs[0] is node else Node(view.op, node)
        if self.partly_written:
            raise TraceError(f"{user} uses {node} after a part of its memory was updated in place; use torch.where")
        if self.gradient_hidden and differentiably:
            raise TraceError(f"{user} needs the gradient of {node}, which was updated in place out of autograd's sight")
        return node

    def write(self, views: Views, value: Node) -> None:
        """Replace the whole value, given as it looks through views that keep every element."""
        for view in reversed(views):
            if isinstance(view.op, Permute):
                value = build.permute(value, _inverse(view.op.order))
            else:
                value = build.reshape(value, view.inputs[0].shape)
        self.node = value

    def round(self) -> None:
        """A cast to a tensor's own dtype returns the tensor itself, which from then on is rounded."""
        if self.node.dtype in HALF and not isinstance(self.node.base.op, Input | Cast):
            self.node = build.cast(self.node, self.node.dtype)


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]
