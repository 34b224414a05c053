"""Torch's functions that join, repeat and pad tensors, as IR nodes."""

from collections.abc import Sequence
from typing import Any

from fuser.ir import Node, build
from fuser.ir.build import Operand, find_axis, result_dtype
from fuser.ir.errors import IRError, TraceError
from fuser.tracing.layout_ops import flatten, full, narrow, sizes_of, unsqueeze
from fuser.tracing.reduction_ops import in_dtype
from fuser.tracing.table import lowers


@lowers("cat concat concatenate")
def cat(tensors: Sequence[Node], dim: int = 0) -> Node:
    """As in torch, a tensor of shape [0] goes with any other, and only has a say in the dtype."""
    if not tensors:
        raise IRError("cat, stack, hstack and vstack need at least one tensor")
    dtype = result_dtype(*tensors)
    pieces = [in_dtype(x, dtype) for x in tensors if x.shape != (0,)]
    if not pieces:
        return full([0], 0, dtype=dtype)
    whole = build.concatenate(pieces, dim)
    return build.concatenate([x for x in pieces if x.numel], dim) if whole.numel else whole


lowers("stack")(lambda tensors, dim=0: cat([unsqueeze(x, dim) for x in tensors], dim))
lowers("vstack row_stack")(lambda tensors: cat([build.with_rank(x, 2) for x in tensors]))
lowers("hstack")(lambda tensors: cat([build.with_rank(x, 1) for x in tensors], int(any(x.ndim > 1 for x in tensors))))


def _stretched(x: Node, new_axes: Sequence[bool], stretched: Sequence[int], shape: Sequence[int]) -> Node:
    """Copies along new axes, which then merge with their neighbours."""
    if min(stretched, default=0) < 0:
        raise IRError(f"{x} cannot be repeated a negative number of times")
    return build.reshape(build.copy(build.expand(build.broadcast(x, new_axes), stretched), contiguous=True), shape)


@lowers("tile")
def tile(input: Node, *args: Any, dims: Sequence[int] | None = None) -> Node:
    counts = sizes_of(args, dims)
    x = build.with_rank(input, len(counts))
    pairs = list(zip([*[1] * (x.ndim - len(counts)), *counts], x.shape, strict=True))
    return _stretched(x, [True, False] * x.ndim, [n for pair in pairs for n in pair], [i * n for i, n in pairs])


@lowers("repeat")
def repeat(input: Node, *args: Any, repeats: Sequence[int] | None = None) -> Node:
    if len(counts := sizes_of(args, repeats)) < input.ndim:
        raise IRError(f"repeat needs a count for each axis of {input}, but got {list(counts)}")
    return tile(input, counts)


@lowers("repeat_interleave")
def repeat_interleave(input: Node, repeats: int, dim: int | None = None, *, output_size: int | None = None) -> Node:
    if not isinstance(repeats, int):
        raise TraceError(f"repeat_interleave needs an int for `repeats`, not {repeats}, since it decides a shape")
    x, axis = (flatten(input), 0) if dim is None else (input, find_axis(dim, input))
    before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    new_axes = [i == axis + 1 for i in range(x.ndim + 1)]
    return _stretched(x, new_axes, (*before, extent, repeats, *after), (*before, extent * repeats, *after))


@lowers("roll")
def roll(input: Node, shifts: int | Sequence[int], dims: int | Sequence[int] = ()) -> Node:
    steps, axes = sizes_of([shifts]), sizes_of([dims])
    if len(steps) != max(len(axes), 1):
        raise IRError(f"roll of {input} needs one shift for each axis, but got {shifts} for {dims}")
    if not axes:
        return build.reshape(roll(flatten(input), shifts, 0), input.shape)
    for step, axis in zip(steps, axes, strict=True):
        cut = -step % max(input.shape[find_axis(axis, input)], 1)
        input = cat([build.slice_axis(input, axis, part) for part in (slice(cut, None), slice(cut))], axis)
    return input


@lowers("pad")
def pad(input: Node, pad: Sequence[int], mode: str = "constant", value: Operand | None = None) -> Node:
    """A negative width crops."""
    if mode != "constant":
        raise TraceError(f"pad supports the mode 'constant', not {mode!r}")
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise IRError(f"pad needs two widths for each of some last axes of {input}, but got {list(pad)}")
    x, filler = input, 0 if value is None else value
    widths = list(zip(reversed(range(x.ndim)), pad[::2], pad[1::2], strict=False))
    for axis, before, after in widths:  # Cropping comes first, so that the result has no gaps.
        if min(before, after) < 0:
            x = narrow(x, axis, -min(before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
    for axis, before, after in widths:
        shapes = [(*x.shape[:axis], max(width, 0), *x.shape[axis + 1 :]) for width in (before, after)]
        first, last = (full(shape, filler, dtype=x.dtype) for shape in shapes)
        x = cat([first, x, last], axis) if max(before, after) > 0 else x
    return x if max(pad, default=0) > 0 else build.copy(x)
