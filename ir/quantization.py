"""Quantizing and dequantizing in any format, and the checks on a quantized tensor's parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from fuser.ir import build
from fuser.ir.build import Operand, cast
from fuser.ir.dtypes import dtype_name
from fuser.ir.errors import IRError
from fuser.ir.evaluate import evaluate
from fuser.ir.formats import NVFP4, Parts, QuantizedFormat, T
from fuser.ir.fusion import Fusion
from fuser.ir.node import Node, Op, Shape


@dataclass(frozen=True)
class Dequantize(Op):
    """The tensor that a format's parts stand for. A matmul may read the parts; other readers get `expanded`."""

    name = "dequantize"
    format: QuantizedFormat
    shape: Shape = field(repr=False)
    dtype: torch.dtype = field(repr=False)

    def infer(self, *inputs: Node) -> tuple[Shape, torch.dtype]:
        check_parts(self.format, self.parts(inputs), self.shape, self.dtype)
        return self.shape, self.dtype

    def parts(self, inputs: Sequence[T]) -> Parts[T]:
        return Parts(**dict(zip(part_names(self.format, self.shape), inputs, strict=True)))

    def expanded(self, *inputs: Node) -> Node:
        shape = _as_matrix(self.shape)
        parts = self.parts([build.with_rank(x, len(shape)) for x in inputs])
        return cast(build.reshape(self.format.decode(parts, shape), self.shape), self.dtype)

    def evaluate(self, node: Node, values: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        fusion = Fusion()
        fusion.add_output(self.expanded(*(fusion.add_input(f"{i}", x.shape, x.dtype) for i, x in enumerate(values))))
        return evaluate(fusion, values)[0]


def quantize(
    x: Node, format: QuantizedFormat, tensor_scale: Operand | None = None, random_bits: Node | None = None
) -> Parts[Node]:
    """The parts of `x` in a format. `x` is rounded to its own dtype first, so that fusing changes no byte."""
    _check_logical(format, x.shape, x.dtype)
    for name, option in {"tensor_scale": tensor_scale, "random_bits": random_bits}.items():
        if option is not None and name not in format.options:
            raise IRError(f"{format} takes no `{name}`")
    if isinstance(tensor_scale, Node) and (tensor_scale.numel != 1 or not tensor_scale.dtype.is_floating_point):
        raise IRError(f"`tensor_scale` must be one floating-point number, but is {tensor_scale}")
    if random_bits is not None and not _is_words(random_bits, x):
        raise IRError(f"`random_bits` must have a uint32 or int32 for each element of {x}, but is {random_bits}")

    shape = _as_matrix(x.shape)
    wide = cast(build.reshape(cast(build.detach(x), x.dtype), shape), torch.float32)
    given = None if tensor_scale is None else build.detach(build.converted(tensor_scale, torch.float32))
    parts = format.encode(
        wide, x.dtype, given and build.reshape(given, ()), random_bits and build.reshape(random_bits, shape)
    )
    if x.ndim > 1 or isinstance(format, NVFP4):
        return parts
    return Parts(**{name: build.reshape(part, part.shape[1:]) for name, part in parts.present().items()})


def dequantize(format: QuantizedFormat, parts: Parts[Node], shape: Sequence[int], dtype: torch.dtype) -> Node:
    check_parts(format, parts, tuple(shape), dtype)
    return Node(Dequantize(format, tuple(shape), dtype), *parts.present().values())


def part_names(format: QuantizedFormat, shape: Shape) -> list[str]:
    return list(format.specs(_as_matrix(shape)).present())


def check_parts(
    format: QuantizedFormat, parts: Parts[Node] | Parts[torch.Tensor], shape: Shape, dtype: torch.dtype
) -> None:
    """Raise `IRError` unless these can be the parts of a tensor of this shape and dtype."""
    _check_logical(format, shape, dtype)
    for name, part, spec in zip(Parts._fields, parts, format.specs(_as_matrix(shape)), strict=True):
        if part is None or spec is None:
            if part is not spec:
                raise IRError(f"{format} {'needs' if spec else 'has no'} `{name}`")
        elif part.dtype not in spec.dtypes:
            wanted = " or ".join(map(dtype_name, spec.dtypes))
            raise IRError(f"`{name}` of {format} must be {wanted}, not {dtype_name(part.dtype)}")
        elif tuple(part.shape) not in spec.shapes and (len(shape) > 1 or (1, *part.shape) not in spec.shapes):
            wanted = " or ".join(dict.fromkeys(str(list(x)) for x in spec.shapes))
            raise IRError(f"`{name}` of {format} for {list(shape)} must have shape {wanted}, not {list(part.shape)}")


def _check_logical(format: QuantizedFormat, shape: Shape, dtype: torch.dtype) -> None:
    if not isinstance(format, QuantizedFormat):
        raise IRError(f"`format` must be a format, such as fuser.FP8() or fuser.NVFP4(), not {format!r}")
    if dtype not in (known := format.logical_dtypes):
        raise IRError(f"{format} stands for {', '.join(map(dtype_name, known))}, not {dtype_name(dtype)}")
    if not shape:
        raise IRError(f"{format} needs a tensor with at least one axis")


def _is_words(random_bits: object, x: Node) -> bool:
    is_words = isinstance(random_bits, Node) and random_bits.dtype in (torch.uint32, torch.int32)
    return is_words and random_bits.shape in (x.shape, (x.numel,))  # type: ignore[attr-defined]


def _as_matrix(shape: Shape) -> Shape:
    return (1, *shape) if len(shape) == 1 else shape
