"""How tensor cores spread matrices over registers, and how they multiply.

Registers come as an array of words [register, lane], and matrices as [warp, row, column]. Throughout, the four lanes
of quad q hold rows q and q + 8 of their warp's sixteen.
"""

import numpy as np

from fuser.simulator.formats import DTYPES, FORMATS, Array
from fuser.simulator.lanes import WARP

OPERAND_BYTES = {"f16": 2, "bf16": 2, "tf32": 4, "e4m3": 1, "e5m2": 1, "s8": 1, "u8": 1}
ACCUMULATORS = ("f32", "f16", "s32")


def unpack(data: Array, kind: str) -> Array:
    """The elements packed along the last axis, as float64, in which all their products are exact."""
    if kind in FORMATS:
        return FORMATS[kind].decode(data.view(FORMATS[kind].storage))
    return data.view(DTYPES[kind]).astype(np.float64)


def a_matrix(words: Array, kind: str) -> Array:
    """Registers alternate between the two rows, and each pair covers the next 16 bytes of K."""
    warps = words.shape[1] // WARP
    by_row = words.reshape(-1, 2, warps, 8, 4).transpose(2, 1, 3, 0, 4)
    return unpack(np.ascontiguousarray(by_row).reshape(warps, 16, -1), kind)


def b_matrix(words: Array, kind: str) -> Array:
    """A quad holds one column, and each register covers the next 16 bytes of K."""
    warps = words.shape[1] // WARP
    by_column = words.reshape(-1, warps, 8, 4).transpose(1, 2, 0, 3)
    return unpack(np.ascontiguousarray(by_column).reshape(warps, 8, -1), kind).swapaxes(1, 2)


def accumulator_matrix(words: Array, kind: str) -> Array:
    """Of every 8 columns a lane holds two neighbours, first in one row and then in the other."""
    if kind == "f16":
        return a_matrix(words, kind)
    warps = words.shape[1] // WARP
    by_row = words.view(DTYPES[kind]).reshape(-1, 2, 2, warps, 8, 4).transpose(3, 1, 4, 0, 5, 2)
    return by_row.reshape(warps, 16, -1)


def accumulator_words(matrix: Array, kind: str) -> Array:
    warps = len(matrix)
    words = FORMATS[kind].encode(matrix).view(np.uint32) if kind == "f16" else matrix.view(np.uint32)
    by_register = words.reshape(warps, 2, 8, -1, 4, 1 if kind == "f16" else 2).transpose(3, 1, 5, 0, 2, 4)
    return by_register.reshape(-1, warps * WARP)


def round_sums(sums: Array, kind: str, saturating: bool) -> Array:
    """What an accumulator keeps of float64 sums."""
    if kind == "f32":
        return sums.astype(np.float32)
    if kind == "f16":
        return sums.astype(np.float16).astype(np.float64)
    return (sums.clip(-(2**31), 2**31 - 1) if saturating else sums).astype(np.int64).astype(np.int32)


def sparse_columns(metadata: Array, kind: str, selector: int) -> Array:
    """For each stored element of a sparse A, its column in the dense matrix. `metadata` has a word for each lane."""
    quads = np.ascontiguousarray(metadata).reshape(-1, 8, 4)
    if OPERAND_BYTES[kind] == 1:
        # A word covers half of one row. Odd lanes hold the lower row, and lanes 2 and 3 the second half.
        halves = quads.reshape(-1, 8, 2, 2).transpose(0, 3, 1, 2)
    else:
        # A word covers half of both rows. The selector picks two lanes, of which the odd one holds the second half.
        pair = np.ascontiguousarray(quads[:, :, 2 * selector : 2 * selector + 2])
        halves = pair.view(np.uint16).reshape(-1, 8, 2, 2).transpose(0, 3, 1, 2)
    positions = (halves[..., None] >> np.arange(0, 8 * halves.itemsize, 2) & 3).reshape(len(quads), 16, -1)
    columns = positions + np.arange(positions.shape[-1]) // 2 * 4
    return columns[..., ::2] // 2 if kind == "tf32" else columns  # A tf32 element is indexed as two 16-bit halves.


def sparse_product(stored: Array, columns: Array, b: Array) -> Array:
    """A @ B for a sparse A. Rows of B that A does not select are never read, so their NaNs must not spread."""
    if not np.isfinite(b).all():
        return np.einsum("wmk,wmkn->wmn", stored, b[columns])
    dense = np.zeros((*stored.shape[:2], len(b)))
    np.add.at(dense, (*np.indices(stored.shape, sparse=True)[:2], columns), stored)
    return dense @ b
