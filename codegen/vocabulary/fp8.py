"""Conversions to and from FP8: one instruction for each pair from sm_89 on, and integer arithmetic before that."""

import torch
from llvmlite import ir

from fuser.codegen.formats import E5M2, F16, F32, U8, U32, Format
from fuser.codegen.vocabulary.functions import absolute, fmin, where
from fuser.codegen.vocabulary.tile import WORD, Tile, compiling_for, each, instruction, llvm, pack, ptx, unpack

_BYTE, _HALF = ir.IntType(8), ir.IntType(16)


def to_fp8(format: Format, x: Tile) -> Tile:
    """Round fp32 to the nearest, ties to even. NaN gives 0x7F. e4m3 saturates, and e5m2 overflows to infinity."""
    if compiling_for.get().converts_fp8:
        text = f"cvt.rn.satfinite.{format.name}x2.f32 {{out}}, {{1}}, {{0}};"
        pairs = [ptx(text, *pair, returns=[_HALF], pure=True)[0] for pair in _in_pairs(x.registers)]
        codes = Tile(U8, x.layout, [code for pair in pairs for code in unpack(pair, 8)][: len(x.registers)])
    else:
        codes = each(lambda code: llvm().trunc(code, _BYTE), _saturated(torch.finfo(format.dtype), x), format=U8)
    if format == E5M2:  # Infinity is the code after the largest number's, and takes the tie between them.
        codes = where(absolute(x) >= 61440, codes + 1, codes)
    return codes.as_bits_of(format)


def from_fp8(x: Tile) -> Tile:
    """As float16, which holds every value exactly."""
    if x.format != E5M2 and compiling_for.get().converts_fp8:
        text = "cvt.rn.f16x2.e4m3x2 {out}, {0};"
        pairs = [ptx(text, pack(pair), returns=[WORD], pure=True)[0] for pair in _in_pairs(x.registers)]
        return Tile.of(F16, x.layout, [half for pair in pairs for half in unpack(pair, 16)][: len(x.registers)])
    code = each(lambda byte: llvm().zext(byte, WORD), x, format=U32)
    if x.format == E5M2:  # It is the upper half of a float16.
        return each(lambda word: llvm().trunc(word, _HALF), code << 8, format=F16)
    # With its fields moved to those of an fp32, the value is short by the difference of the two biases.
    value = ((code & 0x80) << 24 | (code & 0x7F) << 20).as_bits_of(F32) * 2.0**120
    return instruction("cvt.rn.f16.f32", where(code & 0x7F == 0x7F, float("nan"), value), format=F16)


def _in_pairs(values: list[ir.Value]) -> list[tuple[ir.Value, ir.Value]]:
    return list(zip(values[::2], [*values[1::2], values[-1]], strict=False))


def _saturated(limits: torch.finfo, x: Tile) -> Tile:
    magnitude, dropped = fmin(absolute(x), limits.max), 23 - round(1 / limits.eps).bit_length() + 1
    # A normal number loses its low bits, and its exponent is rebased.
    bits, first_normal = magnitude.as_bits_of(U32), torch.tensor(limits.smallest_normal).view(torch.int32).item()
    normal = bits + (bits >> dropped & 1) + ((1 << dropped - 1) - 1 + (1 << 23) - first_normal) >> dropped
    # A subnormal one is added to a number whose last bit is worth one step, so that the adder rounds it.
    subnormal = (magnitude + limits.smallest_normal * limits.eps * 2**23).as_bits_of(U32) & 0x7F
    code = where(magnitude < limits.smallest_normal, subnormal, normal) | x.as_bits_of(U32) >> 24 & 0x80
    return where(x != x, 0x7F, code)
