"""Quantized formats. Each is defined once, as the IR that encodes a tensor and the IR that decodes it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Generic, NamedTuple, TypeVar

import torch

from fuser.ir import build
from fuser.ir.arithmetic import Copy
from fuser.ir.assembly import Crop, Pad, Tiling
from fuser.ir.blocks import MAX_GROUP, WHOLE, Reduce, block_counts, block_fault
from fuser.ir.build import Operand, cast, spread
from fuser.ir.dtypes import FP8S, HALF, dtype_name
from fuser.ir.errors import IRError
from fuser.ir.node import Node, Shape, Strided

T = TypeVar("T")
LOGICAL_DTYPES = (*HALF, torch.float32)


class Parts(NamedTuple, Generic[T]):
    """What a quantized tensor is made of. A format has None for the parts that it lacks."""

    codes: T
    scale: T | None = None
    zero: T | None = None
    tensor_scale: T | None = None
    metadata: T | None = None
    column_order: T | None = None

    def present(self) -> dict[str, T]:
        return {name: part for name, part in self._asdict().items() if part is not None}


class Spec(NamedTuple):
    """What one part must be like: any of these shapes, and any of these dtypes."""

    shapes: Sequence[Shape]
    dtypes: Sequence[torch.dtype]


@dataclass(frozen=True)
class QuantizedFormat(ABC):
    """The base of the formats. `encode` and `decode` see tensors of two or more axes, and work in fp32."""

    writer: ClassVar[str] = "fuser.quantize(..., out=)"
    """How to overwrite a tensor in this format, for error messages."""

    @abstractmethod
    def specs(self, shape: Shape) -> Parts[Spec]: ...

    @abstractmethod
    def encode(self, x: Node, dtype: torch.dtype, tensor_scale: Node | None, random: Node | None) -> Parts[Node]:
        """`dtype` is the one that `x` was widened from."""

    @abstractmethod
    def decode(self, parts: Parts[Node], shape: Shape) -> Node: ...

    @property
    def options(self) -> tuple[str, ...]:
        """Which of `quantize`'s `tensor_scale` and `random_bits` apply."""
        return ()

    @property
    def logical_dtypes(self) -> tuple[torch.dtype, ...]:
        """What a tensor in this format may stand for."""
        return LOGICAL_DTYPES


@dataclass(frozen=True)
class Scaled(QuantizedFormat):
    """One byte for each element, and an fp32 scale for each block of rows and columns. -1 spans an axis."""

    block: tuple[int, int]

    def __post_init__(self) -> None:
        if isinstance(self.block, list):
            object.__setattr__(self, "block", tuple(self.block))
        is_pair = isinstance(self.block, tuple) and len(self.block) == 2
        if fault := block_fault(self.block) if is_pair else "it must give the rows and the columns":
            raise IRError(f"{type(self).__name__} cannot take the block {self.block!r}: {fault}")

    @property
    @abstractmethod
    def code_dtype(self) -> torch.dtype: ...

    @property
    def options(self) -> tuple[str, ...]:
        return ("tensor_scale",) if self.block == (WHOLE, WHOLE) else ()

    def block_of(self, shape: Shape) -> tuple[int, ...]:
        return (*[WHOLE if self.block == (WHOLE, WHOLE) else 1] * (len(shape) - 2), *self.block)

    def specs(self, shape: Shape) -> Parts[Spec]:
        scales = [block_counts(shape, self.block_of(shape)), *([(), (1,)] if self.options else [])]
        return Parts(Spec([shape], [self.code_dtype]), Spec(scales, LOGICAL_DTYPES))

    def decode(self, parts: Parts[Node], shape: Shape) -> Node:
        assert parts.scale
        scale = spread(_float(build.with_rank(parts.scale, len(shape))), self.block_of(shape), shape)
        return elementwise("mul", _float(parts.codes), scale)


