"""The warp-level matrix multiply of Ampere and later: `ldmatrix` and `mma.sync`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from fuser.codegen.formats import U32, Format
from fuser.codegen.vocabulary.decoding import Decoder, Groups
from fuser.codegen.vocabulary.layout import SCALAR, Layout
from fuser.codegen.vocabulary.memory import words_of
from fuser.codegen.vocabulary.shared import swizzled
from fuser.codegen.vocabulary.staging import primitive
from fuser.codegen.vocabulary.threads import lane_index
from fuser.codegen.vocabulary.tile import WORD, Tile, element_type, ptx
from fuser.schedulers.matmul.footprint import Part


@dataclass(frozen=True)
class Mma:
    """One warp's product: `rows` of the first part of a stage, by `columns` of each of the others."""

    format: Format
    rows: int
    columns: int
    parts: tuple[Part, ...]

    def __post_init__(self) -> None:
        if self.rows % 16 or self.columns % 16 or self.format.bits > 16:
            raise ValueError(f"mma.sync cannot compute {self}")


@primitive
def zeros(format: Format, layout: Layout) -> Tile:
    return Tile(format, layout, Tile.constant(format, 0).elements(layout))


@primitive
def read_fragments(mma: Mma, slot: Tile, corner: tuple[Tile, Tile], k: int) -> Tile:
    """The operands for 32 bytes of K: four registers for every 16 rows of A from `corner`, then likewise for B."""
    lane, words = lane_index(), []
    for part in mma.parts:
        tile = part.tile
        # Each group of 8 lanes addresses one 8 x 8 matrix. A's go down before along K, and B's along K first.
        across, along = (lane // 8 % 2, lane // 16)[:: -1 if part.side else 1]
        index, depth = corner[part.side] + across * 8, along * (16 // tile.element_bytes)
        for first in range(0, mma.columns if part.side else mma.rows, 16):
            # Whole groups of 8 lines leave the swizzle as it is, so they can be a constant offset.
            if tile.k_major:
                offset, lines = tile.offset(index + lane % 8, depth + k), first
            else:
                offset, lines = tile.offset(index + first, depth + lane % 8), k
            text = f"ldmatrix.sync.aligned.m8n8.x4{'' if tile.k_major else '.trans'}.shared.b16"
            address, constant = slot + swizzled(offset, tile.swizzle), part.offset + lines * tile.swizzle
            words += ptx(text + " {{{out}}}, [{0}+{1}];", address, constant, returns=[WORD] * 4)
    return Tile(U32, Layout(None, tuple(range(len(words)))), words)


@primitive
def mma_sync(mma: Mma, acc: Tile, fragments: Tile) -> Tile:
    a, b = fragments.registers[: mma.rows // 4], fragments.registers[mma.rows // 4 :]
    held = dict(zip(acc.layout.positions, acc.registers, strict=True))
    for j in range(len(b) // 2):
        # Going back and forth lets each instruction reuse an operand of the one before.
        for i in range(len(a) // 4)[:: -1 if j % 2 else 1]:
            _multiply(mma.format, held, (16 * i, 16 * i + 8), 8 * j, a[4 * i : 4 * i + 4], b[2 * j : 2 * j + 2])
    return Tile(acc.format, acc.layout, list(held.values()))


@primitive
def mma_decoded(decoder: Decoder, acc: Tile, codes: Tile, factors: Sequence[Tile], activations: Tile) -> Tile:
    """Add the product of some rows' codes, and of activations that the thread holds at the same places in K.

    A sum does not depend on its order, so each thread's neighbours along K can fill its places in the instruction.
    """
    held, groups = dict(zip(acc.layout.positions, acc.registers, strict=True)), Groups(factors)
    rows, depths, size = codes.layout.rows or (), activations.layout.columns or (), decoder.bits // 4
    words = {row: [Tile(U32, SCALAR, [x]) for x in own] for row, own in _by_row(codes).items()}
    for i in range(0, len(depths) // 2, 2):
        for two_rows in zip(rows[::2], rows[1::2], strict=True):
            a = [
                decoder.pair(words[row][pair // 4 * size :][:size], pair % 4, *groups.at(row, depths[2 * pair]))
                for pair in (i, i + 1)
                for row in two_rows
            ]
            for token, own in _by_row(activations).items():
                _multiply(decoder.to, held, two_rows, token, a, own[i : i + 2])
    return Tile(acc.format, acc.layout, list(held.values()))


def _by_row(tile: Tile) -> dict[int, list[ir.Value]]:
    rows, words = tile.layout.rows or (0,), words_of(tile, tile.layout)
    return {row: words[i * len(words) // len(rows) :][: len(words) // len(rows)] for i, row in enumerate(rows)}


def _multiply(
    format: Format,
    held: dict[tuple[int, int], ir.Value],
    rows: Sequence[int],
    left: int,
    a: Sequence[Any],
    b: Sequence[Any],
) -> None:
    """One instruction, on the sums that `held` has for two rows and for two columns from `left`."""
    own, sums = [(row, left + column) for row in rows for column in (0, 1)], format.sums
    types = ".".join(x.suffix for x in (sums, format, format, sums))
    name = f"mma.sync.aligned.m16n8k{32 // format.bytes}.row.col.{types}"
    text, tied = name + " {{{out}}}, {{{0}}}, {{{1}}}, {{{out}}};", [held[at] for at in own]
    held.update(zip(own, ptx(text, a, b, returns=[element_type(sums)] * 4, tied=tied), strict=True))
