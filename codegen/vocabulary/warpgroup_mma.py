"""Hopper's asynchronous warpgroup matrix multiply."""

from dataclasses import dataclass

from llvmlite import ir

from fuser.codegen.formats import F32, U64, Format
from fuser.codegen.vocabulary.convert import convert
from fuser.codegen.vocabulary.layout import Layout, fragment
from fuser.codegen.vocabulary.staging import primitive
from fuser.codegen.vocabulary.tile import Registers, Tile, ptx
from fuser.schedulers.matmul.footprint import OperandTile

_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}


class Pending(Registers):
    """An accumulator that the tensor cores may still be writing. It has no arithmetic: only `wgmma_wait` reads it."""


@dataclass(frozen=True)
class Wgmma:
    """One warpgroup's product for one stage: `rows` x `columns` of the operand tiles `a` and `b`."""

    format: Format
    rows: int
    columns: int
    a: OperandTile
    b: OperandTile

    def __post_init__(self) -> None:
        untransposable = self.format.bits != 16 and not (self.a.k_major and self.b.k_major)
        if untransposable or self.rows % 64 or self.columns % 8 or self.columns > 256 or self.a.depth != self.b.depth:
            raise ValueError(f"wgmma cannot compute {self}")

    @property
    def layout(self) -> Layout:
        return fragment(self.rows, self.columns)

    @property
    def depth(self) -> int:
        """One instruction multiplies 32 bytes of K."""
        return 32 // self.format.bytes

    def text(self, accumulate: bool) -> str:
        shape, types = f"m64n{self.columns}k{self.depth}", f"f32.{self.format.name}.{self.format.name}"
        transposes = f", {int(not self.a.k_major)}, {int(not self.b.k_major)}" if self.format.bits == 16 else ""
        operands = f"{{{{{{out}}}}}}, {{0}}, {{1}}, {int(accumulate)}, 1, 1{transposes}"
        return f"wgmma.mma_async.sync.aligned.{shape}.{types} {operands};"


@primitive
def wgmma_start(mma: Wgmma, a: Tile, b: Tile) -> Pending:
    """Begin a sum with the product of the tiles at two shared addresses."""
    return _issue(mma, [], a, b)


@primitive
def wgmma(mma: Wgmma, acc: Pending, a: Tile, b: Tile) -> Pending:
    """Add the product of the tiles at two shared addresses to a sum."""
    return _issue(mma, acc.registers, a, b)


@primitive
def wgmma_retire_previous() -> None:
    """Wait until every product but the latest has finished reading its stage."""
    ptx("wgmma.wait_group.sync.aligned 1;")


@primitive
def wgmma_wait(acc: Pending) -> Tile:
    """The registers pass through the wait, so that no read of them can move above it."""
    kinds = [register.type for register in acc.registers]
    return Tile(acc.format, acc.layout, ptx("wgmma.wait_group.sync.aligned 0;", returns=kinds, tied=acc.registers))


def _issue(mma: Wgmma, registers: list[ir.Value], a: Tile, b: Tile) -> Pending:
    # Within each 64 rows, the instruction lists registers by group of 8 columns, then by row, then by column.
    positions = mma.layout.positions
    held = dict(zip(positions, registers, strict=False))
    order = sorted(positions, key=lambda at: (at[0] // 64, at[1] // 8, at))
    count = mma.columns // 2
    ptx("wgmma.fence.sync.aligned;")
    for k in range(0, mma.a.depth, mma.depth):
        for top in range(0, mma.rows, 64):
            own = order[top // 64 * count :][:count]
            tied = [held[at] for at in own if at in held]
            descriptors = _descriptor(mma.a, a, top, k), _descriptor(mma.b, b, 0, k)
            results = ptx(mma.text(accumulate=bool(tied)), *descriptors, returns=[ir.FloatType()] * count, tied=tied)
            held.update(zip(own, results, strict=True))
    ptx("wgmma.commit_group.sync.aligned;")
    return Pending(F32, mma.layout, [held[at] for at in positions])


def _descriptor(tile: OperandTile, address: Tile, index: int, k: int) -> Tile:
    """The PTX manual's matrix descriptor: start, leading offset and stride offset in 16-byte units, and the swizzle.

    The stride offset spans 8 lines. The leading offset spans a panel, and only a tile that is not K-major uses it.
    """
    leading = 1 if tile.k_major else tile.panel_bytes // 16
    low = ((address & 0x3FFFF) >> 4) + (tile.offset(index, k) // 16 + (leading << 16))
    return convert(U64, low) | (8 * tile.swizzle // 16 << 32 | _SWIZZLE_CODES[tile.swizzle] << 62)
