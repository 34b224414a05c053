"""What kernels must write: each stored node and each update, piece by piece."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fuser.ir import Node
from fuser.ir.assembly import Concatenate, Pad
from fuser.ir.layouts import are_disjoint, frame_of
from fuser.ir.node import Strided
from fuser.ir.views import Permute, Reshape
from fuser.schedulers.extraction import Store
from fuser.schedulers.frames import own_frame
from fuser.schedulers.segment import Buffer, Padding, Segment, Window, copy_segment
from fuser.schedulers.windows import storage_of


def stores_of(node: Node, reason: str, buffers: Mapping[Node, Buffer]) -> list[Store]:
    """The writes that fill a stored node's buffer."""
    store = Store(node, _whole(buffers[node]), reason, node)
    if isinstance(node.op, Reshape):  # It is its input, written in row-major order.
        return [replace(store, value=node.inputs[0], window=Window(buffers[node], Strided.dense(node.inputs[0].shape)))]
    return [_unpadded(piece, buffers) for piece in _pieces(store, buffers) if piece.value.numel]


class Updates:
    """The writes to a fusion's arguments. They go straight there if that is safe, and otherwise by way of copies."""

    def __init__(self, updates: Mapping[Node, Node], arguments: Mapping[Node, Buffer]) -> None:
        wholes = [Store(value, _whole(arguments[x]), "an update") for x, value in updates.items() if x.numel]
        pieces = (piece for whole in wholes for piece in _pieces(whole, arguments))
        self._pieces = [piece for piece in pieces if piece.value.numel and not _puts_back(piece, arguments)]

    @property
    def values(self) -> list[Node]:
        return [piece.value for piece in self._pieces]

    def direct(self, buffers: Mapping[Node, Buffer]) -> list[Store]:
        return [_unpadded(piece, buffers) for piece in self._pieces]

    def are_safe_in(self, segments: Sequence[Segment]) -> bool:
        """Whether every element is read before it is replaced, or by the thread that replaces it."""
        if any(
            isinstance(x.value.op, Pad) and frame_of(x.window.layout) != own_frame(x.value.shape) for x in self._pieces
        ):
            return False  # Kernels only clear the padding of a contiguous tensor.
        written: list[Window] = []
        for segment in segments:
            own = [window for window in segment.writes.values() if window.buffer.argument is not None]
            operands = [*segment.operands.values(), *segment.factors.values()]
            for read in (*operands, *segment.reads.values()):
                rivals = written + [x for x in own if x != read or read in operands]
                if any(x.buffer is read.buffer and not _are_apart(x, read) for x in rivals):
                    return False
            written += own
        return True

    def staged(self, buffers: Mapping[Node, Buffer]) -> tuple[list[Store], list[Segment]]:
        """Writes to buffers of their own, and the copies that must follow all other kernels."""
        stores, copies = [], []
        for piece in self._pieces:
            order = None if isinstance(piece.value.op, Pad) else piece.window.layout.order
            aside = _whole(Buffer("temp", piece.value.dtype, Strided.dense(piece.value.shape, order)))
            stores.append(_unpadded(replace(piece, window=aside), buffers))
            reason = f"{piece.window.buffer.name}: updated last, because other elements' results need its old values"
            copies.append(copy_segment(aside, piece.window, reason))
        return stores, copies


def _puts_back(piece: Store, arguments: Mapping[Node, Buffer]) -> bool:
    """Whether a piece is what its place holds already, as those around a write to a part of an argument are."""
    if arguments.get(piece.value.base) is not piece.window.buffer:
        return False
    layout: Strided | None = piece.window.buffer.layout
    for view in storage_of(piece.value, arguments)[1]:
        layout = layout and view.apply(layout)
    return layout is not None and frame_of(layout) == frame_of(piece.window.layout)


def _whole(buffer: Buffer) -> Window:
    return Window(buffer, buffer.layout)


def _is_elsewhere(store: Store, buffers: Mapping[Node, Buffer]) -> bool:
    return store.value in buffers and store.value is not store.provides


def _pieces(store: Store, buffers: Mapping[Node, Buffer]) -> Iterator[Store]:
    """A concatenation's pieces go to their parts of its window. For an update, so do those of a rearranged one."""
    value, window, op = store.value, store.window, store.value.op
    parts: list[tuple[Node, Strided | None]] = []
    if isinstance(op, Concatenate) and not _is_elsewhere(store, buffers):
        parts = [
            (x, place.apply(window.layout)) for x, place in zip(value.inputs, op.places(value.inputs), strict=True)
        ]
    elif isinstance(op, Permute | Reshape) and isinstance(value.base.op, Concatenate) and not store.provides:
        (x,) = value.inputs
        parts = [(x, (op.inverse if isinstance(op, Permute) else Reshape(x.shape)).apply(window.layout))]
    if not parts or parts[0][1] is None:
        yield store
    for x, layout in parts:
        yield from _pieces(replace(store, value=x, window=Window(window.buffer, layout)), buffers) if layout else ()


def _unpadded(store: Store, buffers: Mapping[Node, Buffer]) -> Store:
    if not isinstance(store.value.op, Pad) or _is_elsewhere(store, buffers):
        return store
    (value,), shape = store.value.inputs, store.value.shape
    padding = None if value.shape == shape else Padding(math.prod(shape[:-2]), *value.shape[-2:], *shape[-2:])
    layout = Strided(value.shape, Strided.dense(shape).strides, store.window.layout.offset)
    pitch = shape[-1] if store.value.op.tiling else 0
    return replace(store, value=value, window=Window(store.window.buffer, layout, pitch=pitch, padding=padding))


def _are_apart(first: Window, second: Window) -> bool:
    return not any(x.pitch or x.padding for x in (first, second)) and are_disjoint(first.layout, second.layout)
