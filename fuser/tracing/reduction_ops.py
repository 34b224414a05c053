"""Torch's reductions, as IR nodes.

Any intermediate may be stored between kernels in its own dtype, so 16-bit inputs are widened first and only the last
op has the result's dtype.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch

from fuser.ir import Node, build
from fuser.ir.build import Operand, cast, elementwise, find_axis
from fuser.ir.dtypes import FLOATS, compute_dtype, dtype_name
from fuser.ir.errors import IRError
from fuser.tracing.elementwise_ops import add, div, mul, sub, where
from fuser.tracing.table import lowers, to_float32_on_cuda

Dims: TypeAlias = int | Sequence[int] | None

MAX_TWO_PASS = 16384
"""The longest row that a kernel is sure to hold in registers, so that a second pass over it reads no memory."""


@dataclass(frozen=True)
class Axes:
    """The axes of `source` that the op `name` reduces. They keep size 1 until `dropped` shapes the result."""

    name: str
    source: Node
    reduced: Sequence[int]

    @staticmethod
    def of(name: str, source: Node, dim: Dims) -> "Axes":
        """As in torch, no axes means all of them, and a 0-d tensor counts as having one."""
        x = build.with_rank(source, 1)
        reduced = [find_axis(axis, x) for axis in ([dim] if isinstance(dim, int) else dim or range(x.ndim))]
        if len(set(reduced)) < len(reduced):
            raise IRError(f"{name} of {source} is given an axis twice: {dim}")
        return Axes(name, source, reduced)

    @property
    def count(self) -> int:
        return math.prod(n for axis, n in enumerate(self.source.shape) if axis in self.reduced)

    def values(self, dtype: torch.dtype | None = None) -> Node:
        return in_dtype(build.with_rank(self.source, 1), dtype or self.source.dtype)

    def floats(self, dtype: torch.dtype | None = None) -> tuple[Node, torch.dtype]:
        """The values to compute with, and the result's dtype."""
        x = self.values(dtype)
        if x.dtype not in FLOATS:
            raise IRError(f"{self.name} needs a floating-point dtype, not {dtype_name(x.dtype)}, for {self.source}")
        return in_dtype(x, compute_dtype(x.dtype)), x.dtype

    def reduce(self, function: str, x: Node) -> Node:
        is_narrow = not x.dtype.is_floating_point and x.dtype.itemsize < 4
        return in_dtype(build.reduce(function, cast(x, torch.int32) if is_narrow else x, self.reduced), x.dtype)

    def extreme(self, function: str, x: Node) -> Node:
        if not self.count:
            raise IRError(f"{self.name} has no result over an empty axis of {self.source}")
        return self.reduce(function, x)

    def mean(self, x: Node, dtype: torch.dtype | None = None) -> Node:
        return div(self.reduce("add", x), self.count, dtype=dtype)

    def dropped(self, x: Node, keepdim: bool) -> Node:
        if keepdim and self.source.ndim:
            return x
        return build.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in self.reduced])


def in_dtype(x: Node, dtype: torch.dtype) -> Node:
    """Unlike a cast, it does not round a value that has the dtype already."""
    return x if x.dtype == dtype else cast(x, dtype)


def unrounded(x: Node, dtype: torch.dtype) -> Node:
    """`x` as a result of `dtype`. Unlike a cast to 16 bits, it is not rounded until it is stored."""
    return x if x.dtype == dtype else mul(x, 1, dtype=dtype)


def root(x: Node, dtype: torch.dtype) -> Node:
    """The square root of a sum of squares. The `relu` gives it torch's gradient at zero, which is zero."""
    return elementwise("sqrt", elementwise("relu", x), dtype=dtype)


