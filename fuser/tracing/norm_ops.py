"""Torch's vector norms, softmax and normalization layers, as IR nodes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fuser.ir import Node, build
from fuser.ir.build import Operand, elementwise
from fuser.ir.errors import IRError, TraceError
from fuser.tracing.elementwise_ops import add, clamp, mul, sub
from fuser.tracing.reduction_ops import Axes, Dims, root, unrounded
from fuser.tracing.table import RULES, Rule, lowers, to_float32_on_cuda

norms = partial(lowers, autocast=to_float32_on_cuda)


def _length(axes: Axes, x: Node, order: Any, dtype: torch.dtype) -> Node:
    if order == 2:
        return root(axes.reduce("add", mul(x, x)), dtype)
    if order not in (1, math.inf, -math.inf):
        raise TraceError(f"{axes.name} supports the orders 1, 2, inf and -inf, fixed in the function, not {order!r}")
    magnitude = elementwise("abs", x)
    if order == 1:
        return unrounded(axes.reduce("add", magnitude), dtype)
    return unrounded(axes.extreme("maximum" if order > 0 else "minimum", magnitude), dtype)


@norms("vector_norm")
def vector_norm(
    input: Node, ord: Any = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Node:
    axes = Axes.of("norm", input, dim)
    x, dtype = axes.floats(dtype)
    return axes.dropped(_length(axes, x, ord, dtype), keepdim)


@norms("norm")
def norm(input: Node, p: Any = None, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Node:
    return vector_norm(input, 2 if p in (None, "fro") else p, dim, keepdim, dtype=dtype)


def linalg_norm(input: Node, ord: Any = None, dim: Dims = None, keepdim: bool = False, **options: Any) -> Node:
    """Over two axes, a numeric order means a matrix norm."""
    if ord not in (None, "fro") and len(Axes.of("norm", input, dim).reduced) > 1:
        raise TraceError(f"the matrix norm of order {ord!r} is not supported; torch.linalg.vector_norm is")
    return norm(input, ord, dim, keepdim, **options)


RULES[torch.linalg.norm] = Rule(linalg_norm, autocast=to_float32_on_cuda)


@norms("normalize")
def normalize(input: Node, p: Any = 2, dim: Dims = 1, eps: Operand = 1e-12) -> Node:
    axes = Axes.of("normalize", input, dim)
    x, dtype = axes.floats()
    factor = elementwise("reciprocal", clamp(_length(axes, x, p, x.dtype), min=eps))
    return axes.dropped(mul(x, factor, dtype=dtype), keepdim=True)


def _softmax(name: str, input: Node, dim: int | None, dtype: torch.dtype | None = None, _stacklevel: int = 0) -> Node:
    if dim is None:  # Torch's deprecated guess.
        dim = 0 if input.ndim in (0, 1, 3) else 1
    axes = Axes.of(name, input, dim)
    x, dtype = axes.floats(dtype)
    shifted = sub(x, build.detach(axes.reduce("maximum", x)))
    weights = elementwise("exp", shifted)
    sums = axes.reduce("add", weights)
    if name == "softmax":
        result = mul(weights, elementwise("reciprocal", sums), dtype=dtype)
    else:
        result = sub(shifted, elementwise("log", sums), dtype=dtype)
    return axes.dropped(build.copy(result, contiguous=True), keepdim=True)


for _name in ("softmax", "log_softmax"):
    norms(_name)(partial(_softmax, _name))


def _standardize(axes: Axes, weight: Node | None, bias: Node | None, eps: Operand | None, centred: bool) -> Node:
    """The variance takes a second pass, over a row that the kernel holds."""
    x, dtype = axes.floats()
    if centred:
        x = sub(x, axes.mean(x))
    factor = elementwise("rsqrt", add(axes.mean(mul(x, x)), torch.finfo(x.dtype).eps if eps is None else eps))
    steps = [(function, operand) for function, operand in ((mul, factor), (mul, weight), (add, bias)) if operand]
    for step, (function, operand) in enumerate(steps, 1):
        x = function(x, operand, dtype=dtype if step == len(steps) else x.dtype)
    return build.copy(x, contiguous=True)


def _check_parameters(name: str, shape: Sequence[int], weight: Node | None, bias: Node | None) -> None:
    for parameter in (weight, bias):
        if parameter and parameter.shape != tuple(shape):
            raise IRError(f"{name} needs a weight and a bias of shape {list(shape)}, but got {parameter}")


def _trailing(name: str, input: Node, shape: Sequence[int], weight: Node | None, bias: Node | None = None) -> Axes:
    if not shape or input.shape[-len(shape) :] != tuple(shape):
        raise IRError(f"{name} needs {list(shape)} to be the sizes of one or more last axes of {input}")
    _check_parameters(name, shape, weight, bias)
    return Axes.of(name, input, range(-len(shape), 0))


@norms("layer_norm")
def layer_norm(
    input: Node,
    normalized_shape: Sequence[int],
    weight: Node | None = None,
    bias: Node | None = None,
    eps: Operand = 1e-5,
    cudnn_enable: bool = True,
) -> Node:
    return _standardize(_trailing("layer_norm", input, normalized_shape, weight, bias), weight, bias, eps, centred=True)


# Torch's releases differ on whether autocast widens it.
_WIDENS_RMS_NORM = torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA")


@lowers("rms_norm", autocast=to_float32_on_cuda if _WIDENS_RMS_NORM else None)
def rms_norm(
    input: Node, normalized_shape: Sequence[int], weight: Node | None = None, eps: Operand | None = None
) -> Node:
    return _standardize(_trailing("rms_norm", input, normalized_shape, weight), weight, None, eps, centred=False)


@norms("group_norm")
def group_norm(
    input: Node,
    num_groups: int,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: Operand = 1e-5,
    cudnn_enabled: bool = True,
) -> Node:
    if input.ndim < 2 or num_groups < 1 or input.shape[1] % num_groups:
        raise IRError(f"group_norm cannot divide the second axis of {input} into {num_groups} equal groups")
    batch, channels, *space = input.shape
    _check_parameters("group_norm", [channels], weight, bias)
    groups = num_groups, channels // num_groups
    x = build.reshape(input, (batch, *groups, *space))
    weight, bias = (p and build.reshape(p, (*groups, *[1] * len(space))) for p in (weight, bias))
    axes = Axes.of("group_norm", x, range(2, x.ndim))
    return build.reshape(_standardize(axes, weight, bias, eps, centred=True), input.shape)
