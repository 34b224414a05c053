"""Splits a call's arguments into the values that kernels take at run time and a key that holds everything else."""

import numbers
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._pytree import tree_leaves

from fuser.encoded import Encoded, Encoding
from fuser.ir.errors import ArgumentError
from fuser.schedulers.segment import ALIGNMENT

Key: TypeAlias = tuple[Any, ...]
"""A hashable description of some values. Each item starts with a tag: `Tensor`, `float`, or the value's own type.

A module's tag is its training flag, which traced code so often branches on. An encoded tensor's is its encoding, and
like a container it goes on with labels and the key of its parts.
"""


class TensorKey(NamedTuple):
    """The fields of a tensor's item in a key. The item itself is a plain tuple, which is quicker to build."""

    tag: type
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int
    kind: type
    negated: bool
    requires_grad: bool


class Faked(Exception):
    """An argument is one of the fake tensors that `torch.compile` traces with."""


def describe(items: Iterable[Any], values: list[Any]) -> Key:
    """The key of `items`. Their tensors and floats, at any depth of lists, tuples and dicts, are added to `values`."""
    key: list[Any] = []
    for x in items:
        kind = type(x)
        if kind is not torch.Tensor and isinstance(x, Encoded):
            key.append((x.encoding, tuple(x.parts), describe(x.parts.values(), values)))
        elif kind is FakeTensor or kind is FunctionalTensor:
            raise Faked
        elif isinstance(x, torch.Tensor):
            values.append(x)
            key.append(
                (
                    torch.Tensor,
                    x.shape,
                    x.stride(),
                    x.dtype,
                    x.device,
                    x.data_ptr() % ALIGNMENT,
                    kind,
                    x.is_neg(),
                    x.requires_grad,
                )
            )
        elif isinstance(x, float) or (isinstance(x, numbers.Real) and not isinstance(x, numbers.Integral)):
            values.append(float(x))
            key.append((float,))
        elif isinstance(x, dict):
            key.append((dict, tuple(x), describe(x.values(), values)))
        elif isinstance(x, list | tuple):
            key.append((kind, range(len(x)), describe(x, values)))
        else:
            key.append((x.training if isinstance(x, torch.nn.Module) else kind, x))
    return tuple(key)


def run_time_values(item: Key, name: str) -> Iterator[tuple[str, TensorKey | None]]:
    """The name and description of each tensor in `item`, and of each float (as None), in `describe`'s order."""
    if item[0] is torch.Tensor or item[0] is float:
        yield name, TensorKey(*item) if item[0] is torch.Tensor else None
    elif len(item) == 3:
        for label, child in zip(*item[1:], strict=True):
            yield from run_time_values(
                child, f"{name}.{label}" if isinstance(item[0], Encoding) else f"{name}[{label!r}]"
            )


def rebuild(item: Key, values: Iterator[Any]) -> Any:
    """A value with the structure that `item` describes, whose tensors and floats are the next of `values`."""
    if item[0] is torch.Tensor or item[0] is float:
        return next(values)
    return item[1] if len(item) == 2 else assemble(item[0], item[1], [rebuild(child, values) for child in item[2]])


def assemble(kind: Any, labels: Iterable[Any], items: Sequence[Any]) -> Any:
    """A list, tuple, named tuple, dict or encoded tensor of `items`."""
    if isinstance(kind, Encoding):
        return kind.wrap(dict(zip(labels, items, strict=True)))
    if issubclass(kind, dict):
        return (kind if kind is OrderedDict else dict)(zip(labels, items, strict=True))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        for label, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(f"{name}[{label!r}]", item)
    else:
        yield name, value


def in_memory(values: Any) -> list[torch.Tensor]:
    """The tensors in memory: a quantized or sparse one's are its parts."""
    tensors = (x for x in tree_leaves(values) if isinstance(x, torch.Tensor))
    return [y for x in tensors for y in (x.parts.values() if isinstance(x, Encoded) else [x])]


def reject_unusable(name: str, value: Any) -> None:
    """Raise `ArgumentError` for a value that `describe` cannot put in a key."""
    for path, leaf in leaves(name, value):
        try:
            hash(describe([leaf], []))
        except (TypeError, RuntimeError) as error:
            if isinstance(leaf, torch.Tensor):
                raise ArgumentError(f"`{path}` must be a dense tensor with storage of its own: {error}") from None
            raise ArgumentError(
                f"`{path}` is a {type(leaf).__name__}; arguments are tensors, floats, hashable values that are fixed "
                "in the kernel, and lists, tuples or dicts of those"
            ) from None


def common_device(tensors: dict[str, TensorKey]) -> torch.device | None:
    """Check that kernels can read these tensors, and find the device that they share."""
    first = next(iter(tensors), "")
    for name, tensor in tensors.items():
        if tensor.kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # type: ignore[attr-defined]
            raise ArgumentError(f"`{name}` is a {tensor.kind.__name__}, whose memory fuser cannot interpret")
        if tensor.negated:
            raise ArgumentError(f"`{name}` is a lazily negated view; pass `{name}.resolve_neg()`")
        if tensor.misalignment % tensor.dtype.itemsize:
            raise ArgumentError(f"`{name}` must start on a multiple of its {tensor.dtype.itemsize}-byte elements")
        if tensor.device != tensors[first].device:
            raise ArgumentError(
                f"all tensors must be on one device, but `{first}` is on {tensors[first].device} "
                f"and `{name}` is on {tensor.device}"
            )
    return tensors[first].device if tensors else None
