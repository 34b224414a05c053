"""Finds values that meet in elementwise arithmetic, as the two halves of a gated activation do."""

from collections.abc import Callable, Iterator, Sequence

from fuser.ir.arithmetic import Cast, Copy, Elementwise, MultiplySum
from fuser.ir.node import Node


def is_elementwise(node: Node) -> bool:
    return isinstance(node.op, Elementwise | Cast | Copy)


def last_axis(matmul: Node) -> int:
    """The operands' axis that becomes the last one of a matmul's result."""
    assert isinstance(matmul.op, MultiplySum)
    return max(set(range(matmul.inputs[0].ndim)) - set(matmul.op.axes))


def last_axis_owner(matmul: Node) -> int | None:
    """Which operand alone supplies the last axis of a matmul's result, as a linear layer's weight does."""
    owners = [side for side, x in enumerate(matmul.inputs) if matmul.ndim and x.shape[last_axis(matmul)] > 1]
    return owners[0] if len(owners) == 1 else None


def meetings(nodes: Sequence[Node], is_source: Callable[[Node], bool]) -> Iterator[tuple[Node, Node]]:
    """Pairs of sources, the earlier first, that one op reads at the same index through elementwise ops alone."""
    source_of: dict[Node, Node] = {}
    for node in nodes:
        if is_source(node):
            source_of[node] = node
        elif is_elementwise(node):
            found = {source_of[x] for x in node.inputs if x in source_of and x.shape == node.shape}
            if sources := sorted(found, key=lambda x: x.serial):
                source_of[node] = sources[-1]
                if len(sources) > 1:
                    yield sources[-2], sources[-1]
