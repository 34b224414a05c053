"""Torch's elementwise functions and casts, as IR nodes."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from fuser.ir import FUNCTIONS, Node, build
from fuser.ir.build import Operand, cast, elementwise, is_number, result_dtype
from fuser.ir.dtypes import dtype_name
from fuser.ir.errors import IRError, TraceError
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
_CHANNELS_LAST_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}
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
    if not isinstance(x, Node) and not isinstance(factor, Node):
        return x * factor
    return mul(x, factor, dtype=torch.float64 if is_number(x) and is_number(factor) else None)


def _parameter(x: Operand, dtype: torch.dtype) -> Operand:
    """A number that is not an operand has no say in the dtype, so beside integers torch truncates it."""
    return x if dtype.is_floating_point else build.converted(x, dtype)


def _numeric(x: Node) -> Node:
    return cast(x, torch.uint8) if x.dtype == torch.bool else x


def _plus(
    name: str, input: Operand, factor: Operand, first: Any, second: Any = None, combine: Callable[..., Node] = mul
) -> Node:
    """Add or subtract `factor` times one operand, or times two combined. Torch promotes them all before it starts."""
    terms = [first] if second is None else [first, second]
    dtype = result_dtype(input, *terms)
    if not dtype.is_floating_point and combine is div:
        raise IRError(f"addcdiv needs a floating-point operand, not only {dtype_name(dtype)}")
    if not dtype.is_floating_point and second is None and result_dtype(factor).is_floating_point:
        raise IRError(f"{name} of {dtype_name(dtype)} needs an int for `alpha`, not {factor}")
    is_scaled = isinstance(factor, Node) or factor != 1
    if is_scaled or second is not None:
        terms = [x if is_number(x) or x.dtype == dtype else cast(x, dtype) for x in terms]
    term = reduce(combine, terms)
    return elementwise(name, input, scaled(term, _parameter(factor, dtype)) if is_scaled else term, dtype=dtype)


def _positive(x: Node) -> Node:
    return elementwise("gt", x, 0)


@lowers("hardtanh")
def hardtanh(input: Node, min_val: Operand = -1.0, max_val: Operand = 1.0) -> Node:
    """Unlike `clamp`, it has no gradient at its corners."""
    if not isinstance(min_val, Node) and not isinstance(max_val, Node) and min_val > max_val:
        raise IRError(f"hardtanh needs `min_val` to be at most `max_val`, but got {min_val} and {max_val}")
    low, high = (_parameter(x, result_dtype(input, 0)) for x in (min_val, max_val))
    return where(elementwise("le", input, low), low, where(elementwise("ge", input, high), high, input))


@lowers("elu")
def elu(input: Node, alpha: Operand = 1.0) -> Node:
    # The unused branch must not overflow, or its gradient would be zero times infinity.
    return where(_positive(input), input, scaled(elementwise("expm1", clamp(input, max=0)), alpha))


def _hard_sigmoid(x: Node) -> Node:
    return mul(hardtanh(add(x, 3), 0, 6), 1 / 6)


@lowers("div divide true_divide __truediv__")
def divide(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode not in (None, "floor", "trunc"):
        raise TraceError(f"div's `rounding_mode` must be None, 'floor' or 'trunc', not {rounding_mode!r}")
    if rounding_mode == "trunc" and not result_dtype(input, other).is_floating_point:
        floored, rest = (elementwise(name, input, other) for name in ("floor_divide", "remainder"))
        return add(floored, mul(elementwise("lt", floored, 0), elementwise("ne", rest, 0)))
    quotient = elementwise("floor_divide" if rounding_mode == "floor" else "div", input, other)
    return elementwise("trunc", quotient) if rounding_mode == "trunc" else quotient


@lowers("pow __pow__", autocast=to_float32_on_cuda)
def power(input: Operand, exponent: Operand) -> Node:
    dtype = result_dtype(input, exponent)
    if isinstance(input, Node) and not isinstance(exponent, Node):
        base = input if input.dtype == dtype else cast(input, dtype)
        if dtype.is_floating_point and exponent in (0.5, -0.5, -1):
            return elementwise({0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}[exponent], base)
        if exponent in (1, 2, 3) or (not dtype.is_floating_point and exponent >= 0):
            return _repeated_product(base, int(exponent))
    if not dtype.is_floating_point:
        raise TraceError("pow of integers needs a Python int of at least 0 as its exponent")
    return elementwise("pow", input, exponent)


def _repeated_product(x: Node, count: int) -> Node:
    if count < 2:
        return build.copy(x if count else build.expand(build.constant(1, x.dtype), x.shape))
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
    if input.dtype == torch.bool:
        return build.copy(input)
    return sub(cast(_positive(input), input.dtype), cast(elementwise("lt", input, 0), input.dtype))


@lowers("lerp")
def lerp(input: Node, end: Node, weight: Operand) -> Node:
    """As in torch, it starts from the nearer end, so that both ends are exact."""
    span, near_start = sub(end, input), elementwise("lt", weight, 0.5)
    rest = sub(weight, 1, dtype=span.dtype if is_number(weight) else None)
    return where(near_start, add(input, mul(span, weight)), add(end, mul(span, rest)))


@lowers("where")
def choose(condition: Node, input: Operand, other: Operand) -> Node:
    return where(condition, input, other)


RULES[torch.Tensor.where] = Rule(lambda input, condition, other: where(condition, input, other))


@lowers("masked_fill")
def masked_fill(input: Node, mask: Node, value: Operand) -> Node:
    return where(mask, build.converted(one_value("masked_fill", value), input.dtype), input)


def one_value(name: str, value: Operand) -> Operand:
    if isinstance(value, Node) and value.ndim:
        raise IRError(f"{name} needs a number or a 0-d tensor to fill with, not {value}")
    return value


@lowers("dropout", in_place=False)
def dropout(input: Node, p: Operand = 0.5, training: bool = True) -> Node:
    if training and p != 0:
        raise TraceError("dropout is random, so it is only supported with training=False")
    return input


@lowers("clone")
def clone(input: Node, *, memory_format: torch.memory_format = torch.preserve_format) -> Node:
    if memory_format not in _CHANNELS_LAST_RANKS:
        return build.copy(input, contiguous=memory_format == torch.contiguous_format)
    if input.ndim != (rank := _CHANNELS_LAST_RANKS[memory_format]):
        raise IRError(f"{memory_format} needs {rank} axes, but got {input}")
    stored = build.copy(build.permute(input, [0, *range(2, rank), 1]), contiguous=True)
    return build.permute(stored, [0, rank - 1, *range(1, rank - 1)])


def _convert(
    input: Node,
    dtype: torch.dtype | None,
    non_blocking: bool = False,
    copy: bool = False,
    *,
    memory_format: torch.memory_format | None = None,
) -> Node:
    result = cast(input, dtype) if dtype else input
    if memory_format in (None, torch.preserve_format):
        return build.copy(result) if copy else result
    if not copy and result.dtype == input.dtype:  # Torch guesses from the strides whether to copy.
        raise TraceError(f"a cast of {input} to its own dtype cannot set `memory_format`; use contiguous or clone")
    return clone(result, memory_format=memory_format)


@lowers("to")
def to(input: Node, *args: Any, device: Any = None, **named: Any) -> Node:
    """The tracer has already checked that any device given is the fusion's own."""
    given = [x.dtype if isinstance(x, Node) else x for x in (*args, *(named.pop(x, None) for x in ("dtype", "other")))]
    dtype = next((x for x in given if isinstance(x, torch.dtype)), None)
    return _convert(input, dtype, *(x for x in args if isinstance(x, bool)), **named)


lowers("type")(lambda input, dtype: cast(input, dtype))
lowers("type_as")(lambda input, other: cast(input, other.dtype))
for _name, _dtype in {"byte": torch.uint8, "char": torch.int8}.items():
    lowers(_name)(partial(_convert, dtype=_dtype))
for _name in ("half", "bfloat16", "float", "double", "bool", "short", "int", "long"):
    lowers(_name)(partial(_convert, dtype=getattr(torch, _name)))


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
lowers("isinf")(lambda input: elementwise("eq", elementwise("abs", _numeric(input)), math.inf))
lowers("isfinite")(lambda input: elementwise("lt", elementwise("abs", _numeric(input)), math.inf))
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
