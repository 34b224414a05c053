"""Conversions between formats, with torch's rounding. Each format has a primitive of its own name, such as `f32`."""

from functools import partial

from llvmlite import ir

from fuser.codegen.formats import BF16, F32, FORMATS, I32, I64, PRED, U32, Category, Format
from fuser.codegen.vocabulary.fp8 import from_fp8, to_fp8
from fuser.codegen.vocabulary.staging import Primitive
from fuser.codegen.vocabulary.tile import WORD, Operand, Tile, each, element_type, is_packed, llvm, ptx


def convert(to: Format, x: Operand) -> Tile:
    if not isinstance(x, Tile):
        return convert(to, Tile.constant(F32, x)) if to.category is Category.STORAGE else Tile.constant(to, x)
    source, kind = x.format, element_type(to)
    if source == to:
        return x
    if source.category is Category.STORAGE:
        return convert(to, _widen(from_fp8(x) if source.bits == 8 else x))
    if to.category is Category.STORAGE:
        return (to_fp8 if to.bits == 8 else _narrow)(to, convert(F32, x))
    if to == PRED:
        return x != 0
    signed = source.category is Category.SIGNED
    if source.category is not Category.FLOAT and to.category is Category.FLOAT:
        instruction = llvm().sitofp if signed else llvm().uitofp
    elif source.category is not Category.FLOAT:
        grows = source == PRED or source.bits < to.bits
        instruction = llvm().trunc if not grows else llvm().sext if signed else llvm().zext
    elif to.category is Category.FLOAT:
        instruction = llvm().fpext if source.bits < to.bits else llvm().fptrunc
    elif to.bits < 32 or to == U32:  # These wrap around, as in torch, where the instruction would saturate.
        return convert(to, convert(I64 if to == U32 else I32, x))
    else:
        instruction = llvm().fptosi
    return each(lambda value: instruction(value, kind), x, format=to)


def _widen(x: Tile) -> Tile:
    def widen(half: ir.Value) -> ir.Value:
        if x.format == BF16:  # A bfloat16 is the upper half of a float32.
            return llvm().bitcast(llvm().shl(llvm().zext(half, WORD), WORD(16)), ir.FloatType())
        return ptx("cvt.f32.f16 {out}, {0};", half, returns=[ir.FloatType()], pure=True)[0]

    return each(widen, x, format=F32)


def _narrow(to: Format, x: Tile) -> Tile:
    values = x.registers
    if is_packed(to, x.layout):
        text, kind = f"cvt.rn.{to.name}x2.f32 {{out}}, {{1}}, {{0}};", WORD
        groups = [values[i : i + 2] for i in range(0, len(values), 2)]
    else:
        text, kind, groups = f"cvt.rn.{to.name}.f32 {{out}}, {{0}};", element_type(to), [[value] for value in values]
    return Tile(to, x.layout, [ptx(text, *group, returns=[kind], pure=True)[0] for group in groups])


CONVERSIONS = {format: Primitive(partial(convert, format), format.name) for format in FORMATS.values()}
