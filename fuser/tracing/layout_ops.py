"""Torch's views, copies and tensor factories, as IR nodes."""

import itertools
import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fuser.ir import Node, build
from fuser.ir.build import Operand, find_axis, result_dtype
from fuser.ir.errors import IRError, TraceError
from fuser.tracing.elementwise_ops import add, clone, mul, one_value, scaled
from fuser.tracing.table import lowers

views = partial(lowers, in_place=False)


def sizes_of(args: Sequence[Any], named: Sequence[int] | None = None) -> tuple[int, ...]:
    """Torch takes sizes one by one, as one sequence, or by keyword."""
    sizes = named if named is not None else args[0] if len(args) == 1 and isinstance(args[0], Sequence) else args
    return tuple(map(operator.index, sizes))


def _axis_or_zero(dim: int, x: Node) -> int:
    """Torch lets a 0-d tensor count as having one axis."""
    return find_axis(dim, x, extra=not x.ndim)


@views("transpose swapaxes swapdims")
def transpose(input: Node, dim0: int, dim1: int) -> Node:
    i, j = (_axis_or_zero(dim, input) for dim in (dim0, dim1))
    return build.permute(input, ({i: j, j: i}.get(axis, axis) for axis in range(input.ndim)))


@views("t H")
def transposed_matrix(input: Node) -> Node:
    if input.ndim > 2:
        raise IRError(f"t and H need at most 2 axes, but got {input}; use mT or transpose")
    return transpose(input, 0, -1)


