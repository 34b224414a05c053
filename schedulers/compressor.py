"""How the 2:4 compressor shares out a matrix.

A line is a row of the input as it is stored, so it is a column of the matrix if that is transposed. Each thread takes a
chunk of 16 bytes from each of a few neighbouring lines. A block gathers its metadata in shared memory.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from fuser.ir.node import Shape, Strided
from fuser.ir.sparsity import BAND_ROWS, Sparse24
from fuser.schedulers.segment import ALIGNMENT

CHUNK = ALIGNMENT
THREADS = 256
FEWEST_ACROSS, MOST_ACROSS = 16, 32
"""Threads along a line. The fewest span the largest `block_k`."""


@dataclass(frozen=True)
class CompressorDesign:
    format: Sparse24
    transposed: bool
    prunes: bool
    access_bytes: int
    """The widest load that the input's address, pitch and length allow."""
    threads: tuple[int, int]
    """Down the lines, and along them."""
    repeats: int
    """How many lines a thread takes."""
    registers: int
    """Left to itself, ptxas saves registers by putting off loads until earlier ones have been used."""

    @classmethod
    def choose(
        cls, format: Sparse24, transposed: bool, prunes: bool, access_bytes: int, length: int
    ) -> CompressorDesign:
        """For lines of `length` elements."""
        across = FEWEST_ACROSS if length * format.itemsize <= FEWEST_ACROSS * CHUNK else MOST_ACROSS
        down, repeats, registers = THREADS // across, 2, 32
        if transposed:  # A thread needs 8 lines to make a byte of metadata, and a block takes whole tiles of that.
            repeats, registers = 8, 64
            down = max(down // 2, format.tile_columns // repeats)
            across = min(across, THREADS // down)
        return cls(format, transposed, prunes, access_bytes, (down, across), repeats, registers + 16 * prunes)

    def oriented(self, pair: tuple[Any, Any]) -> tuple[Any, Any]:
        """Turn lines and places along them into the matrix's rows and columns, or the other way round."""
        return (pair[1], pair[0]) if self.transposed else pair

    @property
    def run(self) -> int:
        """The elements in a chunk."""
        return CHUNK // self.format.itemsize

    @property
    def unit_bytes(self) -> int:
        """What a load brings into one register."""
        return min(self.access_bytes, 4)

    @property
    def thread_tile(self) -> Shape:
        return self.oriented((self.repeats, self.run))

    @property
    def block_tile(self) -> Shape:
        return self.oriented((self.threads[0] * self.repeats, self.threads[1] * self.run))

    @property
    def staging(self) -> Strided:
        """A block's metadata in shared memory. A gap follows each band, so that neighbours fall in other banks."""
        rows, columns = self.block_tile
        axes = (columns // self.format.tile_columns, rows // BAND_ROWS, *self.format.band_axes)
        pitch = BAND_ROWS * self.format.row_bytes + CHUNK
        return Strided(axes, (axes[1] * pitch, pitch, *Strided.dense(axes[2:]).strides))

    @property
    def shared_bytes(self) -> int:
        return self.staging.span

    @property
    def blocks_per_sm(self) -> int:
        return 2**16 // (self.registers * math.prod(self.threads))

    def staged_at(self, row: Any, column: Any) -> Any:
        """Where in `staging` an element's nibble goes. These may be ints or a kernel's own values.

        Every size is a power of two, so the offsets of a thread's origin and of an element of its tile add up.
        """
        layout, offset = self.format.matrix_order.apply(self.staging), 0
        index = (row * self.block_tile[1] + column) // (2 * self.format.group)
        for extent, stride in zip(layout.shape[::-1], layout.strides[::-1], strict=True):
            index, offset = index // extent, index % extent * stride + offset
        return offset
