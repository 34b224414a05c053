"""Hopper's asynchronous warpgroup matrix multiply."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from llvmlite import ir

from fuser.codegen.formats import F32, U32, U64, Format
from fuser.codegen.vocabulary.convert import convert
from fuser.codegen.vocabulary.decoding import Decoder, Groups
from fuser.codegen.vocabulary.layout import SCALAR, Layout, fragment
from fuser.codegen.vocabulary.shared import swizzled
from fuser.codegen.vocabulary.staging import primitive
from fuser.codegen.vocabulary.threads import lane_index, thread_index
from fuser.codegen.vocabulary.tile import WORD, Registers, Tile, element_type, ptx
from fuser.schedulers.matmul.footprint import MetadataTile, OperandTile

_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}


class Pending(Registers):
    """An accumulator that the tensor cores may still be writing. It has no arithmetic: only `wgmma_wait` reads it."""


@dataclass(frozen=True)
class Wgmma:
    """One warpgroup's product for one stage: `columns` of the tile `b`, by 64 rows of `a` from each of `tops`."""

    format: Format
    tops: tuple[int, ...]
    columns: int
    depth: int
    a: OperandTile
    b: OperandTile
    metadata: MetadataTile | None = None
    """If A is sparse."""

    def __post_init__(self) -> None:
        untransposable = self.format.bits != 16 and not (self.a.k_major and self.b.k_major)
        if untransposable or self.columns % 8 or self.columns > 256 or self.depth % self.step:
            raise ValueError(f"wgmma cannot compute {self}")

    @property
    def layout(self) -> Layout:
        return fragment(64 * len(self.tops), self.columns)

    @property
    def step(self) -> int:
        """One instruction multiplies 32 bytes of A."""
        return 32 // self.format.bytes * self.spread

    @property
    def spread(self) -> int:
        """How much of K each of A's values stands for."""
        return 2 if self.metadata else 1

    def text(self, accumulate: bool, a_in_registers: bool) -> str:
        format, transposes = self.format, [int(not self.a.k_major), int(not self.b.k_major)][a_in_registers:]
        shape, types = f"m64n{self.columns}k{self.step}", f"{format.sums.suffix}.{format.suffix}.{format.suffix}"
        operands = ["{{{out}}}", "{{{0}}}" if a_in_registers else "{0}", "{1}", *["{2}", 0] * bool(self.metadata)]
        operands += [int(accumulate), *[1, 1] * (format.sums == F32), *transposes * (format.bits == 16)]
        name = "wgmma.mma_async.sp" if self.metadata else "wgmma.mma_async"
        return f"{name}.sync.aligned.{shape}.{types} {', '.join(map(str, operands))};"


