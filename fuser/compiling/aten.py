"""ATen's ops as the torch functions that the tracer knows. Most are the function of the same name."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._decomp import get_decompositions

from fuser.compiling import calls
from fuser.tracing.table import RULES, functions_named

aten = torch.ops.aten

_DECOMPOSED = """
    native_layer_norm native_group_norm _fused_rms_norm log_sigmoid_forward
    _native_batch_norm_legit_no_training _native_batch_norm_legit
    native_layer_norm_backward native_group_norm_backward _fused_rms_norm_backward native_dropout_backward
    _softmax_backward_data _log_softmax_backward_data slice_backward select_backward threshold_backward
    gelu_backward silu_backward sigmoid_backward tanh_backward glu_backward elu_backward leaky_relu_backward
    softplus_backward hardtanh_backward hardswish_backward hardsigmoid_backward mish_backward
    mse_loss mse_loss_backward _safe_softmax nan_to_num tril triu
"""
DECOMPOSITIONS = get_decompositions([getattr(aten, name) for name in _DECOMPOSED.split() if hasattr(aten, name)])
"""Only those whose every part fuses. Any other op is faster as torch's own kernel."""


def _slice(x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    return x[(*[slice(None)] * (dim % x.ndim), slice(start, end, step))]


def _scatter(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def scatter(x: Tensor, source: Tensor, *place: Any) -> Tensor:
        result = x.clone()
        view(result, *place).copy_(source)
        return result

    return scatter


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    """SELU and CELU come as this. The third parameter of `F.elu` is `inplace`."""
    return scale * torch.where(x > 0, x, F.elu(x * input_scale, alpha))


_SPELLINGS: dict[str, Callable[..., Any]] = {
    "_to_copy": lambda x, **options: x.to(**options, copy=True),
    "_softmax": lambda x, dim, widens: x.softmax(dim, torch.float32 if widens else None),
    "_log_softmax": lambda x, dim, widens: x.log_softmax(dim, torch.float32 if widens else None),
    **dict.fromkeys(["view", "_unsafe_view"], torch.reshape),
    "alias": lambda x: x,
    "elu": _elu,
    "slice": _slice,
    "slice_scatter": _scatter(_slice),
    "select_scatter": _scatter(torch.select),
    "copy": lambda x, source, non_blocking=False: x.clone().copy_(source),
    "split_with_sizes": torch.split,
    "constant_pad_nd": lambda x, pad, value=0: F.pad(x, pad, value=value),
    "linalg_vector_norm": torch.linalg.vector_norm,
}

IGNORED_KEYWORDS = {"layout", "pin_memory", "memory_format", "non_blocking"}
"""A region only has strided tensors on one device, and gives each the strides that the graph expects."""


@functools.cache
def function_for(target: Any) -> Callable[..., Any] | None:
    """What to call, inside a fusion, in place of a node's target."""
    if target is operator.getitem:
        return target
    if target is calls.CALL:
        return calls.run
    if not isinstance(target, torch._ops.OpOverload) or target.namespace != "aten" or target._schema.is_mutable:
        return None
    name = target.overloadpacket.__name__
    return _SPELLINGS.get(name) or next((function for function in functions_named(name) if function in RULES), None)


def is_view(node: fx.Node) -> bool:
    return node.target in (operator.getitem, aten._unsafe_view.default) or getattr(node.target, "is_view", False)


def is_returned(node: fx.Node, besides: fx.Node | None = None) -> bool:
    """Whether a value leaves its graph, as itself or as a view."""
    return any(user.op == "output" or (is_view(user) and is_returned(user)) for user in node.users.keys() - {besides})