@dataclass(frozen=True)
class FP8(Scaled):
    """(1, 128) is LMDeploy's row groups, (128, 128) DeepSeek's blocks, (1, -1) per row and (-1, -1) per tensor."""

    block: tuple[int, int] = (1, 128)
    dtype: torch.dtype = torch.float8_e4m3fn

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype not in FP8S:
            raise IRError(f"FP8's dtype must be {' or '.join(map(dtype_name, FP8S))}, not {self.dtype}")

    def __repr__(self) -> str:
        return f"FP8(block={self.block}{f', dtype={self.dtype}' * (self.dtype != FP8.dtype)})"

    @property
    def code_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def is_group_major(self) -> bool:
        """Whether scales are written with `group_major_strides`."""
        return self.block[0] == 1 and self.block[1] > 1

    def encode(self, x: Node, dtype: torch.dtype, tensor_scale: Node | None, random: Node | None) -> Parts[Node]:
        block, largest = self.block_of(x.shape), torch.finfo(self.dtype).max
        if tensor_scale:
            scale = build.with_rank(tensor_scale, x.ndim)
            scaled = _clamp(_over(x, scale), -largest, largest)
        else:
            peak = elementwise("fmax", _peak("fmax", x, block), 1e-8)
            scale = elementwise("div", peak, largest)
            scaled = elementwise("mul", x, spread(elementwise("div", largest, peak), block, x.shape))
        stored = Node(Copy(True, group_major_strides(scale.shape)), scale) if self.is_group_major else _row_major(scale)
        return Parts(_row_major(cast(scaled, self.dtype)), stored)


@dataclass(frozen=True)
class Int8(Scaled):
    """Symmetric: the scale is the block's largest magnitude over 127."""

    block: tuple[int, int] = (1, WHOLE)

    @property
    def code_dtype(self) -> torch.dtype:
        return torch.int8

    def encode(self, x: Node, dtype: torch.dtype, tensor_scale: Node | None, random: Node | None) -> Parts[Node]:
        block = self.block_of(x.shape)
        scale = build.with_rank(tensor_scale or elementwise("div", _peak("maximum", x, block), 127.0), x.ndim)
        codes = _clamp(elementwise("round_to_int", _over(x, spread(scale, block, x.shape))), -127, 127)
        return Parts(_row_major(cast(codes, torch.int8)), _row_major(scale))


