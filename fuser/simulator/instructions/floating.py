"""Floating-point arithmetic, scalar and packed.

Operands are widened to float64 and the result is rounded once. The approximate instructions are as exact as the rest,
which is within every bound that the manual gives them.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from fuser.simulator.decoder import Decoder, Operation, instruction
from fuser.simulator.errors import Unsupported
from fuser.simulator.formats import FORMATS, Array, FloatFormat, sum_to_odd, two_sum

Function: TypeAlias = Callable[..., Array]

FLOATS = ("f16", "f16x2", "bf16", "bf16x2", "f32", "f64")


def format_of(kind: str) -> FloatFormat:
    return FORMATS[kind.removesuffix("x2")]


def saturate(values: Array) -> Array:
    """`.sat`: clamp to [0, 1], with NaN as 0."""
    return np.where(values > 0, np.minimum(values, 1), 0)


def rectify(values: Array) -> Array:
    """`.relu`: clamp below at 0, and keep NaN."""
    return np.where(values <= 0, 0, values)


def _extremum(pick: Function, zero_sign: Function) -> Function:
    """Equal operands have their bits combined, which orders -0 below +0."""

    def extremum(a: Array, b: Array) -> Array:
        bits = f"u{a.itemsize}"
        return np.where(a == b, zero_sign(a.view(bits), b.view(bits)).view(a.dtype), pick(a, b))

    return extremum


def _fma_f32(a: Array, b: Array, c: Array) -> Array:
    product = np.multiply(a, b, dtype=np.float64)
    total = product + c
    rounded = total.astype(np.float32)
    # Rounding twice can only go wrong when the float64 sum lies halfway between two floats.
    if np.count_nonzero((total.view(np.int64) & 0x0FFFFFFF == 0) & (rounded != total)):
        return sum_to_odd(product, c.astype(np.float64)).astype(np.float32)
    return rounded


def _fma_f64(a: Array, b: Array, c: Array) -> Array:
    """Dekker's exact product, then Boldo and Melquiond's sum of three. Exact unless a part overflows or underflows."""

    def split(x: Array) -> tuple[Array, Array]:
        scaled = x * (2**27 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    (a_high, a_low), (b_high, b_low), product = split(a), split(b), a * b
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, sum_error = two_sum(product, c)
    correction = sum_to_odd(sum_error, product_error)
    return np.where(np.isfinite(correction) & (correction != 0), total + correction, total)


EXACT: dict[str, tuple[Function, int]] = {
    "add": (sum_to_odd, 2),
    "sub": (lambda a, b: sum_to_odd(a, -b), 2),
    "mul": (np.multiply, 2),
    "fma": (lambda a, b, c: sum_to_odd(a * b, c), 3),
    "div": (np.divide, 2),
    "rcp": (np.reciprocal, 1),
    "sqrt": (np.sqrt, 1),
    "rsqrt": (lambda a: 1 / np.sqrt(a), 1),
    "ex2": (np.exp2, 1),
    "lg2": (np.log2, 1),
    "sin": (np.sin, 1),
    "cos": (np.cos, 1),
    "tanh": (np.tanh, 1),
    "abs": (np.abs, 1),
    "neg": (np.negative, 1),
    "copysign": (lambda sign, magnitude: np.copysign(magnitude, sign), 2),
    "min": (_extremum(np.fmin, np.bitwise_or), 2),
    "max": (_extremum(np.fmax, np.bitwise_and), 2),
}
"""Functions of float64 whose results can be rounded to any narrower format, and how many operands they take."""

KEEPING_NAN = {"min": _extremum(np.minimum, np.bitwise_or), "max": _extremum(np.maximum, np.bitwise_and)}

NATIVE: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "fma": lambda a, b, c: (_fma_f32 if a.itemsize == 4 else _fma_f64)(a, b, c),
    **{name: EXACT[name][0] for name in ("mul", "div", "rcp", "sqrt", "abs", "neg", "copysign", "min", "max")},
}
"""Functions that round to nearest in their operands' own type, so that f32 and f64 need no widening."""


@instruction("fma", "rcp", "sqrt", "rsqrt", "ex2", "lg2", "sin", "cos", "tanh", "copysign")
def arithmetic(d: Decoder) -> Operation:
    name = "fma" if d.name == "mad" else d.name
    if name not in EXACT:
        raise Unsupported("it needs an integer type")
    kind, rounding = d.choice(*FLOATS), d.option("rn", "rz", "rm", "rp") or "rn"
    function, arity = EXACT[name]
    form = format_of(kind)
    if name == "div" and d.flag("approx"):
        name, function = "div.approx", _divide_by_reciprocal
    d.option("approx", "full")
    if rounding == "rm" and name in ("add", "sub", "fma"):
        function = _with_negative_zero(function, name)

    native = kind in ("f32", "f64") and rounding == "rn" and name in NATIVE
    if native:
        function = NATIVE[name]
    if name in KEEPING_NAN and d.flag("NaN"):
        function = KEEPING_NAN[name]
    if kind == "f64" and rounding != "rn":
        raise Unsupported("f64 arithmetic is only rounded to nearest")
    if d.flag("sat"):
        function = _then(function, saturate)
    if name == "fma" and d.flag("relu"):
        function = _then(function, rectify)
    if d.flag("ftz"):
        function = _flushing(function, form)
    if not native:
        function = _widened(function, form, rounding)
    if kind.endswith("x2"):
        function = _on_both_halves(function)
    return d.compute(function, kind, *[kind] * arity)


TESTS: dict[str, Callable[[Array, FloatFormat], Array]] = {
    "finite": lambda x, form: np.isfinite(x),
    "infinite": lambda x, form: np.isinf(x),
    "number": lambda x, form: ~np.isnan(x),
    "notanumber": lambda x, form: np.isnan(x),
    "normal": lambda x, form: np.isfinite(x) & (form.flush(x) == x),  # The manual counts zeros as normal.
    "subnormal": lambda x, form: (x != 0) & (np.abs(x) < form.smallest_normal),
}


@instruction("testp")
def classify(d: Decoder) -> Operation:
    test, kind = TESTS[d.choice(*TESTS)], d.choice("f32", "f64")
    return d.compute(lambda x: test(x, FORMATS[kind]), "pred", kind)


def _divide_by_reciprocal(a: Array, b: Array) -> Array:
    """`div.approx` multiplies by a reciprocal, which is zero for a divisor beyond 2^126."""
    return a * FORMATS["f32"].flush(1 / b)


def _with_negative_zero(function: Function, name: str) -> Function:
    """When rounding down, a sum that cancels exactly is -0: the negative of the sum of the negated terms."""
    if name == "fma":
        return lambda a, b, c: -function(-a, b, -c)
    return lambda a, b: -function(-a, -b)


def _then(function: Function, finish: Function) -> Function:
    return lambda *operands: finish(function(*operands))


def _flushing(function: Function, form: FloatFormat) -> Function:
    return lambda *operands: form.flush(function(*map(form.flush, operands)))


def _widened(function: Function, form: FloatFormat, rounding: str) -> Function:
    return lambda *operands: form.encode(function(*map(form.decode, operands)), rounding)


def _on_both_halves(function: Function) -> Function:
    return lambda *pairs: function(*[np.ascontiguousarray(pair).view(np.uint16) for pair in pairs]).view(np.uint32)
