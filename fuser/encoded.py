"""Tensors that are held as several plain tensors. `jit` passes, traces and returns them part by part."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from fuser.ir import Node, build
from fuser.ir.node import Shape, Strided
from fuser.ir.quantization import Parts, QuantizedFormat, dequantize


class Encoded(torch.Tensor):
    """It has the shape and dtype of the values that its parts stand for, and no memory of its own."""

    encoding: Encoding
    parts: dict[str, torch.Tensor]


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
        node = dequantize(self.format, Parts(**parts), self.shape, self.dtype)
        return build.permute(node, _swapped(tuple(range(node.ndim)))) if self.transposed else node

    def transpose(self) -> Encoding:
        return replace(self, transposed=not self.transposed)

    def __str__(self) -> str:
        return f"{self.format} for {self.dtype} {list(self.shape)}{', transposed' * self.transposed}"


def _swapped(items: tuple[int, ...]) -> tuple[int, ...]:
    return (*items[:-2], items[-1], items[-2])
