"""Device code for the IR's elementwise functions that are not plain operators. Each has its IR name."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

from llvmlite import ir

from fuser.codegen.formats import F32, PRED, Category
from fuser.codegen.vocabulary.staging import Primitive, primitive
from fuser.codegen.vocabulary.tile import Operand, Tile, each, each_of, element_type, instruction, like, llvm

LOG2_E = math.log2(math.e)

# A minimax fit of log2(erfc(t / sqrt 2)) / t, lowest power first. It keeps GELU within 6e-7 of the exact value, and
# the fitted logarithm keeps falling for ever, so large arguments need no clamp.
_LOG2_ERFC = (-1.15104699, -0.459460082, -0.0522810447, 0.00725293198, -0.000495701687)


def _libdevice(name: str, *operands: Tile) -> Tile:
    """CUDA's own implementation, which is what torch calls."""
    kind, module = element_type(operands[0].format), llvm().module
    symbol = f"__nv_{name}{'f' if operands[0].format == F32 else ''}"
    function = module.globals.get(symbol) or ir.Function(module, ir.FunctionType(kind, [kind] * len(operands)), symbol)
    return each(lambda *values: llvm().call(function, values), *operands)


def _library_function(name: str, symbol: str | None = None) -> Primitive:
    return Primitive(partial(_libdevice, symbol or name), name)


exp, exp2, expm1, log, log2, log1p = map(_library_function, ("exp", "exp2", "expm1", "log", "log2", "log1p"))
sqrt, rsqrt, sin, cos, tanh, erf = map(_library_function, ("sqrt", "rsqrt", "sin", "cos", "tanh", "erf"))
floor, ceil, trunc = map(_library_function, ("floor", "ceil", "trunc"))
round_even, power = _library_function("round_even", "rint"), _library_function("power", "pow")


@primitive
def where(condition: Tile, if_true: Operand, if_false: Operand) -> Tile:
    format = next(x.format for x in (if_true, if_false) if isinstance(x, Tile))
    return each_of(llvm().select, [like(PRED, condition), like(format, if_true), like(format, if_false)], format)


def _extremum(name: str, beats: Callable[[Tile, Operand], Tile], a: Tile, b: Operand) -> Tile:
    """As in torch, a NaN on either side wins."""
    return instruction(f"{name}.NaN.f32", a, b) if a.format == F32 else where(beats(a, b) | (a != a), a, b)


maximum = Primitive(partial(_extremum, "max", Tile.__gt__), "maximum")
minimum = Primitive(partial(_extremum, "min", Tile.__lt__), "minimum")


def _skipping_nan(name: str, otherwise: Primitive, a: Tile, b: Operand) -> Tile:
    return instruction(f"{name}.{a.format.name}", a, b) if a.format.category is Category.FLOAT else otherwise(a, b)


fmax = Primitive(partial(_skipping_nan, "max", maximum), "fmax")
fmin = Primitive(partial(_skipping_nan, "min", minimum), "fmin")


@primitive
def add(a: Tile, b: Tile) -> Tile:
    """`+`, as something that a reduction can be given."""
    return a + b


@primitive
def absolute(x: Tile) -> Tile:
    return _libdevice("fabs", x) if x.format.category is Category.FLOAT else where(x < 0, -x, x)


@primitive
def reciprocal(x: Tile) -> Tile:
    return 1 / x


@primitive
def relu(x: Tile) -> Tile:
    return maximum(x, 0)


def _logistic(negated_log2: Tile) -> Tile:
    """1 / (1 + 2^x). In fp32 it takes two special-function instructions, each good to about an ulp."""
    if negated_log2.format != F32:
        return 1 / (1 + exp2(negated_log2))
    return instruction("rcp.approx.ftz.f32", 1 + instruction("ex2.approx.ftz.f32", negated_log2))


@primitive
def sigmoid(x: Tile) -> Tile:
    return _logistic(x * -LOG2_E)


@primitive
def silu(x: Tile) -> Tile:
    return x * sigmoid(x)


@primitive
def gelu(x: Tile) -> Tile:
    """x times the normal distribution function. In fp32 that takes a third of the instructions of `erf`."""
    if x.format != F32:
        return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))
    tail = instruction("ex2.approx.ftz.f32", _polynomial(absolute(x), (-1, *_LOG2_ERFC)))
    return x * where(x > 0, 1 - tail, tail)


@primitive
def gelu_tanh(x: Tile) -> Tile:
    """(1 + tanh u) / 2 is the sigmoid of 2u."""
    scale = -2 * math.sqrt(2 / math.pi) * LOG2_E
    return x * _logistic(x * _polynomial(x * x, (scale, scale * 0.044715)))


def _polynomial(x: Tile, coefficients: Sequence[float]) -> Tile:
    return reduce(
        lambda total, c: total * x + c, reversed(coefficients[:-1]), Tile.constant(x.format, coefficients[-1])
    )


def _truncated_remainder(a: Tile, b: Tile) -> tuple[Tile, Tile]:
    """C's remainder, and where its sign differs from the divisor's, which is where Python's differs from it."""
    rest = _libdevice("fmod", a, b) if a.format.category is Category.FLOAT else each(llvm().srem, a, b)
    return rest, (rest != 0) & ((rest < 0) != (b < 0))


@primitive
def remainder(a: Tile, b: Tile) -> Tile:
    if a.format.category is Category.UNSIGNED:
        return a % b
    rest, overshot = _truncated_remainder(a, b)
    return where(overshot, rest + b, rest)


@primitive
def floor_divide(a: Tile, b: Tile) -> Tile:
    if a.format.category is Category.UNSIGNED:
        return a // b
    rest, overshot = _truncated_remainder(a, b)
    if a.format.category is Category.SIGNED:
        quotient = each(llvm().sdiv, a, b)
        return where(overshot, quotient - 1, quotient)
    quotient = round_even((a - rest) / b)  # Whole but for its rounding error.
    floored = _libdevice("copysign", where(overshot, quotient - 1, quotient), a / b)
    return where(b == 0, a / b, floored)