@lowers("sum", autocast=to_float32_on_cuda)
def total(input: Node, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Node:
    axes = Axes.of("sum", input, dim)
    x = axes.values(dtype or (input.dtype if input.dtype.is_floating_point else torch.int64))
    return axes.dropped(axes.reduce("add", x), keepdim)


@lowers("mean")
def mean(input: Node, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Node:
    axes = Axes.of("mean", input, dim)
    return axes.dropped(axes.mean(*axes.floats(dtype)), keepdim)


def _extreme(name: str, input: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    axes = Axes.of(name, input, dim)
    return axes.dropped(axes.extreme(f"{name[-3:]}imum", axes.values()), keepdim)


def _place_of_extreme(name: str, input: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    """The first place that holds the extreme, or the first NaN."""
    axes, is_max = Axes.of(name, input, dim), name.endswith("max")
    x = axes.values()
    reaches = elementwise("ge" if is_max else "le", x, axes.extreme("maximum" if is_max else "minimum", x))
    found = elementwise("bitwise_or", reaches, elementwise("ne", x, x))
    places = in_dtype(build.iota(axes.count), torch.int32 if axes.count < 2**31 else torch.int64)
    places = build.reshape(places, [n if axis in axes.reduced else 1 for axis, n in enumerate(x.shape)])
    return axes.dropped(in_dtype(axes.reduce("minimum", where(found, places, axes.count - 1)), torch.int64), keepdim)


def _max_or_min(name: str, input: Node, dim: Any = None, keepdim: bool = False, *, other: Node | None = None) -> Any:
    """Of two tensors, of all of one, or along an axis and with the indices."""
    if isinstance(second := other or dim, Node):
        return elementwise(f"{name}imum", input, second)
    values = _extreme(name, input, dim, keepdim)
    if dim is None:
        return values
    return getattr(torch.return_types, name)((values, _place_of_extreme(name, input, dim, keepdim)))


for _name in ("max", "min"):
    lowers(_name)(partial(_max_or_min, _name))
    lowers(f"a{_name}")(partial(_extreme, f"a{_name}"))
    lowers(f"arg{_name}")(partial(_place_of_extreme, f"arg{_name}"))


@lowers("aminmax")
def aminmax(input: Node, *, dim: int | None = None, keepdim: bool = False) -> Any:
    extremes: Any = [_extreme(name, input, dim, keepdim) for name in ("amin", "amax")]
    return torch.return_types.aminmax(extremes)


def _truth(name: str, input: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    """Unlike the others, these reduce nothing when given no axes, and keep uint8."""
    axes, dtype = Axes.of(name, input, dim), torch.uint8 if input.dtype == torch.uint8 else torch.bool
    if isinstance(dim, Sequence) and not dim:
        return in_dtype(elementwise("ne", input, 0), dtype)
    # Over an empty axis the reduction gives the least or the greatest int, which compare as they should.
    flags = axes.reduce("maximum" if name == "any" else "minimum", cast(axes.values(torch.bool), torch.int32))
    return axes.dropped(in_dtype(elementwise("gt", flags, 0), dtype), keepdim)


for _name in ("any", "all"):
    lowers(_name)(partial(_truth, _name))


def _moments(axes: Axes, x: Node) -> tuple[Node, Node]:
    """The sum of squared deviations from the mean, and the mean."""
    is_row = math.prod(x.shape[min(axes.reduced) :]) == axes.count <= MAX_TWO_PASS
    if is_row or x.dtype == torch.float64 or not x.numel:
        centre = axes.mean(x)
        deviation = sub(x, centre)
        return axes.reduce("add", mul(deviation, deviation)), centre
    # Reading memory once means subtracting two large sums. Float64, and an origin among the data, keep the difference.
    origin = build.detach(axes.values())
    for axis in axes.reduced:
        origin = build.slice_axis(origin, axis, slice(1))
    offset = sub(x, origin, dtype=torch.float64)
    sums = axes.reduce("add", offset)
    centre = div(sums, axes.count)
    return sub(axes.reduce("add", mul(offset, offset)), mul(sums, centre)), add(centre, origin)


def _dispersion(
    name: str,
    input: Node,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Operand | None = None,
) -> Node | tuple[Node, Node]:
    if isinstance(dim, bool):  # As in `x.var(False)`.
        return _dispersion(name, input, unbiased=dim)
    axes = Axes.of(name, input, dim)
    x, dtype = axes.floats()
    squares, centre = _moments(axes, x)
    if isinstance(correction, Node):
        variance = div(squares, elementwise("relu", sub(axes.count, correction, dtype=torch.float64)))
    else:
        variance = div(squares, max(axes.count - (unbiased if correction is None else correction), 0))
    result = root(variance, dtype) if name.startswith("std") else elementwise("relu", variance, dtype=dtype)
    result = axes.dropped(result, keepdim)
    return (result, axes.dropped(unrounded(centre, dtype), keepdim)) if name.endswith("mean") else result


for _name in ("var", "std", "var_mean", "std_mean"):
    lowers(_name)(partial(_dispersion, _name))


@lowers("logsumexp", autocast=to_float32_on_cuda)
def logsumexp(input: Node, dim: Dims, keepdim: bool = False) -> Node:
    axes = Axes.of("logsumexp", input, dim)
    x, dtype = axes.floats(None if input.dtype.is_floating_point else torch.get_default_dtype())
    peak = build.detach(axes.reduce("maximum", x))
    shift = where(elementwise("eq", elementwise("abs", peak), math.inf), 0, peak)
    sums = axes.reduce("add", elementwise("exp", sub(x, shift)))
    return axes.dropped(add(elementwise("log", sums), shift, dtype=dtype), keepdim)
