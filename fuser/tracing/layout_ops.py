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
from fuser.tracing.elementwise_ops import add, mul, scaled
from fuser.tracing.table import lowers

views = partial(lowers, in_place=False)


def sizes_of(args: Sequence[Any], named: Sequence[int] | None = None) -> tuple[int, ...]:
    """Torch takes sizes one by one, as one sequence, or by keyword."""
    sizes = named if named is not None else args[0] if len(args) == 1 and isinstance(args[0], Sequence) else args
    return tuple(map(operator.index, sizes))


@views("transpose swapaxes swapdims")
def transpose(input: Node, dim0: int, dim1: int) -> Node:
    order, (i, j) = list(range(input.ndim)), (find_axis(dim, input) for dim in (dim0, dim1))
    order[i], order[j] = j, i
    return build.permute(input, order)


@views("movedim moveaxis")
def movedim(input: Node, source: int | Sequence[int], destination: int | Sequence[int]) -> Node:
    sources, places = ([find_axis(axis, input) for axis in sizes_of([axes])] for axes in (source, destination))
    order = [axis for axis in range(input.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=False)):
        order.insert(place, axis)
    return build.permute(input, order)


@views("unsqueeze")
def unsqueeze(input: Node, dim: int) -> Node:
    new = find_axis(dim, input, extra=1)
    return build.broadcast(input, [axis == new for axis in range(input.ndim + 1)])


@views("squeeze")
def squeeze(input: Node, *args: Any, dim: int | Sequence[int] | None = None) -> Node:
    given = args if dim is None else [dim]
    axes = [find_axis(axis, input) for axis in sizes_of(given)] if given and input.ndim else range(input.ndim)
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


@lowers("clone")
def clone(input: Node, *, memory_format: torch.memory_format = torch.preserve_format) -> Node:
    if memory_format not in (torch.preserve_format, torch.contiguous_format):
        raise TraceError(f"clone does not support {memory_format}")
    return build.copy(input, contiguous=memory_format == torch.contiguous_format)


views("reshape view")(lambda input, *args, shape=None, size=None: build.reshape(input, sizes_of(args, shape or size)))
views("reshape_as view_as")(lambda input, other: build.reshape(input, other.shape))
views("expand broadcast_to")(lambda input, *args, size=None: build.expand(input, sizes_of(args, size)))
views("expand_as")(lambda input, other: build.expand(input, other.shape))
views("permute")(lambda input, *args, dims=None: build.permute(input, sizes_of(args, dims)))
views("T t H")(lambda input: build.permute(input, reversed(range(input.ndim))))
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


@lowers("copy_ fill_")
def overwrite(input: Node, value: Operand, non_blocking: bool = False) -> Node:
    return full(input.shape, value, dtype=input.dtype)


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
    natural = result_dtype(start, end, step)
    values = build.iota(math.ceil((end - start) / step))
    values = scaled(build.cast(values, torch.float64) if natural.is_floating_point else values, step)
    return build.cast(add(values, start) if start else values, dtype or natural)
