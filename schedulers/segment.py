"""A segment: the work of one kernel, as elementwise arithmetic over an iteration space and windows onto memory."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch

from fuser.ir import Fusion, Node
from fuser.ir.assembly import Tiling
from fuser.ir.formats import QuantizedFormat
from fuser.ir.node import Shape, Strided
from fuser.schedulers.choice import ceil_div
from fuser.schedulers.folds import Fold, excerpt, fold_nodes

ALIGNMENT = 16
"""The widest access that any kernel makes, in bytes. An address's alignment beyond it makes no difference."""

ACCUMULATORS = ("acc", "acc_2")
"""The first inputs of a matmul segment's body, which hold the sum of each product."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor in memory: an argument, or one that the runtime allocates."""

    name: str
    dtype: torch.dtype
    layout: Strided
    argument: int | None = None
    alignment: int = ALIGNMENT


COUNTER = Buffer("index", torch.int64, Strided((), ()))
"""A buffer that needs no memory, because each element equals its own position. `iota` reads it."""


class Padding(NamedTuple):
    """Matrices of `rows` x `columns`, each in the corner of a larger one that must be zero elsewhere."""

    matrices: int
    rows: int
    columns: int
    padded_rows: int
    padded_columns: int


@dataclass(frozen=True)
class Window:
    """The elements of a buffer that a segment touches, with one stride for each axis of the iteration space."""

    buffer: Buffer
    layout: Strided
    blocks: tuple[int, ...] = ()
    """If any are given: along each axis, how many neighbouring indices share an element, as they share a scale."""
    pitch: int = 0
    """If it is not 0, the strides are those of matrices of this many columns before `Tiling` reordered them."""
    padding: Padding | None = None
    """What the kernel that writes this window must also clear."""

    def block(self, axis: int) -> int:
        return self.blocks[axis] if self.blocks else 1

    @property
    def is_full(self) -> bool:
        """Whether the window varies along every axis."""
        return all(stride or extent == 1 for extent, stride in zip(self.layout.shape, self.strides, strict=True))

    @property
    def bytes(self) -> int:
        """Of the distinct elements that it touches."""
        counts = (ceil_div(n, self.block(axis)) for axis, n in enumerate(self.layout.shape) if self.strides[axis])
        return 0 if self.buffer is COUNTER else math.prod(counts) * self.element_bytes

    @property
    def strides(self) -> tuple[int, ...]:
        return self.layout.strides

    @property
    def element_bytes(self) -> int:
        return self.buffer.dtype.itemsize

    def alignment(self, contiguous_axis: int) -> int:
        """The alignment, in bytes, of the start of every run along one axis."""
        others = [stride for axis, stride in enumerate(self.strides) if axis != contiguous_axis % len(self.strides)]
        return math.gcd(self.buffer.alignment, math.gcd(self.layout.offset, *others) * self.element_bytes)

    def regrouped(self, groups: Sequence[Sequence[int]]) -> Window:
        """Give the window one axis for each group of its axes, which must be evenly spaced."""
        shape = tuple(math.prod(self.layout.shape[axis] for axis in group) for group in groups)
        strides = tuple(self.strides[group[-1]] if group else 0 for group in groups)
        blocks = _innermost(self.blocks, groups) if self.blocks else ()
        return replace(self, layout=Strided(shape, strides, self.layout.offset), blocks=blocks)

    def block_fault(self) -> str | None:
        """Why tiles over the last two axes cannot address the window, if they cannot."""
        if math.prod(self.blocks[:-2]) > 1:
            return f"`{self.buffer.name}` has blocks along an axis that the kernel's tiles do not span"
        if self.pitch:
            axes = zip(self.layout.shape[-2:], self.strides[-2:], (self.pitch, 1), strict=True)
            starts = math.gcd(self.layout.offset, *self.strides[:-2])
            if starts % (Tiling.tile[0] * self.pitch) or any(n > 1 and stride != own for n, stride, own in axes):
                return f"`{self.buffer.name}` is tiled, and the kernel's rows and columns are not its own"
        return None

    def joins(self, outer: int, inner: int) -> bool:
        """Whether two axes are evenly spaced, so that they can be walked as one."""
        count, short = divmod(self.layout.shape[inner], self.block(inner))
        crosses_rows = self.pitch and self.strides[inner] % self.pitch and not self.strides[outer] % self.pitch
        return self.strides[outer] == self.strides[inner] * count and not (
            short or crosses_rows or self.block(outer) > 1
        )


def _innermost(blocks: Sequence[int], groups: Sequence[Sequence[int]]) -> tuple[int, ...]:
    return tuple(blocks[group[-1]] if group else 1 for group in groups)


class Coding(NamedTuple):
    """How a quantized operand's codes are read. Scales that do not change along K are left to the epilogue."""

    format: QuantizedFormat
    factors: tuple[str, ...]
    """The names of its scales and zero points, among the segment's factors."""
    metadata: str | None = None
    """The name of a sparse operand's metadata, which is among them too."""


