"""Tensors that are held as several plain tensors. `jit` passes, traces and returns them part by part."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import torch

from fuser.ir import Node, build
from fuser.ir.dtypes import FP8S
from fuser.ir.errors import ArgumentError, TraceError
from fuser.ir.formats import Parts, QuantizedFormat
from fuser.ir.node import Shape, Strided
from fuser.ir.quantization import dequantize


class Encoded(torch.Tensor):
    """It has the shape and dtype of the values that its parts stand for, and no memory of its own."""

    encoding: Encoding
    parts: dict[str, torch.Tensor]
    is_slice = False
    """Whether it is a copy of a slice, which torch would have made a view."""

    @property
    def format(self) -> QuantizedFormat:
        return self.encoding.format

    @property
    def codes(self) -> torch.Tensor:
        return self.parts["codes"]

    @property
    def column_order(self) -> torch.Tensor | None:
        """Which of the tensor's columns each column of the other parts is, if they are not in their own order."""
        return self.parts.get("column_order")

    def as_stored(self) -> Encoded:
        """The same parts, as a tensor whose columns are in the order that they are stored in."""
        return self.encoding.wrap({name: x for name, x in self.parts.items() if name != "column_order"})

    def __tensor_flatten__(self) -> tuple[list[str], Encoding]:
        return list(self.parts), self.encoding

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, torch.Tensor], encoding: Encoding, size: Any, stride: Any) -> Encoded:
        return encoding.wrap(Parts(**parts).present())

    def __getstate__(self) -> dict[str, Any]:
        """Torch cannot unpickle a float8 tensor, except in `torch.load`, so those go as their bytes."""
        parts = {name: (x.view(torch.uint8) if x.dtype in FP8S else x, x.dtype) for name, x in self.parts.items()}
        return self.__dict__ | {"parts": parts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ |= state | {"parts": {name: x.view(dtype) for name, (x, dtype) in state["parts"].items()}}

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.encoding}, on {self.device})"


@dataclass(frozen=True)
class Encoding:
    """Everything about an encoded tensor but its parts."""

    kind: type[Encoded]
    format: QuantizedFormat
    shape: Shape
    """The shape that the parts encode, before any transposition."""
    dtype: torch.dtype
    transposed: bool = False
    """Whether the tensor is a view with the last two axes swapped."""

    def wrap(self, parts: dict[str, torch.Tensor]) -> Encoded:
        """The tensor of these parts, which are not checked."""
        shape, strides = self.shape, None
        if self.transposed:
            shape, strides = _swapped(shape), _swapped(Strided.dense(shape).strides)
        device = parts["codes"].device
        tensor = torch.Tensor._make_wrapper_subclass(self.kind, shape, strides, dtype=self.dtype, device=device)
        tensor.encoding, tensor.parts = self, parts
        return tensor

    def decode(self, parts: dict[str, Node]) -> Node:
        if "column_order" in parts:
            raise TraceError(
                "a fusion cannot reorder columns; pass `weight.as_stored()` and `input[..., weight.column_order]`"
            )
        node = dequantize(self.format, Parts(**parts), self.shape, self.dtype)
        return build.permute(node, _swapped(tuple(range(node.ndim)))) if self.transposed else node

    def transpose(self) -> Encoding:
        return replace(self, transposed=not self.transposed)

    def __str__(self) -> str:
        return f"{self.format} for {self.dtype} {list(self.shape)}{', transposed' * self.transposed}"


def is_reordered(x: object) -> TypeGuard[Encoded]:
    return isinstance(x, Encoded) and "column_order" in x.parts


def require_writable(x: Encoded) -> None:
    if x.is_slice:
        raise ArgumentError(f"a slice of a {type(x).__name__} is a copy, so a write to it would not reach the whole")


def plain_tensor(name: str, x: object) -> torch.Tensor:
    """While tracing, a float argument is a tensor too."""
    if not isinstance(x, torch.Tensor) or isinstance(x, Encoded | float):
        raise ArgumentError(f"`{name}` must be a plain tensor, not {x.__class__.__name__}")
    return x


def plain_parts(given: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A caller's parts, checked to be plain tensors on one device, and out of autograd's reach."""
    first = next(iter(given))
    for name, part in given.items():
        if plain_tensor(name, part).device != given[first].device:
            raise ArgumentError(f"`{first}` is on {given[first].device}, but `{name}` is on {part.device}")
    return {name: part.detach() if part.requires_grad else part for name, part in given.items()}


def checked_shape(shape: Sequence[int]) -> Shape:
    if not isinstance(shape, Sequence) or not all(isinstance(extent, int) and extent >= 0 for extent in shape):
        raise ArgumentError(f"`shape` must be a sequence of sizes, not {shape!r}")
    return tuple(shape)


def _swapped(items: tuple[int, ...]) -> tuple[int, ...]:
    return (*items[:-2], items[-1], items[-2])
