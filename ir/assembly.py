"""Ops that only say where values go in memory. Whatever computes a piece writes it straight to its place."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import torch

from fuser.ir.errors import IRError
from fuser.ir.node import Node, Op, Shape, Strided, View
from fuser.ir.views import Slice


@dataclass(frozen=True)
class Assembly(Op):
    """An op whose result holds its operands' elements unchanged."""


@dataclass(frozen=True)
class Concatenate(Assembly):
    name = "cat"
    axis: int

    def infer(self, *inputs: Node) -> tuple[Shape, torch.dtype]:
        first, axis = inputs[0], self.axis
        for x in inputs:
            others = [(*y.shape[:axis], *y.shape[axis + 1 :]) for y in (x, first)]
            if not 0 <= axis < x.ndim or others[0] != others[1] or x.dtype != first.dtype:
                raise IRError(f"cat needs operands that differ only along axis {axis}, but got {first} and {x}")
        return (*first.shape[:axis], sum(x.shape[axis] for x in inputs), *first.shape[axis + 1 :]), first.dtype

    def evaluate(self, node: Node, values: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        return torch.cat(list(values), self.axis).contiguous()

    def places(self, pieces: Sequence[Node]) -> list[Slice]:
        """The part of the result that each piece fills."""
        edges = accumulate((x.shape[self.axis] for x in pieces), initial=0)
        return [Slice(self.axis, range(start, stop)) for start, stop in pairwise(edges)]


@dataclass(frozen=True)
class Tiling:
    """The order in which Blackwell's tensor cores read block scales: tiles of 128 rows by 4 columns."""

    tile: ClassVar[tuple[int, int]] = (128, 4)

    @staticmethod
    def offset(row: Any, column: Any, pitch: Any) -> Any:
        """An element's place in a matrix of `pitch` columns. These may be ints, tensors or a kernel's own values."""
        within = (row & 31) * 16 + (row >> 5 & 3) * 4 + (column & 3)
        return (row >> 7) * pitch * 128 + (column >> 2) * 512 + within


def _offsets(shape: Shape, pitch: int, tiling: Tiling | None, device: torch.device) -> torch.Tensor:
    row, column = torch.arange(shape[-2], device=device)[:, None], torch.arange(shape[-1], device=device)
    return tiling.offset(row, column, pitch) if tiling else row * pitch + column


def _check_padding(small: Shape, large: Shape, tiling: Tiling | None) -> None:
    units = tiling.tile if tiling else (1, 1)
    if len(small) < 2 or small[:-2] != large[:-2] or len(small) != len(large):
        raise IRError(f"only the last two axes can be padded, so {list(small)} cannot lie in {list(large)}")
    if any(n > room or room % unit for n, room, unit in zip(small[-2:], large[-2:], units, strict=True)):
        raise IRError(f"{list(large)} must hold {list(small)}, in whole tiles of {units}")


@dataclass(frozen=True)
class Pad(Assembly):
    """Put each matrix in the corner of a larger one of zeros, whose elements are then reordered by `tiling`."""

    name = "pad"
    shape: Shape
    tiling: Tiling | None = None

    def infer(self, *inputs: Node) -> tuple[Shape, torch.dtype]:
        (x,) = inputs
        _check_padding(x.shape, self.shape, self.tiling)
        return self.shape, x.dtype

    def evaluate(self, node: Node, values: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        (x,) = values
        result = x.new_zeros(self.shape)
        result.flatten(-2)[..., _offsets(x.shape, self.shape[-1], self.tiling, device)] = x
        return result


@dataclass(frozen=True)
class Crop(View):
    """The inverse of `Pad`."""

    name = "crop"
    shape: Shape
    tiling: Tiling | None = None

    def infer(self, *inputs: Node) -> tuple[Shape, torch.dtype]:
        (x,) = inputs
        _check_padding(self.shape, x.shape, self.tiling)
        return self.shape, x.dtype

    def apply(self, layout: Strided) -> Strided:
        """With a tiling, these are the strides before the elements were reordered."""
        return Strided(self.shape, layout.strides, layout.offset)

    def evaluate(self, node: Node, values: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        (x,) = values
        return x.flatten(-2)[..., _offsets(self.shape, x.shape[-1], self.tiling, device)]
