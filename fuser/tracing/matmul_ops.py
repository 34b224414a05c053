"""Torch's matrix products. Each becomes two broadcasts and a fused multiply-sum."""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch

from fuser.ir import Node, build
from fuser.ir.build import Operand, elementwise
from fuser.ir.dtypes import FLOATS
from fuser.ir.errors import IRError, TraceError
from fuser.tracing.elementwise_ops import add, mul, scaled, where
from fuser.tracing.layout_ops import transpose
from fuser.tracing.reduction_ops import total
from fuser.tracing.table import lowers, to_lower, to_lower_on_cuda

Labels = Sequence[Hashable]

products = partial(lowers, autocast=to_lower)


def contract(a: Node, a_axes: Labels, b: Node, b_axes: Labels, kept: Labels, dtype: torch.dtype | None = None) -> Node:
    """Multiply along axes of the same label, and sum over those that are not kept."""
    if (a.ndim, b.ndim) != (len(a_axes), len(b_axes)):
        raise IRError(f"this product needs operands of {len(a_axes)} and {len(b_axes)} axes, but got {a} and {b}")
    every = list(dict.fromkeys([*kept, *a_axes, *b_axes]))

    def aligned(x: Node, axes: Labels) -> Node:
        ordered = build.permute(x, [axes.index(label) for label in every if label in axes])
        return build.broadcast(ordered, [label not in axes for label in every])

    if len(every) == len(kept):
        return mul(aligned(a, a_axes), aligned(b, b_axes))
    if a.dtype != b.dtype or not (dtype or a.dtype in FLOATS):
        raise IRError(f"a matmul needs two operands of one floating-point dtype, but got {a} and {b}")
    return build.fused_multiply_sum(
        aligned(a, a_axes), aligned(b, b_axes), range(len(kept), len(every)), dtype or a.dtype
    )


@products("matmul __matmul__")
def matmul(input: Node, other: Node, out_dtype: torch.dtype | None = None) -> Node:
    a, b = input, other
    if not a.ndim or not b.ndim:
        raise IRError(f"a matmul's operands need at least one axis each, but got {a} and {b}")
    if a.shape[-1] != (depth := b.shape[max(b.ndim - 2, 0)]):
        raise IRError(f"a matmul's inner sizes must be equal, but {a} has {a.shape[-1]} and {b} has {depth}")
    if any(i != j and 1 not in (i, j) for i, j in zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)):
        raise IRError(f"a matmul's batch sizes must be equal or 1, but got {a} and {b}")
    rows, columns = ["m"] * (a.ndim > 1), ["n"] * (b.ndim > 1)
    a_batch, b_batch = (list(range(2 - x.ndim, 0)) for x in (a, b))
    kept = [*max(a_batch, b_batch, key=len), *rows, *columns]
    return contract(a, [*a_batch, *rows, "k"], b, [*b_batch, "k", *columns], kept, out_dtype)


def _of_ranks(name: str, ranks: tuple[int, int], input: Node, mat2: Node, out_dtype: torch.dtype | None = None) -> Node:
    if (input.ndim, mat2.ndim) != ranks or input.shape[:-2] != mat2.shape[:-2]:
        rule = f"{ranks[0]} and {ranks[1]} axes{', with equal batch sizes' * (ranks[0] > 2)}"
        raise IRError(f"{name} needs operands of {rule}, but got {input} and {mat2}")
    return matmul(input, mat2, out_dtype)


def _add_product(
    name: str,
    ranks: tuple[int, int],
    input: Node,
    mat1: Node,
    mat2: Node,
    out_dtype: torch.dtype | None = None,
    *,
    beta: Operand = 1,
    alpha: Operand = 1,
) -> Node:
    product = scaled(_of_ranks(name, ranks, mat1, mat2, out_dtype), alpha)
    # A beta of zero ignores `input`, even where it holds NaN.
    if isinstance(beta, Node):
        return _add_bias(name, product, where(elementwise("eq", beta, 0), 0, mul(input, beta)), mat1.dtype)
    return product if beta == 0 else _add_bias(name, product, scaled(input, beta), mat1.dtype)


