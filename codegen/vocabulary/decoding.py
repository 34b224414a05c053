"""Quantized weights become pairs of 16-bit values, as the tensor cores take them, in four or five instructions a pair.

These give the values of the formats' own definitions, by moving bits where those convert.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from llvmlite import ir

from fuser.codegen.formats import BF16, F16, F32, I8, I32, U32, Format
from fuser.codegen.vocabulary.codecs import power_of_two
from fuser.codegen.vocabulary.convert import convert
from fuser.codegen.vocabulary.functions import round_even
from fuser.codegen.vocabulary.layout import SCALAR, Layout
from fuser.codegen.vocabulary.memory import tile_of, words_of
from fuser.codegen.vocabulary.packed import permute
from fuser.codegen.vocabulary.staging import primitive
from fuser.codegen.vocabulary.threads import lane_index, shuffle
from fuser.codegen.vocabulary.tile import WORD, Tile, is_packed, llvm, ptx

_PAIR = Layout(None, (0, 1))


@dataclass(frozen=True)
class Decoder(ABC):
    """From codes in the format `codes` to values in the format `to`."""

    codes: Format
    to: Format
    per_byte: ClassVar[int] = 2

    @property
    def bits(self) -> int:
        return self.codes.bits // self.per_byte

    @property
    def shortfall(self) -> float:
        """What the sums must be multiplied by afterwards."""
        return 1

    @abstractmethod
    def prepare(self, *factors: Tile) -> list[Tile]:
        """From groups' scales and zero points to what `pair` needs for each group."""

    @abstractmethod
    def pair(self, words: Sequence[Tile], index: Any, *operands: Tile) -> Tile:
        """Of the eight codes in `words`, the pair at `index`, which may differ from thread to thread."""

    def _fma(self, a: Tile, b: Tile | float, c: Tile | float = -0.0) -> Tile:
        """On both halves of a word. `b` and `c` are single values."""
        text = "{{ .reg .b32 b, c; mov.b32 b, {{{1}, {1}}}; mov.b32 c, {{{2}, {2}}}; fma.rn.{to}x2 {out}, {0}, b, c; }}"
        return Tile.from_ptx(text.replace("{to}", self.to.name), a, convert(self.to, b), convert(self.to, c))

    def _e2m1(self, word: Tile, index: Any, high_first: bool) -> Tile:
        """Exponent and mantissa go to the bottom of the exponent field, so the values are short by the biases' gap."""
        even, odd = (word, word << 4) if high_first else (word << 4, word)
        halves = permute(even, odd, index * 0x1111 + 0xC480)  # Each has its code atop a byte, under copies of its sign.
        return halves << 2 & 0x81C081C0 if self.to == BF16 else halves << 5 & 0x8E008E00

    @property
    def _e2m1_gap(self) -> float:
        return 2.0 ** (126 if self.to == BF16 else 14)


class NVFP4Decoder(Decoder):
    """A code times an e4m3 scale is exact in 16 bits. The scale makes up as much of the gap as it has room for."""

    @property
    def shortfall(self) -> float:
        return 2.0 ** (8 if self.to == BF16 else 7)

    def prepare(self, *factors: Tile) -> list[Tile]:
        scale, layout = convert(self.to, factors[0]), factors[0].layout
        bits = 32 if is_packed(self.to, layout) else 16
        words = (Tile(U32, SCALAR, [word]) for word in words_of(scale, layout, bits))
        return [tile_of(self.to, layout, [self._fma(x, self._e2m1_gap / self.shortfall).scalar for x in words], bits)]

    def pair(self, words: Sequence[Tile], index: Any, *operands: Tile) -> Tile:
        return self._fma(self._e2m1(words[0], index, high_first=True), *operands)


class MXFP4Decoder(Decoder):
    """Its scales span the whole range of exponents, so the gap takes a multiplication of its own."""

    def prepare(self, *factors: Tile) -> list[Tile]:
        return [convert(self.to, power_of_two(convert(I32, factors[0])))]

    def pair(self, words: Sequence[Tile], index: Any, *operands: Tile) -> Tile:
        return self._fma(self._fma(self._e2m1(words[0], index, high_first=False), self._e2m1_gap), *operands)


