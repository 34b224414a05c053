"""The 2:4 compressor's launch. Like `binding.py`, this needs no compiler."""

import math

import torch

from fuser.codegen.binding import Address, Argument, Fixed, Launch
from fuser.codegen.boundary import Geometry
from fuser.codegen.formats import I64, U32, U64
from fuser.ir.node import Strided
from fuser.schedulers.choice import ceil_div
from fuser.schedulers.compressor import CompressorDesign
from fuser.schedulers.segment import Buffer
from fuser.schedulers.target import Target


def bind_compressor(design: CompressorDesign, layout: Strided, checks: bool, target: Target) -> Launch:
    """For an input that lies at `layout`. Its buffers are the input, the values, the metadata and any report."""
    format, (lines, length) = design.format, layout.shape
    shape = design.oriented((lines, length))
    values, metadata = format.values_shape(shape, design.transposed), format.metadata_shape(shape)
    tiles, bands = format.metadata_axes(shape)[:2]
    padded = metadata[0], tiles * format.tile_columns
    rows, columns = map(ceil_div, padded, design.block_tile)
    down, across = design.oriented((rows, columns))
    threads = math.prod(design.threads)

    def address(name: str, dtype: torch.dtype, layout: Strided) -> Address:
        return Address(Buffer(name, dtype, layout), 0)

    arguments: dict[str, Argument] = {
        "a": address("a", format.stored_dtype, layout),
        "pitch": Fixed(I64, layout.strides[0] * format.itemsize // design.unit_bytes),
        "lines": Fixed(U32, lines),
        "length": Fixed(U32, length * format.itemsize // design.unit_bytes),
        "values": address("values", format.stored_dtype, Strided.dense(values)),
        "value_lines": Fixed(U32, values[0]),
        "value_words": Fixed(U32, values[1] * format.itemsize // 4),
        "metadata": address("metadata", torch.uint8, Strided.dense(metadata)),
        "all_bands": Fixed(U32, bands),
        "all_tiles": Fixed(U32, tiles),
        "report": address("report", torch.int32, Strided((), ())) if checks else Fixed(I64, 0),
        "blocks_across": Fixed(U32, across),
        "inverse": Fixed(U64, ceil_div(2**63, across)),
        "wave": Fixed(U32, target.sms * design.blocks_per_sm),
    }
    geometry = Geometry((down * across, 1, 1), (threads, 1, 1), design.shared_bytes)
    return Launch(geometry, arguments, blocks_per_sm=design.blocks_per_sm)
