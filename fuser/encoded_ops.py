"""What torch's ops do with an encoded tensor outside a fusion.

Products read the parts, in a fusion of their own. Transposes, copies, moves, casts and slices keep the encoding where
the format allows. Any other op gets the decoded values.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from fuser.encoded import Encoded, is_reordered, require_writable
from fuser.encoded_copies import COPIES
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


def dequantize(input: torch.Tensor) -> torch.Tensor:
    if not is_reordered(input):
        return decode(input)
    places = input.parts["column_order"].argsort()
    return decode(input.as_stored()).index_select(-2 if input.encoding.transposed else -1, places)


@jit
def decode(input: torch.Tensor) -> torch.Tensor:
    return input.clone()


@jit
def linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return F.linear(input, weight, bias)


@jit
def matmul(input: torch.Tensor, other: torch.Tensor, **options: Any) -> torch.Tensor:
    return torch.matmul(input, other, **options)


def overwrite(destination: Encoded, source: Encoded) -> None:
    """Copy part for part. It works inside a fusion too."""
    require_writable(destination)
    if not isinstance(source, Encoded) or source.encoding != destination.encoding:
        given = source.encoding if isinstance(source, Encoded) else f"plain values; use {destination.format.writer}"
        raise ArgumentError(f"a tensor in {destination.encoding} cannot be overwritten with {given}")
    if is_reordered(destination) != is_reordered(source):
        raise ArgumentError("a tensor with a `column_order` and one without cannot overwrite each other")
    for name, part in destination.parts.items():
        new = source.parts[name]
        if part.dtype != new.dtype or part.numel() != new.numel():
            wanted, found = (f"{x.dtype} {list(x.shape)}" for x in (new, part))
            raise ArgumentError(f"`{name}` of the destination must be {wanted}, not {found}")
    for name, part in destination.parts.items():
        part.copy_(source.parts[name].view(part.shape))


def _product(fusion: Callable[..., Any]) -> Callable[..., Any]:
    """A fusion cannot read a tensor whose columns are reordered, so it is given the values of that one."""

    def handler(*args: Any, **kwargs: Any) -> Any:
        if any(map(is_reordered, (*args, *kwargs.values()))):
            args, kwargs = tree_map_only(is_reordered, dequantize, (args, kwargs))
        return fusion(*args, **kwargs)

    return handler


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


def _share_memory(input: Encoded) -> Encoded:
    for part in input.parts.values():
        part.share_memory_()
    return input


def _refuse_write(name: str, tensor: Encoded) -> Any:
    raise ArgumentError(f"{name} cannot update a {type(tensor).__name__} in place; use {tensor.format.writer}")


def _on_values(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda input, *args, **kwargs: function(dequantize(input), *args, **kwargs)


def _named(names: str, handler: Callable[..., Any]) -> dict[Any, Callable[..., Any]]:
    return {function: handler for name in names.split() for function in functions_named(name)}


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    F.linear: _product(linear),
    **_named("matmul __matmul__", _product(matmul)),
    **{f: _product(jit(f)) for name in ("mm", "bmm", "mv", "addmm") for f in functions_named(name)},
    **_named("transpose mT", _transpose),
    **_named("t T", _reverse_axes),
    **{f: _on_values(f) for f in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)},
    torch._has_compatible_shallow_copy_type: lambda *_: False,  # So `module.half()` makes a new parameter.
    torch.Tensor.share_memory_: _share_memory,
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
    if func.overloadpacket in (aten.to, aten.chunk, aten.narrow, aten.pad):  # Only inference mode lets them get here.
        return func.decompose(*args, **kwargs)
    if func.name() in ("c10d::scatter_", "c10d::broadcast_"):
        return _part_by_part(func, *args, **kwargs)
    if isinstance(first := args[0], Encoded):
        if func is aten.copy_.default:
            overwrite(first, args[1].to(first.dtype))
            return first
        if func.is_view and torch.is_inference_mode_enabled() and not first.is_inference():
            with torch.inference_mode(False):  # A view must be able to share its base's version counter.
                return _torch_dispatch(func, args, kwargs)
        if func is aten.detach.default:
            return first.encoding.wrap(first.parts)
        if func in COPIES and (result := COPIES[func](*args, **kwargs)) is not NotImplemented:
            return result
    for position, parameter in enumerate(func._schema.arguments):
        if parameter.is_write:
            for x in tree_leaves(args[position] if position < len(args) else kwargs.get(parameter.name)):
                if isinstance(x, Encoded):
                    _refuse_write(func.overloadpacket.__name__, x)
    args, kwargs = tree_map_only(Encoded, dequantize, (args, kwargs))
    return func(*args, **kwargs)


def _part_by_part(collective: Any, outputs: list[Encoded], *args: Any, **kwargs: Any) -> Any:
    """Hand one of torch's collectives each part in turn, as bytes, which every backend can send."""
    (output,) = outputs
    for x in tree_leaves((outputs, args)):
        if isinstance(x, torch.Tensor) and not (isinstance(x, Encoded) and x.encoding == output.encoding):
            raise ArgumentError(f"{collective.name()} cannot mix encoded tensors with others")

    def bytes_of(name: str, x: Encoded) -> torch.Tensor:
        return x.parts[name].clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)

    for name, part in output.parts.items():
        received = bytes_of(name, output)
        _, work = collective([received], *tree_map_only(Encoded, partial(bytes_of, name), args), **kwargs)
        if (pending := torch.distributed.Work.unbox(work)) is not None:
            pending.wait()
        part.copy_(received.view(part.dtype).view(part.shape))
    return outputs, work
