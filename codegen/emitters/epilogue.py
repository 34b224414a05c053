"""A matmul's epilogue: the accumulator goes through the fusion's arithmetic and out to memory, a slice at a time."""

from collections.abc import Mapping, Sequence

from fuser.codegen import vocabulary as v
from fuser.codegen.builder import Builder, Value, call
from fuser.codegen.emitters.tensors import Parameters, Region, Tensors, batch_offset
from fuser.schedulers.access import Access
from fuser.schedulers.choice import ceil_div
from fuser.schedulers.matmul.resources import WARP_ROWS
from fuser.schedulers.matmul.scheduler import MatmulDesign


class Epilogue:
    """One warp's part of one tile, whose corner is `top`, `left`. Building it starts the loads that it will need."""

    def __init__(
        self, k: Builder, p: Parameters, design: MatmulDesign, batch: Sequence[Value], top: Value, left: Value
    ) -> None:
        self._k, self._p, self._batch = k, p, batch
        self._program, self._footprint = design.program, design.footprint
        self._top, self._left = k.unpack(["top", "left"], (top, left))
        self._tensors = Tensors(k, p, design.program, batch, "epilogue")
        self._origin = self._top + v.lane_index() // 4, self._left + v.lane_index() % 4 * 2
        self._preloaded: dict[str, Value] = {}
        if design.program.reads or len(design.program.writes) > len(self._footprint.demands.staged):
            row, column = k.unpack(["row", "column"], self._origin)
            self._origin = row, column
        for access in design.program.reads:
            self._fetch(access)

    def _fetch(self, access: Access) -> None:
        rows, columns, _ = self._footprint.schedule.warp_tile
        if access not in self._footprint.preloaded:
            if access.column_stride == 1 and not access.is_counter:
                self._tensors.prefetch(access, self._region("WARP_TILE", 0, 0, rows, columns))
            return
        if access.is_row:
            layout = self._k.constant("ROW", call(self._k.imported("strips"), (1, 32), 2, (1, ceil_div(columns, 64))))
            region = Region(layout, (self._top, self._left + v.lane_index() * 2), run=2)
        else:
            region = self._region("WARP_TILE", 0, 0, rows, columns)
        self._preloaded[access.name] = self._tensors.load(access, region)

    def _slice_of(self, access: Access, region: Region, bounds: tuple[tuple[int, int], ...]) -> Value:
        if access.name not in self._preloaded:
            return self._tensors.load(access, region)
        whole = self._preloaded[access.name]
        return v.share_row(whole, region.layout, bounds[1][0]) if access.is_row else v.take(whole, *bounds)

    def finish(self, acc: Value, buffers: Value) -> None:
        """`buffers` is the address of this warp's store buffers."""
        for number, (row, column, width) in enumerate(self._footprint.slices):
            with self._k.scope():
                self._k.comment(f"Rows {row} to {row + 63}, columns {column} to {column + width - 1}.")
                region = self._region(f"SLICE_{width}", row, column, 64, width)
                bounds = (row, row + 64), (column, column + width)
                tiles = {x.name: self._slice_of(x, region, bounds) for x in self._program.reads}
                results = self._tensors.compute(tiles, v.take(acc, *bounds))
                for access, tile in results.items():
                    if access not in self._footprint.demands.staged:
                        self._tensors.store(access, tile, region)
                if self._footprint.demands.staged:
                    self._store_through_tma(number, results, region.layout, buffers)

    def _store_through_tma(self, number: int, results: Mapping[Access, Value], layout: Value, buffers: Value) -> None:
        footprint = self._footprint
        row, column, width = footprint.slices[number]
        # Slices take the buffers in turn, starting over with each tile. Only this buffer's last store must be done.
        users = range(number % footprint.buffers, len(footprint.slices), footprint.buffers)
        previous = number - footprint.buffers if number > users[0] else users[-1] - len(footprint.slices)
        v.await_stores(number - previous - 1)
        offset, places = number % footprint.buffers * footprint.buffer_bytes, {}
        for access in footprint.demands.staged:
            places[access] = buffers + offset
            v.stage_tile(places[access], layout, results[access])
            offset += WARP_ROWS * footprint.demands.slice_width * access.dtype.itemsize
        v.publish_to_tma()
        with self._k.when(v.elect_one()):
            for access, place in places.items():
                matrix = [batch_offset(self._p, access.name, self._batch)] if access.batched else []
                v.tma_store(
                    self._p[f"{access.name}_map{width}"], (self._left + column, self._top + row, *matrix), place
                )
            v.commit_stores()

    def _region(self, name: str, row: int, column: int, rows: int, columns: int) -> Region:
        layout = self._k.constant(name, call(self._k.imported("fragment"), rows, columns))
        return Region(layout, (self._origin[0] + row, self._origin[1] + column), run=2)
