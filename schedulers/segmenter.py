"""Splits a fusion into segments, one for each kernel, in the order that they run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import networkx as nx

from fuser.ir import Fusion, Node
from fuser.ir.arithmetic import MultiplySum
from fuser.ir.errors import ArgumentError
from fuser.ir.layouts import frame_of
from fuser.ir.node import Strided, View
from fuser.schedulers.extraction import Extraction, Store, storage_of, window_onto
from fuser.schedulers.placement import Placement
from fuser.schedulers.segment import Buffer, Segment, Window, copy_segment

MAX_MERGED_TENSORS = 12
"""A pointwise kernel holds a tile of each of its tensors in registers, so merging stops at about this many."""


@dataclass(frozen=True)
class Segmentation:
    segments: list[Segment]
    outputs: list[Window]


@dataclass(eq=False)
class _Group:
    """The stores of one kernel, and its matmul if it has one."""

    matmul: Node | None
    stores: list[Store]


def split(fusion: Fusion, arguments: Mapping[Node, Buffer], takes_epilogue: Callable[[Node], bool]) -> Segmentation:
    """`arguments` has a buffer for each tensor input. `takes_epilogue` asks the schedulers about a matmul."""
    placement = Placement(fusion, {x: buffer.layout for x, buffer in arguments.items()}, takes_epilogue)
    buffers = dict(arguments)
    results = {x.base for x in fusion.outputs}
    stores = []
    for node in (x for x in placement.nodes if x in placement.stored):
        buffers[node] = Buffer("out" if node in results else "temp", node.dtype, placement.layouts[node])
        # A stored reshape is its input, written in row-major order.
        value = node.inputs[0] if isinstance(node.op, View) else node
        layout = Strided.dense(value.shape) if value is not node else buffers[node].layout
        stores.append(Store(value, Window(buffers[node], layout), placement.stored[node], node))

    def segments_for(destinations: Mapping[Node, Buffer]) -> list[Segment]:
        updates = [Store(fusion.updates[x], _whole(buffer), "an update") for x, buffer in destinations.items()]
        groups = _ordered_groups(placement, buffers, [s for s in (*stores, *updates) if s.value.numel])
        return [Extraction(placement, buffers, g.stores, g.matmul).segment(fusion.name) for g in groups]

    updated = {x: _writable(arguments[x]) for x in fusion.updates if x.numel}
    segments = segments_for(updated)
    if any(_is_overwritten_early(buffer, segments) for buffer in updated.values()):
        staged = {x: Buffer("temp", x.dtype, Strided.dense(x.shape, updated[x].layout.order)) for x in updated}
        segments = segments_for(staged)
        for x, buffer in updated.items():
            reason = f"{buffer.name}: updated last, because other elements' results need its old values"
            segments.append(copy_segment(_whole(staged[x]), _whole(buffer), reason))

    outputs = [storage_of(x, buffers) for x in fusion.outputs]
    return Segmentation(segments, [window_onto(buffers[x], buffers[x].layout, views) for x, views in outputs])


def _whole(buffer: Buffer) -> Window:
    return Window(buffer, buffer.layout)


def _writable(buffer: Buffer) -> Buffer:
    layout, reach = frame_of(buffer.layout), 1
    for axis in reversed(layout.order):
        if layout.shape[axis] > 1 and layout.strides[axis] < reach:
            raise ArgumentError(
                f"`{buffer.name}` is updated in place, so its elements must not share memory, "
                f"but it has shape {list(layout.shape)} and strides {list(buffer.layout.strides)}"
            )
        reach += (layout.shape[axis] - 1) * layout.strides[axis]
    return buffer


def _is_overwritten_early(buffer: Buffer, segments: Sequence[Segment]) -> bool:
    """Whether anything reads an element of `buffer` after, or in a race with, the write that replaces it."""
    written = None
    for segment in segments:
        own = next((window for window in segment.writes.values() if window.buffer is buffer), None)
        written = written or own
        others = [*segment.operands.values(), *(window for window in segment.reads.values() if window != own)]
        if written and any(window.buffer is buffer for window in others):
            return True
    return False


def _ordered_groups(placement: Placement, buffers: Mapping[Node, Buffer], stores: Sequence[Store]) -> list[_Group]:
    """One group for each matmul and each run of like pointwise stores, with producers before their readers."""
    groups: dict[object, _Group] = {}
    for store in stores:
        home = placement.homes.get(store.value)
        computes_sum = isinstance(store.value.op, MultiplySum) and store.provides is store.value
        matmul = home.matmul if home else store.value if computes_sum else None
        groups.setdefault(matmul or id(store), _Group(matmul, [])).stores.append(store)

    producer = {store.provides: group for group in groups.values() for store in group.stores}
    loads = {group: Extraction(placement, buffers, group.stores, group.matmul).loads() for group in groups.values()}
    graph = nx.DiGraph()
    graph.add_nodes_from(loads)
    graph.add_edges_from((producer[x], group) for group in loads for x, _ in loads[group] if x in producer)

    ordered: list[_Group] = []
    for group in nx.lexicographical_topological_sort(graph, key=lambda g: (g.matmul or g.stores[0].value).serial):
        if ordered and _can_merge(ordered[-1], group, loads):
            ordered[-1].stores += group.stores
            loads[ordered[-1]] += loads[group]
        else:
            ordered.append(group)
    return ordered


def _can_merge(first: _Group, second: _Group, loads: Mapping[_Group, Sequence[tuple[Node, bool]]]) -> bool:
    if first.matmul or second.matmul or len({*loads[first], *loads[second]}) + len(first.stores) >= MAX_MERGED_TENSORS:
        return False
    layouts = [frame_of(group.stores[0].window.layout) for group in (first, second)]
    written = {store.provides for store in first.stores}
    alike = layouts[0].shape == layouts[1].shape and layouts[0].order == layouts[1].order
    return alike and not any(
        node in written and (elsewhere or isinstance(node.op, View)) for node, elsewhere in loads[second]
    )
