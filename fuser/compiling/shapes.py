"""The tracer needs concrete sizes. For dynamic ones, the function itself is run on fake tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fuser.encoded import Encoded
from fuser.ir.formats import Parts
from fuser.tracing.ir_ops import broadcast, fused_multiply_sum, quantized_parts
from fuser.tracing.tracer import ANSWERED_BY_TORCH, tracing

_STAND_INS: dict[Any, Callable[..., Any]] = {
    broadcast: lambda x, new_axes: x[tuple(None if is_new else slice(None) for is_new in new_axes)],
    fused_multiply_sum: lambda a, b, axes: (a.float() * b.float()).sum(list(axes)),
    quantized_parts: lambda x, *_: Parts(x),
}
"""fuser's own ops, as far as shapes go."""


class _Shapes(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func not in ANSWERED_BY_TORCH:
            args, kwargs = tree_map_only(Encoded, _plain, (args, kwargs))
        return _STAND_INS.get(func, func)(*args, **kwargs or {})


def _plain(x: Encoded) -> torch.Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=x.device)


def symbolic_shapes(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Size]:
    """The shape of each result that is not an argument. There are none if it reads the parts of what it quantized."""
    token = tracing.set(True)  # Jitted functions that it calls are inlined.
    try:
        with _Shapes():
            results = tree_leaves(function(*args, **kwargs))
    except KeyError:
        return []
    finally:
        tracing.reset(token)
    given = set(map(id, tree_leaves((args, kwargs))))
    return [x.shape for x in {id(x): x for x in results if x is not None and id(x) not in given}.values()]