@dataclass(frozen=True)
class Grouped(QuantizedFormat):
    """Two codes to a byte, and a scale for each group of neighbours along the last axis."""

    group: int

    def __post_init__(self) -> None:
        if type(self.group) is not int or self.group < 8 or block_fault([self.group]):
            name = type(self).__name__
            raise IRError(f"{name}'s group size must be a power of two from 8 to {MAX_GROUP}, not {self.group!r}")

    def block_of(self, shape: Shape) -> tuple[int, ...]:
        return _along_rows(shape, self.group)

    def _unless(self, vanishes: Node, pairs: Node) -> Node:
        """The packed codes, with zeros for each group that vanishes."""
        kept = cast(elementwise("where", vanishes, 0, 255), torch.int32)
        masks = spread(kept, _along_rows(pairs.shape, self.group // 2), pairs.shape)
        return cast(elementwise("bitwise_and", pairs, masks), torch.uint8)

    def _codes(self, shape: Shape) -> Spec:
        return Spec([block_counts(shape, _along_rows(shape, 2))], [torch.uint8])


@dataclass(frozen=True)
class UInt4(Grouped):
    """An unsigned code less a zero point, times a scale. Both of those have the logical dtype."""

    group: int = 128

    def specs(self, shape: Shape) -> Parts[Spec]:
        groups = Spec([block_counts(shape, self.block_of(shape))], LOGICAL_DTYPES)
        return Parts(self._codes(shape), groups, groups)

    def encode(self, x: Node, dtype: torch.dtype, tensor_scale: Node | None, random: Node | None) -> Parts[Node]:
        block = self.block_of(x.shape)
        # The range includes 0. Otherwise the zero point of a group of one sign would not fit in four bits.
        low, high = (elementwise(function, Node(Reduce(function, block), x), 0) for function in ("fmin", "fmax"))
        step = elementwise("div", elementwise("fmax", elementwise("sub", high, low), 1e-5), 15.0)
        zero = _clamp(elementwise("neg", elementwise("round_to_int", _over(low, step))), 0, 15)
        steps = elementwise("round_to_int", _over(x, spread(step, block, x.shape)))
        codes = _clamp(elementwise("add", steps, spread(zero, block, x.shape)), 0, 15)
        return Parts(*map(_row_major, (cast(_pack(codes), torch.uint8), cast(step, dtype), cast(zero, dtype))))

    def decode(self, parts: Parts[Node], shape: Shape) -> Node:
        assert parts.scale
        assert parts.zero
        scale, zero = (spread(_float(part), self.block_of(shape), shape) for part in (parts.scale, parts.zero))
        return elementwise("mul", elementwise("sub", _float(_unpack(parts.codes, shape)), zero), scale)


@dataclass(frozen=True)
class MXFP4(Grouped):
    """e2m1 codes, and a power of two for each group, kept as its biased exponent."""

    group: int = 32

    @property
    def options(self) -> tuple[str, ...]:
        return ("random_bits",)

    def specs(self, shape: Shape) -> Parts[Spec]:
        return Parts(self._codes(shape), Spec([block_counts(shape, self.block_of(shape))], [torch.uint8]))

    def encode(self, x: Node, dtype: torch.dtype, tensor_scale: Node | None, random: Node | None) -> Parts[Node]:
        block = self.block_of(x.shape)
        # The scale puts the largest magnitude between 4 and 8. A group too small for any scale to do so is zeros.
        wanted = elementwise("sub", elementwise("biased_exponent", elementwise("fmax", _peak("fmax", x, block), 0)), 2)
        exponent = elementwise("maximum", wanted, 0)
        inverse = spread(elementwise("power_of_two", elementwise("sub", 254, exponent)), block, x.shape)
        scaled = elementwise("mul", x, inverse)
        codes = elementwise("to_e2m1_stochastic", scaled, random) if random else elementwise("to_e2m1", scaled)
        pairs = self._unless(elementwise("lt", wanted, 0), _pack(codes))
        return Parts(_row_major(pairs), _row_major(cast(exponent, torch.uint8)))

    def decode(self, parts: Parts[Node], shape: Shape) -> Node:
        assert parts.scale
        scale = spread(elementwise("power_of_two", parts.scale), self.block_of(shape), shape)
        return elementwise("mul", elementwise("from_e2m1", _unpack(parts.codes, shape)), scale)


@dataclass(frozen=True)
class NVFP4(Grouped):
    """e2m1 codes, high nibble first; a tiled e4m3 scale for each 16; and an fp32 scale for the whole tensor."""

    group: int = field(default=16, init=False, repr=False)

    @property
    def options(self) -> tuple[str, ...]:
        return "tensor_scale", "random_bits"

    def specs(self, shape: Shape) -> Parts[Spec]:
        (codes,), scales = self._codes(shape).shapes, block_counts(shape, self.block_of(shape))
        return Parts(
            Spec([rounded_up(codes, (16, 8)), codes, rounded_up(codes, (1, 8))], [torch.uint8]),
            Spec([rounded_up(scales, Tiling.tile)], [torch.float8_e4m3fn]),
            tensor_scale=Spec([(), (1,)], [torch.float32]),
        )

    def encode(self, x: Node, dtype: torch.dtype, tensor_scale: Node | None, random: Node | None) -> Parts[Node]:
        block, specs = self.block_of(x.shape), self.specs(x.shape)
        overall = tensor_scale or self._tensor_scale(x, dtype)
        ratio = _over(_over(_peak("maximum", x, block), 6.0), overall)
        scale = cast(elementwise("where", elementwise("eq", overall, 0), 0, ratio), torch.float8_e4m3fn)
        step = elementwise("mul", _float(scale), overall)
        steps = spread(step, block, x.shape)
        if random:
            codes = elementwise("to_e2m1_stochastic", _over(x, steps), random)
        else:
            codes = elementwise("scaled_to_e2m1", x, steps)
        pairs = self._unless(elementwise("eq", step, 0), _pack(codes, high_first=True))
        assert specs.scale
        return Parts(
            Node(Pad(specs.codes.shapes[0]), pairs),
            Node(Pad(specs.scale.shapes[0], Tiling()), scale),
            tensor_scale=_row_major(overall),
        )

    def decode(self, parts: Parts[Node], shape: Shape) -> Node:
        assert parts.scale
        assert parts.tensor_scale
        block = self.block_of(shape)
        codes = Node(Crop(self._codes(shape).shapes[0]), parts.codes)
        scale = Node(Crop(block_counts(shape, block), Tiling()), parts.scale)
        step = spread(elementwise("mul", _float(scale), parts.tensor_scale), block, shape)
        return elementwise("mul", elementwise("from_e2m1", _unpack(codes, shape, high_first=True)), step)

    @staticmethod
    def _tensor_scale(x: Node, dtype: torch.dtype) -> Node:
        """It puts the largest magnitude at the top of both e4m3 and e2m1, and is only zero if that is."""
        peak = build.reshape(_peak("maximum", x, (WHOLE,) * x.ndim), ())
        least = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
        rounded = elementwise("maximum", _float(cast(elementwise("div", peak, 448.0 * 6), dtype)), least)
        return elementwise("where", elementwise("eq", peak, 0), 0, rounded)


FORMATS: dict[str, type[QuantizedFormat]] = {x.__name__: x for x in (FP8, Int8, UInt4, MXFP4, NVFP4)}
"""By the names that files and compiled graphs know them by."""


def elementwise(name: str, *operands: Operand) -> Node:
    """As `build.elementwise`, but the numbers in a format's definition are literals."""
    node = build.elementwise(name, *operands)
    given = zip(node.inputs, operands, strict=True)
    return Node(node.op, *(x if isinstance(own, Node) else Node(replace(x.op, is_literal=True)) for x, own in given))  # type: ignore[call-arg]


def _along_rows(shape: Shape, size: int) -> tuple[int, ...]:
    return (*[1] * (len(shape) - 1), size)


def rounded_up(shape: Shape, units: tuple[int, int]) -> Shape:
    return (*shape[:-2], *(count * unit for count, unit in zip(block_counts(shape[-2:], units), units, strict=True)))


def _float(x: Node) -> Node:
    return cast(x, torch.float32)


def _peak(function: str, x: Node, block: tuple[int, ...]) -> Node:
    """Each block's largest magnitude."""
    peak = Node(Reduce(function, block), elementwise("abs", x))
    return peak if x.numel else elementwise("maximum", peak, 0)


def _over(x: Operand, scale: Operand) -> Node:
    return elementwise("quotient", x, scale)


def _clamp(x: Node, low: Operand, high: Operand) -> Node:
    return elementwise("minimum", elementwise("maximum", x, low), high)


def _parity(length: int, high_first: bool) -> Node:
    return elementwise("add", build.iota(length), 1) if high_first else build.iota(length)


def _pack(codes: Node, high_first: bool = False) -> Node:
    placed = elementwise("as_nibble", codes, _parity(codes.shape[-1], high_first))
    return Node(Reduce("add", _along_rows(codes.shape, 2)), placed)


def _unpack(pairs: Node, shape: Shape, high_first: bool = False) -> Node:
    return elementwise("nibble", spread(pairs, _along_rows(shape, 2), shape), _parity(shape[-1], high_first))


def _row_major(x: Node) -> Node:
    return build.copy(x, contiguous=True)


def group_major_strides(shape: Shape) -> tuple[int, ...]:
    """All rows' scales for one group lie together, from a multiple of 16 bytes, so that TMA can fetch them."""
    pitch = -(-max(1, math.prod(shape[:-1])) // 4) * 4
    return *Strided.dense(shape[:-1]).strides, pitch
