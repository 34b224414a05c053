"""Checks of an op's arguments. They run while its definition is traced, so a repeated call does not pay for them."""

from collections.abc import Sequence
from types import EllipsisType

import torch

from fuser.encoded import plain_tensor
from fuser.ir.dtypes import dtype_name
from fuser.ir.errors import ArgumentError

Pattern = Sequence[int | str | EllipsisType]
"""A shape in which a name stands for any size, and a leading `...` for any number of axes."""


def check_tensor(name: str, x: object, dtypes: Sequence[torch.dtype], shapes: Sequence[Pattern]) -> torch.Tensor:
    x = plain_tensor(name, x)
    if x.dtype not in dtypes:
        raise ArgumentError(f"`{name}` must be {' or '.join(map(dtype_name, dtypes))}, not {dtype_name(x.dtype)}")
    if not any(_matches(x.shape, pattern) for pattern in shapes):
        wanted = (f"[{', '.join('...' if size is ... else str(size) for size in pattern)}]" for pattern in shapes)
        raise ArgumentError(f"`{name}` must have shape {' or '.join(wanted)}, not {list(x.shape)}")
    return x


def _matches(shape: Sequence[int], pattern: Pattern) -> bool:
    if pattern and pattern[0] is ...:
        pattern, shape = pattern[1:], shape[1 - len(pattern) :]
    return len(shape) == len(pattern) and all(isinstance(x, str) or x == n for n, x in zip(shape, pattern, strict=True))
