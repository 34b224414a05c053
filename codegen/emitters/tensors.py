"""A kernel's parameters, and the loads and stores that its threads make through them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fuser.codegen import vocabulary as v
from fuser.codegen.builder import Builder, Value, call
from fuser.codegen.formats import FORMATS
from fuser.ir.assembly import Tiling
from fuser.schedulers.access import Access, TileProgram
from fuser.schedulers.segment import Padding

Parameters = Mapping[str, Value]
"""A kernel's parameters, under the names that `binding.py` gives them."""


@dataclass(frozen=True)
class Region:
    """The elements that a thread holds: a layout, placed at a row and column of one matrix of the batch."""

    layout: Value
    origin: tuple[Value, Value]
    run: int
    """How many neighbouring columns the layout gives a thread."""
    run_down: int = 1
    """How many neighbouring rows."""
    end: Value | None = None
    """A column to stop at, if the layout reaches past the region."""


def split_batch(k: Builder, p: Parameters, rank: int, tile: Value) -> tuple[list[Value], Value]:
    """The batch indices of the n-th tile, and its number within its own matrix."""
    if not rank:
        return [], tile
    rest, within = k.unpack(["matrix", "within"], v.divide(tile, p["tiles_down"] * p["tiles_across"]))
    indices = []
    for axis in range(rank - 1, 0, -1):
        rest, index = k.unpack(["matrix", f"index{axis}"], v.divide(rest, p[f"batch{axis}"]))
        indices.append(index)
    return [rest, *reversed(indices)], within


def batch_offset(p: Parameters, name: str, batch: Sequence[Value]) -> Any:
    return sum(index * p[f"{name}_step{axis}"] for axis, index in enumerate(batch))


def matrix_of(k: Builder, p: Parameters, access: Access, batch: Sequence[Value]) -> Value:
    """The address and strides of a tensor's matrix at one place in the batch."""
    name = access.name
    start = p[f"{name}_start"] + (batch_offset(p, name, list(map(v.i64, batch))) if access.batched else 0)
    strides = p.get(f"{name}_row_stride", access.row_stride), p.get(f"{name}_column_stride", access.column_stride)
    return k.let(name, (start, strides[0], k.constant("TILING", Tiling()) if access.is_tiled else strides[1]))


def clear_paddings(k: Builder, p: Parameters, program: TileProgram, threads: range) -> None:
    """These threads of every block share the work."""
    for access in (x for x in program.writes if x.is_padded):
        k.comment(f"Clear the padding of {access.name}.")
        sizes = [p[f"{access.name}_{field}"] for field in Padding._fields]
        matrices, rows, columns, padded_rows, pitch = map(v.u64, sizes)
        count = k.let("count", matrices * (padded_rows * pitch - rows * columns))
        tiling = [k.constant("TILING", Tiling())] * access.is_tiled
        first = v.u64(v.block_index()) * len(threads) + v.u64(v.thread_index() - threads.start)
        with k.loop("byte", first, count, v.u64(v.block_count()) * len(threads)) as byte:
            v.clear_padding(p[f"{access.name}_start"], byte, sizes, *tiling)


def numbers_of(p: Parameters, program: TileProgram) -> dict[str, Value]:
    """The body's inputs that are single numbers."""
    return {name: p[f"{name}_value"] for x in program.body.inputs if f"{(name := x.op.label)}_value" in p}


class Tensors:
    """Tensors that have the same rows and columns, at one place in the batch."""

    def __init__(
        self,
        k: Builder,
        p: Parameters,
        accesses: Iterable[Access],
        batch: Sequence[Value],
        extents: Sequence[str] = ("rows", "columns"),
    ) -> None:
        self._k, self.extents = k, (p[extents[0]], p[extents[1]])
        self._matrices = {x.name: matrix_of(k, p, x, batch) for x in accesses if f"{x.name}_start" in p}

    def load(self, access: Access, region: Region) -> Value:
        matrix, layout, vector = self._matrices[access.name], self.layout(access, region), _vector(access, region)
        if access.is_counter:
            tile = v.positions(vector, matrix, layout, region.origin)
        else:
            down = math.gcd(access.vector_down, region.run_down)
            load, vector = (v.load_down, down) if down > 1 else (v.load, vector)
            tile = load(FORMATS[access.dtype], vector, matrix, layout, region.origin, self.extents)
        return self._k.let(f"{access.name}_tile", tile)

    def start_load(self, access: Access, region: Region, is_inside: bool = False, once: bool = False) -> Value:
        """The expression for a load's registers. If the region `is_inside` the columns, it checks only the rows."""
        extents = self.extents[: 1 if is_inside else 2]
        return v.load_words(*self._description(access, region), region.origin, extents, *[1] * once)

    def finish_load(self, access: Access, region: Region, words: Value) -> Value:
        return self._k.let(f"{access.name}_tile", v.from_words(words, *self._description(access, region)))

    def load_shared(self, access: Access, matrix: tuple[Any, ...], region: Region) -> Value:
        """From a part of the tensor that is in shared memory."""
        tile = v.load_shared(
            FORMATS[access.dtype], _vector(access, region), matrix, self.layout(access, region), region.origin
        )
        return self._k.let(f"{access.name}_tile", tile)

    def _description(self, access: Access, region: Region) -> tuple[Any, ...]:
        return FORMATS[access.dtype], _vector(access, region), self._matrices[access.name], self.layout(access, region)

    def prefetch(self, access: Access, region: Region) -> None:
        matrix, layout = self._matrices[access.name], self.layout(access, region)
        v.prefetch(FORMATS[access.dtype], matrix, layout, region.origin, self.extents)

    def store(self, access: Access, tile: Value, region: Region) -> None:
        rows, columns = self.extents
        extents = rows, columns if region.end is None else v.minimum(columns, region.end)
        matrix, layout = self._matrices[access.name], self.layout(access, region)
        v.store(tile, _vector(access, region), matrix, layout, region.origin, extents)

    def layout(self, access: Access, region: Region) -> Value:
        """The region's layout, with one register for each of the tensor's own elements."""
        if access.block == (1, 1):
            return region.layout
        name = f"{region.layout}_BY_{access.block[0]}x{access.block[1]}"
        return self._k.constant(name, call(self._k.imported("in_blocks"), region.layout, access.block))


def _vector(access: Access, region: Region) -> int:
    return min(access.vector, max(1, region.run // access.block[1]))
