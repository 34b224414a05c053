"""What torch's ops do with an encoded tensor outside a fusion.

Products read the parts, in a fusion of their own. Transposes, copies and moves keep the encoding. Any other op gets the
decoded values.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from fuser.encoded import Encoded
from fuser.ir.errors import ArgumentError
from fuser.jitted import jit
from fuser.tracing.table import functions_named

aten = torch.ops.aten


class Dispatched(Encoded):
    """The base of the public tensor types, which answer torch's ops as this module says."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _torch_function(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _torch_dispatch(func, args, kwargs or {})


@jit
def dequantize(input: torch.Tensor) -> torch.Tensor:
    return input.clone()


@jit
def linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return F.linear(input, weight, bias)


@jit
def matmul(input: torch.Tensor, other: torch.Tensor, **options: Any) -> torch.Tensor:
    return torch.matmul(input, other, **options)


def overwrite(destination: Encoded, source: Encoded) -> None:
    """Copy part for part. It works inside a fusion too."""
    if not isinstance(source, Encoded) or source.encoding != destination.encoding:
        given = source.encoding if isinstance(source, Encoded) else f"plain values; use {destination.format.writer}"
        raise ArgumentError(f"a tensor in {destination.encoding} cannot be overwritten with {given}")
    for name, part in destination.parts.items():
        new = source.parts[name]
        if part.dtype != new.dtype or part.numel() != new.numel():
            wanted, found = (f"{x.dtype} {list(x.shape)}" for x in (new, part))
            raise ArgumentError(f"`{name}` of the destination must be {wanted}, not {found}")
    for name, part in destination.parts.items():
        part.copy_(source.parts[name].view(part.shape))


def _transpose(input: Encoded, dim0: int = -2, dim1: int = -1) -> Any:
    rank = len(input.encoding.shape)
    if rank < 2 or {dim - rank if dim >= 0 else dim for dim in (dim0, dim1)} != {-2, -1}:
        return NotImplemented
    return input.encoding.transpose().wrap(input.parts)


def _reverse_axes(input: Encoded) -> Any:
    return _transpose(input) if len(input.encoding.shape) == 2 else NotImplemented


def _set_requires_grad(input: Encoded, requires_grad: bool = True) -> Any:
    if requires_grad:
        raise ArgumentError(f"a {type(input).__name__} cannot require a gradient; pass requires_grad=False")
    return NotImplemented


def _refuse_write(name: str, tensor: Encoded) -> Any:
    raise ArgumentError(f"{name} cannot update a {type(tensor).__name__} in place; use {tensor.format.writer}")


def _on_values(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda input, *args, **kwargs: function(dequantize(input), *args, **kwargs)


def _named(names: str, handler: Callable[..., Any]) -> dict[Any, Callable[..., Any]]:
    return {function: handler for name in names.split() for function in functions_named(name)}


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    F.linear: linear,
    **_named("matmul __matmul__", matmul),
    **{function: jit(function) for name in ("mm", "bmm", "mv", "addmm") for function in functions_named(name)},
    **_named("transpose mT", _transpose),
    **_named("t T", _reverse_axes),
    **{f: _on_values(f) for f in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)},
    torch._has_compatible_shallow_copy_type: lambda *_: False,  # So `module.half()` makes a new parameter.
    torch.Tensor.requires_grad_: _set_requires_grad,
    torch.Tensor.requires_grad.__set__: _set_requires_grad,  # type: ignore[attr-defined]
    torch.Tensor.data.__set__: lambda tensor, value: _refuse_write("assigning to `data`", tensor),  # type: ignore[attr-defined]
    torch.Tensor.__setitem__: lambda tensor, key, value: (
        _refuse_write("item assignment", tensor) if isinstance(tensor, Encoded) else NotImplemented
    ),
}
"""The calls that are caught before torch takes them apart. A handler returns NotImplemented to pass one on."""


def _torch_function(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if (handler := _FUNCTIONS.get(func)) and (result := handler(*args, **kwargs)) is not NotImplemented:
        return result
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


def _torch_dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if func.overloadpacket is aten.to:  # Only inference mode lets it get this far.
        return func.decompose(*args, **kwargs)
    if isinstance(first := args[0], Encoded):
        if func is aten.copy_.default:
            overwrite(first, args[1])
            return first
        if func.is_view and torch.is_inference_mode_enabled() and not first.is_inference():
            with torch.inference_mode(False):  # A view must be able to share its base's version counter.
                return _torch_dispatch(func, args, kwargs)
        if func is aten.detach.default:
            return first.encoding.wrap(first.parts)
        if func in (aten.clone.default, aten._to_copy.default) and _is_alike(first, **kwargs):
            return _copy(first, kwargs.get("device"), kwargs.get("non_blocking", False))
    for position, parameter in enumerate(func._schema.arguments):
        if parameter.is_write:
            for x in tree_leaves(args[position] if position < len(args) else kwargs.get(parameter.name)):
                if isinstance(x, Encoded):
                    _refuse_write(func.overloadpacket.__name__, x)
    args, kwargs = tree_map_only(Encoded, dequantize, (args, kwargs))
    return func(*args, **kwargs)


def _is_alike(tensor: Encoded, dtype: torch.dtype | None = None, memory_format: Any = None, **others: Any) -> bool:
    """Whether a copy with these options has the tensor's own dtype and strides."""
    same_strides = memory_format in (None, torch.preserve_format) or tensor.is_contiguous(memory_format=memory_format)
    return same_strides and dtype in (None, tensor.dtype)


def _copy(tensor: Encoded, device: torch.device | None, non_blocking: bool) -> Encoded:
    """Scales keep their strides, gaps included, since a format may align them."""

    def room_for(name: str, part: torch.Tensor) -> torch.Tensor:
        if name == "scale" and all(part.stride()):
            return part.new_empty_strided(part.shape, part.stride(), device=device)
        return torch.empty_like(part, device=device)

    return tensor.encoding.wrap({name: room_for(name, x).copy_(x, non_blocking) for name, x in tensor.parts.items()})
