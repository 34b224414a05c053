"""Follows a tensor through the views between it and a kernel's iteration space."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fuser.ir import Node
from fuser.ir.assembly import Crop
from fuser.ir.blocks import Spread
from fuser.ir.node import Strided, View
from fuser.schedulers.frames import restated
from fuser.schedulers.segment import Buffer, Window


class Unaddressable(Exception):
    """No window describes how the kernel would walk a tensor."""


def is_strided(view: View) -> bool:
    return not (isinstance(view, Spread) or (isinstance(view, Crop) and view.tiling))


def storage_of(node: Node, buffers: Mapping[Node, Buffer]) -> tuple[Node, tuple[View, ...]]:
    """The node in memory that `node` is a view of, and the views in between."""
    views: tuple[View, ...] = ()
    while node not in buffers:
        view = node.op
        assert isinstance(view, View)
        node, views = node.inputs[0], (view, *views)
    return node, views


def window_of(node: Node, buffers: Mapping[Node, Buffer]) -> Window:
    """Where a node that is in memory, or a view of one, lies there."""
    stored, views = storage_of(node, buffers)
    layout = buffers[stored].layout
    for view in views:
        applied = view.apply(layout)
        assert applied, "the placement stores every reshape that strides cannot express"
        layout = applied
    return Window(buffers[stored], layout)


def window_in_space(whole: Window, views: Sequence[View], frame: Strided, edges: Sequence[int]) -> Window:
    """`views` lead from `whole` to a node that lies at `frame`, in a space whose axes lie between `edges`.

    An index that a spread divides is followed by itself, as a layout that gives the index in place of an address.
    """
    fault = Unaddressable(f"`{whole.buffer.name}` would be read through views that cut across its rows or blocks")
    layout, pitch = whole.layout, whole.pitch
    divided: list[tuple[int, int]] = []
    """For each index that a spread divides: by how much, and the stride that the quotient takes."""
    indices: list[Strided] = []
    for view in _with_spreads_joined(views):
        if not is_strided(view) and divided:
            raise fault
        if isinstance(view, Spread):
            axes = [axis for axis, size in enumerate(view.block) if size > 1]
            divided = [(view.block[axis], layout.strides[axis]) for axis in axes]
            indices = [Strided(view.shape, tuple(int(i == axis) for i in range(len(view.shape)))) for axis in axes]
            kept = tuple(0 if axis in axes else stride for axis, stride in enumerate(layout.strides))
            layout = Strided(view.shape, kept, layout.offset)
            continue
        if not is_strided(view):
            if pitch or layout.strides[-2:] != (layout.shape[-1], 1):
                raise fault
            pitch = layout.shape[-1]
        applied = [view.apply(x) for x in (layout, *indices)]
        if not all(applied):
            raise fault
        layout, *indices = filter(None, applied)

    layout = restated(layout, frame, edges)
    strides, offset, blocks = list(layout.strides), layout.offset, [1] * len(layout.shape)
    for (size, stride), index in zip(divided, (restated(x, frame, edges) for x in indices), strict=True):
        within = [axis for axis, step in enumerate(index.strides) if step % size]
        if index.offset % size or len(within) > 1 or any(size % index.strides[i] or strides[i] for i in within):
            raise fault
        offset += index.offset // size * stride
        for axis, step in enumerate(index.strides):
            if step and blocks[axis] > 1:
                raise fault
            strides[axis] += stride if axis in within else step // size * stride
            blocks[axis] *= size // step if axis in within else 1
    layout = Strided(layout.shape, tuple(strides), offset)
    return replace(whole, layout=layout, blocks=tuple(blocks) if set(blocks) - {1} else (), pitch=pitch)


def _with_spreads_joined(views: Sequence[View]) -> list[View]:
    """Blocks of blocks are larger blocks, as a group of packed pairs is."""
    joined: list[View] = []
    for view in views:
        if joined and isinstance(view, Spread) and isinstance(inner := joined[-1], Spread):
            joined[-1] = Spread(tuple(a * b for a, b in zip(inner.block, view.block, strict=True)), view.shape)
        else:
            joined.append(view)
    return joined
