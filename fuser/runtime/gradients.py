"""Gradients of a call that ran as kernels. The backward pass recomputes the fusion through torch."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuser.ir import evaluate
from fuser.tracing.traced import Traced


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, traced: Traced, run: Callable[[list[Any]], Sequence[torch.Tensor]], *values: Any) -> Any:
        ctx.fusion, ctx.floats = traced.fusion, [None if isinstance(x, torch.Tensor) else x for x in values]
        saved = [
            x.clone() if node in traced.fusion.updates else x
            for node, x in zip(traced.fusion.inputs, values, strict=True)
        ]
        ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in saved))
        ctx.set_materialize_grads(False)
        outputs = run(list(values))
        ctx.mark_non_differentiable(*(y for y, flows in zip(outputs, traced.differentiable, strict=True) if not flows))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: torch.Tensor | None) -> Any:
        higher_order, needed = torch.is_grad_enabled(), ctx.needs_input_grad[2:]
        pure = copy.copy(ctx.fusion)
        pure.updates = {}
        with torch.enable_grad():
            # A view of its own for each position keeps the gradients apart when one tensor was passed twice.
            values = [
                number if x is None else x.view_as(x).requires_grad_() if is_needed else x
                for x, number, is_needed in zip(ctx.saved_tensors, ctx.floats, needed, strict=True)
            ]
            outputs = evaluate(pure, values)
        live = [(y, g) for y, g in zip(outputs, output_gradients, strict=True) if g is not None and y.requires_grad]
        if not live:
            return None, None, *[None] * len(values)
        wanted = [x for x, is_needed in zip(values, needed, strict=True) if is_needed]
        ys, gradients = zip(*live, strict=True)
        found = iter(torch.autograd.grad(ys, wanted, gradients, create_graph=higher_order, allow_unused=True))
        return None, None, *(next(found) if is_needed else None for is_needed in needed)
