"""The IR's own ops as functions of tensors. Like torch's functions, they work inside a fusion and outside one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

from fuser.ir import Fusion, Node, build, evaluate
from fuser.ir.formats import Parts, QuantizedFormat
from fuser.ir.quantization import quantize
from fuser.tracing.table import RULES, Rule


def broadcast(x: torch.Tensor, new_axes: Sequence[bool]) -> torch.Tensor:
    """Insert an axis of size 1 wherever `new_axes` is true. It needs one False for each axis of `x`."""
    return _apply(broadcast, {"x": x}, new_axes)


def fused_multiply_sum(a: torch.Tensor, b: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    """The sum of `a * b` over `axes`, in fp32, without forming the products in memory."""
    return _apply(fused_multiply_sum, {"a": a, "b": b}, axes)


def quantized_parts(x: torch.Tensor, format: QuantizedFormat, *options: Any) -> Parts[torch.Tensor]:
    """The traced half of `fuser.quantize`, which only calls it inside a fusion."""
    return handle_torch_function(quantized_parts, (x,), x, format, *options)


quantized_parts.__name__ = "quantize"  # For error messages.

RULES[quantized_parts] = Rule(quantize)
RULES[broadcast] = Rule(build.broadcast)
RULES[fused_multiply_sum] = Rule(build.fused_multiply_sum)


def _apply(function: Callable[..., torch.Tensor], named: dict[str, torch.Tensor], *attributes: Any) -> torch.Tensor:
    tensors = tuple(named.values())
    if has_torch_function(tensors):
        return handle_torch_function(function, tensors, *tensors, *attributes)
    fusion = Fusion(function.__name__)
    inputs: list[Node] = [fusion.add_input(name, x.shape, x.dtype) for name, x in named.items()]
    fusion.add_output(RULES[function].build(*inputs, *attributes))
    return evaluate(fusion, tensors)[0]
