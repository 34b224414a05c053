"""What a tiled kernel needs to know about its tensors at compile time. Sizes and strides are left for run time."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from fuser.ir import FUNCTIONS, Fusion, Node
from fuser.ir.arithmetic import Elementwise
from fuser.ir.assembly import Tiling
from fuser.ir.blocks import WHOLE
from fuser.schedulers.choice import ceil_div
from fuser.schedulers.segment import COUNTER, Segment, Window


@dataclass(frozen=True)
class Access:
    """How a tile of an iteration space of shape (*batch, rows, columns) touches one tensor."""

    name: str
    dtype: torch.dtype
    row_stride: int | None
    """0 if the tensor is the same in every row, or None for a run-time stride."""
    column_stride: int | None
    """0 if the tensor is the same in every column, 1 if it is contiguous, or None for a run-time stride."""
    batched: bool
    vector: int
    """How many neighbouring columns one aligned instruction can move."""
    is_counter: bool = False
    vector_down: int = 1
    """For a tensor that lies transposed: how many neighbouring rows one aligned instruction can move."""
    block: tuple[int, ...] = (1, 1)
    """How many rows and columns share an element. Strides and vectors count such elements."""
    is_tiled: bool = False
    is_padded: bool = False

    @classmethod
    def of(cls, name: str, window: Window, is_write: bool) -> Access:
        *batch, _, column_stride = window.strides

        def vector(axis: int) -> int:
            aligned = Tiling.tile[1] if window.pitch else max(1, window.alignment(axis) // window.element_bytes)
            count = ceil_div(window.layout.shape[axis], window.block(axis))
            return math.gcd(aligned, window.buffer.alignment, count) if window.strides[axis] == 1 else 1

        def is_constant(axis: int) -> bool:
            """A result does not count as such just because there is one row, so that M = 1 needs no other kernel."""
            return not window.strides[axis] and (not is_write or window.layout.shape[axis] > 1)

        return cls(
            name,
            window.buffer.dtype,
            0 if is_constant(-2) else None,
            0 if is_constant(-1) else 1 if column_stride == 1 else None,
            any(batch),
            vector(-1),
            window.buffer is COUNTER,
            vector(-2) if column_stride > 1 and window.buffer is not COUNTER and not window.blocks else 1,
            (window.block(-2), window.block(-1)),
            bool(window.pitch),
            window.padding is not None,
        )

    @property
    def spans(self) -> tuple[int, ...]:
        """The block, or all of an axis that the tensor does not vary along."""
        return self.block[0] if self.varies_by_row else WHOLE, self.block[1] if self.varies_by_column else WHOLE

    @property
    def varies_by_row(self) -> bool:
        return self.row_stride != 0

    @property
    def varies_by_column(self) -> bool:
        return self.column_stride != 0

    @property
    def is_full(self) -> bool:
        return self.varies_by_row and self.varies_by_column

    @property
    def is_streamed(self) -> bool:
        """Whether neighbouring columns lie side by side in memory, so that whole cache lines are read."""
        return self.column_stride == 1 and self.block[1] <= 2 and not self.is_counter

    @property
    def is_dense(self) -> bool:
        """Whether every index has an element of its own."""
        return self.spans == (1, 1) and not self.is_tiled

    @property
    def is_row(self) -> bool:
        """Whether the tensor is one row repeated, as a bias is."""
        return self.varies_by_column and not self.varies_by_row


@dataclass(frozen=True)
class TileProgram:
    """A segment of shape (*batch, rows, columns), less everything that may change without a recompilation."""

    body: Fusion
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    batch_rank: int
    folds: tuple[tuple[int, ...], ...]
    """Each reduction's block, along rows and along columns."""
    multiples: tuple[int, ...]
    """A factor of the rows and one of the columns, as far as reductions gain from knowing them."""

    @property
    def accesses(self) -> tuple[Access, ...]:
        return *self.reads, *self.writes

    @classmethod
    def of(cls, segment: Segment) -> TileProgram:
        folds = tuple(fold.block[-2:] for fold in segment.folds)
        units = [
            max(size if size != WHOLE else run for size in (1, *sizes))
            for run, *sizes in zip((1, 8), *folds, strict=True)
        ]
        return cls(
            segment.body,
            tuple(Access.of(name, window, is_write=False) for name, window in segment.reads.items()),
            tuple(Access.of(name, window, is_write=True) for name, window in segment.writes.items()),
            len(segment.shape) - 2,
            folds,
            tuple(map(math.gcd, segment.shape[-2:], units)),
        )


def instructions_of(node: Node) -> int:
    """Roughly what one element of a body's node costs."""
    return FUNCTIONS[node.op.function].instructions if isinstance(node.op, Elementwise) else int(bool(node.inputs))
