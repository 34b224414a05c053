"""Matrix descriptors: where `wgmma` finds an operand in shared memory."""

import functools
from typing import NamedTuple

import numpy as np

from fuser.simulator.errors import Fault
from fuser.simulator.formats import Array
from fuser.simulator.instructions.fragments import unpack
from fuser.simulator.memory import CHUNK, SHARED_START, SharedSpace, swizzle

SWIZZLE_SPANS = (0, 128, 64, 32)


class SharedOperand(NamedTuple):
    """The shape of A or B. `extent` is M or N, and `depth_bytes` is K in bytes."""

    kind: str
    extent: int
    depth_bytes: int
    transposed: bool

    def locate(self, shared: SharedSpace, block: int, lane: int, descriptor: int) -> Array:
        """The offsets of the operand's chunks, checked."""
        if descriptor >> 49 & 7:
            raise Fault(lane, f"descriptor {descriptor:#x} has a base offset, which is not modelled")
        chunks, lowest, highest = _chunks(self, descriptor)
        if lowest < SHARED_START or highest + CHUNK > SHARED_START + shared.size:
            raise Fault(
                lane,
                f"out-of-range access: descriptor {descriptor:#x} reaches from {lowest:#x} to {highest + CHUNK:#x}, "
                f"outside {shared.extent()}",
            )
        offsets = chunks + block * shared.pitch
        shared.require_fenced(lane, offsets)
        return offsets

    def read(self, shared: SharedSpace, offsets: Array) -> Array:
        """The operand as [M or N, K]."""
        matrix = unpack(shared.read(offsets, CHUNK).reshape(len(offsets), -1), self.kind)
        return matrix.T if self.transposed else matrix


@functools.lru_cache(maxsize=1024)
def _chunks(operand: SharedOperand, descriptor: int) -> tuple[Array, int, int]:
    """The address of each chunk as [row, chunk], and the least and greatest.

    Memory is tiled by atoms of 8 rows, each row one swizzle span long, or one chunk if there is no swizzle. A row runs
    along K, or along M or N if the operand is transposed.
    """
    start, leading, stride = ((descriptor >> shift & 0x3FFF) * CHUNK for shift in (0, 16, 32))
    span = SWIZZLE_SPANS[descriptor >> 62]
    rows, row_bytes = operand.extent, operand.depth_bytes
    if operand.transposed:  # Only 16-bit types can be.
        rows, row_bytes = operand.depth_bytes // 2, operand.extent * 2
        if not span:
            leading, stride = stride, leading
    pitch = span or CHUNK
    row, byte = np.arange(rows)[:, None], np.arange(0, row_bytes, CHUNK)
    addresses = swizzle(start + row // 8 * stride + row % 8 * pitch + byte // pitch * leading + byte % pitch, span)
    return addresses, int(addresses.min()), int(addresses.max())
