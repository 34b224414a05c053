"""A segment: the work of one kernel, as elementwise arithmetic over an iteration space and windows onto memory."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace

import torch

from fuser.ir import Fusion, Node
from fuser.ir.node import Shape, Strided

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


@dataclass(frozen=True)
class Window:
    """The elements of a buffer that a segment touches, with one stride for each axis of the iteration space."""

    buffer: Buffer
    layout: Strided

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
        return Window(self.buffer, Strided(shape, strides, self.layout.offset))

    def joins(self, outer: int, inner: int) -> bool:
        """Whether two axes are evenly spaced, so that they can be walked as one."""
        return self.strides[outer] == self.strides[inner] * self.layout.shape[inner]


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

    @property
    def windows(self) -> list[Window]:
        return [*self.operands.values(), *self.reads.values(), *self.writes.values()]

    @property
    def buffers(self) -> list[Buffer]:
        """The memory that the segment touches."""
        return list(dict.fromkeys(window.buffer for window in self.windows if window.buffer is not COUNTER))

    def coalesced_axes(self, compatible: Callable[[int, int], bool] = lambda outer, inner: True) -> list[list[int]]:
        """Group the axes that every window walks as one, ordered as the first write lies in memory."""
        groups: list[list[int]] = []
        windows = self.windows
        for axis in next(iter(self.writes.values())).layout.order:
            if groups and compatible(groups[-1][-1], axis) and all(w.joins(groups[-1][-1], axis) for w in windows):
                groups[-1].append(axis)
            else:
                groups.append([axis])
        return groups

    def regrouped(self, groups: Sequence[Sequence[int]], summed: Sequence[Sequence[int]] = ()) -> Segment:
        """The same work with one axis for each group. An empty group becomes an axis of size 1."""
        return replace(
            self,
            shape=tuple(math.prod(self.shape[axis] for axis in group) for group in groups),
            reads={name: window.regrouped(groups) for name, window in self.reads.items()},
            writes={name: window.regrouped(groups) for name, window in self.writes.items()},
            operands={name: window.regrouped([*groups, *summed]) for name, window in self.operands.items()},
        )


def copy_segment(source: Window, destination: Window, reason: str) -> Segment:
    body = Fusion("copy")
    body.add_output(body.add_input("source", (), source.buffer.dtype))
    axes = [[axis] for axis, extent in enumerate(source.layout.shape) if extent != 1]
    segment = Segment(source.layout.shape, body, {"source": source}, {"destination": destination}, reasons=(reason,))
    return segment.regrouped(axes)


def unique_name(text: str, taken: Container[str]) -> str:
    """Turn any text into an ASCII identifier that is not yet taken, so that it stays a name in generated code."""
    stem = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")[:40] or "value"
    name = stem = f"v{stem}" if stem[0].isdigit() else stem
    count = 1
    while name in taken:
        count += 1
        name = f"{stem}_{count}"
    return name
