"""Rewrites that work on the pieces of a concatenation or a padded tensor, so that the whole need not be stored."""

import functools
from collections.abc import Sequence

from fuser.ir.arithmetic import Copy
from fuser.ir.assembly import Assembly, Concatenate, Crop, Pad
from fuser.ir.blocks import Reduce
from fuser.ir.fusion import Fusion
from fuser.ir.meetings import is_elementwise
from fuser.ir.node import Node, Strided
from fuser.ir.views import Slice

MAX_SUNK_PIECES = 4
"""Each piece gets its own copy of the ops that follow."""
MAX_NESTED_PIECES = 32
"""A concatenation of more is stored before it becomes a piece of another, since nesting multiplies pieces."""


def read_through_assemblies(fusion: Fusion) -> Fusion:
    """A slice of a concatenation is made of slices of its pieces, and cropping undoes padding."""
    if not any(isinstance(node.op, Assembly) for node in fusion.graph()):
        return fusion
    views_of_outputs = {view for x in fusion.outputs for view in _views_in(x)}

    @functools.cache
    def pieces_in(x: Node) -> int:
        return sum(map(pieces_in, x.inputs)) if isinstance(x.op, Concatenate) else 1

    def rule(node: Node, inputs: Sequence[Node]) -> Node | None:
        match node.op, inputs and inputs[0].op:
            case Slice() as part, Concatenate() if node not in views_of_outputs:
                return _sliced(inputs[0], part)
            case Crop(shape, tiling), Pad(_, same) if tiling == same and shape == inputs[0].inputs[0].shape:
                return inputs[0].inputs[0]
            case Concatenate(), _:
                return Node(node.op, *(_as_a_whole(x) if pieces_in(x) > MAX_NESTED_PIECES else x for x in inputs))
        return None

    return fusion.rebuilt(rule)


def sink_concatenations(fusion: Fusion) -> Fusion:
    """Apply the elementwise ops that follow a concatenation to its pieces instead, as RoPE's rotated halves need."""
    graph = fusion.graph()
    if not any(isinstance(node.op, Concatenate) for node in graph):
        return fusion
    reduced: set[Node] = set()
    """What a reduction's kernel would compute anyway."""
    for node in reversed(fusion.nodes()):
        if isinstance(node.op, Reduce) or (node in reduced and is_elementwise(node)):
            reduced.update(node.inputs)
    results = {x.base for x in fusion.results}

    def rule(node: Node, inputs: Sequence[Node]) -> Node | None:
        if not is_elementwise(node) or node in reduced or (isinstance(node.op, Copy) and node.op.strides):
            return None
        for old, joined in zip(node.inputs, inputs, strict=True):
            is_private = len(graph[old]) == 1 and old not in results and old.shape == node.shape
            if isinstance(joined.op, Concatenate) and is_private and len(joined.inputs) <= MAX_SUNK_PIECES:
                axis, places = joined.op.axis, joined.op.places(joined.inputs)
                spans = [x.ndim and x.shape[axis] == node.shape[axis] for x in inputs]
                operands = [[_sliced(x, at) if n else x for x, n in zip(inputs, spans, strict=True)] for at in places]
                return Node(joined.op, *(Node(node.op, *each) for each in operands))
        return None

    return fusion.rebuilt(rule)


def _as_a_whole(x: Node) -> Node:
    """No rewrite looks through a copy that has strides."""
    return Node(Copy(True, Strided.dense(x.shape).strides), x)


def _sliced(x: Node, part: Slice) -> Node:
    if len(part.indices) == x.shape[part.axis]:
        return x
    if isinstance(x.op, Slice) and x.op.axis == part.axis and part.indices:  # Or writes in a loop would stack them up.
        both = x.op.indices[part.indices.start : part.indices.stop : part.indices.step]
        return Node(Slice(part.axis, range(both.start, both[-1] + 1, both.step)), *x.inputs)
    if not isinstance(x.op, Concatenate) or not part.indices:
        return Node(part, x)
    if part.axis != x.op.axis:
        return Node(x.op, *(_sliced(piece, part) for piece in x.inputs))
    (start, stop, step), kept = (part.indices.start, part.indices.stop, part.indices.step), []
    for piece, place in zip(x.inputs, x.op.places(x.inputs), strict=True):
        first = start - place.indices.start
        own = range(first if first >= 0 else first % step, min(stop, place.indices.stop) - place.indices.start, step)
        kept += [_sliced(piece, Slice(part.axis, own))] if own else []
    return Node(x.op, *kept) if len(kept) > 1 else kept[0]


def _views_in(node: Node) -> list[Node]:
    return [] if node.base is node else [node, *_views_in(node.inputs[0])]
