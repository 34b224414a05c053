"""Rewrites that run before scheduling. Each maps a fusion to a fusion, in which unread nodes drop out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import torch

from fuser.ir import build
from fuser.ir.arithmetic import Cast, Copy, Detach, MultiplySum, common_shape
from fuser.ir.assembly import Assembly, Crop, Pad, Tiling
from fuser.ir.blocks import WHOLE, Reduce, Spread, identity
from fuser.ir.dtypes import HALF
from fuser.ir.fusion import Fusion
from fuser.ir.meetings import is_elementwise, last_axis, last_axis_owner, meetings
from fuser.ir.node import Constant, Input, Node, Scalar, View
from fuser.ir.pieces import read_through_assemblies, sink_concatenations
from fuser.ir.quantization import Dequantize
from fuser.ir.views import Permute, Reshape, Slice

ReadsParts: TypeAlias = Callable[[Node], tuple[bool, bool]]
"""For a matmul, whether each operand stays quantized."""


def expand_dequantization(fusion: Fusion, reads_parts: ReadsParts) -> Fusion:
    """Spell out each format's decoding, except for the operands of matmuls that will read the parts themselves."""
    if not any(isinstance(node.op, Dequantize) for node in fusion.graph()):
        return fusion
    encoded: dict[Node, Node] = {}
    """For a quantized tensor or a view of one, what it is if it stays quantized."""

    def rule(node: Node, inputs: Sequence[Node]) -> Node | None:
        if isinstance(node.op, Dequantize):
            encoded[node] = Node(node.op, *inputs)
            return node.op.expanded(*inputs)
        if isinstance(node.op, View) and node.inputs[0] in encoded:
            encoded[node] = Node(node.op, encoded[node.inputs[0]])
        if isinstance(node.op, MultiplySum) and any(x in encoded for x in node.inputs):
            sides = zip(node.inputs, inputs, reads_parts(node), strict=True)
            return Node(node.op, *(encoded[old] if stays else new for old, new, stays in sides))
        return None

    return drop_identities(merge_views(fusion)).rebuilt(_narrow_dequantization).rebuilt(rule)


def _narrow_dequantization(node: Node, inputs: Sequence[Node]) -> Node | None:
    """Decoding is in fp32, so a cast from there, such as autocast's, only changes the logical dtype."""
    source = inputs[0].op if isinstance(node.op, Cast) else None
    if isinstance(source, Dequantize) and source.dtype == torch.float32 and node.dtype in HALF:
        return Node(replace(source, dtype=node.dtype), *inputs[0].inputs)
    return None


def fold_empty_sums(fusion: Fusion) -> Fusion:
    """A sum of no terms is zero, and needs neither a matmul nor a reduction."""

    def rule(node: Node, inputs: Sequence[Node]) -> Node | None:
        if isinstance(node.op, MultiplySum | Reduce) and 0 in common_shape(node.op.name, inputs):
            value = identity(node.op.function, node.dtype) if isinstance(node.op, Reduce) else 0
            return build.copy(build.expand(build.constant(value, node.dtype), node.shape), contiguous=True)
        return None

    return fusion.rebuilt(rule) if any(0 in node.shape for node in fusion.graph()) else fusion


def merge_views(fusion: Fusion) -> Fusion:
    """Two permutes or two reshapes in a row are one, which is often none at all, as in `x @ w.T`."""

    def rule(node: Node, inputs: Sequence[Node]) -> Node | None:
        if not isinstance(node.op, Permute | Reshape) or type(first := inputs[0].op) is not type(node.op):
            return None
        (source,) = inputs[0].inputs
        if isinstance(node.op, Permute) and isinstance(first, Permute):
            order = [first.order[axis] for axis in node.op.order]
            return source if order == sorted(order) else build.permute(source, order)
        return source if source.shape == node.shape else Node(node.op, source)

    return fusion.rebuilt(rule)


def drop_identities(fusion: Fusion) -> Fusion:
    """Remove ops that change no value. Gradients come from the fusion as written, so `detach` is one of them."""

    graph = fusion.graph()

    def only_feeds_matmuls(node: Node) -> bool:
        return all(isinstance(x.op, MultiplySum) or (x.base is not x and only_feeds_matmuls(x)) for x in graph[node])

    def is_identity(node: Node, x: Node) -> bool:
        match node.op:
            case Copy(contiguous):  # Elsewhere a contiguous copy decides the strides of what follows.
                return not contiguous or only_feeds_matmuls(node)
            case Crop(_, Tiling()) | Spread():
                return False
            case Crop() if isinstance(x.op, Pad):  # They cancel later, even if the padding is of no width.
                return False
            case Permute(order):
                return list(order) == sorted(order)
            case View():
                return node.shape == x.shape
            case Cast(dtype):
                return dtype == x.dtype and (
                    dtype not in HALF or isinstance(x.base.op, Input | Cast | Constant | Dequantize)
                )
        return isinstance(node.op, Detach)

    def rule(node: Node, inputs: Sequence[Node]) -> Node | None:
        # A result keeps the op that gives it memory of its own, unless an assembly that nothing else reads does.
        is_assembled = inputs and isinstance(inputs[0].op, Assembly) and node.inputs[0] not in results
        has_own = node not in results or (is_assembled and len(graph[node.inputs[0]]) == 1)
        kept = not has_own or not inputs or isinstance(inputs[0].op, Scalar)
        return inputs[0] if not kept and is_identity(node, inputs[0]) else None

    results = {x.base for x in fusion.outputs}
    return fusion.rebuilt(rule)


