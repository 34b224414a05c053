"""The warp-level matrix multiply of Ampere and later: `ldmatrix` and `mma.sync`."""

from dataclasses import dataclass

from llvmlite import ir

from fuser.codegen.formats import F32, U32, Format
from fuser.codegen.vocabulary.layout import Layout, fragment
from fuser.codegen.vocabulary.shared import swizzled
from fuser.codegen.vocabulary.staging import primitive
from fuser.codegen.vocabulary.threads import lane_index
from fuser.codegen.vocabulary.tile import WORD, Tile, ptx
from fuser.schedulers.matmul.footprint import Part


@dataclass(frozen=True)
class Mma:
    """One warp's product: `rows` of the first part of a stage, by `columns` of each of the others."""

    format: Format
    rows: int
    columns: int
    parts: tuple[Part, ...]

    def __post_init__(self) -> None:
        if self.rows % 16 or self.columns % 16 or self.format.bits != 16:
            raise ValueError(f"mma.sync cannot compute {self}")

    @property
    def layout(self) -> Layout:
        return fragment(self.rows, self.columns * (len(self.parts) - 1), 16)


@primitive
def mma_zeros(mma: Mma) -> Tile:
    return Tile(F32, mma.layout, [ir.FloatType()(0)] * len(mma.layout.positions))


@primitive
def read_fragments(mma: Mma, slot: Tile, corner: tuple[Tile, Tile], k: int) -> Tile:
    """The operands for 16 of K: four registers for every 16 rows of A from `corner`, then likewise for B's columns."""
    lane, words = lane_index(), []
    for part in mma.parts:
        tile = part.tile
        # Each group of 8 lanes addresses one 8 x 8 matrix. A's go down before along K, and B's along K first.
        across, along = (lane // 8 % 2, lane // 16)[:: -1 if part.side else 1]
        index, depth = corner[part.side] + across * 8, along * 8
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
    name = f"mma.sync.aligned.m16n8k16.row.col.f32.{mma.format.name}.{mma.format.name}.f32"
    for j in range(len(b) // 2):
        # Going back and forth lets each instruction reuse an operand of the one before.
        for i in range(len(a) // 4)[:: -1 if j % 2 else 1]:
            own = [(16 * i + row, 8 * j + column) for row in (0, 8) for column in (0, 1)]
            operands, tied = (a[4 * i : 4 * i + 4], b[2 * j : 2 * j + 2]), [held[at] for at in own]
            sums = ptx(
                name + " {{{out}}}, {{{0}}}, {{{1}}}, {{{out}}};", *operands, returns=[ir.FloatType()] * 4, tied=tied
            )
            held.update(zip(own, sums, strict=True))
    return Tile(F32, acc.layout, list(held.values()))
