"""Results too small to store one by one: bytes that a block gathers in shared memory, and a grid's least number."""

from collections.abc import Sequence

from fuser.codegen.vocabulary.staging import primitive
from fuser.codegen.vocabulary.tile import WORD, Tile, ptx


def post_bytes(address: Tile, words: Tile, size: int, offsets: Sequence[int]) -> None:
    """Put the low byte of each packed element of `size` bytes at its own offset from an address in shared memory."""
    shifted = [(words >> 8 * byte).registers for byte in range(0, 4, size)]
    elements = [element for word in zip(*shifted, strict=True) for element in word]
    for element, offset in zip(elements, offsets, strict=True):
        ptx("st.shared.u8 [{0}+{1}], {2};", address, offset, element)


@primitive
def copy_out(to: Tile, source: Tile) -> None:
    """Copy 16 bytes from shared memory to global memory."""
    ptx("st.global.v4.b32 [{0}], {{{1}}};", to, ptx("ld.shared.v4.b32 {{{out}}}, [{0}];", source, returns=[WORD] * 4))


@primitive
def lower_to(address: Tile, value: Tile) -> None:
    """Make a word of global memory at most `value`."""
    ptx("red.global.min.u32 [{0}], {1};", address, value)
