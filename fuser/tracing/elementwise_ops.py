"""Torch's elementwise functions and casts, as IR nodes."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from fuser.ir import FUNCTIONS, Node, build
from fuser.ir.build import Operand, cast, elementwise, result_dtype
from fuser.ir.errors import TraceError
from fuser.ir.node import Scalar
from fuser.tracing.table import RULES, Rule, lowers, to_float32_on_cuda

add, sub, mul, div, where = (partial(elementwise, name) for name in ("add", "sub", "mul", "div", "where"))

_OTHER_NAMES = {
    "abs": "absolute __abs__",
    "neg": "negative __neg__",
    "mul": "multiply __mul__ __rmul__",
    "sigmoid": "expit",
    "trunc": "fix",
    "floor_divide": "__floordiv__",
    "remainder": "__mod__",
    "bitwise_not": "__invert__",
    **{f"bitwise_{name}": f"__{name}__ __r{name}__" for name in ("and", "or", "xor")},
    "eq": "__eq__",
    "ne": "not_equal __ne__",
    "lt": "less __lt__",
    "le": "less_equal __le__",
    "gt": "greater __gt__",
    "ge": "greater_equal __ge__",
}
_FLOAT32_UNDER_AUTOCAST = ("exp", "expm1", "log", "log2", "log1p", "reciprocal", "rsqrt")


def _direct(name: str) -> Callable[..., Node]:
    if FUNCTIONS[name].arity == 1:
        return lambda input: elementwise(name, input)
    return lambda input, other: elementwise(name, input, other)


# Every IR function answers to torch's function of the same name. Those with more parameters are redefined below.
for _name in FUNCTIONS:
    _autocast = to_float32_on_cuda if _name in _FLOAT32_UNDER_AUTOCAST else None
    lowers(f"{_name} {_OTHER_NAMES.get(_name, '')}", autocast=_autocast)(_direct(_name))


def _logical(name: str, input: Node, other: Node) -> Node:
    return elementwise(f"bitwise_{name}", cast(input, torch.bool), cast(other, torch.bool))


for _name in ("and", "or", "xor"):
    lowers(f"logical_{_name}")(partial(_logical, _name))


def scaled(x: Any, factor: Operand) -> Any:
    if not isinstance(factor, Node) and factor == 1:
        return x
    return mul(x, factor) if isinstance(x, Node) or isinstance(factor, Node) else x * factor


def _plus(
    name: str, input: Operand, factor: Operand, first: Any, second: Any = None, combine: Callable[..., Node] = mul
) -> Node:
    """Add or subtract `factor` times one operand, or times two combined. Torch promotes them all before it starts."""
    terms = [first] if second is None else [first, second]
    if second is not None or isinstance(factor, Node) or factor != 1:
        dtype = result_dtype(input, *terms)
        terms = [
            cast(x, dtype) if isinstance(x, Node) and result_dtype(x) != dtype and not isinstance(x.op, Scalar) else x
            for x in terms
        ]
    return elementwise(name, input, scaled(reduce(combine, terms), factor))


def _positive(x: Node) -> Node:
    return elementwise("gt", x, 0)


@lowers("hardtanh")
def hardtanh(input: Node, min_val: Operand = -1.0, max_val: Operand = 1.0) -> Node:
    """Unlike `clamp`, it has no gradient at its corners."""
    low, high = (x if isinstance(x, Node) or input.dtype.is_floating_point else int(x) for x in (min_val, max_val))
    return where(elementwise("le", input, low), low, where(elementwise("ge", input, high), high, input))


@lowers("elu")
def elu(input: Node, alpha: Operand = 1.0) -> Node:
    # The unused branch must not overflow, or its gradient would be zero times infinity.
    return where(_positive(input), input, scaled(elementwise("expm1", clamp(input, max=0)), alpha))


def _hard_sigmoid(x: Node) -> Node:
    return mul(hardtanh(add(x, 3), 0, 6), 1 / 6)


@lowers("div divide true_divide __truediv__")
def divide(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "trunc" and not result_dtype(input, other).is_floating_point:
        raise TraceError("div of integers supports rounding_mode='floor', not 'trunc'")
    quotient = elementwise("floor_divide" if rounding_mode == "floor" else "div", input, other)
    return elementwise("trunc", quotient) if rounding_mode == "trunc" else quotient


@lowers("pow __pow__", autocast=to_float32_on_cuda)
def power(input: Operand, exponent: Operand) -> Node:
    dtype = result_dtype(input, exponent)
    if isinstance(input, Node) and not isinstance(exponent, Node):
        base = input if input.dtype == dtype else cast(input, dtype)
        if dtype.is_floating_point and exponent in (0.5, -0.5, -1):
            return elementwise({0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}[exponent], base)
        if exponent in (1, 2, 3) or (not dtype.is_floating_point and exponent > 0):
            return _repeated_product(base, int(exponent))
    if not dtype.is_floating_point:
        raise TraceError("pow of integers needs a positive Python int as its exponent")
    return elementwise("pow", input, exponent)


def _repeated_product(x: Node, count: int) -> Node:
    if count == 1:
        return build.copy(x)
    half = _repeated_product(x, count // 2)
    return mul(mul(half, half), x) if count % 2 else mul(half, half)


@lowers("clamp clip")
def clamp(input: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    if min is None and max is None:
        raise TraceError("clamp needs `min`, `max` or both")
    result = input if min is None else elementwise("clamp_min", input, min)
    return result if max is None else elementwise("clamp_max", result, max)


@lowers("gelu")
def gelu(input: Node, approximate: str = "none") -> Node:
    if approximate not in ("none", "tanh"):
        raise TraceError(f"gelu's `approximate` must be 'none' or 'tanh', not {approximate!r}")
    return elementwise("gelu" if approximate == "none" else "gelu_tanh", input)


@lowers("softplus", autocast=to_float32_on_cuda)
def softplus(input: Node, beta: Operand = 1, threshold: Operand = 20) -> Node:
    x = scaled(input, beta)
    smooth = elementwise("log1p", elementwise("exp", clamp(x, max=threshold)))
    return where(elementwise("gt", x, threshold), input, smooth if x is input else div(smooth, beta))


@lowers("sign sgn")
def sign(input: Node) -> Node:
    return sub(cast(_positive(input), input.dtype), cast(elementwise("lt", input, 0), input.dtype))


@lowers("lerp")
def lerp(input: Node, end: Node, weight: Operand) -> Node:
    """As in torch, it starts from the nearer end, so that both ends are exact."""
    span, near_start = sub(end, input), elementwise("lt", weight, 0.5)
    return where(near_start, add(input, mul(span, weight)), add(end, mul(span, sub(weight, 1))))


@lowers("where")
def choose(condition: Node, input: Operand, other: Operand) -> Node:
    return where(condition, input, other)


RULES[torch.Tensor.where] = Rule(lambda input, condition, other: where(condition, input, other))


@lowers("masked_fill")
def masked_fill(input: Node, mask: Node, value: Operand) -> Node:
    return where(mask, build.converted(value, input.dtype), input)


@lowers("dropout", in_place=False)
def dropout(input: Node, p: Operand = 0.5, training: bool = True) -> Node:
    if training and p != 0:
        raise TraceError("dropout is random, so it is only supported with training=False")
    return input


@lowers("to")
def to(input: Node, *args: Any, non_blocking: bool = False, copy: bool = False, **named: Any) -> Node:
    """The tracer has already checked that any device given is the fusion's own."""
    if named.keys() - {"dtype", "device", "other"}:
        raise TraceError(f"to takes a dtype, a device or a tensor, not {', '.join(named)}")
    given = [x.dtype if isinstance(x, Node) else x for x in (*args, *named.values())]
    dtypes = [x for x in given if isinstance(x, torch.dtype)]
    result = cast(input, dtypes[0]) if dtypes else input
    return build.copy(result) if copy else result


