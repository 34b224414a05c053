"""A fusion: arguments, results, in-place updates and the graph between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import networkx as nx
import torch

from fuser.ir.arithmetic import MultiplySum
from fuser.ir.errors import IRError
from fuser.ir.node import Argument, Input, Node, Scalar

MAX_NODES = 10_000
"""Graphs larger than this are refused: they come from unrolled loops, and would take minutes to compile."""


class Fusion:
    """Add inputs, build nodes from them with the functions of `fuser.ir`, then add outputs."""

    def __init__(self, name: str = "fusion") -> None:
        self.name = name
        self.inputs: list[Node] = []
        self.outputs: list[Node] = []
        self.updates: dict[Node, Node] = {}
        """The value that each overwritten input holds after the call. Every node reads the inputs as they came."""

    def add_input(self, name: str, shape: Iterable[int], dtype: torch.dtype) -> Node:
        """Add a tensor argument."""
        self.inputs.append(Node(Input(name, tuple(shape), dtype)))
        return self.inputs[-1]

    def add_scalar(self, name: str) -> Node:
        """Add a Python float argument."""
        self.inputs.append(Node(Scalar(name)))
        return self.inputs[-1]

    def add_output(self, value: Node) -> None:
        self.outputs.append(value)

    def add_update(self, destination: Node, value: Node) -> None:
        """Overwrite the input `destination` with `value`."""
        self.updates[destination] = value

    @property
    def results(self) -> list[Node]:
        return [*self.outputs, *self.updates.values()]

    def graph(self) -> nx.DiGraph:
        """The inputs and every node that a result needs, with an edge from each value to its readers."""
        graph = nx.DiGraph()
        graph.add_nodes_from([*self.inputs, *self.results])
        pending = list(graph)
        while pending:
            node = pending.pop()
            pending += {x for x in node.inputs if x not in graph}
            graph.add_edges_from((x, node) for x in node.inputs)
        return graph

    def nodes(self) -> list[Node]:
        """The graph's nodes, operands first and otherwise in the order they were built."""
        return list(nx.lexicographical_topological_sort(self.graph(), key=lambda node: node.serial))

    def stored(self) -> set[Node]:
        """The nodes that are in memory under any schedule, and so are rounded: results and matmul operands."""
        operands = [x for node in self.graph() if isinstance(node.op, MultiplySum) for x in node.inputs]
        return {node.base for node in (*self.results, *operands)}

    def verify(self) -> None:
        """Raise `IRError` unless the fusion is complete. Each node has already checked its own operands."""
        for value in self.results:
            if not isinstance(value, Node):
                raise IRError(f"the results of {self.name} must be nodes, but one is {value!r}")
        for name, count in Counter(x.op.label for x in self.inputs).items():
            if count > 1:
                raise IRError(f"{self.name} has {count} inputs named `{name}`")
        graph, inputs = self.graph(), set(self.inputs)
        if len(graph) > MAX_NODES:
            raise IRError(f"{self.name} has {len(graph)} nodes; the limit is {MAX_NODES}")
        for node in graph:
            if isinstance(node.op, Argument) and node not in inputs:
                raise IRError(f"{self.name} reads {node}, which is not one of its inputs")
        for destination, value in self.updates.items():
            if destination not in inputs or not isinstance(destination.op, Input):
                raise IRError(f"{self.name} can only update its own tensor inputs, not {destination}")
            if destination.type != value.type:
                raise IRError(f"an update must keep the shape and dtype of {destination}, but got {value}")
        for value in self.outputs:
            if value.base in self.updates:
                raise IRError(f"{self.name} both overwrites and returns {value}; return a copy, or the new value")

    def rebuilt(self, rule: Callable[[Node, Sequence[Node]], Node | None]) -> Fusion:
        """A copy in which `rule(node, new_inputs)` replaces each computed node; None keeps the node's op."""
        new = {x: x for x in self.inputs}
        for node in self.nodes():
            if node not in new:
                inputs = [new[x] for x in node.inputs]
                new[node] = rule(node, inputs) or Node(node.op, *inputs)
        result = Fusion(self.name)
        result.inputs = list(self.inputs)
        result.outputs = [new[x] for x in self.outputs]
        result.updates = {destination: new[value] for destination, value in self.updates.items()}
        return result

    def __repr__(self) -> str:
        names = {x: x.op.label for x in self.inputs}
        parameters = [f"{names[x]}: {'float' if isinstance(x.op, Scalar) else x.type}" for x in self.inputs]
        lines: list[str] = []
        for node in self.nodes():
            if node not in names:
                names[node] = f"%{len(lines)}"
                operands = ", ".join([*(names[x] for x in node.inputs), *node.op.attributes()])
                lines.append(f"{names[node]}: {node.type} = {node.op.label}({operands})")
        lines += [f"{names[destination]} <- {names[value]}" for destination, value in self.updates.items()]
        lines.append(f"return {', '.join(names[x] for x in self.outputs)}".rstrip())
        return "\n    ".join([f"fusion {self.name}({', '.join(parameters)}):", *lines])
