"""Gradients of a call that ran as kernels. The backward pass recomputes the fusion through torch."""

from collections.abc import Callable
from typing import Any

import torch

from fuser.ir import Fusion, evaluate


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fusion: Fusion, run: Callable[[list[Any]], list[torch.Tensor]], *values: Any) -> Any:
        ctx.fusion, ctx.floats = fusion, [None if isinstance(x, torch.Tensor) else x for x in values]
        ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in values))
        ctx.set_materialize_grads(False)
        return tuple(run(list(values)))

    @staticmethod
    def backward(ctx: Any, *output_gradients: torch.Tensor | None) -> Any:
        higher_order, needed = torch.is_grad_enabled(), ctx.needs_input_grad[2:]
        with torch.enable_grad():
            # A view of its own for each position keeps the gradients apart when one tensor was passed twice.
            values = [
                number if x is None else x.view_as(x) for x, number in zip(ctx.saved_tensors, ctx.floats, strict=True)
            ]
            outputs = evaluate(ctx.fusion, values)
        live = [(y, g) for y, g in zip(outputs, output_gradients, strict=True) if g is not None and y.requires_grad]
        if not live:
            return None, None, *[None] * len(values)
        wanted = [x for x, is_needed in zip(values, needed, strict=True) if is_needed]
        ys, gradients = zip(*live, strict=True)
        found = iter(torch.autograd.grad(ys, wanted, gradients, create_graph=higher_order, allow_unused=True))
        return None, None, *(next(found) if is_needed else None for is_needed in needed)