@primitive
def read_metadata(mma: Wgmma, address: Tile, first: int, stop: int) -> Tile:
    """The thread's word of metadata for each instruction between two depths.

    The PTX manual gives a 16-bit instruction 16 columns of rows r and r + 8, and an 8-bit one 32 columns of one row.
    """
    tile, lane = mma.metadata, lane_index()
    assert tile
    layout, pitch = Layout(mma.tops, tuple(range(first, stop, mma.step))), tile.block_k // 8
    offsets = [tile.offset(top % tile.rows, k, top // tile.rows) for top, k in layout.positions]
    start = address + (thread_index() // 32 % 4 * 16 + lane // 4) * pitch

    def read(bits: int, start: Tile, offset: int) -> Tile:
        return Tile(U32, SCALAR, ptx(f"ld.shared.u{bits} " + "{out}, [{0}+{1}];", start, offset, returns=[WORD]))

    if tile.is_for_bytes and mma.format.bits == 16:
        start += lane % 2 * 2
        words = [read(16, start, offset) | read(16, start, offset + 8 * pitch) << 16 for offset in offsets]
    else:
        start += lane % 2 * (8 * pitch) + lane // 2 % 2 * (4 * tile.is_for_bytes)
        words = [read(32, start, offset) for offset in offsets]
    return Tile(U32, layout, [word.scalar for word in words])


@primitive
def wgmma_start(mma: Wgmma, a: Tile, b: Tile, metadata: Tile | None = None) -> Pending:
    """Begin a sum with the product of the tiles at two shared addresses: if A is sparse, as far as `metadata` goes."""
    return _issue(mma, [], a, b, metadata)


@primitive
def wgmma(mma: Wgmma, acc: Pending, a: Tile, b: Tile, metadata: Tile | None = None) -> Pending:
    """As `wgmma_start`, but adds to a sum."""
    return _issue(mma, acc.registers, a, b, metadata)


@primitive
def wgmma_retire_previous() -> None:
    """Wait until every product but the latest has finished reading its stage."""
    ptx("wgmma.wait_group.sync.aligned 1;")


@primitive
def wgmma_retire_all() -> None:
    ptx("wgmma.wait_group.sync.aligned 0;")


@primitive
def wgmma_wait(acc: Pending) -> Tile:
    """The registers pass through the wait, so that no read of them can move above it."""
    kinds = [register.type for register in acc.registers]
    return Tile(acc.format, acc.layout, ptx("wgmma.wait_group.sync.aligned 0;", returns=kinds, tied=acc.registers))


@primitive
def keep_order() -> None:
    """ptxas moves no instruction across this event, which is otherwise only a signal to profilers."""
    ptx("pmevent 0;")


@primitive
def promote(total: Tile, product: Tile, corner: tuple[int, int], scale: Tile, top: int) -> Tile:
    """Add a product, times the scales from row `top` of their tile, to the part of a total that starts at `corner`."""
    totals = dict(zip(total.layout.positions, total.registers, strict=True))
    scales = replace(product.layout, rows=tuple(top + row for row in product.layout.rows or ())).indices_in(
        scale.layout
    )
    for (row, column), value, index in zip(product.layout.positions, product.registers, scales, strict=True):
        at = corner[0] + row, corner[1] + column
        # As plain arithmetic, NVVM would put this off until the next product is live too.
        operands = value, scale.registers[index], totals[at]
        (totals[at],) = ptx("fma.rn.f32 {out}, {0}, {1}, {2};", *operands, returns=[value.type])
    return Tile(F32, total.layout, list(totals.values()))


def _issue(mma: Wgmma, registers: list[ir.Value], a: Tile, b: Tile, metadata: Tile | None) -> Pending:
    sums = _Sums(mma, registers, b)
    with sums.batch(metadata):
        for k in range(0, mma.depth, mma.step) if metadata is None else metadata.layout.columns or ():
            for number, top in enumerate(mma.tops):
                sums.add(number, k, _descriptor(mma.a, a, top, k // mma.spread))
    return sums.pending


class _Sums:
    """An accumulator's registers while instructions are being issued. The first instruction on each overwrites it."""

    def __init__(self, mma: Wgmma, registers: Sequence[ir.Value], b: Tile) -> None:
        self._mma, self._b, self._held = mma, b, dict(zip(mma.layout.positions, registers, strict=False))
        # Within each 64 rows, the instruction lists registers by group of 8 columns, then by row, then by column.
        self._order = sorted(mma.layout.positions, key=lambda at: (at[0] // 64, at[1] // 8, at))

    @contextmanager
    def batch(self, metadata: Tile | None) -> Iterator[None]:
        self._words = {} if metadata is None else dict(zip(metadata.layout.positions, metadata.registers, strict=True))
        ptx("wgmma.fence.sync.aligned;")
        yield
        ptx("wgmma.commit_group.sync.aligned;")

    def add(self, number: int, k: int, a: Tile | list[Tile]) -> None:
        """One instruction on the n-th 64 rows, from depth `k`. A is a descriptor, or four registers."""
        mma, count = self._mma, self._mma.columns // 2
        own = self._order[number * count :][:count]
        tied = [self._held[at] for at in own if at in self._held]
        text, kinds = mma.text(bool(tied), isinstance(a, list)), [element_type(mma.format.sums)] * count
        operands = a, _descriptor(mma.b, self._b, 0, k), *([self._words[mma.tops[number], k]] if mma.metadata else [])
        self._held.update(zip(own, ptx(text, *operands, returns=kinds, tied=tied), strict=True))

    @property
    def pending(self) -> Pending:
        layout = self._mma.layout
        return Pending(self._mma.format.sums, layout, [self._held[at] for at in layout.positions])


@dataclass(frozen=True)
class Decoding:
    """How a warpgroup decodes A: `depth` of K at a time, with each lane holding the groups for a `share` of a stage."""

    decoder: Decoder
    depth: int
    share: int


@primitive
def wgmma_decoded(
    mma: Wgmma,
    decoding: Decoding,
    addresses: Sequence[Tile],
    factors: Sequence[Sequence[Tile]],
    acc: Pending | None = None,
) -> Pending:
    """As `wgmma` or `wgmma_start`, where A is a tile of codes, made of one part for each of the prepared `factors`.

    `addresses` are those of A, B and any metadata. B must keep its order along K, so each lane reads all of its rows'
    codes and picks out its own pairs. Afterwards only the last `depth` of products may still be in flight.
    """
    (a, b, *metadata), spread, depth = addresses, mma.spread, decoding.depth
    decoder, tile, sums = decoding.decoder, mma.a, _Sums(mma, acc.registers if acc else [], b)
    groups, per_part = [Groups(own, decoding.share) for own in factors], len(mma.tops) // len(factors)
    own_line = thread_index() // 32 % 4 * 16 + lane_index() // 4
    start, index, size = swizzled(a + own_line * tile.swizzle, tile.swizzle), lane_index() % 4, decoder.bits // 4

    def read(first: int) -> dict[int, list[Tile]]:
        """Each row's words from depth `first`."""
        rows: dict[int, list[Tile]] = {top + half: [] for top in mma.tops for half in (0, 8)}
        positions = range(first * size // 2 // spread, (first + depth) * size // 2 // spread, 16)
        for row, position in itertools.product(rows, positions):
            within = position % tile.panel_width
            text, offset = "ld.shared.v4.b32 {{{out}}}, [{0}+{1}];", tile.offset(row, position - within)
            rows[row] += [Tile(U32, SCALAR, [x]) for x in ptx(text, start ^ within, offset, returns=[WORD] * 4)]
        return rows

    def fragment_of(words: dict[int, list[Tile]], number: int, first: int, k: int) -> list[Tile]:
        part, within = divmod(number, per_part)
        return [
            decoder.pair(
                words[mma.tops[number] + half][eight * size :][:size],
                index,
                *groups[part].at(64 * within + half, first + 8 * eight * spread),
            )
            for eight in (k // spread // 8, k // spread // 8 + 1)
            for half in (0, 8)
        ]

    upcoming = read(0)
    for first in range(0, mma.depth, depth):
        words, upcoming = upcoming, read(first + depth) if first + depth < mma.depth else {}
        places = list(itertools.product(range(0, depth, mma.step), range(len(mma.tops))))
        fragments = [fragment_of(words, number, first, k) for k, number in places]
        with sums.batch(read_metadata(mma, metadata[0], first, first + depth) if metadata else None):
            for (k, number), registers in zip(places, fragments, strict=True):
                sums.add(number, first + k, registers)
        wgmma_retire_previous()
    return sums.pending


def _descriptor(tile: OperandTile, address: Tile, index: int, k: int) -> Tile:
    """The PTX manual's matrix descriptor: start, leading offset and stride offset in 16-byte units, and the swizzle.

    The stride offset spans 8 lines. The leading offset spans a panel, and only a tile that is not K-major uses it.
    """
    leading = 1 if tile.k_major else tile.panel_bytes // 16
    low = ((address & 0x3FFFF) >> 4) + (tile.offset(index, k) // 16 + (leading << 16))
    return convert(U64, low) | (8 * tile.swizzle // 16 << 32 | _SWIZZLE_CODES[tile.swizzle] << 62)
