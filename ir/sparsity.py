"""2:4 sparsity in the layout that Hopper's tensor cores read, which is that of CUTLASS's Sm90 compressor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch

from fuser.ir import build
from fuser.ir.build import cast, spread
from fuser.ir.dtypes import FP8S, HALF, dtype_name
from fuser.ir.errors import IRError
from fuser.ir.formats import FORMATS, LOGICAL_DTYPES, Parts, QuantizedFormat, Scaled, Spec, elementwise, rounded_up
from fuser.ir.node import Node, Shape
from fuser.ir.views import Permute

CODE_DTYPES = (*LOGICAL_DTYPES, *FP8S, torch.int8, torch.uint8)
TILE_ROWS = 64
"""Metadata comes in tiles of this many rows by `block_k` columns. Those of one range of columns lie together."""
BAND_ROWS = 16
"""A tile is made of bands, one for each warp of the warpgroup that multiplies it."""
VALUE_ALIGNMENT = 16
"""In bytes, of each row of values."""


@dataclass(frozen=True)
class Sparse24(QuantizedFormat):
    """Two values of each four along a row, or one of each two in fp32, and a nibble that says which they are.

    The values are plain, or the codes of the 8-bit format `values`. A tensor's own format has `block_k` and
    `code_dtype` filled in.
    """

    values: Scaled | None = None
    block_k: int | None = None
    code_dtype: torch.dtype | None = None
    writer: ClassVar[str] = "copy_(fuser.sparsify(...)) outside a fusion"

    def __post_init__(self) -> None:
        if self.values is not None:
            if not isinstance(self.values, Scaled):
                raise IRError(f"Sparse24 holds plain values, or those of FP8 or Int8, not {self.values!r}")
            if self.code_dtype not in (None, wanted := self.values.code_dtype):
                raise IRError(f"values in {self.values} are {dtype_name(wanted)}, not {dtype_name(self.code_dtype)}")
            object.__setattr__(self, "code_dtype", wanted)
        if self.code_dtype is None:
            return
        name = dtype_name(self.code_dtype)
        if self.code_dtype not in CODE_DTYPES:
            raise IRError(f"Sparse24 holds {', '.join(map(dtype_name, CODE_DTYPES))}, not {name}")
        small, middle, large = legal = [size // self.itemsize for size in (64, 128, 256)]
        if self.block_k is None:
            object.__setattr__(self, "block_k", self.tile_columns)
        elif type(self.block_k) is not int or self.block_k not in legal:
            raise IRError(f"`block_k` for {name} must be {small}, {middle} or {large}, not {self.block_k!r}")

    def __repr__(self) -> str:
        shown = {"values": self.values, "block_k": self.block_k, "code_dtype": None if self.values else self.code_dtype}
        return f"Sparse24({', '.join(f'{name}={x}' for name, x in shown.items() if x)})"

    @property
    def stored_dtype(self) -> torch.dtype:
        """`code_dtype`, which must have been filled in."""
        if self.code_dtype is None:
            raise IRError(f"{self} does not say what dtype it holds; fuser.sparsify and SparseTensor fill that in")
        return self.code_dtype

    @property
    def itemsize(self) -> int:
        return self.stored_dtype.itemsize

    @property
    def tile_columns(self) -> int:
        """`block_k`, or its default."""
        return self.block_k or 128 // self.itemsize

    @property
    def group(self) -> int:
        """How many columns one nibble describes. Half of them are kept."""
        return 2 if self.itemsize == 4 else 4

    @property
    def row_bytes(self) -> int:
        """The metadata of one row of a tile."""
        return self.tile_columns // (2 * self.group)

    @property
    def logical_dtypes(self) -> tuple[torch.dtype, ...]:
        """Plain values stand for themselves, except that fp32 ones may be narrowed, and 16-bit ones widened."""
        if self.values or self.code_dtype is None or self.code_dtype == torch.float32:
            return LOGICAL_DTYPES
        return (self.code_dtype, torch.float32) if self.code_dtype in HALF else (self.code_dtype,)

    def values_shape(self, shape: Shape, transposed: bool = False) -> Shape:
        rows, kept = shape[0], shape[1] // 2
        return rounded_up((kept, rows) if transposed else (rows, kept), (1, VALUE_ALIGNMENT // self.itemsize))

    def metadata_shape(self, shape: Shape) -> Shape:
        """It only gives the size. `metadata_axes` gives the order."""
        return rounded_up((shape[0], -(-shape[1] // (2 * self.group))), (TILE_ROWS, self.row_bytes))

    def metadata_axes(self, shape: Shape) -> Shape:
        """The metadata as it is stored: by tiles along K, by bands, and then within a band."""
        rows, pitch = self.metadata_shape(shape)
        return pitch // self.row_bytes, rows // BAND_ROWS, *self.band_axes

    @property
    def band_axes(self) -> Shape:
        """With values wider than a byte, a thread's word has two bytes of row r and two of row r + 8.

        The next two of both rows are another thread's, in the other half of the band.
        """
        return (BAND_ROWS, self.row_bytes) if self.itemsize == 1 else (2, 8, self.row_bytes // 4, 2, 2)

    @property
    def matrix_order(self) -> Permute:
        """From `metadata_axes` to the order of the matrix's own rows and columns."""
        return Permute((1, 2, 0, 3) if self.itemsize == 1 else (1, 5, 3, 0, 4, 2, 6))

    def check_shape(self, shape: Shape) -> None:
        if len(shape) != 2 or shape[1] % self.group:
            raise IRError(f"{self} needs a matrix [M, K] with K a multiple of {self.group}, not {list(shape)}")

    def specs(self, shape: Shape) -> Parts[Spec]:
        self.check_shape(shape)
        return Parts(
            Spec([self.values_shape(shape)], [self.stored_dtype]),
            self.values.specs(shape).scale if self.values else None,
            metadata=Spec([self.metadata_shape(shape)], [torch.uint8]),
        )

    def encode(self, x: Node, dtype: torch.dtype, tensor_scale: Node | None, random: Node | None) -> Parts[Node]:
        raise IRError(f"quantize cannot make {self}; use fuser.sparsify")

    def decode(self, parts: Parts[Node], shape: Shape) -> Node:
        assert parts.metadata
        column, kept = cast(build.iota(shape[1]), torch.int32), self.group // 2
        is_odd_group = cast(elementwise("ne", elementwise("bitwise_and", column, self.group), 0), torch.int32)
        pairs = spread(self._in_matrix_order(parts.metadata, shape), (1, 2 * self.group), shape)
        nibble = elementwise("nibble", pairs, is_odd_group)
        # Each half of a nibble is a position among four. An fp32 value counts as two halves.
        position = elementwise("mul", elementwise("bitwise_and", column, self.group - 1), 4 // self.group)
        dense: build.Operand = 0.0
        for slot in reversed(range(kept)):
            stored = build.slice_axis(parts.codes, 1, slice(slot, shape[1] // 2, kept))
            index = elementwise("bitwise_and", nibble, 3 * 4**slot)
            is_here = elementwise("eq", index, elementwise("mul", position, 4**slot))
            dense = elementwise("where", is_here, cast(spread(stored, (1, self.group), shape), torch.float32), dense)
        assert isinstance(dense, Node)
        return self.values.decode(Parts(dense, parts.scale), shape) if self.values else dense

    def as_blocks(self, parts: Parts[Node], shape: Shape) -> tuple[Node, Node]:
        """Views that give each element of the matrix its place among the values, and its tile of the metadata."""
        assert parts.metadata
        values = build.slice_axis(parts.codes, 1, slice(shape[1] // 2))
        across, size = self.metadata_axes(shape)[0], TILE_ROWS * self.row_bytes
        starts = build.slice_axis(build.reshape(parts.metadata, (across, -1)), 1, slice(0, None, size))
        tiles = build.permute(starts, (1, 0))
        return spread(values, (1, 2), shape), spread(tiles, (TILE_ROWS, self.tile_columns), shape)

    def _in_matrix_order(self, metadata: Node, shape: Shape) -> Node:
        """A byte for each two groups of each row."""
        stored = build.reshape(metadata, self.metadata_axes(shape))
        padded = build.reshape(Node(self.matrix_order, stored), metadata.shape)
        rows = build.slice_axis(padded, 0, slice(shape[0]))
        return build.slice_axis(rows, 1, slice(-(-shape[1] // (2 * self.group))))


def values_format(format: QuantizedFormat | None) -> QuantizedFormat | None:
    """The format of the values that are stored, or None if they are plain."""
    return format.values if isinstance(format, Sparse24) else format


EVERY_FORMAT = FORMATS | {Sparse24.__name__: Sparse24}