def _add_bias(name: str, product: Node, bias: Node, operand_dtype: torch.dtype) -> Node:
    if bias.dtype not in (product.dtype, operand_dtype):
        raise IRError(f"{name} needs {bias} to have the dtype of the product, {product.type}")
    result = add(product, bias)
    if result.shape != product.shape:
        raise IRError(f"{name} needs {bias} to broadcast to the shape of the product, {product.type}")
    return result


for _name, _ranks in {"mm": (2, 2), "bmm": (3, 3)}.items():
    products(_name)(partial(_of_ranks, _name, _ranks))
for _name, _ranks in {"addmm": (2, 2), "baddbmm": (3, 3)}.items():
    products(_name)(partial(_add_product, _name, _ranks))
lowers("mv", autocast=to_lower_on_cuda)(lambda input, vec: _of_ranks("mv", (2, 1), input, vec))
lowers("addmv", autocast=to_lower_on_cuda)(partial(_add_product, "addmv", (2, 1)))
lowers("_int_mm")(lambda input, mat2: _of_ranks("_int_mm", (2, 2), input, mat2, torch.int32))
lowers("dot")(lambda input, tensor: _of_ranks("dot", (1, 1), input, tensor))
lowers("outer")(lambda input, vec2: contract(input, "i", vec2, "j", "ij"))


@products("linear")
def linear(input: Node, weight: Node, bias: Node | None = None) -> Node:
    if weight.ndim not in (1, 2):
        raise IRError(f"linear needs a weight of 1 or 2 axes, but got {weight}")
    product = matmul(input, transpose(weight, 0, -1))
    return product if bias is None else _add_bias("linear", product, bias, input.dtype)


def _to_lower_if_summing(device: str, args: Sequence[Any]) -> torch.dtype | None:
    """On the CPU, autocast only reaches an einsum through the matmul that it calls for a summed axis."""
    inputs, arrow, output = args[0].partition("->")
    sums = any(letter not in output if arrow else inputs.count(letter) > 1 for letter in inputs if letter.isalpha())
    return to_lower(device, args) if device == "cuda" or (sums and "," in inputs) else None


@lowers("einsum", autocast=_to_lower_if_summing)
def einsum(equation: str, *operands: Node) -> Node:
    """Operands are contracted in pairs, from left to right."""
    if len(operands) == 1 and isinstance(operands[0], Sequence):
        return einsum(equation, *operands[0])
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if inputs.count(",") + 1 != len(operands):
        raise IRError(f"einsum {equation!r} names {inputs.count(',') + 1} operands, but got {len(operands)}")
    terms = list(map(_labels, inputs.split(","), operands))
    counts = Counter(label for term in terms for label in term)
    ellipsis = sorted(label for label in counts if isinstance(label, int))
    if arrow:
        before, dots, after = output.partition("...")
        kept: list[Hashable] = [*before, *(ellipsis if dots else ()), *after]
    else:
        kept = [*ellipsis, *sorted(label for label, n in counts.items() if n == 1 and isinstance(label, str))]
    if len(set(kept)) != len(kept) or set(kept) - set(counts):
        raise IRError(f"einsum {equation!r} must give each of its result's axes once, and take it from an operand")

    result, axes = operands[0], terms[0]
    for index in range(1, len(operands)):
        needed = dict.fromkeys([*kept, *(label for term in terms[index + 1 :] for label in term)])
        remaining = [label for label in needed if label in axes or label in terms[index]]
        result, axes = contract(result, axes, operands[index], terms[index], remaining), remaining
    if summed := [axis for axis, label in enumerate(axes) if label not in kept]:
        result, axes = total(result, summed), [label for label in axes if label in kept]
    return build.permute(result, map(axes.index, kept))


def _labels(term: str, operand: Node) -> list[Hashable]:
    """One label for each axis. Those under an ellipsis count back from its end, as broadcasting does."""
    before, dots, after = term.partition("...")
    hidden = operand.ndim - len(before + after)
    if hidden < 0 or (hidden and not dots) or not all(map(str.isalpha, before + after)):
        raise IRError(f"the einsum term {term!r} needs one letter for each axis of {operand}")
    if len(set(before + after)) != len(before + after):
        raise TraceError(f"the einsum term {term!r} repeats a letter; diagonals are not supported")
    return [*before, *range(-hidden, 0), *after]
