"""The one node type of the graph, and what every op must be able to say about itself."""

from __future__ import annotations

import dataclasses
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, TypeAlias

import torch

from fuser.ir.dtypes import compute_dtype, dtype_name, require_supported
from fuser.ir.errors import IRError

Shape: TypeAlias = tuple[int, ...]
Number: TypeAlias = bool | int | float


@dataclasses.dataclass(frozen=True)
class Op(ABC):
    """An operation and its attributes."""

    name: ClassVar[str]

    @abstractmethod
    def infer(self, *inputs: Node) -> tuple[Shape, torch.dtype]:
        """The result's shape and dtype. Raises `IRError` if the inputs break the op's rule."""

    def evaluate(self, node: Node, values: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        """The result, through torch. A 16-bit result may come back unrounded, in fp32."""
        raise IRError(f"{self} has no value of its own")

    @property
    def label(self) -> str:
        return self.name

    def attributes(self) -> list[str]:
        """What a printed fusion shows after the operands."""
        return [f"{field.name}={getattr(self, field.name)}" for field in dataclasses.fields(self) if field.repr]


class Node:
    """An immutable value: an op applied to other nodes. Building one checks the op's rule."""

    __slots__ = ("dtype", "inputs", "op", "serial", "shape")
    _serials = itertools.count()

    def __init__(self, op: Op, *inputs: Node) -> None:
        self.op, self.inputs = op, inputs
        self.shape, self.dtype = op.infer(*inputs)
        self.serial = next(self._serials)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> str:
        return f"{dtype_name(self.dtype)}[{', '.join(map(str, self.shape))}]"

    @property
    def base(self) -> Node:
        """The node whose memory this one views; itself if it is not a view."""
        node = self
        while isinstance(node.op, View):
            node = node.inputs[0]
        return node

    def __repr__(self) -> str:
        """How error messages refer to this value."""
        op = self.base.op
        origin = f"`{op.label}`" if isinstance(op, Argument) else f"the result of {op.label}"
        return f"{origin} ({self.type})" if self.base is self else f"{origin} (viewed as {self.type})"


@dataclasses.dataclass(frozen=True)
class Strided:
    """Where a tensor's elements lie in its buffer, counted in elements."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def dense(cls, shape: Shape, order: Sequence[int] | None = None) -> Strided:
        """The gapless layout whose axes run from outermost to innermost in `order`; row-major by default."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = step
            step *= max(shape[axis], 1)
        return cls(shape, tuple(strides))

    @property
    def span(self) -> int:
        """The number of elements from the first to just past the last."""
        return 0 if 0 in self.shape else 1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))

    @property
    def order(self) -> list[int]:
        """The axes from outermost to innermost."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])


@dataclasses.dataclass(frozen=True)
class View(Op):
    """An op that moves no data: it only changes how its one input is indexed."""

    @abstractmethod
    def apply(self, layout: Strided) -> Strided | None:
        """The result's layout in the input's buffer, or None if strides cannot express it."""


@dataclasses.dataclass(frozen=True)
class Argument(Op):
    """A value that the caller passes."""

    title: str

    @property
    def label(self) -> str:
        return self.title


@dataclasses.dataclass(frozen=True)
class Input(Argument):
    """A tensor argument."""

    name = "input"
    shape: Shape
    dtype: torch.dtype

    def infer(self, *inputs: Node) -> tuple[Shape, torch.dtype]:
        if any(extent < 0 for extent in self.shape):
            raise IRError(f"`{self.title}` has shape {self.shape}; sizes cannot be negative")
        return self.shape, require_supported(self.dtype, f"`{self.title}`")


@dataclasses.dataclass(frozen=True)
class Scalar(Argument):
    """A Python float argument. As in torch, it does not widen the tensors that it meets."""

    name = "scalar"

    def infer(self, *inputs: Node) -> tuple[Shape, torch.dtype]:
        return (), torch.float64


@dataclasses.dataclass(frozen=True)
class Constant(Op):
    """A number fixed in the fusion."""

    name = "constant"
    value: Number
    dtype: torch.dtype = dataclasses.field(repr=False)
    is_literal: bool = dataclasses.field(default=False, repr=False)
    """Whether it is known not to come from a size, so that kernels may have it in their code."""

    def infer(self, *inputs: Node) -> tuple[Shape, torch.dtype]:
        return (), require_supported(self.dtype, "a constant")

    def evaluate(self, node: Node, values: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        return torch.full((), self.value, dtype=compute_dtype(self.dtype), device=device)


@dataclasses.dataclass(frozen=True)
class Iota(Op):
    """The integers 0, 1, ... up to `length`."""

    name = "iota"
    length: int

    def infer(self, *inputs: Node) -> tuple[Shape, torch.dtype]:
        if self.length < 0:
            raise IRError(f"iota needs a length of at least 0, not {self.length}")
        return (self.length,), torch.int64

    def evaluate(self, node: Node, values: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        return torch.arange(self.length, device=device)
