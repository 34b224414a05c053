"""Tiles in global memory: masked loads and stores, as wide as alignment allows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from llvmlite import ir

from fuser.codegen.formats import I32, I64, PRED, U8, U32, U64, Format
from fuser.codegen.vocabulary.convert import convert
from fuser.codegen.vocabulary.functions import where
from fuser.codegen.vocabulary.layout import SCALAR, Layout, in_blocks
from fuser.codegen.vocabulary.staging import primitive
from fuser.codegen.vocabulary.threads import divide, lane_index, shuffle
from fuser.codegen.vocabulary.tile import (
    WORD,
    Tile,
    each,
    element_type,
    instruction,
    is_packed,
    llvm,
    pack,
    ptx,
    unpack,
)
from fuser.ir.assembly import Tiling
from fuser.ir.blocks import WHOLE

Pair: TypeAlias = tuple[Tile, Tile]
Matrix: TypeAlias = tuple[Tile, Any, Any]
"""An address, then the row and column strides in elements. A literal stride of 0 broadcasts.

A `Tiling` in place of the column stride reorders the elements."""


@primitive
def load(format: Format, vector: int, matrix: Matrix, layout: Layout, origin: Pair, extents: Pair) -> Tile:
    """Read this thread's elements, `vector` at a time. Those beyond `extents` read as zero."""
    return from_words(load_words(format, vector, matrix, layout, origin, extents), format, vector, matrix, layout)