def share_common_nodes(fusion: Fusion) -> Fusion:
    """Compute equal nodes once. Equal results stay apart, since the caller may overwrite one of them."""
    results = {x.base for x in fusion.results}
    seen: dict[object, Node] = {}

    def rule(node: Node, inputs: Sequence[Node]) -> Node:
        key = node.op, repr(node.op), *inputs  # The text tells 0.0 from -0.0.
        if key not in seen or node in results:
            seen[key] = Node(node.op, *inputs)
        return seen[key]

    return fusion.rebuilt(rule)


def split_gated_matmuls(fusion: Fusion) -> Fusion:
    """Where two halves of a matmul's columns meet again, give each a matmul, so that one kernel can hold both."""
    nodes, graph, results = fusion.nodes(), fusion.graph(), set(fusion.results)
    if not any(isinstance(node.op, Slice) for node in nodes):
        return fusion

    def chain_above(whole: Node) -> list[Node]:
        """A matmul and the elementwise ops from it to `whole`, if nothing else reads them."""
        chain = [whole]
        while is_elementwise(chain[-1]):
            private = [x for x in chain[-1].inputs if x.shape == whole.shape and x.inputs and len(graph[x]) == 1]
            if not private:
                return []
            chain.append(private[0])
        splits = isinstance(chain[-1].op, MultiplySum) and last_axis_owner(chain[-1]) is not None
        return chain[::-1] if splits and not results.intersection(chain) else []

    chains: dict[Node, list[Node]] = {}
    for halves in meetings(nodes, lambda x: isinstance(x.op, Slice) and x.op.axis == x.ndim - 1):
        whole = halves[0].inputs[0]
        if set(graph[whole]) == set(halves) and 2 * halves[0].numel <= whole.numel:
            chains |= dict.fromkeys(halves, chain_above(whole))
    new: dict[Node, Node] = {x: x for x in fusion.inputs}

    def rule(node: Node, inputs: Sequence[Node]) -> Node:
        halves: dict[Node, Node] = {}
        for link in chains.get(node, ()):
            axis = last_axis(link) if isinstance(link.op, MultiplySum) else link.ndim - 1
            cut = replace(node.op, axis=axis)  # type: ignore[call-arg]
            others = {x: Node(cut, new[x]) if x.ndim and x.shape[axis] > 1 else new[x] for x in link.inputs}
            halves[link] = Node(link.op, *(halves.get(x, others[x]) for x in link.inputs))
        new[node] = halves[node.inputs[0]] if halves else Node(node.op, *inputs)
        return new[node]

    return fusion.rebuilt(rule)


def stage_reductions(fusion: Fusion) -> Fusion:
    """After a norm, reduce over the norm's axes first, so that its kernel does all but a little of the work."""
    normalised: dict[Node, Reduce] = {}
    """For a node that is made elementwise from a reduction's result, that reduction."""

    def rule(node: Node, inputs: Sequence[Node]) -> Node | None:
        earlier = next((normalised[x] for x in node.inputs if x in normalised), None)
        if is_elementwise(node) and earlier:
            normalised[node] = earlier
        if not isinstance(node.op, Reduce) or WHOLE not in node.op.block:
            return None
        normalised[node] = node.op
        if not earlier or earlier.block == node.op.block or (node.op.function == "add" and node.dtype in HALF):
            return None
        is_wider = all(size in (1, own) for size, own in zip(earlier.block, node.op.block, strict=False))
        fits = is_wider and len(earlier.block) == node.ndim
        return Node(node.op, Node(Reduce(node.op.function, earlier.block), *inputs)) if fits else None

    return fusion.rebuilt(rule) if any(isinstance(node.op, Reduce) for node in fusion.graph()) else fusion


PASSES = (
    fold_empty_sums,
    merge_views,
    drop_identities,
    read_through_assemblies,
    share_common_nodes,
    split_gated_matmuls,
    sink_concatenations,
    stage_reductions,
)


def run_passes(fusion: Fusion, reads_parts: ReadsParts = lambda matmul: (False, False)) -> Iterator[tuple[str, Fusion]]:
    """Verify a fusion, then yield each pass's name and the fusion after it."""
    fusion.verify()
    fusion = expand_dequantization(fusion, reads_parts)
    yield expand_dequantization.__name__, fusion
    for rewrite in PASSES:
        fusion = rewrite(fusion)
        yield rewrite.__name__, fusion
