"""Decides which nodes join the kernel of a matmul or a reduction, and which go to memory.

Every other node is recomputed where it is read.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from fuser.ir import Fusion, Node
from fuser.ir.arithmetic import MultiplySum
from fuser.ir.assembly import Assembly, Concatenate
from fuser.ir.blocks import WHOLE, Reduce, Spread, block_counts
from fuser.ir.layouts import eager_layout, frame_of
from fuser.ir.meetings import is_elementwise, last_axis_owner, meetings
from fuser.ir.node import Input, Strided, View
from fuser.ir.quantization import Dequantize
from fuser.ir.views import Expand, Reshape
from fuser.schedulers.frames import edges_of, joint_frame, nest, own_frame
from fuser.schedulers.windows import is_strided

MAX_RECOMPUTATIONS = 4
"""A value read through more distinct views than this is stored, since views of views multiply its copies."""
MAX_RECOMPUTING_KERNELS = 8
"""A value that more kernels need is stored too, or each kernel of a chain would repeat all that came before it."""
MAX_REDUCTIONS = 8
"""In one kernel. A norm and two quantizers fit."""

_REORDERS = "a reshape that strides cannot express"

Cuts: TypeAlias = Mapping[tuple[Node, Node | None], str]
"""What schedulers have refused, and why. A reduction may not join the anchor that it is paired with. If it is that
anchor, its result may not be spread over its operand again. A node paired with None goes to memory."""


@dataclass(frozen=True)
class Home:
    """A place in the kernel of `anchor`, whose iteration space is a matmul's result or a reduction's operand."""

    anchor: Node
    frame: Strided
    spread: Spread | None = None
    """For a node with one element for each block: the view of it that `frame` locates."""


def views_between(operand: Node, reader: Node) -> tuple[View, ...]:
    """How a node indexes one of its operands."""
    if isinstance(reader.op, View):
        return (reader.op,)
    return (Expand(reader.shape),) if is_elementwise(reader) and operand.shape != reader.shape else ()


def stored_parts(operand: Node) -> tuple[Node, ...]:
    """What a matmul reads from memory for an operand."""
    return operand.base.inputs if isinstance(operand.base.op, Dequantize) else (operand,)


class Placement:
    """`updates` are the values that are written to arguments, and `given` the layouts of inputs and outputs."""

    def __init__(
        self,
        fusion: Fusion,
        updates: Sequence[Node],
        given: Mapping[Node, Strided],
        takes_epilogue: Callable[[Node], bool],
        cuts: Cuts,
    ) -> None:
        needed = Fusion(fusion.name)
        needed.inputs, needed.outputs = fusion.inputs, [*fusion.outputs, *updates]
        self.nodes, self._graph, self._cuts = needed.nodes(), needed.graph(), cuts
        self.homes: dict[Node, Home] = {}
        self.stored: dict[Node, str] = {node: reason for (node, anchor), reason in cuts.items() if anchor is None}
        """Each computed node that goes to memory, and why."""
        self.layouts: dict[Node, Strided] = dict(given)
        """The layout that eager torch would give each node. A stored node takes it."""
        self.edges: dict[Node, set[int]] = {}
        """For each anchor, the positions in its space at which some frame starts a new axis."""
        self.operand_frames: dict[Node, Strided] = {}
        """For each reduction, the frame of what it reduces."""
        self.partners: dict[Node, Node] = {}
        """For a matmul, a later one that shares an operand with it and runs in its kernel."""
        self.reductions: dict[Node, list[Node]] = defaultdict(list)
        """For each anchor, those in its kernel."""
        self._last: dict[Node, int] = {}
        """The position of the last anchor that each node depends on."""
        self._apart: dict[Node, str] = {}
        """For an anchor, why it did not join the kernel that computes its operand."""

        for output in fusion.outputs:
            self._store(output, "a result")
        self._grow_kernels(takes_epilogue)
        self._store_what_leaves(set(updates))
        self._limit_recomputation(updates)
        self._lay_out()

    def in_memory(self, node: Node) -> bool:
        return node in self.stored or isinstance(node.op, Input)

    def writer_of(self, value: Node, provides: Node | None) -> Node | None:
        """The anchor whose kernel writes a value, as itself or as a piece of something else."""
        if value in self.homes and (provides is value or (value, None) not in self._cuts):
            return self.homes[value].anchor
        return value if isinstance(value.op, MultiplySum) and provides is value else None

    def _store(self, node: Node, reason: str) -> None:
        while isinstance(node.op, View) and node not in self.stored:
            node = node.inputs[0]
        if not isinstance(node.op, Input):
            self.stored.setdefault(node, reason)

    def _grow_kernels(self, takes_epilogue: Callable[[Node], bool]) -> None:
        """A node can only join the last anchor that it depends on, which keeps every kernel convex."""
        last = self._last
        meets = {later: first for first, later in meetings(self.nodes, lambda x: isinstance(x.op, MultiplySum))}
        for position, node in enumerate(self.nodes):
            last[node] = max((last[x] for x in node.inputs), default=-1)
            for x in node.inputs:
                if isinstance(x.op, Assembly) and not isinstance(x.op, Concatenate) & isinstance(node.op, Concatenate):
                    self._store(x, f"the pieces of a {x.op.label}, which {node.op.label} reads as a whole")
            if isinstance(node.op, MultiplySum):
                self._place_matmul(node, position, meets.get(node), takes_epilogue)
            elif isinstance(node.op, Reduce):
                self._place_reduction(node, position)
            elif node.inputs and not isinstance(node.op, Assembly | Dequantize):
                self._join(node, [x for x in node.inputs if last[x] == last[node]])

    def _place_matmul(
        self, node: Node, position: int, first: Node | None, takes_epilogue: Callable[[Node], bool]
    ) -> None:
        for part in (part for operand in node.inputs for part in stored_parts(operand)):
            self._store(part, "an operand of a matmul")
        if first and self._last[node] < self._last[first] and self._can_pair(first, node):
            self.partners[first], self.homes[node], self._last[node] = node, self.homes[first], self._last[first]
            return
        self._last[node], self.edges[node] = position, {1, node.numel}
        if not (node.numel and takes_epilogue(node) and self._settle(node, Home(node, own_frame(node.shape)))):
            self._store(node, "the result of a matmul that takes no epilogue")

    def _can_pair(self, first: Node, second: Node) -> bool:
        """Whether two matmuls differ only in the operand that supplies their last axis."""
        if first not in self.homes or self.homes[first].anchor is not first or first in self.partners:
            return False
        side = last_axis_owner(first)
        alike = first.op == second.op and [x.type for x in first.inputs] == [x.type for x in second.inputs]
        formats = [
            [(getattr(x.base.op, "format", None), [y.dtype for y in stored_parts(x)]) for x in own.inputs]
            for own in (first, second)
        ]
        return (
            side is not None
            and alike
            and formats[0] == formats[1]
            and first.inputs[1 - side] is second.inputs[1 - side]
        )

    def _place_reduction(self, node: Node, position: int) -> None:
        """Join the kernel that computes the operand, or else one that reads what it does, or else start a kernel."""
        assert isinstance(node.op, Reduce)
        (x,) = node.inputs
        host = self.homes.get(x) or self._sibling(x)
        if host and (reason := self._bar_to_joining(node, host)):
            self._apart[node], host = reason, None
        if host is None:
            host, self._last[node], self.edges[node] = Home(node, own_frame(x.shape)), position, {1, x.numel}
        self._last[node] = self._last[host.anchor]
        self.operand_frames[node] = host.frame
        self.edges[host.anchor] |= edges_of(host.frame)
        self.reductions[host.anchor].append(node)
        if WHOLE in node.op.block or max(node.op.block, default=1) == 1:
            self.homes[node] = replace(host, frame=frame_of(replace(host.frame, shape=node.shape)))
        else:
            self.homes[node] = replace(host, spread=Spread(node.op.block, x.shape))

    def _sibling(self, x: Node) -> Home | None:
        """The latest reduction's space, if `x` is made from a tensor that it reads, and from nothing later."""
        anchor = next((anchor for anchor in reversed(self.reductions) if isinstance(anchor.op, Reduce)), None)
        if anchor is None or anchor.inputs[0].shape != x.shape or self._last[x] >= self._last[anchor]:
            return None
        return Home(anchor, own_frame(x.shape)) if _origins(x) & _origins(anchor.inputs[0]) else None

    def _bar_to_joining(self, node: Node, host: Home) -> str | None:
        if host.spread or node.inputs[0].numel != max(self.edges[host.anchor]):
            return f"{node.op.label} needs the results of many blocks"
        if len(self.reductions[host.anchor]) >= MAX_REDUCTIONS:
            return f"a kernel has at most {MAX_REDUCTIONS} reductions"
        return self._cuts.get((node, host.anchor))

    def _join(self, node: Node, operands: list[Node]) -> None:
        """Put a node in the kernel that holds all of `operands`, if each is there at the node's own index."""
        if not all(x in self.homes for x in operands) or (node in self.stored and isinstance(node.op, View)):
            return
        homes = [self.homes[x] for x in operands]
        home, is_sealed = homes[0], (homes[0].anchor, homes[0].anchor) in self._cuts
        if any(other.spread for other in homes):
            if isinstance(node.op, Spread) and home.spread and not is_sealed:
                rest = tuple(whole // part for whole, part in zip(home.spread.block, node.op.block, strict=True))
                if all(rest) and block_counts(home.spread.shape, rest) == node.shape:
                    self.homes[node] = replace(home, spread=Spread(rest, home.spread.shape) if max(rest) > 1 else None)
            elif is_elementwise(node) and set(homes) == {home} and node.shape == operands[0].shape:
                self.homes[node] = home
        elif isinstance(node.op, View) and not isinstance(node.op, Expand):
            if node.numel == operands[0].numel and is_strided(node.op):
                frame = node.op.apply(home.frame)
                if frame is None or not self._settle(node, replace(home, frame=frame_of(frame))):
                    self.stored[node] = _REORDERS  # The kernel still writes it, but what follows must read it back.
        elif node.numel and not (is_sealed and node.numel > max(x.numel for x in operands)):
            frame = joint_frame(node.shape, [other.frame for other in homes], max(self.edges[home.anchor]))
            if frame:
                self._settle(node, replace(home, frame=frame))

    def _settle(self, node: Node, home: Home) -> bool:
        """Give a node its home, unless its axes and those already there have no common refinement."""
        if not nest(edges := self.edges[home.anchor] | edges_of(home.frame)):
            return False
        self.edges[home.anchor], self.homes[node] = edges, home
        return True

    def _store_what_leaves(self, updates: set[Node]) -> None:
        """Store the values that other kernels read. If the operands of one take fewer bytes, they go in its place."""
        for node in reversed(self.nodes):
            if node not in self.homes or not (outsiders := self._outside_readers(node)):
                continue
            is_pinned = node in self.stored or node in updates or isinstance(node.op, MultiplySum | Reduce)
            if not is_pinned and len(outsiders) == len(self._graph[node]) and self._is_cheaper_to_recompute(node):
                self._apart[node] = self._why_apart(node, outsiders)
                del self.homes[node]
            else:
                self._store(node, self._why_apart(node, outsiders))

    def _outside_readers(self, node: Node) -> list[Node]:
        """The kernel itself writes a piece of an assembly, and the operand of a stored reshape."""
        return [
            x
            for x in self._graph[node]
            if not (isinstance(x.op, Assembly) or (isinstance(x.op, Reshape) and x in self.stored))
            and (x not in self.homes or self.homes[x].anchor is not self.homes[node].anchor)
        ]

    def _is_cheaper_to_recompute(self, node: Node) -> bool:
        needed = {x.base for x in node.inputs if x in self.homes and not self._outside_readers(x)} - set(self.stored)
        return (
            isinstance(node.op, View)
            or sum(x.numel * x.dtype.itemsize for x in needed) < node.numel * node.dtype.itemsize
        )

    def _why_apart(self, node: Node, readers: list[Node]) -> str:
        anchor, reader = self.homes[node].anchor, readers[0]
        if reason := next(filter(None, map(self._apart.get, readers)), self._cuts.get((anchor, anchor))):
            return reason
        if self._last[reader] != self._last[node] and not isinstance(reader.op, Reduce):
            is_matmul = isinstance(self.nodes[self._last[reader]].op, MultiplySum)
            return f"read after a later {'matmul' if is_matmul else 'reduction'}"
        return f"{reader.op.label} does not read it element for element"

    def _limit_recomputation(self, updates: Sequence[Node]) -> None:
        paths: dict[Node, set[tuple[View, ...]]] = defaultdict(set, {x: {()} for x in updates})
        anchors: dict[Node, set[Node]] = defaultdict(set)
        for node in reversed(self.nodes):
            if node.inputs and not isinstance(node.op, View | Dequantize):
                if len(paths[node]) > MAX_RECOMPUTATIONS:
                    self._store(node, "read through many different views")
                elif len(anchors[node]) > MAX_RECOMPUTING_KERNELS:
                    self._store(node, "read by many kernels")
            own, needing = paths[node], anchors[node]
            if node in self.stored or node in self.homes:
                own, needing = {()}, {self.homes[node].anchor} if node in self.homes else set()
            for x in node.inputs:
                anchors[x] |= needing
                paths[x] |= {(*views_between(x, node), *path) for path in own}

    def _lay_out(self) -> None:
        """Find each node's layout, and store a reshape wherever it cannot be applied to all that it reads."""
        sources: dict[Node, set[Strided]] = {}
        for node in self.nodes:
            reached: list[Strided | None] = []
            for x in node.inputs:
                views = views_between(x, node)
                reached += [views[0].apply(source) if views else source for source in sources[x]]
            if None in reached and isinstance(node.op, Reshape):
                self.stored.setdefault(node, _REORDERS)
            if node not in self.layouts:
                reorders = isinstance(node.op, View) and node in self.stored
                operands = [self.layouts[x] for x in node.inputs]
                self.layouts[node] = Strided.dense(node.shape) if reorders else eager_layout(node, operands)
            if self.in_memory(node) or not node.inputs:
                sources[node] = {self.layouts[node]}
            elif isinstance(node.op, Dequantize) or (node in self.homes and not isinstance(node.op, View)):
                sources[node] = set()
            else:
                sources[node] = {source for source in reached if source}


def _origins(node: Node) -> set[Node]:
    """The tensors of its own size that a node is made from, element for element."""
    seen, pending = {node}, [node]
    while pending:
        if is_elementwise(current := pending.pop()):
            found = {x for x in current.inputs if x.shape == node.shape} - seen
            seen, pending = seen | found, [*pending, *found]
    return seen
