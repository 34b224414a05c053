"""Number formats as a kernel sees them. PTX suffixes, register types and parameter packing are read from here."""

from dataclasses import dataclass
from enum import Enum

import torch

from fuser.ir.dtypes import sum_dtype


class Category(Enum):
    BOOL = "bool"
    UNSIGNED = "unsigned"
    SIGNED = "signed"
    FLOAT = "float"
    STORAGE = "storage"
    """A float that is only loaded, stored and multiplied by tensor cores. Arithmetic converts it first."""


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    category: Category
    dtype: torch.dtype
    struct_code: str

    @property
    def bytes(self) -> int:
        return self.bits // 8

    @property
    def suffix(self) -> str:
        """Its name as a type in PTX."""
        return f"s{self.bits}" if self.category is Category.SIGNED else self.name

    @property
    def sums(self) -> "Format":
        """What the tensor cores add up its products in."""
        return FORMATS[sum_dtype(self.dtype)]

    def __repr__(self) -> str:
        return self.name.upper()


PRED = Format("pred", 8, Category.BOOL, torch.bool, "?")
U8 = Format("u8", 8, Category.UNSIGNED, torch.uint8, "B")
U32 = Format("u32", 32, Category.UNSIGNED, torch.uint32, "I")
U64 = Format("u64", 64, Category.UNSIGNED, torch.uint64, "Q")
I8 = Format("i8", 8, Category.SIGNED, torch.int8, "b")
I16 = Format("i16", 16, Category.SIGNED, torch.int16, "h")
I32 = Format("i32", 32, Category.SIGNED, torch.int32, "i")
I64 = Format("i64", 64, Category.SIGNED, torch.int64, "q")
F16 = Format("f16", 16, Category.STORAGE, torch.float16, "H")
BF16 = Format("bf16", 16, Category.STORAGE, torch.bfloat16, "H")
E4M3 = Format("e4m3", 8, Category.STORAGE, torch.float8_e4m3fn, "B")
E5M2 = Format("e5m2", 8, Category.STORAGE, torch.float8_e5m2, "B")
TF32 = Format("tf32", 32, Category.STORAGE, torch.float32, "f")
F32 = Format("f32", 32, Category.FLOAT, torch.float32, "f")
F64 = Format("f64", 64, Category.FLOAT, torch.float64, "d")

FORMATS = {format.dtype: format for format in (PRED, U8, U32, U64, I8, I16, I32, I64, E4M3, E5M2, F16, BF16, F32, F64)}
OPERAND_FORMATS = {format.dtype: format for format in (I8, E4M3, E5M2, F16, BF16, TF32)}
"""How the tensor cores read each dtype."""
