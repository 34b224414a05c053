"""The parts of an encoded matrix as grids: plain matrices, with no padding or tiling, that can be cut and joined."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fuser.encoded import Encoded, Encoding
from fuser.ir.assembly import Tiling
from fuser.ir.blocks import WHOLE, block_counts
from fuser.ir.compression import as_bits, padded, tiled_metadata
from fuser.ir.formats import FP8, NVFP4, Grouped, Parts, QuantizedFormat, Scaled, group_major_strides
from fuser.ir.node import Shape
from fuser.ir.sparsity import Sparse24, values_format


def cells(format: QuantizedFormat | None) -> dict[str, tuple[int, int]]:
    """The rows and columns that one entry of each grid covers. A part that serves the whole matrix is not listed."""
    match format:
        case Sparse24():
            return cells(format.values) | {"codes": (1, 2), "metadata": (1, 2 * format.group)}
        case Scaled():
            return {"codes": (1, 1)} | ({} if format.block == (WHOLE, WHOLE) else {"scale": format.block})
        case Grouped():
            return {"codes": (1, 2), "scale": (1, format.group), "zero": (1, format.group)}
    return {}


def to_grids(x: Encoded) -> dict[str, Tensor]:
    """They may share memory with the parts."""
    format, shape, grids = x.format, x.encoding.shape, dict(x.parts)
    if isinstance(format, NVFP4):
        scale = grids["scale"]
        grids["scale"] = as_bits(scale).flatten()[_tiled_places(shape, scale)].view(scale.dtype)
    if isinstance(format, Sparse24):
        in_tiles = grids["metadata"].view(format.metadata_axes(shape))
        grids["metadata"] = in_tiles.permute(format.matrix_order.order).reshape(format.metadata_shape(shape))
    for name, cell in cells(format).items():
        if name in grids:
            rows, columns = block_counts(shape, cell)
            grids[name] = grids[name][:rows, :columns]
    return grids


def from_grids(encoding: Encoding, grids: dict[str, Tensor]) -> Encoded:
    """A tensor with memory of its own, laid out as fuser writes it. Grids are cut to size, or extended with zeros."""
    format, shape = encoding.format, encoding.shape
    specs, cell_of, parts = format.specs(shape).present(), cells(format), {}
    for name, grid in Parts(**grids).present().items():
        if name not in cell_of:
            parts[name] = grid.clone()
            continue
        rows, columns = block_counts(shape, cell_of[name])
        parts[name] = padded(grid[:rows, :columns], specs[name].shapes[0])
    if isinstance(format, NVFP4):
        scale = as_bits(parts["scale"])
        places, tiled = _tiled_places(shape, scale), torch.zeros_like(scale)
        tiled.view(-1)[places] = scale[: places.shape[0], : places.shape[1]]
        parts["scale"] = tiled.view(parts["scale"].dtype)
    if isinstance(format, Sparse24):
        parts["metadata"] = tiled_metadata(parts["metadata"], format, shape)
    return encoding.wrap(with_usual_strides(format, parts))


def with_usual_strides(format: QuantizedFormat, parts: dict[str, Tensor]) -> dict[str, Tensor]:
    """Row-major parts, with the strides that fuser would have written them with."""
    if isinstance(values := values_format(format), FP8) and values.is_group_major and (scale := parts["scale"]).ndim:
        return parts | {"scale": scale.new_empty_strided(scale.shape, group_major_strides(scale.shape)).copy_(scale)}
    return parts


def cut_unit(x: Encoded, axis: int) -> int | None:
    """A matrix can be cut along this axis at multiples of the result. None if it cannot be cut at all."""
    axis = _stored_axis(x, axis)
    if x.ndim != 2 or (axis == 1 and x.column_order is not None):
        return None
    return max(cell[axis] for cell in cells(x.format).values())


def can_cut(x: Encoded, axis: int, edges: Sequence[int]) -> bool:
    unit = cut_unit(x, axis)
    return unit is not None and x.numel() > 0 and not any(edge % unit for edge in edges)


def window(x: Encoded, axis: int, start: int, stop: int) -> Encoded:
    """A copy of this range of an axis, which must start at a legal cut. Beyond the matrix's end it has zeros."""
    axis, grids, shape = _stored_axis(x, axis), to_grids(x), list(x.encoding.shape)
    for name, cell in cells(x.format).items():
        if name in grids and cell[axis] != WHOLE:
            first = start // cell[axis]
            grids[name] = grids[name].narrow(axis, first, grids[name].shape[axis] - first)
    shape[axis] = stop - start
    return from_grids(replace(x.encoding, shape=tuple(shape)), grids)


def stacked(bands: Sequence[Encoded]) -> Encoded:
    """Bands of rows that were cut at legal places, joined again. A part that serves the whole is the first band's."""
    encoding, grids = bands[0].encoding, [to_grids(band) for band in bands]
    joined = {name: torch.cat([x[name] for x in grids]) for name in grids[0].keys() & cells(encoding.format)}
    return from_grids(replace(encoding, shape=(sum(map(len, bands)), encoding.shape[1])), grids[0] | joined)


def _stored_axis(x: Encoded, axis: int) -> int:
    return (axis + x.encoding.transposed) % 2


def _tiled_places(shape: Shape, scale: Tensor) -> Tensor:
    """Where each of NVFP4's scales lies."""
    rows, groups = (torch.arange(count, device=scale.device) for count in block_counts(shape, (1, NVFP4.group)))
    return Tiling.offset(rows[:, None], groups, scale.shape[1])
