"""A kernel's parameters, and the loads and stores that its threads make through them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fuser.codegen import vocabulary as v
from fuser.codegen.builder import Builder, Value, call
from fuser.codegen.emitters.body import emit_body
from fuser.codegen.formats import FORMATS
from fuser.schedulers.access import Access, TileProgram
from fuser.schedulers.segment import ACCUMULATORS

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
    return k.let(name, (start, *strides))


class Tensors:
    """The tensors and the arithmetic of a tile program, at one place in the batch."""

    def __init__(self, k: Builder, p: Parameters, program: TileProgram, batch: Sequence[Value], function: str) -> None:
        self._k, self._p, self._program = k, p, program
        self._function = emit_body(k, function, program.body, [access.dtype for access in program.writes])
        self._extents = p["rows"], p["columns"]
        self._matrices = {
            x.name: matrix_of(k, p, x, batch) for x in (*program.reads, *program.writes) if f"{x.name}_start" in p
        }

    def load(self, access: Access, region: Region) -> Value:
        matrix = self._matrices[access.name]
        if access.is_counter:
            tile = v.positions(matrix, region.layout, region.origin)
        else:
            down = math.gcd(access.vector_down, region.run_down)
            load, vector = (v.load_down, down) if down > 1 else (v.load, min(access.vector, region.run))
            tile = load(FORMATS[access.dtype], vector, matrix, region.layout, region.origin, self._extents)
        return self._k.let(f"{access.name}_tile", tile)

    def prefetch(self, access: Access, region: Region) -> None:
        v.prefetch(FORMATS[access.dtype], self._matrices[access.name], region.layout, region.origin, self._extents)

    def store(self, access: Access, tile: Value, region: Region) -> None:
        vector = min(access.vector, region.run)
        rows, columns = self._extents
        extents = rows, columns if region.end is None else v.minimum(columns, region.end)
        v.store(tile, vector, self._matrices[access.name], region.layout, region.origin, extents)

    def compute(self, tiles: Mapping[str, Value], sums: Sequence[Value] = ()) -> dict[Access, Value]:
        """Evaluate the body on a tile of each tensor that it reads."""
        known = {**tiles, **dict(zip(ACCUMULATORS, sums, strict=False))}
        names = [x.op.label for x in self._program.body.inputs]
        result = call(self._function, *(known[name] if name in known else self._p[f"{name}_value"] for name in names))
        writes = self._program.writes
        values = self._k.unpack([f"{access.name}_tile" for access in writes], result, as_tuple=len(writes) > 1)
        return dict(zip(writes, values, strict=True))