@dataclass(frozen=True)
class Segment:
    """For every index of `shape`: read the windows, evaluate `body`, and write its outputs."""

    shape: Shape
    body: Fusion
    """The arithmetic for one element, free of sizes. Its inputs are named as in `reads` and `numbers`."""
    reads: dict[str, Window]
    writes: dict[str, Window]
    numbers: dict[str, Node] = field(default_factory=dict)
    """Float arguments and constants."""
    operands: dict[str, Window] = field(default_factory=dict)
    """A matmul's A, then each B that it multiplies. They have the summed axes last, and size 1 on an axis they lack."""
    reasons: tuple[str, ...] = ()
    """Why each write goes to memory."""
    codings: dict[str, Coding] = field(default_factory=dict)
    """For the operands that are quantized."""
    factors: dict[str, Window] = field(default_factory=dict)
    """They have their operands' axes."""

    @property
    def windows(self) -> list[Window]:
        return [*self.operands.values(), *self.factors.values(), *self.reads.values(), *self.writes.values()]

    @property
    def buffers(self) -> list[Buffer]:
        """The memory that the segment touches."""
        return list(dict.fromkeys(window.buffer for window in self.windows if window.buffer is not COUNTER))

    @cached_property
    def folds(self) -> list[Fold]:
        return [node.op for node in fold_nodes(self.body) if isinstance(node.op, Fold)]

    @property
    def leading(self) -> Window:
        """The window whose order in memory the kernel follows: the largest full write, or else the largest read."""
        full = [window for window in self.writes.values() if window.is_full]
        return max(full or [*self.reads.values(), *self.writes.values()], key=lambda window: window.bytes)

    @property
    def is_plain(self) -> bool:
        """Whether the body treats every index by itself, and all that it reads and writes is strided."""
        return not (self.folds or any(window.blocks or window.pitch for window in (self.reads | self.writes).values()))

    def coalesced_axes(self, compatible: Callable[[int, int], bool] = lambda outer, inner: True) -> list[list[int]]:
        """Group the axes that every window and reduction walks as one, ordered as the leading window lies in memory."""
        groups: list[list[int]] = []
        tests: list[Callable[[int, int], bool]] = [
            compatible,
            *(w.joins for w in self.windows),
            *(partial(x.joins, self.shape) for x in self.folds),
        ]
        for axis in self.leading.layout.order:
            if groups and all(joins(groups[-1][-1], axis) for joins in tests):
                groups[-1].append(axis)
            else:
                groups.append([axis])
        return groups

    def regrouped(self, groups: Sequence[Sequence[int]], summed: Sequence[Sequence[int]] = ()) -> Segment:
        """The same work with one axis for each group. An empty group becomes an axis of size 1."""

        def refold(node: Node, inputs: Sequence[Node]) -> Node | None:
            op = node.op
            return Node(replace(op, block=_innermost(op.block, groups)), *inputs) if isinstance(op, Fold) else None

        return replace(
            self,
            shape=tuple(math.prod(self.shape[axis] for axis in group) for group in groups),
            body=self.body.rebuilt(refold) if self.folds else self.body,
            reads={name: window.regrouped(groups) for name, window in self.reads.items()},
            writes={name: window.regrouped(groups) for name, window in self.writes.items()},
            operands={name: window.regrouped([*groups, *summed]) for name, window in self.operands.items()},
            factors={name: window.regrouped([*groups, *summed]) for name, window in self.factors.items()},
        )

    def restricted(self, results: Mapping[str, Node], substitutes: Mapping[Node, Node] | None = None) -> Segment:
        """The part of the work that computes some nodes of the body, and gives them to the writes of these names."""
        body = excerpt(self.body, list(results.values()), substitutes)
        names = {x.op.label for x in body.inputs}
        reads = {name: window for name, window in self.reads.items() if name in names}
        numbers = {name: node for name, node in self.numbers.items() if name in names}
        return replace(self, body=body, reads=reads, writes={x: self.writes[x] for x in results}, numbers=numbers)

    def squeezed(self) -> Segment:
        return self.regrouped([[axis] for axis, extent in enumerate(self.shape) if extent != 1])

    def block_fault(self) -> str | None:
        return next(filter(None, (window.block_fault() for window in (self.reads | self.writes).values())), None)


def copy_segment(source: Window, destination: Window, reason: str) -> Segment:
    body = Fusion("copy")
    body.add_output(body.add_input("source", (), source.buffer.dtype))
    reads, writes = {"source": source}, {"destination": destination}
    return Segment(source.layout.shape, body, reads, writes, reasons=(reason,)).squeezed()


def unique_name(text: str, taken: Container[str]) -> str:
    """Turn any text into an ASCII identifier that is not yet taken, so that it stays a name in generated code."""
    stem = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")[:40] or "value"
    name = stem = f"v{stem}" if stem[0].isdigit() else stem
    count = 1
    while name in taken:
        count += 1
        name = f"{stem}_{count}"
    return name