class UInt4Decoder(Decoder):
    """A code becomes the low bits of the number from which steps are 1. That goes again with the zero point."""

    def prepare(self, *factors: Tile) -> list[Tile]:
        scale, zero = (convert(F32, x) for x in factors)
        whole, base = round_even(zero), 128 if self.to == BF16 else 1024
        return [convert(self.to, x) for x in (-(whole + base), scale, (whole - zero) * scale)]

    def pair(self, words: Sequence[Tile], index: Any, *operands: Tile) -> Tile:
        halves, base = permute(words[0], words[0] >> 4, index * 0x1111 + 0x4400), 0x4300 if self.to == BF16 else 0x6400
        biased = Tile.from_ptx("lop3.b32 {out}, {0}, 0x000F000F, {1}, 0xEA;", halves, base * 0x10001)
        return self._fma(self._fma(biased, 1, operands[0]), *operands[1:])


class ByteDecoder(Decoder):
    """FP8 and int8. A scale that changes along K is applied in fp32."""

    per_byte = 1

    def prepare(self, *factors: Tile) -> list[Tile]:
        return [convert(F32, x) for x in factors]

    def pair(self, words: Sequence[Tile], index: Any, *operands: Tile) -> Tile:
        if (
            self.codes == I8
        ):  # Sign-extended to 32 bits, since narrower conversions go to the slow special-function unit.
            extended = (permute(words[0], words[1], index * 0x2222 + first) for first in (0x8880, 0x9991))
            values = Tile(I32, _PAIR, [x.scalar for x in extended])
        else:
            values = tile_of(self.codes, _PAIR, [permute(words[0], words[1], index * 0x22 + 0x10).scalar], bits=16)
        if operands or self.to != F16 or self.codes == I8:
            values = convert(F32, values) * operands[0] if operands else convert(F32, values)
        return Tile(U32, SCALAR, convert(self.to, values).registers)


class PlainDecoder(Decoder):
    """For weights that are 16-bit values already."""

    per_byte = 1

    def prepare(self, *factors: Tile) -> list[Tile]:
        return []

    def pair(self, words: Sequence[Tile], index: Any, *operands: Tile) -> Tile:
        return words[index]


class Groups:
    """The decoder's operands for each of a thread's rows and each place along K.

    With a `share`, the four lanes that have the same rows each hold the groups for that much of K, and pass them round.
    """

    def __init__(self, prepared: Sequence[Tile], share: int = 0) -> None:
        self._tiles, self._share = prepared, share
        self._passed: dict[tuple[int, int, int | None], list[ir.Value]] = {}

    def at(self, row: int, k: int) -> list[Tile]:
        owner, k = divmod(k, self._share) if self._share else (None, k)
        return [self._element(number, Layout((row,), (k,)), owner) for number in range(len(self._tiles))]

    def _element(self, number: int, position: Layout, owner: int | None) -> Tile:
        tile = self._tiles[number]
        is_pair = is_packed(tile.format, tile.layout)
        register, half = divmod(position.indices_in(tile.layout)[0], 1 + is_pair)
        if (key := (number, register, owner)) not in self._passed:
            value = tile.registers[register]
            if owner is not None and tile.layout.columns:
                value = llvm().bitcast(shuffle(llvm().bitcast(value, WORD), lane_index() & 28 | owner), value.type)
            # Split like this, ptxas lets the multiplication itself select a half.
            halves = [ir.IntType(16)] * 2
            self._passed[key] = ptx("mov.b32 {{{out}}}, {0};", value, returns=halves, pure=True) if is_pair else [value]
        return Tile(tile.format, SCALAR, [self._passed[key][half]])


@primitive
def prepare(decoder: Decoder, factors: Sequence[Tile]) -> tuple[Tile, ...]:
    return tuple(decoder.prepare(*factors))


@primitive
def at_full_scale(decoder: Decoder, sums: Tile) -> Tile:
    return sums * decoder.shortfall