@views("movedim moveaxis")
def movedim(input: Node, source: int | Sequence[int], destination: int | Sequence[int]) -> Node:
    sources, places = ([_axis_or_zero(axis, input) for axis in sizes_of([axes])] for axes in (source, destination))
    if not len(sources) == len(set(sources)) == len(places) == len(set(places)):
        raise IRError(f"movedim of {input} needs as many distinct places as axes, but got {destination} for {source}")
    order = [axis for axis in range(input.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return build.permute(input, order[: input.ndim])


@views("unsqueeze")
def unsqueeze(input: Node, dim: int) -> Node:
    new = find_axis(dim, input, extra=1)
    return build.broadcast(input, [axis == new for axis in range(input.ndim + 1)])


@views("squeeze")
def squeeze(input: Node, *args: Any, dim: int | Sequence[int] | None = None) -> Node:
    given = args if dim is None else [dim]
    axes = [_axis_or_zero(axis, input) for axis in sizes_of(given)] if given else range(input.ndim)
    if len(set(axes)) < len(axes):
        raise IRError(f"squeeze of {input} is given an axis twice: {list(axes)}")
    return build.reshape(input, [n for axis, n in enumerate(input.shape) if n != 1 or axis not in axes])


@views("flatten ravel")
def flatten(input: Node, start_dim: int = 0, end_dim: int = -1) -> Node:
    input = build.with_rank(input, 1)
    first, last = find_axis(start_dim, input), find_axis(end_dim, input) + 1
    if first >= last:
        raise IRError(f"flatten of {input} cannot start at axis {start_dim} and end at {end_dim}")
    return build.reshape(input, (*input.shape[:first], math.prod(input.shape[first:last]), *input.shape[last:]))


@views("unflatten")
def unflatten(input: Node, dim: int, sizes: Sequence[int]) -> Node:
    axis = find_axis(dim, input)
    parts = build.inferred_shape(sizes, input.shape[axis])
    return build.reshape(input, (*input.shape[:axis], *parts, *input.shape[axis + 1 :]))


@views("narrow")
def narrow(input: Node, dim: int, start: int, length: int) -> Node:
    extent = input.shape[find_axis(dim, input)]
    first = start + extent if start < 0 else start
    if not 0 <= first <= first + length <= extent:
        raise IRError(f"{length} elements from position {start} do not fit in axis {dim} of {input}")
    return build.slice_axis(input, dim, slice(first, first + length))


@views("select")
def select(input: Node, dim: int, index: int) -> Node:
    return squeeze(narrow(input, dim, index, 1), dim)


views("reshape view")(lambda input, *args, shape=None, size=None: build.reshape(input, sizes_of(args, shape or size)))
views("reshape_as view_as")(lambda input, other: build.reshape(input, other.shape))
views("expand broadcast_to")(lambda input, *args, size=None: build.expand(input, sizes_of(args, size)))
views("expand_as")(lambda input, other: build.expand(input, other.shape))
views("permute")(lambda input, *args, dims=None: build.permute(input, sizes_of(args, dims)))
views("T")(lambda input: build.permute(input, reversed(range(input.ndim))))
views("mT mH")(lambda input: transpose(input, -2, -1))
views("detach data")(lambda input: build.detach(input))
views("contiguous")(lambda input, memory_format=torch.contiguous_format: clone(input, memory_format=memory_format))
views("unbind")(lambda input, dim=0: tuple(select(input, dim, i) for i in range(input.shape[find_axis(dim, input)])))


@views("split split_with_sizes")
def split(input: Node, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Node, ...]:
    extent, sizes = input.shape[find_axis(dim, input)], split_size_or_sections
    if isinstance(sizes, int):
        sizes = [min(sizes, extent - start) for start in range(0, extent, max(sizes, 1))] or [0]
    if sum(sizes) != extent:
        raise IRError(f"split sizes {list(sizes)} must add up to the size of axis {dim} of {input}")
    return tuple(
        narrow(input, dim, end - size, size) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)
    )


@views("chunk")
def chunk(input: Node, chunks: int, dim: int = 0) -> tuple[Node, ...]:
    extent = input.shape[find_axis(dim, input)]
    if chunks < 1:
        raise IRError(f"chunk needs at least 1 chunk of {input}, not {chunks}")
    return split(input, math.ceil(extent / chunks) if extent else [0] * chunks, dim)


@lowers("glu")
def glu(input: Node, dim: int = -1) -> Node:
    value, gate = split(input, [input.shape[find_axis(dim, input)] // 2] * 2, dim)
    return mul(value, build.elementwise("sigmoid", gate))


@views("__getitem__")
def index(input: Node, key: Any) -> Node:
    items = list(key) if isinstance(key, tuple) else [key]
    for item in items:
        if isinstance(item, bool) or not (item is None or item is Ellipsis or isinstance(item, int | slice)):
            raise TraceError(f"an index of {input} must be made of ints, slices, None and ..., not {item!r}")
    unindexed = input.ndim - sum(isinstance(item, int | slice) for item in items)
    if unindexed < 0:
        raise IRError(f"too many indices for {input}")
    axis = 0
    for item in items:
        if isinstance(item, int):
            input = select(input, axis, item)
        elif item is Ellipsis:
            axis, unindexed = axis + unindexed, 0
        else:
            input = unsqueeze(input, axis) if item is None else build.slice_axis(input, axis, item)
            axis += 1
    return input


@lowers("copy_")
def overwrite(input: Node, value: Operand, non_blocking: bool = False) -> Node:
    return full(input.shape, value, dtype=input.dtype)


lowers("fill")(lambda input, value: overwrite(input, one_value("fill", value)))
lowers("zero_")(lambda input: overwrite(input, 0))


@lowers("full")
def full(size: Sequence[int], fill_value: Operand, *, dtype: torch.dtype | None = None, device: Any = None) -> Node:
    value = build.converted(fill_value, dtype or result_dtype(fill_value))
    return build.copy(build.expand(value, sizes_of([size])))


@lowers("full_like")
def full_like(input: Node, fill_value: Operand, *, dtype: torch.dtype | None = None, device: Any = None) -> Node:
    return full(input.shape, fill_value, dtype=dtype or input.dtype)


@lowers("new_full")
def new_full(input: Node, size: Sequence[int], fill_value: Operand, **options: Any) -> Node:
    return full(size, fill_value, **({"dtype": input.dtype} | options))


for _name, _value in {"zeros": 0.0, "ones": 1.0, "empty": 0.0}.items():
    lowers(_name)(lambda *args, size=None, value=_value, **options: full(sizes_of(args, size), value, **options))
    lowers(f"{_name}_like")(partial(full_like, fill_value=_value))
    lowers(f"new_{_name}")(
        lambda input, *args, size=None, value=_value, **options: new_full(input, sizes_of(args, size), value, **options)
    )


@lowers("tensor scalar_tensor")
def tensor(data: Any, **options: Any) -> Node:
    if not isinstance(data, bool | int | float | Node) or (isinstance(data, Node) and data.ndim):
        raise TraceError("torch.tensor is only supported for one number; pass other tensors as arguments")
    return full((), data, **options)


@lowers("arange")
def arange(
    start: Any = 0, end: Any = None, step: Any = 1, *, dtype: torch.dtype | None = None, device: Any = None
) -> Node:
    start, end = (0, start) if end is None else (start, end)
    if any(isinstance(x, Node) for x in (start, end, step)) or step == 0:
        raise TraceError("arange decides a shape, so it needs ints or fixed floats, and a step other than 0")
    if not math.isfinite(end - start) or not (end - start) * step >= 0:
        raise IRError(f"arange cannot get from {start} to {end} in steps of {step}")
    dtype = dtype or result_dtype(start, end, step)
    # For a dtype of integers torch truncates the start and the step. Only for int64 does it do so before counting.
    if dtype == torch.int64:
        if not int(step):
            raise IRError(f"arange of int64 needs a step of at least 1 in size, not {step}")
        values = build.iota(len(range(int(start), int(end), int(step))))
    else:
        values = build.iota(math.ceil((end - start) / step))
    if not dtype.is_floating_point:
        start, step = int(start), int(step)
    values = scaled(build.cast(values, torch.float64) if result_dtype(start, step).is_floating_point else values, step)
    return build.cast(add(values, start) if start else values, dtype)
