"""What 2:4 compression means, in torch. The compressor's kernel reaches the same bytes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from fuser.ir.sparsity import Sparse24

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Compressed(NamedTuple):
    values: torch.Tensor
    metadata: torch.Tensor


def compress(a: torch.Tensor, format: Sparse24, prune: bool = False, transposed: bool = False) -> Compressed:
    """`a` is [M, K] whichever way the values are to lie. A group keeps its first non-zeros, unless it is pruned."""
    kept, held = format.group // 2, _magnitudes(a, format) != 0
    if prune:
        held &= survivors(a, format).view(held.shape)
    positions = held.byte().argsort(dim=-1, descending=True, stable=True)[..., :kept]
    if kept == 1:
        nibbles = 4 + 10 * positions[..., 0]
    else:  # A lone value is paired with position 3, or with position 0 if it is at 3 itself.
        count, (first, second) = held.sum(-1), positions.unbind(-1)
        first, second = torch.where(count > 1, first, first % 3), torch.where(count > 1, second, 3 * count)
        positions, nibbles = torch.stack([first, second], -1), first + 4 * second
    values = (as_bits(a).reshape(held.shape) * held).gather(-1, positions).flatten(1)
    values = padded(values.T if transposed else values, format.values_shape(a.shape, transposed))

    rows, pitch = format.metadata_shape(a.shape)
    low, high = padded(nibbles.byte(), (rows, 2 * pitch)).view(rows, pitch, 2).unbind(-1)
    return Compressed(values.view(a.dtype), tiled_metadata(low + 16 * high, format, a.shape))


def tiled_metadata(grid: torch.Tensor, format: Sparse24, shape: tuple[int, ...]) -> torch.Tensor:
    """From the order of the matrix's own rows and columns to the one that metadata is stored in."""
    axes, order = format.metadata_axes(shape), format.matrix_order
    return grid.view([axes[axis] for axis in order.order]).permute(order.inverse.order).contiguous().view(grid.shape)


def survivors(a: torch.Tensor, format: Sparse24) -> torch.Tensor:
    """Whether each element is in the larger half of its group. Ties go to the lower index, and NaN is the largest."""
    ranks = _magnitudes(a, format).argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
    return (ranks < format.group // 2).flatten(1)


def first_crowded(a: torch.Tensor, format: Sparse24) -> tuple[int, int] | None:
    """The row and first column of the first group with too many non-zeros."""
    crowded = ((_magnitudes(a, format) != 0).sum(-1) > format.group // 2).nonzero()
    return (int(crowded[0, 0]), int(crowded[0, 1]) * format.group) if len(crowded) else None


def as_bits(x: torch.Tensor) -> torch.Tensor:
    return x.view(_INTEGERS[x.itemsize])


def padded(x: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """A row-major matrix of zeros with `x` in its corner."""
    return F.pad(as_bits(x), (0, shape[1] - x.shape[1], 0, shape[0] - x.shape[0])).contiguous().view(x.dtype)


def _magnitudes(a: torch.Tensor, format: Sparse24) -> torch.Tensor:
    """Integers that are ordered as the magnitudes are, as [row, group, position]."""
    sizes = as_bits(a) & (1 << 8 * a.itemsize - 1) - 1 if a.is_floating_point() else a.short().abs()
    return sizes.reshape(a.shape[0], a.shape[1] // format.group, format.group)
