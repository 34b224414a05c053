"""The dtypes a fusion may hold, and torch's rules for combining them."""

from collections.abc import Sequence
from functools import reduce

import torch

from fuser.ir.errors import IRError

HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = (torch.bool, *INTEGERS, *FLOATS)
FP8S = (torch.float8_e4m3fn, torch.float8_e5m2)
STORAGE_ONLY = (*FP8S, torch.uint32)
"""As in torch, these can be cast, copied and viewed, but have no arithmetic."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def require_supported(dtype: torch.dtype, owner: str) -> torch.dtype:
    if dtype not in (known := (*DTYPES, *STORAGE_ONLY)):
        raise IRError(f"{owner} has dtype {dtype_name(dtype)}; fuser takes {', '.join(map(dtype_name, known))}")
    return dtype


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """What a value is held in between roundings."""
    return torch.float32 if dtype in HALF else dtype


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """What a matmul adds up its products in."""
    return torch.int32 if dtype == torch.int8 else torch.float64 if dtype == torch.float64 else torch.float32


def python_dtype(kind: type) -> torch.dtype:
    """The dtype torch gives a Python bool, int or float."""
    return torch.bool if kind is bool else torch.int64 if kind is int else torch.get_default_dtype()


def promote(ranks: Sequence[Sequence[torch.dtype]]) -> torch.dtype:
    """Combine ranks of operands, strongest first: tensors, then 0-d tensors, then Python numbers.

    A weaker rank only counts if it is of a higher category (bool, then integer, then floating point).
    """
    dtypes = {dtype for rank in ranks for dtype in rank}
    if len(dtypes) > 1 and (inert := dtypes.intersection(STORAGE_ONLY)):
        raise IRError(f"{dtype_name(inert.pop())} is not promoted to another dtype; cast it first")
    return max((reduce(torch.promote_types, rank) for rank in ranks if rank), key=_category)


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else 0 if dtype == torch.bool else 1
