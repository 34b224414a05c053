"""What a tiled kernel needs to know about its tensors at compile time. Sizes and strides are left for run time."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from fuser.ir import Fusion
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

    @classmethod
    def of(cls, name: str, window: Window, is_write: bool) -> Access:
        *batch, row_stride, column_stride = window.strides

        def vector(axis: int) -> int:
            aligned = max(1, window.alignment(axis) // window.element_bytes)
            return math.gcd(aligned, window.layout.shape[axis]) if window.strides[axis] == 1 else 1

        return cls(
            name,
            window.buffer.dtype,
            None if row_stride or is_write else 0,
            column_stride if column_stride in (0, 1) and (column_stride or not is_write) else None,
            any(batch),
            vector(-1),
            window.buffer is COUNTER,
            vector(-2) if column_stride > 1 and window.buffer is not COUNTER else 1,
        )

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

    @classmethod
    def of(cls, segment: Segment) -> TileProgram:
        return cls(
            segment.body,
            tuple(Access.of(name, window, is_write=False) for name, window in segment.reads.items()),
            tuple(Access.of(name, window, is_write=True) for name, window in segment.writes.items()),
            len(segment.shape) - 2,
        )