@primitive
def load_words(
    format: Format, vector: int, matrix: Matrix, layout: Layout, origin: Pair, extents: Sequence[Tile], once: int = 0
) -> Tile:
    """The registers that `load` fills. A loop can carry them to its next turn without waiting for them.

    With only the rows' extent, columns are not checked, and rows beyond it are left undefined. What is read `once`
    stays out of L1.
    """
    layout, bits, is_zeroed = _varying(layout, matrix), vector * format.bits, len(extents) > 1
    name = f"ld.global{'.L1::no_allocate' * once}{_width(bits)}"
    text, words = "{{ .reg .pred p; setp.ne.u32 p, {0}, 0; @p " + name + " {{{out}}}, [{1}+{2}]; }}", []
    for inside, address, offset in accesses(format, vector, matrix, layout, origin, extents):
        count = max(1, bits // 32)
        words += ptx(text, inside, address, offset, returns=[WORD] * count, tied=[WORD(0)] * count * is_zeroed)
    return Tile(U32, Layout(None, tuple(range(len(words)))), words)


@primitive
def from_words(words: Tile, format: Format, vector: int, matrix: Matrix, layout: Layout) -> Tile:
    return tile_of(format, _varying(layout, matrix), words.registers, min(vector * format.bits, 32))


@primitive
def load_shared(format: Format, vector: int, matrix: Matrix, layout: Layout, origin: Pair) -> Tile:
    """As `load`, from shared memory, where every element is in bounds."""
    bits, wide, words = vector * format.bits, (convert(I64, matrix[0]), *matrix[1:]), []
    text = f"ld.shared{_width(bits)}" + " {{{out}}}, [{0}+{1}];"
    for _, address, offset in accesses(format, vector, wide, layout, origin, origin):
        words += ptx(text, convert(U32, address), offset, returns=[WORD] * max(1, bits // 32))
    return tile_of(format, layout, words, min(bits, 32))


@primitive
def load_down(format: Format, vector: int, matrix: Matrix, layout: Layout, origin: Pair, extents: Pair) -> Tile:
    """As `load`, for a matrix that is contiguous down its columns: `vector` counts rows."""
    flipped = load(format, vector, (matrix[0], matrix[2], 1), layout.transposed, origin[::-1], extents[::-1])
    elements = dict(zip(flipped.layout.positions, flipped.elements(), strict=True))
    return Tile.of(format, layout, [elements[column, row] for row, column in layout.positions])


@primitive
def store(tile: Tile, vector: int, matrix: Matrix, layout: Layout, origin: Pair, extents: Pair) -> None:
    """Write those of this thread's elements that lie within `extents`, `vector` at a time.

    Where several threads hold the same element, the one whose origin starts its block writes it.
    """
    layout = _varying(layout, matrix)
    leads = _leads(layout, origin)
    bits = vector * tile.format.bits
    text = "{{ .reg .pred p; setp.ne.u32 p, {0}, 0; @p st.global" + _width(bits) + " [{1}+{2}], {{{3}}}; }}"
    words, count = words_of(tile, layout, min(bits, 32)), max(1, bits // 32)
    for i, (inside, address, offset) in enumerate(accesses(tile.format, vector, matrix, layout, origin, extents)):
        ptx(text, where(leads, inside, 0), address, offset, words[i * count : (i + 1) * count])


@primitive
def prefetch(format: Format, matrix: Matrix, layout: Layout, origin: Pair, extents: Pair) -> None:
    """Start bringing the lines that `load` will read into L2. Many requests for one line would queue up."""
    layout = _varying(layout, matrix)
    firsts = {column * format.bytes // 128: column for column in reversed(layout.columns or ())}
    sparse = replace(layout, columns=layout.columns and tuple(sorted(firsts.values())))
    for inside, address, offset in accesses(format, 1, matrix, sparse, origin, extents):
        text = "{{ .reg .pred p; setp.ne.u32 p, {0}, 0; @p prefetch.global.L2 [{1}+{2}]; }}"
        ptx(text, where(_leads(layout, origin), inside, 0), address, offset)


@primitive
def positions(vector: int, matrix: Matrix, layout: Layout, origin: Pair) -> Tile:
    """Each element's offset in a matrix that starts at `matrix[0]`: the values of an `arange`, seen through views."""
    layout, (start, row_stride, column_stride) = _varying(layout, matrix), matrix
    # The mask changes nothing, but tells the compiler which elements are even.
    first = start + _offset(matrix, *_in_blocks(layout, origin)) & -vector
    offsets = [first + row * row_stride + column * column_stride for row, column in layout.positions]
    return Tile(I64, layout, [offset.scalar for offset in offsets])


@primitive
def take(tile: Tile, rows: tuple[int, int], columns: tuple[int, int]) -> Tile:
    """The part of a tile between two rows and two columns, with its origin moved to its own corner."""

    def within(offsets: Sequence[int] | None, bounds: tuple[int, int], origin: int) -> tuple[int, ...] | None:
        return None if offsets is None else tuple(x - origin for x in offsets if bounds[0] <= x < bounds[1])

    whole = tile.layout
    indices = Layout(within(whole.rows, rows, 0), within(whole.columns, columns, 0)).indices_in(whole)
    part = Layout(within(whole.rows, rows, rows[0]), within(whole.columns, columns, columns[0]))
    if is_packed(tile.format, whole):
        indices = [i // 2 for i in indices[::2]]
    return Tile(tile.format, part, [tile.registers[i] for i in indices])


@primitive
def along(axis: int, tile: Tile) -> Tile:
    """A tile of one column, as a value for each row (axis 0) or for each column (axis 1) of another."""
    layout = in_blocks(tile.layout, (tile.layout.block[0], WHOLE))
    return Tile.of(tile.format, layout.transposed if axis else layout, tile.elements())


@primitive
def share_row(row: Tile, layout: Layout, first: int) -> Tile:
    """Columns from `first` of a row that a warp holds once, two columns to a lane, as a row of a fragment."""
    bits, words = min(32, 2 * row.format.bits), []
    for column in (layout.columns or ())[::2]:
        start, within = divmod(first + column, 64)
        pair = take(row, (0, 1), (64 * start, 64 * start + 2))
        words += [shuffle(word, lane_index() % 4 + within // 2) for word in words_of(pair, pair.layout, bits)]
    return tile_of(row.format, Layout(None, layout.columns), words, bits)


@primitive
def trade_in_quads(tile: Tile, source: Layout, to: Layout) -> Tile:
    """Change a fragment between runs of 2 columns and of 16 bytes: four lanes transpose each four of their words."""
    per_run = 2 * tile.format.bits // source.block[1]
    words = [Tile(U32, SCALAR, [word]) for word in words_of(tile, source)]
    for bit in (1, 2):
        upper = lane_index() & bit != 0
        for low in (i for i in range(len(words)) if not i & bit):
            a, b = words[low], words[low + bit]
            received = Tile(U32, SCALAR, [shuffle(where(upper, a, b).scalar, lane_index() ^ bit)])
            words[low], words[low + bit] = where(upper, received, a), where(upper, b, received)
    results = [word.scalar for word in words]
    if per_run < 32:  # Each word has come from one lane, with several of its runs. This only serves for stores.
        quads = ([unpack(word, per_run) for word in results[i : i + 4]] for i in range(0, len(results), 4))
        runs = [run for quad in quads for neighbours in zip(*quad, strict=True) for run in neighbours]
        results = [pack(runs[i : i + 32 // per_run]) for i in range(0, len(runs), 32 // per_run)]
    return tile_of(tile.format, to, results)


@primitive
def clear_padding(address: Tile, index: Tile, sizes: Sequence[Tile], tiling: Tiling | None = None) -> None:
    """Zero the n-th byte of padding in matrices of bytes. Those beside a matrix count first, then those below."""
    _, rows, columns, padded_rows, pitch = (convert(I64, size).as_bits_of(U64) for size in sizes)
    matrix, index = divide(index, padded_rows * pitch - rows * columns)
    is_beside = index < rows * (pitch - columns)
    row, column = divide(where(is_beside, index, index + rows * columns), where(is_beside, pitch - columns, pitch))
    column = where(is_beside, columns + column, column)
    offset = matrix * padded_rows * pitch + (tiling.offset(row, column, pitch) if tiling else row * pitch + column)
    ptx("st.global.u8 [{0}], 0;", address + offset.as_bits_of(I64))


def tile_of(format: Format, layout: Layout, words: Sequence[ir.Value], bits: int = 32) -> Tile:
    """The inverse of `words_of`."""
    if bits == 32 and is_packed(format, layout):
        return Tile(format, layout, words)
    stored = U8 if format == PRED else format
    if stored.bits > bits:
        parts = [pack(words[i : i + 2]) for i in range(0, len(words), 2)]
    else:
        parts = [part for word in words for part in unpack(word, stored.bits)[: bits // stored.bits]]
    return convert(format, Tile.of(stored, layout, [llvm().bitcast(part, element_type(stored)) for part in parts]))


def words_of(tile: Tile, layout: Layout, bits: int = 32) -> list[ir.Value]:
    """The bits of a tile broadcast to `layout`, in 32-bit registers that each hold `bits` of them."""
    tile = convert(U8, tile) if tile.format == PRED else tile
    if bits == 32 and layout == tile.layout and is_packed(tile.format, layout):
        return tile.registers
    size = tile.format.bits
    elements = [llvm().bitcast(element, ir.IntType(size)) for element in tile.elements(layout)]
    if size > bits:
        return [word for element in elements for word in unpack(element, bits)]
    return [llvm().zext(pack(elements[i : i + bits // size]), WORD) for i in range(0, len(elements), bits // size)]


def _width(bits: int) -> str:
    return f".v{bits // 32}.b32" if bits > 32 else f".u{bits}"


def _is(stride: Tile | int, literal: int) -> bool:
    return isinstance(stride, int) and stride == literal


def _varying(layout: Layout, matrix: Matrix) -> Layout:
    return in_blocks(
        layout, [WHOLE if _is(stride, 0) else size for stride, size in zip(matrix[1:], layout.block, strict=True)]
    )


def _leads(layout: Layout, origin: Pair) -> Tile:
    """Whether this is the first of the threads that hold the same elements."""
    axes = zip((layout.rows, layout.columns), layout.block, origin, strict=True)
    row, column = (start if offsets is None else each(llvm().urem, start, size) for offsets, size, start in axes)
    return row | column == 0


def _in_blocks(layout: Layout, origin: Pair) -> list[Tile]:
    return [each(llvm().udiv, start, size) for start, size in zip(origin, layout.block, strict=True)]


def _offset(matrix: Matrix, row: Tile, column: Tile) -> Tile:
    _, row_stride, column_stride = matrix
    row, column = convert(I64, row), convert(I64, column)
    if isinstance(column_stride, Tiling):
        return column_stride.offset(row, column, row_stride)
    return row * row_stride + column * column_stride


def accesses(
    format: Format, vector: int, matrix: Matrix, layout: Layout, origin: Pair, extents: Sequence[Tile]
) -> Iterator[tuple[Tile, Tile, int]]:
    """For each run of `vector` elements: whether it is in bounds, an address, and a constant offset from that."""
    (address, row_stride, column_stride), (height, width) = matrix, layout.block
    top, left = _in_blocks(layout, origin)
    corner = address + _offset(matrix, top, left) * format.bytes
    rows_left, *columns_left = (
        convert(I32 if n.format == U32 else I64, n - i)
        for i, n in zip((top * height, left * width), extents, strict=False)
    )
    always = Tile.constant(PRED, True)
    for row in layout.rows or (0,):
        row_inside = rows_left > row * height if layout.rows else always
        start, reached = corner + row * format.bytes * row_stride, 0
        for column in (layout.columns or (0,))[::vector]:
            inside = convert(
                U32, row_inside & (columns_left[0] > column * width) if layout.columns and columns_left else row_inside
            )
            if isinstance(column_stride, Tiling) and layout.is_aligned:  # A tiling only moves bits, so offsets add up.
                yield inside, corner, column_stride.offset(row, column, 0) * format.bytes
                continue
            if isinstance(column_stride, Tiling):
                yield inside, address + _offset(matrix, top + row, left + column) * format.bytes, 0
                continue
            if isinstance(column_stride, int):
                yield inside, start, column * format.bytes * column_stride
            else:  # Stepping on from the last address keeps ptxas from holding every column's offset in a register.
                step = convert(I64, column_stride * ((column - reached) * format.bytes))
                start, reached = instruction("add.s64", start, step) if column else start, column
                yield inside, start, 0
