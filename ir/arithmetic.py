"""The ops that compute: elementwise functions, casts, copies and the fused multiply-sum."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import partial

import torch
import torch.nn.functional as F

from fuser.ir import codecs
from fuser.ir.dtypes import DTYPES, FLOATS, FP8S, INTEGERS, compute_dtype, dtype_name, require_supported, sum_dtype
from fuser.ir.errors import IRError
from fuser.ir.node import Node, Op, Shape


class Kind(Enum):
    """Which dtypes an elementwise function works in."""

    ANY = DTYPES
    NUMERIC = (*INTEGERS, *FLOATS)
    FLOAT = FLOATS
    BITWISE = (torch.bool, *INTEGERS)


@dataclass(frozen=True)
class Function:
    """One elementwise function. `codegen/vocabulary/functions.py` has the device code of the same name."""

    arity: int
    kind: Kind
    reference: Callable[..., torch.Tensor]
    instructions: int = 1
    """Roughly what one element costs on a GPU, for cost models."""
    compares: bool = False
    signature: tuple[torch.dtype, ...] = ()
    """The dtype of each operand and then of the result, for a function that does not promote them."""


def _from_torch(
    names: str, arity: int, kind: Kind, instructions: int = 1, compares: bool = False
) -> dict[str, Function]:
    return {name: Function(arity, kind, getattr(torch, name), instructions, compares) for name in names.split()}


def _codecs(names: str, *signature: torch.dtype, instructions: int) -> dict[str, Function]:
    return {
        name: Function(len(signature) - 1, Kind.NUMERIC, getattr(codecs, name), instructions, signature=signature)
        for name in names.split()
    }


def _remainder(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Torch's vectorised CPU code gives NaN where the quotient overflows, which one of float32s cannot in float64."""
    return torch.remainder(a.double(), b.double()).float() if a.dtype == torch.float32 else torch.remainder(a, b)


FUNCTIONS = {
    **_from_torch("exp exp2 sqrt rsqrt reciprocal sigmoid", 1, Kind.FLOAT, instructions=8),
    **_from_torch("expm1 log log2 log1p sin cos tanh erf", 1, Kind.FLOAT, instructions=24),
    **_from_torch("floor ceil round trunc", 1, Kind.FLOAT, instructions=4),
    **_from_torch("div", 2, Kind.FLOAT, instructions=10),
    **_from_torch("pow", 2, Kind.FLOAT, instructions=60),
    **_from_torch("neg abs relu", 1, Kind.NUMERIC),
    **_from_torch("add sub mul maximum minimum fmax fmin clamp_min clamp_max", 2, Kind.NUMERIC),
    **_from_torch("floor_divide", 2, Kind.NUMERIC, instructions=40),
    "remainder": Function(2, Kind.NUMERIC, _remainder, instructions=40),
    **_from_torch("bitwise_not", 1, Kind.BITWISE),
    **_from_torch("bitwise_and bitwise_or bitwise_xor", 2, Kind.BITWISE),
    **_from_torch("eq ne lt le gt ge", 2, Kind.ANY, compares=True),
    **_from_torch("where", 3, Kind.ANY),
    "silu": Function(1, Kind.FLOAT, F.silu, instructions=8),
    "gelu": Function(1, Kind.FLOAT, F.gelu, instructions=11),
    "gelu_tanh": Function(1, Kind.FLOAT, partial(F.gelu, approximate="tanh"), instructions=10),
    # `div` by a positive scale that many elements share. Only a quotient that underflows may be inexact.
    "quotient": Function(2, Kind.FLOAT, torch.div, instructions=6, signature=(torch.float32,) * 3),
    **_codecs("round_to_int biased_exponent", torch.float32, torch.int32, instructions=2),
    **_codecs("power_of_two from_e2m1", torch.int32, torch.float32, instructions=4),
    **_codecs("to_e2m1", torch.float32, torch.int32, instructions=8),
    **_codecs("scaled_to_e2m1", torch.float32, torch.float32, torch.int32, instructions=11),
    **_codecs("to_e2m1_stochastic", torch.float32, torch.int32, torch.int32, instructions=16),
    **_codecs("nibble as_nibble", torch.int32, torch.int32, torch.int32, instructions=1),
}


def find_function(name: str, operand_count: int) -> Function:
    if name not in FUNCTIONS:
        raise IRError(f"{name!r} is not an elementwise function; these are: {', '.join(sorted(FUNCTIONS))}")
    if operand_count != FUNCTIONS[name].arity:
        raise IRError(f"{name} takes {FUNCTIONS[name].arity} operands, not {operand_count}")
    return FUNCTIONS[name]


def common_shape(op: str, inputs: Sequence[Node]) -> Shape:
    """The shape that operands of one rank stretch to. A 0-d operand goes with any shape."""
    shaped = [x for x in inputs if x.ndim]
    sizes = [set(axis) - {1} for axis in zip(*(x.shape for x in shaped), strict=False)]
    if len({x.ndim for x in shaped}) > 1 or any(len(axis) > 1 for axis in sizes):
        operands = " and ".join(map(repr, shaped))
        raise IRError(f"{op} cannot broadcast {operands}: on every axis the sizes must be equal or 1")
    return tuple(max(axis, default=1) for axis in sizes)


