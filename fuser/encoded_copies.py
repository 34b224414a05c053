"""The aten ops whose result is an encoded tensor again. A handler returns NotImplemented if this one cannot be."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from fuser.encoded import Encoded
from fuser.encoded_grids import can_cut, window
from fuser.ir.dtypes import HALF
from fuser.ir.formats import QuantizedFormat
from fuser.ir.sparsity import Sparse24

aten = torch.ops.aten


def format_in(format: QuantizedFormat, dtype: torch.dtype) -> QuantizedFormat | None:
    """The format of a tensor once it is cast, or None if it cannot stay encoded.

    Plain sparse values are the only codes that change: tensor cores need them in the product's own 16-bit dtype.
    """
    if isinstance(format, Sparse24) and format.code_dtype in HALF and dtype in HALF:
        return replace(format, code_dtype=dtype)
    return format if dtype in format.logical_dtypes else None


def _empty_like(
    x: Encoded, dtype: torch.dtype | None = None, device: Any = None, memory_format: Any = None, **others: Any
) -> Any:
    """Scales keep their strides, gaps included, since a format may align them."""
    dtype = dtype or x.dtype
    keeps_strides = memory_format in (None, torch.preserve_format) or x.is_contiguous(memory_format=memory_format)
    if not keeps_strides or (format := format_in(x.format, dtype)) is None:
        return NotImplemented

    def room_for(name: str, part: torch.Tensor) -> torch.Tensor:
        if name == "scale" and all(part.stride()):
            return part.new_empty_strided(part.shape, part.stride(), device=device)
        if name == "column_order":  # Indices must be valid even while the values are arbitrary.
            return torch.arange(len(part), device=device or part.device)
        return torch.empty_like(part, dtype=dtype if name == "codes" and format != x.format else None, device=device)

    return replace(x.encoding, format=format, dtype=dtype).wrap(
        {name: room_for(name, y) for name, y in x.parts.items()}
    )


def _copy(x: Encoded, non_blocking: bool = False, **options: Any) -> Any:
    if (copy := _empty_like(x, **options)) is not NotImplemented:
        for name, part in copy.parts.items():
            part.copy_(x.parts[name], non_blocking)
    return copy


def _view(x: Encoded, shape: Sequence[int]) -> Any:
    return x.encoding.wrap(x.parts) if tuple(shape) == x.shape else NotImplemented


def _piece(x: Encoded, dim: int, start: int, stop: int) -> Encoded:
    piece = window(x, dim, start, stop)
    piece.is_slice = True
    return piece


def _slice(x: Encoded, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    kept = range(x.shape[dim])[start:end:step]
    if len(kept) == x.shape[dim]:
        return x.encoding.wrap(x.parts)
    if not kept or step != 1 or not can_cut(x, dim, [kept.start, kept.stop % x.shape[dim]]):
        return NotImplemented
    return _piece(x, dim, kept.start, kept.stop)


def _split(x: Encoded, size: int, dim: int = 0) -> Any:
    """The end must be a legal cut too, so that DTensor can pad a short last piece. All pieces are encoded, or none."""
    extent = x.shape[dim]
    if size >= extent:
        return [x.encoding.wrap(x.parts)]
    if size <= 0 or not can_cut(x, dim, [size, extent]):
        return NotImplemented
    return [_piece(x, dim, start, stop) for start, stop in pairwise([*range(0, extent, size), extent])]


def _pad(x: Encoded, pad: Sequence[int], value: float = 0) -> Any:
    """With zeros, at the end of one axis. `pad` counts axes from the last, and has two sides for each."""
    sides = [side for side, amount in enumerate(pad) if amount]
    if not sides:
        return _copy(x)
    dim, amount = -1 - sides[0] // 2, pad[sides[0]]
    if value or sides not in ([1], [3]) or amount < 0 or not can_cut(x, dim, [x.shape[dim], amount]):
        return NotImplemented
    return window(x, dim, 0, x.shape[dim] + amount)


COPIES: dict[Any, Callable[..., Any]] = {
    aten.empty_like.default: _empty_like,
    aten.clone.default: _copy,
    aten._to_copy.default: _copy,
    aten.view.default: _view,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.constant_pad_nd.default: _pad,
}
