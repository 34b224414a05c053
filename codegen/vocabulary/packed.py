"""Words that each hold several elements of `size` bytes, all worked on at once.

A flag is an element's top bit; the bits below it mean nothing. A mask is all of an element's bits.
"""

from collections.abc import Sequence
from itertools import chain

from llvmlite import ir

from fuser.codegen.formats import U32
from fuser.codegen.vocabulary.layout import SCALAR, Layout
from fuser.codegen.vocabulary.tile import WORD, Operand, Tile, each, ptx

_UNZIP = {1: (0x6420, 0x7531), 2: (0x5410, 0x7632)}
_INTERLEAVE = {1: (0x5140, 0x7362), 2: (0x5410, 0x7632)}
_SIGNS = {1: 0xBA98, 2: 0xBB99, 4: 0xBBBB}


def packed(words: Sequence[ir.Value]) -> Tile:
    return Tile(U32, Layout(None, tuple(range(len(words)))), words)


def scalars(words: Tile) -> list[Tile]:
    return [Tile(U32, SCALAR, [word]) for word in words.registers]


def in_each(value: int, size: int) -> int:
    """The word whose elements all have this value."""
    return value * (0xFFFFFFFF // (256**size - 1))


def permute(low: Tile, high: Tile, selector: Tile | int) -> Tile:
    """Each nibble of the selector picks one of the eight bytes, or with its top bit, that byte's sign."""
    text = "prmt.b32 {out}, {0}, {1}, {2};"
    return each(lambda a, b: ptx(text, a, b, selector, returns=[WORD], pure=True)[0], low, high)


def _logic(table: int, *operands: Operand) -> Tile:
    text = "lop3.b32 {out}, {0}, {1};"
    return each(lambda *values: ptx(text, values, table, returns=[WORD], pure=True)[0], *operands)


def blend(mask: Tile, if_set: Operand, if_clear: Operand) -> Tile:
    return _logic(0xCA, mask, if_set, if_clear)


def majority(a: Tile, b: Tile, c: Tile) -> Tile:
    return _logic(0xE8, a, b, c)


def unzip(words: Tile, step: int) -> tuple[Tile, Tile]:
    """The even and the odd pieces of `step` bytes."""
    count = max(step // 4, 1)
    even, odd = (packed([x for i, x in enumerate(words.registers) if i // count % 2 == side]) for side in (0, 1))
    return (even, odd) if step >= 4 else (permute(even, odd, _UNZIP[step][0]), permute(even, odd, _UNZIP[step][1]))


def interleave(even: Tile, odd: Tile, step: int) -> Tile:
    """The inverse of `unzip`."""
    if step < 4:
        even, odd = (permute(even, odd, selector) for selector in _INTERLEAVE[step])
    count = max(step // 4, 1)
    pieces = (x.registers[i : i + count] for i in range(0, len(even.registers), count) for x in (even, odd))
    return packed(list(chain.from_iterable(pieces)))


def as_masks(flags: Tile, size: int) -> Tile:
    return permute(flags, flags, _SIGNS[size])


def below_top(size: int) -> int:
    """All of each element but its top bit."""
    return in_each(256**size // 2 - 1, size)


def is_nonzero(words: Tile, size: int, counts_top: bool) -> Tile:
    """Flags. Any of the lower bits carries into the top one."""
    flags = (words & below_top(size)) + below_top(size)
    return flags | words if counts_top else flags


def exceeds(a: Tile, b: Tile, size: int, counts_top: bool) -> Tile:
    """Flags, for unsigned elements."""
    flags = (a & below_top(size)) + (~b & below_top(size))
    return majority(a, ~b, flags) if counts_top else flags


def unsigned_magnitudes(words: Tile, size: int) -> Tile:
    """Of integers in two's complement."""
    negative = as_masks(words, size)
    return (words ^ negative) + (negative & in_each(1, size))
