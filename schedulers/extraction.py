"""Extracts one kernel's segment from the graph, turning views into strides and nodes into per-element arithmetic."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import pairwise
from typing import NamedTuple

import torch

from fuser.ir import Fusion, Node
from fuser.ir.arithmetic import Cast, Elementwise, MultiplySum
from fuser.ir.assembly import Assembly
from fuser.ir.blocks import WHOLE, Reduce
from fuser.ir.dtypes import HALF, compute_dtype, sum_dtype
from fuser.ir.layouts import frame_of
from fuser.ir.meetings import last_axis_owner
from fuser.ir.node import Constant, Iota, Strided, View
from fuser.ir.quantization import Dequantize
from fuser.schedulers.choice import Refusal
from fuser.schedulers.folds import Fold
from fuser.schedulers.frames import edges_of, nest, own_frame
from fuser.schedulers.operands import operand_of
from fuser.schedulers.placement import Placement, stored_parts, views_between
from fuser.schedulers.segment import ACCUMULATORS, COUNTER, Buffer, Coding, Segment, Window, unique_name
from fuser.schedulers.windows import Unaddressable, is_strided, storage_of, window_in_space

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

    @property
    def is_in_place(self) -> bool:
        """Whether each position of the space reads the node's element of the same row-major position."""
        layout: Strided | None = Strided.dense(self.node.shape)
        for view in self.views:
            layout = view.apply(layout) if layout and is_strided(view) else None
        return layout is not None and frame_of(layout) == self.frame


class Extraction:
    """The nodes that a kernel evaluates in order to perform `stores`."""

    def __init__(
        self, placement: Placement, buffers: Mapping[Node, Buffer], stores: Sequence[Store], anchor: Node | None
    ) -> None:
        self._placement, self._buffers, self.stores, self.anchor = placement, buffers, stores, anchor
        self.matmul = anchor if anchor and isinstance(anchor.op, MultiplySum) else None
        self._products = [x for x in (self.matmul, self.matmul and placement.partners.get(self.matmul)) if x]
        self._provided = {x.provides for x in stores if x.provides and not isinstance(x.provides.op, Assembly)}
        self._roots = [self._use(store.value, (), own_frame(store.value.shape)) for store in stores]
        self._operands_of: dict[Use, list[Use]] = {}
        pending = list(self._roots)
        while pending:
            use = pending.pop()
            if use not in self._operands_of:
                self._operands_of[use] = self._operand_uses(use)
                pending += reversed(self._operands_of[use])
        self.reductions: list[Node] = []
        """The node behind each of the segment's folds, once it has been built."""

    @property
    def is_scalar(self) -> bool:
        return not self.anchor and self.size == 1

    @property
    def takes_more(self) -> bool:
        """Whether it is a generated kernel, and not a matmul that is left to torch."""
        return not self.matmul or self.matmul in self._placement.homes

    @property
    def size(self) -> int:
        return max(self._placement.edges[self.anchor]) if self.anchor else max(x.value.numel for x in self.stores)

    def loads(self) -> list[tuple[Node, bool]]:
        """Each node that the kernel reads from memory, and whether it does so at other indices than its own."""
        operands = [(storage_of(part, self._buffers)[0], True) for x in self._operands() for part in stored_parts(x)]
        return operands + [(use.node, not use.is_in_place) for use in self._operands_of if self._is_loaded(use.node)]

    def quantized_operands(self) -> list[Node]:
        return [x.base for x in self._operands() if isinstance(x.base.op, Dequantize)]

    def unstrided(self) -> list[Node]:
        """What to store, so that the kernel itself needs nothing but strides to address its windows."""
        views = [x.node for x in self._operands_of if isinstance(x.node.op, View) and not is_strided(x.node.op)]
        tiled = [store.value for store in self.stores if store.window.pitch]
        return [x for x in views if x not in self._placement.homes] + tiled

    def segment(self, name: str) -> Segment | Refusal:
        own = self._placement.edges[self.anchor] if self.anchor else {1, self.size}
        edges = sorted(own.union(*(edges_of(root.frame) for root in self._roots)), reverse=True)
        if not nest(edges):
            return Refusal("its results' shapes have no axes in common")
        builder, self.reductions = _BodyBuilder(name, edges), []
        try:
            if self.matmul:
                builder.add_operands(self.matmul, self._operands(), self._buffers)
        except Unaddressable as error:
            return Refusal(str(error), is_decoding=True)
        values: dict[Use, Node] = {}
        try:
            for use in sorted(self._operands_of, key=lambda use: use.node.serial):
                values[use] = self._lower(use, [values[x] for x in self._operands_of[use]], builder)
            for store, root in zip(self.stores, self._roots, strict=True):
                builder.write(values[root], store.window, root)
        except Unaddressable as error:
            return Refusal(str(error))
        return builder.finish(tuple(dict.fromkeys(f"{x.window.buffer.name}: {x.reason}" for x in self.stores)))

    def _operands(self) -> Sequence[Node]:
        """The operand that the products share, then the other one of each."""
        side = (last_axis_owner(self._products[0]) if len(self._products) > 1 else 1) or 0
        return [x.inputs[1 - side] for x in self._products[:1]] + [x.inputs[side] for x in self._products]

    def _operand_uses(self, use: Use) -> list[Use]:
        node = use.node
        if node in self._products or self._is_loaded(node):
            return []
        if isinstance(node.op, Reduce):
            return [self._use(node.inputs[0], (), self._placement.operand_frames[node])]
        return [self._use(x, views_between(x, node) + use.views, use.frame) for x in node.inputs]

    def _lower(self, use: Use, operands: list[Node], builder: _BodyBuilder) -> Node:
        node = use.node
        if self._is_loaded(node):
            return builder.read(Window(self._buffers[node], self._buffers[node].layout), use)
        if isinstance(node.op, Iota):
            return builder.read(Window(COUNTER, Strided.dense(node.shape)), use)
        if node in self._products:
            value = builder.products[self._products.index(node)]
        elif not node.inputs:
            value = builder.number(node)
        elif isinstance(node.op, Reduce):
            value = builder.fold(node.op.function, operands[0], use)
            self.reductions += [node] * (value is not operands[0])
        else:
            value = builder.apply(node.op, *operands) if isinstance(node.op, Elementwise | Cast) else operands[0]
        # Readers in this kernel must see what readers in later kernels will.
        return builder.rounded(value, node) if node in self._provided else value

    def _use(self, node: Node, views: tuple[View, ...], frame: Strided) -> Use:
        home = self._placement.homes.get(node)
        if home and home.anchor is self.anchor:
            return Use(node, (home.spread,) if home.spread else (), home.frame)
        return Use(node, views, frame)

    def _is_loaded(self, node: Node) -> bool:
        return node in self._buffers and node not in self._provided


