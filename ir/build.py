"""Functions that build nodes, applying torch's rules for broadcasting and type promotion."""

import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import torch

from fuser.ir.arithmetic import Cast, Copy, Detach, Elementwise, Kind, MultiplySum, find_function
from fuser.ir.assembly import Concatenate
from fuser.ir.blocks import WHOLE, Reduce, Spread
from fuser.ir.dtypes import HALF, promote, python_dtype, sum_dtype
from fuser.ir.errors import IRError
from fuser.ir.node import Constant, Iota, Node, Number, Scalar
from fuser.ir.views import Broadcast, Expand, Permute, Reshape, Slice

Operand: TypeAlias = Node | Number

_ON_BOOLS = {
    **dict.fromkeys(("add", "maximum", "fmax", "clamp_min"), "bitwise_or"),
    **dict.fromkeys(("mul", "minimum", "fmin", "clamp_max"), "bitwise_and"),
}
_EXACT_ON_INTEGERS = ("floor", "ceil", "round", "trunc")


def constant(value: Number, dtype: torch.dtype) -> Node:
    """A 0-d tensor of `dtype`."""
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise IRError(f"the constant {value} does not fit in int64")
    exact = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64, device="cpu")
    return Node(Constant(exact.to(dtype).item(), dtype))


def iota(length: int) -> Node:
    """The int64 values 0, 1, ... up to `length`."""
    return Node(Iota(length))


def is_number(x: Operand) -> bool:
    """Whether `x` is a Python number, be it fixed in the fusion or an argument."""
    return not isinstance(x, Node) or isinstance(x.op, Scalar)


def result_dtype(*operands: Operand) -> torch.dtype:
    """The dtype that torch promotes these operands to."""
    ranks: list[list[torch.dtype]] = [[], [], []]
    for x in operands:
        if not isinstance(x, Node):
            ranks[2].append(python_dtype(type(x)))
        elif isinstance(x.op, Scalar):
            ranks[2].append(python_dtype(float))
        else:
            ranks[0 if x.ndim else 1].append(x.dtype)
    return promote(ranks)


def elementwise(name: str, *operands: Operand, dtype: torch.dtype | None = None) -> Node:
    """Apply one of `FUNCTIONS` to nodes and Python numbers, such as `elementwise("add", x, 1.0)`.

    It works in the dtype that torch promotes them to, unless `dtype` is given.
    """
    function = find_function(name, len(operands))
    if function.signature:
        dtype = function.signature[-1]
    dtype = dtype or result_dtype(*(operands[1:] if name == "where" else operands))
    if function.compares and all(map(is_number, operands)):
        dtype = torch.float64  # Python compares its own floats in full.
    if not dtype.is_floating_point:
        if name in _EXACT_ON_INTEGERS:
            return copy(as_node(operands[0], dtype))
        if function.kind is Kind.FLOAT:
            dtype = torch.get_default_dtype()
        elif dtype == torch.bool:
            name = _ON_BOOLS.get(name, name)
    op = Elementwise(name, dtype)
    inputs = list(map(as_node, operands, op.operand_dtypes()))
    if function.compares and dtype in HALF:  # torch compares rounded values, so bfloat16(0.1) == 0.1 holds.
        inputs = [cast(x, dtype) for x in inputs]
    rank = max(x.ndim for x in inputs)
    return Node(op, *(with_rank(x, rank) if x.ndim else x for x in inputs))


def as_node(x: Operand, dtype: torch.dtype) -> Node:
    """A node as it is, or a number as a constant of `dtype`."""
    return x if isinstance(x, Node) else constant(x, dtype)


def converted(x: Operand, dtype: torch.dtype) -> Node:
    """A node or a number, rounded to `dtype`."""
    return cast(x, dtype) if isinstance(x, Node) else constant(x, dtype)


def cast(x: Node, dtype: torch.dtype) -> Node:
    """Round `x` to `dtype`, whether or not its neighbours fuse."""
    return Node(Cast(dtype), x)


def copy(x: Node, contiguous: bool = False) -> Node:
    return Node(Copy(contiguous), x)


def detach(x: Node) -> Node:
    return Node(Detach(), x)


def fused_multiply_sum(a: Node, b: Node, axes: Iterable[int], dtype: torch.dtype | None = None) -> Node:
    """The sum of `a * b` over `axes`. It is int32 for int8, and fp32 for narrow floats unless `dtype` is given."""
    op = MultiplySum(tuple(sorted(find_axis(axis, a) for axis in axes)), dtype or sum_dtype(a.dtype))
    return Node(op, a, b)


def reduce(function: str, x: Node, axes: Iterable[int]) -> Node:
    """Combine along `axes` with "add", "maximum" or "minimum", or "fmax" or "fmin" to skip NaNs. They keep size 1."""
    reduced = {find_axis(axis, x) for axis in axes}
    return Node(Reduce(function, tuple(WHOLE if axis in reduced else 1 for axis in range(x.ndim))), x)


def spread(x: Node, block: Sequence[int], shape: Sequence[int]) -> Node:
    """One value for each block, as an operand for elementwise ops on tensors of `shape`."""
    return Node(Spread(tuple(block), tuple(shape)), x) if max(block) > 1 else x


def concatenate(pieces: Sequence[Node], axis: int) -> Node:
    """Join tensors of one dtype that differ only along `axis`."""
    if not pieces:
        raise IRError("cat needs at least one tensor")
    return Node(Concatenate(find_axis(axis, pieces[0])), *pieces)


def broadcast(x: Node, new_axes: Iterable[bool]) -> Node:
    """Insert an axis of size 1 wherever `new_axes` is true."""
    return Node(Broadcast(tuple(map(bool, new_axes))), x)


def with_rank(x: Node, rank: int) -> Node:
    """Add leading axes of size 1, as broadcasting does."""
    return broadcast(x, [True] * (rank - x.ndim) + [False] * x.ndim) if x.ndim < rank else x


def expand(x: Node, shape: Sequence[int]) -> Node:
    """Stretch `x` to `shape`; -1 keeps an axis as it is."""
    x = with_rank(x, len(shape))
    kept = (old if new == -1 else new for old, new in zip(x.shape, shape, strict=False))
    return Node(Expand(tuple(kept)), x)


def permute(x: Node, order: Iterable[int]) -> Node:
    return Node(Permute(tuple(find_axis(axis, x) for axis in order)), x)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    """Give `x` another shape; one size may be -1."""
    return Node(Reshape(inferred_shape(shape, x.numel)), x)


def inferred_shape(shape: Sequence[int], numel: int) -> tuple[int, ...]:
    """The shape with its one -1 replaced, if some size makes that many elements."""
    known = -math.prod(shape)
    can_infer = list(shape).count(-1) == 1 and known > 0 and numel % known == 0
    return tuple(numel // known if extent == -1 and can_infer else extent for extent in shape)


def slice_axis(x: Node, axis: int, window: slice) -> Node:
    """`x[..., window, ...]` on one axis, with Python's rules for missing and negative bounds."""
    axis = find_axis(axis, x)
    if window.step is not None and window.step < 1:
        raise IRError(f"a slice of {x} needs a positive step, not {window.step}")
    return Node(Slice(axis, range(*window.indices(x.shape[axis]))), x)


def find_axis(axis: int, x: Node, extra: int = 0) -> int:
    """Resolve a possibly negative axis of `x`, or of `x` with `extra` more axes."""
    rank = x.ndim + extra
    if not -rank <= axis < rank:
        raise IRError(f"axis {axis} is out of range for {x}")
    return axis % rank
