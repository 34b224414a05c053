"""Tiles: values in registers that know their format and layout. Their operators unroll into LLVM instructions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import reduce
from typing import Any, TypeAlias

from llvmlite import ir

from fuser.codegen.formats import F32, F64, PRED, U32, Category, Format
from fuser.codegen.vocabulary.layout import SCALAR, Layout
from fuser.schedulers.target import Target

WORD = ir.IntType(32)
_CONSTRAINTS = {"i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d"}

lowering: ContextVar[ir.IRBuilder] = ContextVar("lowering")
"""Where instructions go while a primitive runs inside numba."""
compiling_for: ContextVar[Target] = ContextVar("compiling_for")


def llvm() -> ir.IRBuilder:
    return lowering.get()


def element_type(format: Format) -> ir.Type:
    return {PRED: ir.IntType(1), F32: ir.FloatType(), F64: ir.DoubleType()}.get(format) or ir.IntType(format.bits)


def is_packed(format: Format, layout: Layout) -> bool:
    """16-bit floats sit two to a register wherever they pair up."""
    return format.category is Category.STORAGE and format.bits == 16 and len(layout.columns or (0,)) % 2 == 0


def pack(parts: Sequence[ir.Value]) -> ir.Value:
    """Join integers into one, the first in the lowest bits."""
    bits = parts[0].type.width
    whole = ir.IntType(bits * len(parts))
    return reduce(llvm().or_, (llvm().shl(llvm().zext(part, whole), whole(bits * i)) for i, part in enumerate(parts)))


def unpack(whole: ir.Value, bits: int) -> list[ir.Value]:
    shifts = range(0, whole.type.width, bits)
    return [llvm().trunc(llvm().lshr(whole, whole.type(shift)), ir.IntType(bits)) for shift in shifts]


def ptx(text: str, *operands: Any, returns: Sequence[ir.Type] = (), pure: bool = False, **named: Any) -> list[ir.Value]:
    """Inline PTX. Operands are numbered, and their constraints derived, here.

    `{0}` or `{name}` in the text is an operand: an LLVM value, a scalar tile, an int (an immediate) or a list of those.
    `{out}` is the results, and `{out0}` the first of them. An operand named `tied` shares the results' registers.
    """
    values: list[ir.Value] = []

    def refer(operand: Any) -> str:
        if isinstance(operand, list | tuple):
            return ", ".join(map(refer, operand))
        if isinstance(operand, int):
            return str(operand)
        values.append(operand.scalar if isinstance(operand, Tile) else operand)
        return f"${len(returns) + len(values) - 1}"

    tied = named.pop("tied", [])
    outs = {f"out{i}": f"${i}" for i in range(len(returns))}
    text = text.format(
        *map(refer, operands), **{k: refer(v) for k, v in named.items()}, **outs, out=", ".join(outs.values())
    )
    constraints = [f"={_CONSTRAINTS[str(kind)]}" for kind in returns] + [_CONSTRAINTS[str(v.type)] for v in values]
    constraints += [str(i) for i in range(len(tied))] + ["~{memory}"] * (not pure)
    values += tied
    result = ir.LiteralStructType(returns) if len(returns) > 1 else returns[0] if returns else ir.VoidType()
    call = llvm().asm(ir.FunctionType(result, [v.type for v in values]), text, ",".join(constraints), values, not pure)
    call.attributes.add("readnone" if pure else "convergent")
    return [llvm().extract_value(call, i) for i in range(len(returns))] if len(returns) > 1 else [call][: len(returns)]


class Registers:
    """What numba holds for a variable. The format and layout are part of its numba type."""

    def __init__(self, format: Format, layout: Layout, registers: Sequence[ir.Value]) -> None:
        self.format, self.layout, self.registers = format, layout, list(registers)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.format}, {len(self.layout.positions)} elements)"


Operand: TypeAlias = "Tile | int | float"


def _arithmetic(on_floats: str, on_signed: str, on_unsigned: str, reflected: bool = False) -> Callable[..., Tile]:
    def method(self: Tile, other: Operand) -> Tile:
        chosen = {Category.FLOAT: on_floats, Category.SIGNED: on_signed, Category.STORAGE: ""}
        instruction = chosen.get(self.format.category, on_unsigned)
        if not instruction:
            raise TypeError(f"this operator does not work on {self.format}; convert the tile first")
        return each(getattr(llvm(), instruction), *((other, self) if reflected else (self, other)))

    return method


def _compare_floats(symbol: str, a: ir.Value, b: ir.Value) -> ir.Value:
    """NVVM takes a constant 0 / 0 to equal itself, so a value is tested for NaN and not compared with itself."""
    if a is b and symbol in ("!=", "==", "<=", ">="):
        symbol, b = "uno" if symbol == "!=" else "ord", a.type(0)
    return (llvm().fcmp_unordered if symbol == "!=" else llvm().fcmp_ordered)(symbol, a, b)


def _comparison(symbol: str) -> Callable[..., Any]:
    def method(self: Tile, other: Operand) -> Tile:
        if self.format.category is Category.STORAGE:
            raise TypeError(f"{self.format} cannot be compared; convert the tile first")
        chosen = {Category.FLOAT: _compare_floats, Category.SIGNED: llvm().icmp_signed}
        compare = chosen.get(self.format.category, llvm().icmp_unsigned)
        return each(lambda a, b: compare(symbol, a, b), self, other, format=PRED)

    return method


class Tile(Registers):
    """A thread's part of a tile, or a scalar. Unlike numba's own numbers, arithmetic never widens it."""

    @classmethod
    def of(cls, format: Format, layout: Layout, elements: Sequence[ir.Value]) -> Tile:
        if is_packed(format, layout):
            elements = [pack(elements[i : i + 2]) for i in range(0, len(elements), 2)]
        return cls(format, layout, elements)

    @classmethod
    def constant(cls, format: Format, value: float) -> Tile:
        number = float(value) if format.category is Category.FLOAT else int(value)
        return cls(format, SCALAR, [element_type(format)(number)])

    @classmethod
    def from_ptx(cls, text: str, *operands: Any, format: Format = U32, pure: bool = True) -> Tile:
        return cls(format, SCALAR, ptx(text, *operands, returns=[element_type(format)], pure=pure))

    @property
    def scalar(self) -> ir.Value:
        if self.layout != SCALAR:
            raise TypeError(f"expected a scalar, not {self}")
        return self.registers[0]

    def elements(self, layout: Layout | None = None) -> list[ir.Value]:
        """One value for each position of `layout`, which this tile must broadcast to."""
        own = self.registers
        if is_packed(self.format, self.layout):
            own = [half for register in own for half in unpack(register, 16)]
        return (
            own if layout in (None, self.layout) else [own[i] for i in self.layout.join(layout).indices_in(self.layout)]
        )

    def as_bits_of(self, format: Format) -> Tile:
        """The same bits, read as another format of the same width."""
        return Tile.of(format, self.layout, [llvm().bitcast(x, element_type(format)) for x in self.elements()])

    def __neg__(self) -> Tile:
        return -0.0 - self  # NVVM has no `fneg`, and subtracting from a positive zero would lose the sign of a zero.

    def __invert__(self) -> Tile:
        return each(llvm().not_, self)

    def __bool__(self) -> bool:
        raise TypeError("a tile's truth is only known on the GPU, so a primitive cannot branch on it")

    __add__, __radd__ = _arithmetic("fadd", "add", "add"), _arithmetic("fadd", "add", "add", reflected=True)
    __sub__, __rsub__ = _arithmetic("fsub", "sub", "sub"), _arithmetic("fsub", "sub", "sub", reflected=True)
    __mul__, __rmul__ = _arithmetic("fmul", "mul", "mul"), _arithmetic("fmul", "mul", "mul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", "", ""), _arithmetic("fdiv", "", "", reflected=True)
    __floordiv__, __mod__ = _arithmetic("", "", "udiv"), _arithmetic("", "", "urem")
    __and__, __or__ = _arithmetic("", "and_", "and_"), _arithmetic("", "or_", "or_")
    __xor__ = _arithmetic("", "xor", "xor")
    __lshift__, __rlshift__ = _arithmetic("", "shl", "shl"), _arithmetic("", "shl", "shl", reflected=True)
    __rshift__ = _arithmetic("", "ashr", "lshr")
    __lt__, __le__, __eq__ = _comparison("<"), _comparison("<="), _comparison("==")
    __gt__, __ge__, __ne__ = _comparison(">"), _comparison(">="), _comparison("!=")


def like(format: Format, operand: Operand) -> Tile:
    """A Python number takes the format that it meets. A tile must already have it."""
    if isinstance(operand, int | float):
        return Tile.constant(format, operand)
    if not isinstance(operand, Tile) or operand.format != format:
        raise TypeError(f"expected a tile of {format}, not {operand}")
    return operand


def each(function: Callable[..., ir.Value], *operands: Operand, format: Format | None = None) -> Tile:
    """Apply a function of LLVM values to every element of operands that share a format."""
    shared = next(operand.format for operand in operands if isinstance(operand, Tile))
    return each_of(function, [like(shared, operand) for operand in operands], format or shared)


def each_of(function: Callable[..., ir.Value], tiles: Sequence[Tile], format: Format) -> Tile:
    layout = reduce(Layout.join, (tile.layout for tile in tiles))
    return Tile.of(format, layout, list(map(function, *(tile.elements(layout) for tile in tiles))))


def instruction(name: str, *operands: Operand, format: Format | None = None) -> Tile:
    """Apply one PTX instruction, such as "max.f32", to every element."""
    format = format or next(x.format for x in operands if isinstance(x, Tile))

    def apply(*values: ir.Value) -> ir.Value:
        return ptx(f"{name} {{out}}, {{0}};", values, returns=[element_type(format)], pure=True)[0]

    return each(apply, *operands, format=format)
