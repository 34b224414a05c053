"""Decides which nodes join a matmul's epilogue and which go to memory. Every other node is recomputed where read."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise

from fuser.ir import Fusion, Node
from fuser.ir.arithmetic import MultiplySum
from fuser.ir.layouts import eager_layout, frame_of
from fuser.ir.meetings import last_axis_owner, meetings
from fuser.ir.node import Input, Strided, View
from fuser.ir.views import Expand, Reshape

MAX_RECOMPUTATIONS = 4
"""A value read through more distinct views than this is stored, since views of views multiply its copies."""

_REORDERS = "a reshape that strides cannot express"


@dataclass(frozen=True)
class Home:
    """A place in a matmul's epilogue. `frame` locates the node's elements in the matmul's row-major result."""

    matmul: Node
    frame: Strided


def views_between(operand: Node, reader: Node) -> tuple[View, ...]:
    """How a node indexes one of its operands."""
    if isinstance(reader.op, View):
        return (reader.op,)
    return () if operand.shape == reader.shape else (Expand(reader.shape),)


class Placement:
    def __init__(self, fusion: Fusion, given: Mapping[Node, Strided], takes_epilogue: Callable[[Node], bool]) -> None:
        self.nodes = fusion.nodes()
        self.homes: dict[Node, Home] = {}
        self.stored: dict[Node, str] = {}
        """Each computed node that goes to memory, and why."""
        self.layouts: dict[Node, Strided] = dict(given)
        """The layout that eager torch would give each node. A stored node takes it."""
        self.splits: dict[Node, set[int]] = {}
        """For each matmul, the positions in its result at which some frame starts a new axis."""
        self.partners: dict[Node, Node] = {}
        """For a matmul, a later one that shares an operand with it and runs in its kernel."""

        for output in fusion.outputs:
            self._store(output, "a result")
        self._grow_epilogues(takes_epilogue)
        self._limit_recomputation(fusion)
        self._lay_out()

    def in_memory(self, node: Node) -> bool:
        return node in self.stored or isinstance(node.op, Input)

    def _store(self, node: Node, reason: str) -> None:
        while isinstance(node.op, View) and node not in self.stored:
            node = node.inputs[0]
        if not isinstance(node.op, Input):
            self.stored.setdefault(node, reason)

    def _grow_epilogues(self, takes_epilogue: Callable[[Node], bool]) -> None:
        """A node can only join the last matmul that it depends on, which keeps every kernel convex."""
        last_matmul: dict[Node, int] = {}
        meets = {later: first for first, later in meetings(self.nodes, lambda x: isinstance(x.op, MultiplySum))}
        for position, node in enumerate(self.nodes):
            last_matmul[node] = max((last_matmul[x] for x in node.inputs), default=-1)
            if isinstance(node.op, MultiplySum):
                for operand in node.inputs:
                    self._store(operand, "an operand of a matmul")
                first = meets.get(node)
                if first and last_matmul[node] < last_matmul[first] and self._can_pair(first, node):
                    self.partners[first], self.homes[node], last_matmul[node] = (
                        node,
                        self.homes[first],
                        last_matmul[first],
                    )
                    continue
                last_matmul[node], self.splits[node] = position, {1, node.numel}
                if not (node.numel and self._settle(node, node, Strided.dense(node.shape)) and takes_epilogue(node)):
                    self._store(node, "the result of a matmul that takes no epilogue")
                    self.homes.pop(node, None)
                continue
            latest = [x for x in node.inputs if last_matmul[x] == last_matmul[node]]
            joined = bool(latest) and self._join(node, latest)
            for x in node.inputs:
                if x in self.homes and x not in latest:
                    self._store(x, "read after a later matmul")
                elif x in self.homes and not joined:
                    self._store(x, f"{node.op.label} does not read it element for element")

    def _can_pair(self, first: Node, second: Node) -> bool:
        """Whether two matmuls differ only in the operand that supplies their last axis."""
        if first not in self.homes or self.homes[first].matmul is not first or first in self.partners:
            return False
        side = last_axis_owner(first)
        alike = first.op == second.op and [x.type for x in first.inputs] == [x.type for x in second.inputs]
        return side is not None and alike and first.inputs[1 - side] is second.inputs[1 - side]

    def _join(self, node: Node, operands: list[Node]) -> bool:
        """Put a node in the epilogue that holds all of `operands`, if it reads each at its own index."""
        home = self.homes.get(operands[0])
        if home is None or any(self.homes.get(x) != home or x.numel != node.numel for x in operands):
            return False
        (view,) = views_between(operands[0], node) or (Expand(node.shape),)
        frame = view.apply(home.frame)
        if frame is None or not self._settle(node, home.matmul, frame):
            self.stored[node] = _REORDERS  # The epilogue still writes it, but what follows must read it back.
        return True

    def _settle(self, node: Node, matmul: Node, layout: Strided) -> bool:
        """Give a node its home, unless its axes and those already there have no common refinement."""
        frame = frame_of(layout)
        splits = self.splits[matmul] | (set(frame.strides) - {0})
        if any(outer % inner for inner, outer in pairwise(sorted(splits))):
            return False
        self.splits[matmul], self.homes[node] = splits, Home(matmul, frame)
        return True

    def _limit_recomputation(self, fusion: Fusion) -> None:
        paths: dict[Node, set[tuple[View, ...]]] = defaultdict(set, {x: {()} for x in fusion.updates.values()})
        for node in reversed(self.nodes):
            if len(paths[node]) > MAX_RECOMPUTATIONS and node.inputs and not isinstance(node.op, View):
                self._store(node, "read through many different views")
            own = {()} if node in self.stored or node in self.homes else paths[node]
            for x in node.inputs:
                paths[x] |= {(*views_between(x, node), *path) for path in own}

    def _lay_out(self) -> None:
        """Find each node's layout, and store a reshape wherever it cannot be applied to all that it reads."""
        sources: dict[Node, set[Strided]] = {}
        for node in self.nodes:
            reached: list[Strided | None] = []
            for x in node.inputs:
                views = () if isinstance(node.op, MultiplySum) else views_between(x, node)
                reached += [views[0].apply(source) if views else source for source in sources[x]]
            if None in reached and isinstance(node.op, Reshape):
                self.stored.setdefault(node, _REORDERS)
            if node not in self.layouts:
                reorders = isinstance(node.op, View) and node in self.stored
                operands = [self.layouts[x] for x in node.inputs]
                self.layouts[node] = Strided.dense(node.shape) if reorders else eager_layout(node, operands)
            if self.in_memory(node) or not node.inputs:
                sources[node] = {self.layouts[node]}
            elif node in self.homes and not isinstance(node.op, View):
                sources[node] = set()
            else:
                sources[node] = {source for source in reached if source}
