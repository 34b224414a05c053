"""Tensor maps: the driver's rules for them, and the boxes that TMA moves."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from fuser.codegen.boundary import TensorMap
from fuser.simulator.errors import Fault
from fuser.simulator.formats import Array
from fuser.simulator.memory import CHUNK, GlobalSpace, swizzle

TENSOR_MAP_BYTES = 128


def broken_rule(tensor: TensorMap) -> str | None:
    """Why cuTensorMapEncodeTiled would refuse this map, if it would."""
    rank = len(tensor.shape)
    if not 1 <= rank <= 5 or len(tensor.box) != rank or len(tensor.strides) != rank - 1:
        return "it needs 1 to 5 axes, a box size for each, and a stride for each but the first"
    row_bytes = tensor.box[0] * tensor.element_bytes
    rules = {
        "elements must have 1, 2, 4 or 8 bytes": tensor.element_bytes in (1, 2, 4, 8),
        "the address must be a multiple of 16": tensor.address % 16 == 0,
        "sizes must be from 1 to 2^32": all(1 <= size <= 2**32 for size in tensor.shape),
        "strides must be multiples of 16 below 2^40": all(0 <= s < 2**40 and s % 16 == 0 for s in tensor.strides),
        "box sizes must be from 1 to 256": all(1 <= size <= 256 for size in tensor.box),
        "a row of the box must be a multiple of 16 bytes": row_bytes % 16 == 0,
        "the swizzle must be 0, 32, 64 or 128": tensor.swizzle in (0, 32, 64, 128),
        "a row of the box must fit in the swizzle span": not tensor.swizzle or row_bytes <= tensor.swizzle,
    }
    return next((rule for rule, holds in rules.items() if not holds), None)


def footprint(tensor: TensorMap) -> int:
    """The shared memory that a box spans. A swizzled row takes a whole span, even if it is shorter."""
    return (tensor.swizzle or tensor.box[0] * tensor.element_bytes) * math.prod(tensor.box[1:])


def shared_chunks(tensor: TensorMap, offset: int) -> Array:
    """The offset in shared memory of each chunk of a box that is placed at `offset`."""
    phase = offset % 1024
    row_bytes, rows = tensor.box[0] * tensor.element_bytes, math.prod(tensor.box[1:])
    return _chunk_pattern(row_bytes, rows, tensor.swizzle, phase) + (offset - phase)


@functools.lru_cache(maxsize=256)
def _chunk_pattern(row_bytes: int, rows: int, span: int, start: int) -> Array:
    offsets = start + np.arange(rows)[:, None] * (span or row_bytes) + np.arange(0, row_bytes, CHUNK)
    return swizzle(offsets.ravel(), span)


class Box:
    """One box of a tensor in global memory. The part beyond the tensor's bounds reads as zero and is not written."""

    def __init__(self, tensor: TensorMap, corner: Sequence[int], memory: GlobalSpace, lane: int) -> None:
        if len(corner) != len(tensor.shape):
            raise Fault(lane, f"the tensor map has {len(tensor.shape)} axes")
        if corner[0] * tensor.element_bytes % CHUNK:
            raise Fault(lane, f"misaligned access: innermost coordinate {corner[0]} is not a multiple of 16 bytes")
        # From here on the innermost axis counts bytes, and axes run outermost first as NumPy's do.
        starts, box, shape = (
            [*axes[:0:-1], axes[0] * tensor.element_bytes] for axes in (corner, tensor.box, tensor.shape)
        )
        strides = [*tensor.strides[::-1], 1]
        address, sizes, inside = tensor.address, [], []
        for start, extent, limit, stride in zip(starts, box, shape, strides, strict=True):
            first = max(start, 0)
            size = max(min(start + extent, limit) - first, 0)
            address += first * stride
            sizes.append(size)
            inside.append(slice(first - start, first - start + size))
        self._shape, self._inside, self._rounds = box, tuple(inside), tensor.rounds_to_tf32
        self._elements: Array
        if all(sizes):
            _check_range(memory, address, sizes, strides, lane)
            self._elements = np.ndarray(sizes, np.uint8, memory.data, address - memory.base, strides)
        else:
            self._elements = np.empty(sizes, np.uint8)

    def read(self) -> Array:
        """The box, a chunk to a row."""
        box = np.zeros(self._shape, np.uint8)
        box[self._inside] = self._elements
        if self._rounds:  # To nearest, ties to even, keeping 10 of the 23 bits of the fraction.
            bits = box.view(np.uint32)
            rounded = bits + 0xFFF + (bits >> 13 & 1) & 0xFFFFE000
            bits[...] = np.where(np.isnan(box.view(np.float32)), 0x7FFFE000, rounded)
        return box.reshape(-1, CHUNK)

    def write(self, chunks: Array) -> None:
        self._elements[...] = chunks.reshape(self._shape)[self._inside]


def _check_range(memory: GlobalSpace, address: int, sizes: list[int], strides: list[int], lane: int) -> None:
    last = address + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    if memory.holds(address, last + 1):
        return
    rows = np.array([address])
    for size, stride in zip(sizes[:-1], strides[:-1], strict=True):
        rows = np.add.outer(rows, np.arange(size) * stride).ravel()
    stray = rows[memory.outside(rows, sizes[-1])]
    if len(stray):
        raise Fault(lane, f"out-of-range access: the box's row at {stray[0]:#x} is outside every argument's memory")
