"""What a quantized layer computes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuser.encoded import is_reordered
from fuser.ir.errors import ArgumentError
from fuser.ir.formats import QuantizedFormat
from fuser.jitted import jit
from fuser.quantized import quantize


@jit
def quantized_linear(input: Tensor, weight: Tensor, bias: Tensor | None, activations: QuantizedFormat | None) -> Tensor:
    """The columns of `input` are in the order that the weight's are stored in."""
    stored = weight.as_stored() if is_reordered(weight) else weight
    return F.linear(input if activations is None else quantize(input, activations), stored, bias)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None, activations: QuantizedFormat | None) -> Tensor:
    """One fused call, and around it the two things that a fusion cannot hold."""
    order = getattr(weight, "column_order", None)
    if order is not None and input.shape[-1:] != order.shape:
        raise ArgumentError(f"`input` must have {len(order)} features, but has shape {list(input.shape)}")
    output = quantized_linear(input if order is None else input.index_select(-1, order), weight, bias, activations)
    if activations is not None and input.requires_grad and torch.is_grad_enabled():
        return _StraightThrough.apply(output, input, weight.detach())  # `module.to` cannot swap a saved parameter.
    return output


class _StraightThrough(torch.autograd.Function):
    """Gives the input the gradient that it would have if it had not been quantized."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, input: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        (weight,) = ctx.saved_tensors
        return gradient, gradient @ weight.to(gradient.dtype), None