@dataclass(frozen=True)
class Elementwise(Op):
    """A function of `FUNCTIONS`, working in `dtype`; in fp32, with no rounding, if that is a 16-bit float."""

    name = "elementwise"
    function: str = field(repr=False)
    dtype: torch.dtype = field(repr=False)

    @property
    def label(self) -> str:
        return self.function

    def attributes(self) -> list[str]:
        return [f"dtype={dtype_name(self.dtype)}"] if FUNCTIONS[self.function].compares else []

    def operand_dtypes(self) -> list[torch.dtype]:
        """What each operand is converted to."""
        if signature := FUNCTIONS[self.function].signature:
            return list(signature[:-1])
        dtypes = [compute_dtype(self.dtype)] * FUNCTIONS[self.function].arity
        return [torch.bool, *dtypes[1:]] if self.function == "where" else dtypes

    def infer(self, *inputs: Node) -> tuple[Shape, torch.dtype]:
        function = find_function(self.function, len(inputs))
        if self.dtype not in function.kind.value:
            raise IRError(f"{self.function} does not work on {dtype_name(self.dtype)}, the dtype of {inputs[-1]}")
        if self.function == "where" and inputs[0].dtype != torch.bool:
            raise IRError(f"where needs a bool condition, but got {inputs[0]}")
        return common_shape(self.function, inputs), torch.bool if function.compares else self.dtype

    def evaluate(self, node: Node, values: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        return FUNCTIONS[self.function].reference(*map(torch.Tensor.to, values, self.operand_dtypes()))


@dataclass(frozen=True)
class Cast(Op):
    """Round to `dtype`. This rounds even a value that already has that dtype and is being held in fp32.

    float8_e4m3fn has no infinity, and saturates.
    """

    name = "cast"
    dtype: torch.dtype = field(repr=False)

    def infer(self, *inputs: Node) -> tuple[Shape, torch.dtype]:
        (x,) = inputs
        return x.shape, require_supported(self.dtype, f"the cast of {x}")

    def evaluate(self, node: Node, values: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        (x,) = values
        if self.dtype in FP8S and x.dtype != self.dtype:  # Torch's releases differ on overflow, and CPUs on NaN's sign.
            limit = torch.finfo(self.dtype).max if self.dtype == torch.float8_e4m3fn else math.inf
            x = x.float().clamp(-limit, limit)
            x = x.masked_fill(x.isnan(), math.nan)
        return x.to(self.dtype)


@dataclass(frozen=True)
class Copy(Op):
    """The same values in memory of their own, which is row-major if `contiguous`, unless `strides` are given."""

    name = "copy"
    contiguous: bool
    strides: tuple[int, ...] = ()

    def attributes(self) -> list[str]:
        return [f"strides={self.strides}" if self.strides else f"contiguous={self.contiguous}"]

    def infer(self, *inputs: Node) -> tuple[Shape, torch.dtype]:
        (x,) = inputs
        return x.shape, x.dtype

    def evaluate(self, node: Node, values: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        if self.strides:
            return values[0].new_empty_strided(node.shape, self.strides, dtype=node.dtype).copy_(values[0])
        return values[0].clone(memory_format=torch.contiguous_format if self.contiguous else torch.preserve_format)


@dataclass(frozen=True)
class MultiplySum(Op):
    """Multiply two operands of one rank and sum over `axes`, accumulating in their `sum_dtype`.

    An axis that has size 1 in only one operand is a row or column axis of the product; one that both have is a batch.
    """

    name = "fused_multiply_sum"
    axes: tuple[int, ...]
    dtype: torch.dtype = field(repr=False)

    def infer(self, *inputs: Node) -> tuple[Shape, torch.dtype]:
        a, b = inputs
        if a.dtype != b.dtype or a.dtype not in (*FLOATS, *FP8S, torch.int8):
            raise IRError(f"a matmul needs two operands of one floating-point dtype, or of int8, but got {a} and {b}")
        if self.dtype not in ((torch.int32,) if a.dtype == torch.int8 else FLOATS):
            raise IRError(f"the product of {a} and {b} cannot be {dtype_name(self.dtype)}")
        if a.ndim != b.ndim:
            raise IRError(f"{self.name} needs operands of one rank, but got {a} and {b}; use broadcast to add axes")
        if list(self.axes) != sorted(set(self.axes) & set(range(a.ndim))):
            raise IRError(f"{self.name} needs distinct axes below {a.ndim}, but got {self.axes}")
        shape = common_shape(self.name, inputs)
        return tuple(extent for axis, extent in enumerate(shape) if axis not in self.axes), self.dtype

    def evaluate(self, node: Node, values: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        return self.multiply(*values)

    def multiply(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        # On a GPU, widening 16-bit operands would give up the tensor cores, so it is only done for a wider result.
        if not a.is_cuda or a.dtype != self.dtype:
            wide = torch.float64 if a.dtype == torch.int8 else sum_dtype(a.dtype)  # Torch has no integer matmul there.
            a, b = a.to(wide), b.to(wide)
        every = list(range(a.ndim))
        sums = torch.einsum(a, every, b, every, [axis for axis in every if axis not in self.axes])
        return sums if self.dtype.is_floating_point else sums.long().int()


@dataclass(frozen=True)
class Detach(Op):
    """The same values, with no gradient flowing back through them."""

    name = "detach"

    def infer(self, *inputs: Node) -> tuple[Shape, torch.dtype]:
        (x,) = inputs
        return x.shape, x.dtype

    def evaluate(self, node: Node, values: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        return values[0].detach()
