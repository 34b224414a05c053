"""`gemm_w8a8`. Its definition in torch is planned like any fusion, and the hand-written kernel then takes the plan."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fuser.ir.dtypes import HALF
from fuser.ir.errors import ArgumentError
from fuser.jitted import Jitted
from fuser.ops.checks import check_tensor
from fuser.plan import Kernel, Plan
from fuser.schedulers import Target
from fuser.schedulers.segment import ACCUMULATORS
from fuser.tracing.ir_ops import fused_multiply_sum
from fuser.tracing.traced import Traced

_FLOATS = (*HALF, torch.float32)
MAX_DEPTH = 2**17 - 1
"""One more product of -128 by -128 would overflow an int32 sum."""


def gemm_w8a8(
    input: Tensor,
    weight: Tensor,
    out: Tensor | None = None,
    alpha: float | Tensor = 1.0,
    beta: float = 0.0,
    *,
    token_scale: Tensor | None = None,
    channel_scale: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`alpha * token_scale * channel_scale * (input @ weight.T) + bias + beta * out`, for int8 [..., K] and [N, K].

    Sums are exact, and are scaled in fp32 and rounded once: to float16, unless `out` or `out_dtype` says bfloat16.
    `token_scale` is [...] or [..., 1], `channel_scale` [N] or [N, 1], and `bias` [N].
    `out` is only read if `beta` is not 0.
    """
    alpha = float(alpha) if type(alpha) is int else alpha
    factor = None if beta == 0 else float(beta)
    return planned(input, weight, out, alpha, factor, token_scale, channel_scale, bias, out_dtype)


def _definition(
    input: Tensor,
    weight: Tensor,
    out: Tensor | None,
    alpha: Any,
    beta: float | None,
    token_scale: Tensor | None,
    channel_scale: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    check_tensor("weight", weight, [torch.int8], [("N", "K")])
    channels, depth = weight.shape
    check_tensor("input", input, [torch.int8], [(..., depth)])
    tokens = input.shape[:-1]
    if depth > MAX_DEPTH:
        raise ArgumentError(f"K must be at most {MAX_DEPTH}, so that int32 sums cannot overflow, not {depth}")
    if out_dtype not in (None, *HALF):
        raise ArgumentError(f"`out_dtype` must be float16 or bfloat16, not {out_dtype}")
    if beta is not None and out is None:
        raise ArgumentError("`beta` scales what `out` holds, so it must be 0 when there is no `out`")
    if not isinstance(alpha, Real):
        alpha = check_tensor("alpha", alpha, _FLOATS, [(), (1,)]).reshape(())

    rows = weight[(None,) * len(tokens)]
    result = fused_multiply_sum(input.unsqueeze(-2), rows, (len(tokens) + 1,)).float() * alpha
    if token_scale is not None:
        result *= check_tensor("token_scale", token_scale, _FLOATS, [tokens, (*tokens, 1)]).view(*tokens, 1)
    if channel_scale is not None:
        result *= check_tensor("channel_scale", channel_scale, _FLOATS, [(channels,), (channels, 1)]).view(channels)
    if bias is not None:
        result += check_tensor("bias", bias, _FLOATS, [(channels,)])
    if out is None:
        return result.to(out_dtype or torch.float16)
    check_tensor("out", out, [out_dtype] if out_dtype else HALF, [result.shape])
    return out.copy_(result if beta is None else result + beta * out.float())


class _Handwritten(Jitted):
    def _plan(self, traced: Traced, target: Target, tf32: bool) -> Plan:
        """With an empty operand there is no matmul. Operands whose rows are not aligned are copied by other kernels."""
        plan = super()._plan(traced, target, tf32)
        arguments = {ACCUMULATORS[0], *(x.op.label for x in traced.fusion.inputs)}
        if plan.kernels and (last := plan.kernels[-1]).scheduler == "matmul":
            assert {x.op.label for x in last.segment.body.inputs} <= arguments
            plan.kernels[-1] = Kernel(last.step, target, handwritten="w8a8")
        return plan


_definition.__name__ = "gemm_w8a8"  # For error messages.
planned = _Handwritten(_definition)
