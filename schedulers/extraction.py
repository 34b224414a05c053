"""Extracts one kernel's segment from the graph, turning views into strides and nodes into per-element arithmetic."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from fuser.ir import Fusion, Node
from fuser.ir.arithmetic import Cast, Elementwise, MultiplySum
from fuser.ir.dtypes import HALF, compute_dtype
from fuser.ir.layouts import frame_of
from fuser.ir.meetings import last_axis_owner
from fuser.ir.node import Constant, Iota, Strided, View
from fuser.schedulers.placement import Placement, views_between
from fuser.schedulers.segment import ACCUMULATORS, COUNTER, Buffer, Segment, Window, unique_name

_INLINE_CONSTANTS = {0, 1, -1, 2, 0.5, float("inf"), float("-inf")}
"""Any other constant may have been computed from a size, so it is a kernel argument and costs no recompilation."""


@dataclass(frozen=True)
class Store:
    """Write `value` through `window`. Later kernels know that memory as the node `provides`, if there is one."""

    value: Node
    window: Window
    reason: str
    provides: Node | None = None


class Use(NamedTuple):
    """A node, seen through `views` by a reader whose own elements lie at `frame` in the iteration space."""

    node: Node
    views: tuple[View, ...]
    frame: Strided


class Extraction:
    """The nodes that a kernel evaluates in order to perform `stores`."""

    def __init__(
        self, placement: Placement, buffers: Mapping[Node, Buffer], stores: Sequence[Store], matmul: Node | None
    ) -> None:
        self._placement, self._buffers, self._stores, self._matmul = placement, buffers, stores, matmul
        self._products = [x for x in (matmul, matmul and placement.partners.get(matmul)) if x]
        self._provided = {store.provides for store in stores}
        self._roots = [self._use(store.value, (), frame_of(Strided.dense(store.value.shape))) for store in stores]
        self._operands_of: dict[Use, list[Use]] = {}
        pending = list(self._roots)
        while pending:
            use = pending.pop()
            if use not in self._operands_of:
                node = use.node
                inputs = () if node in self._products or self._is_loaded(node) else node.inputs
                self._operands_of[use] = [self._use(x, views_between(x, node) + use.views, use.frame) for x in inputs]
                pending += reversed(self._operands_of[use])

    def loads(self) -> list[tuple[Node, bool]]:
        """Each node that the kernel reads from memory, and whether it does so at other indices than its own."""
        operands = [(storage_of(x, self._buffers)[0], True) for x in self._operands()]
        return operands + [(use.node, bool(use.views)) for use in self._operands_of if self._is_loaded(use.node)]

    def segment(self, name: str) -> Segment:
        first = self._roots[0].frame
        splits = self._placement.splits[self._matmul] if self._matmul else {1, self._stores[0].value.numel}
        edges = sorted((splits | set(first.strides)) - {0}, reverse=True)
        builder = _BodyBuilder(name, units=edges[1:], shape=tuple(a // b for a, b in pairwise(edges)))
        if self._matmul:
            builder.add_operands(self._matmul, [self._window(*storage_of(x, self._buffers)) for x in self._operands()])
        values: dict[Use, Node] = {}
        for use in sorted(self._operands_of, key=lambda use: use.node.serial):
            values[use] = self._lower(use, [values[x] for x in self._operands_of[use]], builder)
        for store, root in zip(self._stores, self._roots, strict=True):
            builder.write(values[root], store.window, root.frame)
        return builder.finish(tuple(f"{store.window.buffer.name}: {store.reason}" for store in self._stores))

    def _operands(self) -> Sequence[Node]:
        """The operand that the products share, then the other one of each."""
        side = (last_axis_owner(self._products[0]) if len(self._products) > 1 else 1) or 0
        return [x.inputs[1 - side] for x in self._products[:1]] + [x.inputs[side] for x in self._products]

    def _lower(self, use: Use, operands: list[Node], builder: _BodyBuilder) -> Node:
        node = use.node
        if self._is_loaded(node) or isinstance(node.op, Iota):
            return builder.read(self._window(node, use.views), use.frame)
        if node in self._products:
            value = builder.body.inputs[self._products.index(node)]
        elif not node.inputs:
            value = builder.number(node)
        else:
            value = builder.apply(node.op, *operands) if isinstance(node.op, Elementwise | Cast) else operands[0]
        # Readers in this kernel must see what readers in later kernels will.
        return builder.rounded(value, node) if node in self._provided else value

    def _use(self, node: Node, views: tuple[View, ...], frame: Strided) -> Use:
        home = self._placement.homes.get(node)
        return Use(node, (), home.frame) if home and home.matmul is self._matmul else Use(node, views, frame)

    def _is_loaded(self, node: Node) -> bool:
        return node in self._buffers and node not in self._provided

    def _window(self, node: Node, views: Sequence[View]) -> Window:
        if self._is_loaded(node):
            return window_onto(self._buffers[node], self._buffers[node].layout, views)
        return window_onto(COUNTER, Strided.dense(node.shape), views)


def storage_of(node: Node, buffers: Mapping[Node, Buffer]) -> tuple[Node, tuple[View, ...]]:
    """The node in memory that `node` is a view of, and the views in between."""
    views: tuple[View, ...] = ()
    while node not in buffers:
        view = node.op
        assert isinstance(view, View)
        node, views = node.inputs[0], (view, *views)
    return node, views


def window_onto(buffer: Buffer, layout: Strided, views: Sequence[View]) -> Window:
    for view in views:
        applied = view.apply(layout)
        assert applied, "the placement stores every reshape that strides cannot express"
        layout = applied
    return Window(buffer, layout)


class _BodyBuilder:
    """Collects a segment. Axis i of its iteration space steps through the frames' positions by `units[i]`."""

    def __init__(self, name: str, units: Sequence[int], shape: tuple[int, ...]) -> None:
        self.body, self._units = Fusion(unique_name(name, ())), units
        self._segment = Segment(shape, self.body, {}, {})
        self._names = set(ACCUMULATORS)
        self._known: dict[object, Node] = {}

    def add_operands(self, matmul: Node, windows: Sequence[Window]) -> None:
        assert isinstance(matmul.op, MultiplySum)
        for name in ACCUMULATORS[: len(windows) - 1]:
            self.body.add_input(name, (), compute_dtype(matmul.inputs[0].dtype))
        kept = [[axis] for axis in range(matmul.inputs[0].ndim) if axis not in matmul.op.axes]
        summed = [[axis] for axis in matmul.op.axes if any(x.shape[axis] > 1 for x in matmul.inputs)]
        for window in windows:
            window = Window(window.buffer, frame_of(window.layout))
            outer = self._restate(window.regrouped(kept), frame_of(Strided.dense(matmul.shape))).layout
            inner = window.regrouped(summed).layout
            layout = Strided(outer.shape + inner.shape, outer.strides + inner.strides, outer.offset)
            self._segment.operands[self._name(window.buffer.name)] = Window(window.buffer, layout)

    def read(self, window: Window, frame: Strided) -> Node:
        window = self._restate(window, frame)
        if window not in self._known:
            name = self._name(window.buffer.name)
            self._segment.reads[name] = window
            self._known[window] = self.body.add_input(name, (), window.buffer.dtype)
        return self._known[window]

    def number(self, node: Node) -> Node:
        if isinstance(node.op, Constant) and node.op.value in _INLINE_CONSTANTS:
            return node
        if node not in self._known:
            name = self._name(node.op.label)
            self._segment.numbers[name] = node
            self._known[node] = self.body.add_input(name, (), compute_dtype(node.dtype))
        return self._known[node]

    def apply(self, op: Elementwise | Cast, *operands: Node) -> Node:
        return self._known.setdefault((op, *operands), Node(op, *operands))

    def rounded(self, value: Node, like: Node) -> Node:
        exact = value.dtype == like.dtype and (like.dtype not in HALF or not isinstance(value.op, Elementwise))
        return value if exact else self.apply(Cast(like.dtype), value)

    def write(self, value: Node, window: Window, frame: Strided) -> None:
        self._segment.writes[self._name(window.buffer.name)] = self._restate(window, frame)
        self.body.add_output(value)

    def finish(self, reasons: tuple[str, ...]) -> Segment:
        return replace(self._segment, reasons=reasons)

    def _name(self, text: str) -> str:
        name = unique_name(text, self._names)
        self._names.add(name)
        return name

    def _restate(self, window: Window, frame: Strided) -> Window:
        """Turn a window over a frame's axes into one over the iteration space, whose axes subdivide them."""
        shape, strides = [], []
        for unit, extent in zip(self._units, self._segment.shape, strict=True):
            step, axis = max((step, axis) for axis, step in enumerate(frame.strides) if 0 < step <= unit)
            shape.append(extent if window.layout.shape[axis] > 1 else 1)
            strides.append(window.strides[axis] * (unit // step))
        return Window(window.buffer, Strided(tuple(shape), tuple(strides), window.layout.offset))
