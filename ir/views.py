"""The view ops, each with its shape rule, its effect on strides and its meaning in torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fuser.ir.errors import IRError
from fuser.ir.node import Node, Shape, Strided, View


@dataclass(frozen=True)
class Broadcast(View):
    """Insert an axis of size 1 wherever `new_axes` is true. Ops stretch such axes to match their other operands."""

    name = "broadcast"
    new_axes: tuple[bool, ...]

    def infer(self, *inputs: Node) -> tuple[Shape, torch.dtype]:
        (x,) = inputs
        if self.new_axes.count(False) != x.ndim:
            raise IRError(f"broadcast needs one False for each of the {x.ndim} axes of {x}, but got {self.new_axes}")
        return self._spread(x.shape, 1), x.dtype

    def apply(self, layout: Strided) -> Strided:
        return Strided(self._spread(layout.shape, 1), self._spread(layout.strides, 0), layout.offset)

    def evaluate(self, node: Node, values: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        return values[0].view(node.shape)

    def _spread(self, items: Sequence[int], filler: int) -> tuple[int, ...]:
        rest = iter(items)
        return tuple(filler if new else next(rest) for new in self.new_axes)


@dataclass(frozen=True)
class Expand(View):
    """Stretch axes of size 1, or a 0-d tensor, to `shape`."""

    name = "expand"
    shape: Shape

    def infer(self, *inputs: Node) -> tuple[Shape, torch.dtype]:
        (x,) = inputs
        stretches = all(old in (1, new) for old, new in zip(x.shape, self.shape, strict=False))
        if x.ndim not in (0, len(self.shape)) or not stretches or min(self.shape, default=0) < 0:
            raise IRError(f"expand can only stretch axes of size 1, so {x} cannot become {list(self.shape)}")
        return self.shape, x.dtype

    def apply(self, layout: Strided) -> Strided:
        kept = tuple(0 if extent == 1 else stride for extent, stride in zip(layout.shape, layout.strides, strict=True))
        return Strided(self.shape, kept or (0,) * len(self.shape), layout.offset)

    def evaluate(self, node: Node, values: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        return values[0].expand(self.shape)


@dataclass(frozen=True)
class Permute(View):
    name = "permute"
    order: tuple[int, ...]

    def infer(self, *inputs: Node) -> tuple[Shape, torch.dtype]:
        (x,) = inputs
        if sorted(self.order) != list(range(x.ndim)):
            raise IRError(f"permute needs each axis of {x} exactly once, but got {self.order}")
        return self._reorder(x.shape), x.dtype

    def apply(self, layout: Strided) -> Strided:
        return Strided(self._reorder(layout.shape), self._reorder(layout.strides), layout.offset)

    def evaluate(self, node: Node, values: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        return values[0].permute(self.order)

    @property
    def inverse(self) -> "Permute":
        return Permute(tuple(map(self.order.index, range(len(self.order)))))

    def _reorder(self, items: Sequence[int]) -> tuple[int, ...]:
        return tuple(items[axis] for axis in self.order)


@dataclass(frozen=True)
class Slice(View):
    """Keep the positions `indices` along one axis."""

    name = "slice"
    axis: int
    indices: range

    def infer(self, *inputs: Node) -> tuple[Shape, torch.dtype]:
        (x,) = inputs
        inside = 0 <= self.axis < x.ndim and self.indices.start >= 0 and self.indices.stop <= x.shape[self.axis]
        if not inside or self.indices.step < 1:
            raise IRError(f"slice needs a positive step and bounds inside axis {self.axis} of {x}: got {self.indices}")
        return self._replace(x.shape, len(self.indices)), x.dtype

    def apply(self, layout: Strided) -> Strided:
        stride = layout.strides[self.axis]
        return Strided(
            self._replace(layout.shape, len(self.indices)),
            self._replace(layout.strides, stride * self.indices.step),
            layout.offset + stride * self.indices.start,
        )

    def evaluate(self, node: Node, values: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        window = slice(self.indices.start, self.indices.stop, self.indices.step)
        return values[0][(*[slice(None)] * self.axis, window)]

    def _replace(self, items: tuple[int, ...], item: int) -> tuple[int, ...]:
        return (*items[: self.axis], item, *items[self.axis + 1 :])


@dataclass(frozen=True)
class Reshape(View):
    name = "reshape"
    shape: Shape

    def infer(self, *inputs: Node) -> tuple[Shape, torch.dtype]:
        (x,) = inputs
        if math.prod(self.shape) != x.numel or min(self.shape, default=0) < 0:
            raise IRError(f"reshape must keep the {x.numel} elements of {x}, so it cannot give {list(self.shape)}")
        return self.shape, x.dtype

    def apply(self, layout: Strided) -> Strided | None:
        if 0 in self.shape:
            return Strided(self.shape, Strided.dense(self.shape).strides, layout.offset)
        # Work outwards. `run` counts the elements not yet used of the current evenly spaced run, `step` their spacing.
        old = [axis for axis in zip(layout.shape, layout.strides, strict=True) if axis[0] != 1]
        strides, run, step = [], 1, 1
        for extent in reversed(self.shape):
            while run % extent:
                size, stride = old.pop()
                if run > 1 and stride != run * step:
                    return None
                run, step = run * size, step if run > 1 else stride
            strides.append(step)
            run, step = run // extent, step * extent
        return Strided(self.shape, tuple(reversed(strides)), layout.offset)

    def evaluate(self, node: Node, values: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        return values[0].reshape(self.shape)