lowers("type")(lambda input, dtype: cast(input, dtype))
lowers("type_as")(lambda input, other: cast(input, other.dtype))
for _name, _dtype in {"byte": torch.uint8, "char": torch.int8}.items():
    lowers(_name)(partial(cast, dtype=_dtype))
for _name in ("half", "bfloat16", "float", "double", "bool", "short", "int", "long"):
    lowers(_name)(partial(cast, dtype=getattr(torch, _name)))


lowers("__rsub__ rsub")(lambda input, other, *, alpha=1: _plus("sub", other, alpha, input))
lowers("__rtruediv__", autocast=to_float32_on_cuda)(lambda input, other: div(other, input))
lowers("__rfloordiv__")(lambda input, other: elementwise("floor_divide", other, input))
lowers("__rmod__")(lambda input, other: elementwise("remainder", other, input))
lowers("__rpow__", autocast=to_float32_on_cuda)(lambda input, other: power(other, input))
lowers("add __add__ __radd__")(lambda input, other, *, alpha=1: _plus("add", input, alpha, other))
lowers("sub subtract __sub__")(lambda input, other, *, alpha=1: _plus("sub", input, alpha, other))
lowers("addcmul")(lambda input, tensor1, tensor2, *, value=1: _plus("add", input, value, tensor1, tensor2, mul))
lowers("addcdiv")(lambda input, tensor1, tensor2, *, value=1: _plus("add", input, value, tensor1, tensor2, div))
lowers("square")(lambda input: power(input, 2))
lowers("positive __pos__")(lambda input: input)
lowers("log10", autocast=to_float32_on_cuda)(lambda input: mul(elementwise("log2", input), math.log10(2)))
lowers("isnan")(lambda input: elementwise("ne", input, input))
lowers("isinf")(lambda input: elementwise("eq", elementwise("abs", input), math.inf))
lowers("isfinite")(lambda input: elementwise("lt", elementwise("abs", input), math.inf))
lowers("logical_not")(lambda input: elementwise("bitwise_not", cast(input, torch.bool)))
lowers("clamp_min")(lambda input, min: clamp(input, min=min))
lowers("clamp_max")(lambda input, max: clamp(input, max=max))
lowers("relu6")(lambda input: hardtanh(input, 0, 6))
lowers("hardsigmoid")(lambda input: _hard_sigmoid(input))
lowers("hardswish")(lambda input: mul(input, _hard_sigmoid(input)))
lowers("leaky_relu")(lambda input, negative_slope=0.01: where(_positive(input), input, mul(input, negative_slope)))
lowers("mish")(lambda input: mul(input, elementwise("tanh", softplus(input))))
lowers("logsigmoid")(lambda input: elementwise("neg", softplus(elementwise("neg", input))))
lowers("softsign")(lambda input: div(input, add(elementwise("abs", input), 1)))
