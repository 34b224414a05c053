"""Ops that relate a tensor to one value for each block of it: reductions, and the way back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from fuser.ir.arithmetic import FUNCTIONS
from fuser.ir.dtypes import compute_dtype, dtype_name
from fuser.ir.errors import IRError
from fuser.ir.node import Node, Number, Op, Shape, Strided, View

WHOLE = -1
"""As a block's size along an axis: all of that axis."""
MAX_GROUP = 256
MAX_BLOCK = 128 * 128
"""One block of threads holds a block of elements in its registers."""
MAX_RANK = 32
"""Torch reduces tensors of at most 64 axes, and evaluation splits each axis in two."""

_REDUCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "add": torch.sum,
    "maximum": torch.amax,
    "minimum": torch.amin,
    "fmax": torch.amax,
    "fmin": torch.amin,
}


def identity(function: str, dtype: torch.dtype) -> Number:
    """The value that leaves a reduction as it is."""
    if function == "add":
        return 0
    low, high = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low if "max" in function else high


def block_counts(shape: Shape, block: Sequence[int]) -> Shape:
    """The last block along an axis may be short."""
    return tuple(1 if size == WHOLE else -(-extent // size) for extent, size in zip(shape, block, strict=True))


def block_fault(block: Sequence[int]) -> str | None:
    """Why kernels cannot work in blocks of these sizes, if they cannot."""
    if WHOLE in block:
        return None if set(block) <= {WHOLE, 1} else f"beside a whole axis ({WHOLE}), sizes must be 1 or {WHOLE}"
    if not all(type(size) is int and 0 < size <= MAX_GROUP and size.bit_count() == 1 for size in block):
        return f"sizes must be powers of two up to {MAX_GROUP}, or {WHOLE} for a whole axis"
    if math.prod(block[:-2]) > 1 or math.prod(block) > MAX_BLOCK:
        return f"a block spans at most the last two axes and {MAX_BLOCK} elements"
    return None


@dataclass(frozen=True)
class Reduce(Op):
    """Combine the elements of each block with an elementwise function. The result keeps every axis."""

    name = "reduce"
    function: str = field(repr=False)
    block: tuple[int, ...]

    @property
    def label(self) -> str:
        return reduction_label(self.function)

    def infer(self, *inputs: Node) -> tuple[Shape, torch.dtype]:
        (x,) = inputs
        if self.function not in _REDUCTIONS:
            raise IRError(f"a reduction combines with one of {', '.join(_REDUCTIONS)}, not {self.function!r}")
        if x.dtype not in FUNCTIONS[self.function].kind.value:
            raise IRError(f"{self.label} does not work on {dtype_name(x.dtype)}, the dtype of {x}")
        if x.ndim > MAX_RANK:
            raise IRError(f"{self.label} takes at most {MAX_RANK} axes, but {x} has {x.ndim}")
        if fault := "it needs one size for each axis" if len(self.block) != x.ndim else block_fault(self.block):
            raise IRError(f"{self.label} cannot take {x} in blocks of {self.block}: {fault}")
        return block_counts(x.shape, self.block), x.dtype

    def evaluate(self, node: Node, values: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        x, neutral = values[0].to(compute_dtype(node.dtype)), identity(self.function, node.dtype)
        if self.function in ("fmax", "fmin"):
            x = x.masked_fill(x.isnan(), neutral)
        sizes = [max(extent, 1) if size == WHOLE else size for extent, size in zip(x.shape, self.block, strict=True)]
        short = [count * size - extent for count, size, extent in zip(node.shape, sizes, x.shape, strict=True)]
        if any(short):
            x = F.pad(x, [side for missing in reversed(short) for side in (0, missing)], value=neutral)
        x = x.reshape([n for pair in zip(node.shape, sizes, strict=True) for n in pair])
        return _REDUCTIONS[self.function](x, tuple(range(1, x.ndim, 2))).to(x.dtype)


def reduction_label(function: str) -> str:
    return {"add": "sum", "maximum": "amax", "minimum": "amin"}.get(function, f"nan{function[1:]}")


@dataclass(frozen=True)
class Spread(View):
    """Repeat each element over its block of `shape`."""

    name = "spread"
    block: tuple[int, ...]
    shape: Shape

    def infer(self, *inputs: Node) -> tuple[Shape, torch.dtype]:
        (x,) = inputs
        if x.shape != block_counts(self.shape, self.block):
            raise IRError(f"{x} does not have one element for each block of {self.block} in {list(self.shape)}")
        return self.shape, x.dtype

    def apply(self, layout: Strided) -> Strided:
        """Strides cannot express it. These are a copy's; a kernel that reads through it divides its indices."""
        return Strided.dense(self.shape)

    def evaluate(self, node: Node, values: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        x = values[0]
        for axis, (size, extent) in enumerate(zip(self.block, self.shape, strict=True)):
            if size > 1:
                x = x.repeat_interleave(size, axis).narrow(axis, 0, extent)
        return x