class _BodyBuilder:
    """Collects a segment, whose axes lie between `edges` in the frames' positions."""

    def __init__(self, name: str, edges: Sequence[int]) -> None:
        self.body, self._edges = Fusion(unique_name(name, ())), edges
        self._segment = Segment(tuple(a // b for a, b in pairwise(edges)), self.body, {}, {})
        self._names = set(ACCUMULATORS)
        self._known: dict[object, Node] = {}
        self.products: list[Node] = []

    def add_operands(self, matmul: Node, operands: Sequence[Node], buffers: Mapping[Node, Buffer]) -> None:
        """Each product is a sum, times whatever scales its operands have that are the same all along K."""
        found = [operand_of(x, matmul, buffers, self._edges) for x in operands]
        widest = max((x.codes.buffer.dtype for x in found), key=lambda dtype: dtype.itemsize)
        sums = [self.body.add_input(name, (), sum_dtype(widest)) for name in ACCUMULATORS[: len(operands) - 1]]
        for operand in found:
            self._segment.operands[name := self._name(operand.codes.buffer.name)] = operand.codes
            factors = {self._name(window.buffer.name): window for window in operand.inner}
            self._segment.factors.update(factors)
            metadata = None
            if operand.metadata:
                self._segment.factors[metadata := self._name(operand.metadata.buffer.name)] = operand.metadata
            if operand.format:
                self._segment.codings[name] = Coding(operand.format, tuple(factors), metadata)
        scale = partial(self.apply, Elementwise("mul", torch.float32))
        self.products = [
            reduce(scale, map(self._input, (*found[0].outer, *own.outer)), x)
            for x, own in zip(sums, found[1:], strict=True)
        ]

    def read(self, whole: Window, use: Use) -> Node:
        return self._input(window_in_space(whole, use.views, use.frame, self._edges))

    def _input(self, window: Window) -> Node:
        if window not in self._known:
            name = self._name(window.buffer.name)
            self._segment.reads[name] = window
            self._known[window] = self.body.add_input(name, (), window.buffer.dtype)
        return self._known[window]

    def number(self, node: Node) -> Node:
        if isinstance(node.op, Constant) and (node.op.is_literal or node.op.value in _INLINE_CONSTANTS):
            return node
        if node not in self._known:
            name = self._name(node.op.label)
            self._segment.numbers[name] = node
            self._known[node] = self.body.add_input(name, (), compute_dtype(node.dtype))
        return self._known[node]

    def apply(self, op: Elementwise | Cast, *operands: Node) -> Node:
        return self._known.setdefault((op, *operands), Node(op, *operands))

    def fold(self, function: str, operand: Node, use: Use) -> Node:
        """A reduction's blocks are the indices that would share an element if its result were in memory."""
        result = window_in_space(Window(COUNTER, Strided.dense(use.node.shape)), use.views, use.frame, self._edges)
        block = tuple(result.block(axis) if stride else WHOLE for axis, stride in enumerate(result.strides))
        return Node(Fold(function, block), operand) if set(block) - {1} else operand

    def rounded(self, value: Node, like: Node) -> Node:
        exact = value.dtype == like.dtype and (like.dtype not in HALF or not isinstance(value.op, Elementwise))
        return value if exact else self.apply(Cast(like.dtype), value)

    def write(self, value: Node, whole: Window, use: Use) -> None:
        self._segment.writes[self._name(whole.buffer.name)] = window_in_space(whole, use.views, use.frame, self._edges)
        self.body.add_output(value)

    def finish(self, reasons: tuple[str, ...]) -> Segment:
        return replace(self._segment, reasons=reasons)

    def _name(self, text: str) -> str:
        name = unique_name(text, self._names)
        self._names.add(name)
        return name
