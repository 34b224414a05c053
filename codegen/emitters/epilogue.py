"""A matmul's epilogue: the sums go through the fusion's arithmetic and out to memory, a slice at a time."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from fuser.codegen import vocabulary as v
from fuser.codegen.builder import Builder, Value, call
from fuser.codegen.emitters.body import Body
from fuser.codegen.emitters.tensors import Parameters, Region, Tensors, batch_offset, numbers_of
from fuser.codegen.formats import FORMATS, OPERAND_FORMATS
from fuser.schedulers.access import Access
from fuser.schedulers.choice import ceil_div
from fuser.schedulers.matmul.footprint import WARP_ROWS, WARPGROUP, Slice
from fuser.schedulers.matmul.hopper import HopperFootprint
from fuser.schedulers.matmul.scheduler import MatmulDesign
from fuser.schedulers.segment import ACCUMULATORS, ALIGNMENT
from fuser.schedulers.teams import Team


class Epilogue:
    """One warp's part of one tile, whose corner is `top`, `left`. Building it starts the loads that it will need."""

    def __init__(
        self, k: Builder, p: Parameters, design: MatmulDesign, batch: Sequence[Value], top: Value, left: Value
    ) -> None:
        self._k, self._p, self._batch = k, p, batch
        self._program, self._footprint = design.program, design.footprint
        self._top, self._left = top, left
        self._lane = k.let("lane", v.lane_index())
        self._tensors = Tensors(k, p, design.program.accesses, batch)
        self._held = {access: self._hold(access) for access in self._footprint.held}
        self._loaded: list[dict[Access, Value]] = []
        """For each slice whose loads have been issued, its tile of every streamed input."""
        self._load_ahead(self._footprint.slices_loaded(before=-1))
        if len(self._loaded) < len(self._footprint.slices):
            for access in (x for x in self._footprint.streamed if x.column_stride == 1):
                self._tensors.prefetch(access, self._whole())

    def finish(self, acc: Value, body: Body | None = None) -> None:
        """A hand-written kernel gives its own `body`."""
        body = body or self._generated_body()
        for number, part in enumerate(self._footprint.slices):
            self._k.comment(f"From row {part.row}: columns {part.column} to {part.column + part.width - 1}.")
            self._load_ahead(self._footprint.slices_loaded(before=number))
            with self._k.scope(), self._sums(acc, number) as sums:
                tiles = {x.name: self._input(x, number) for x in self._program.reads}
                inputs = numbers_of(self._p, self._program) | tiles | dict(zip(ACCUMULATORS, sums, strict=False))
                region, writes = self._placed(self._layout(part), part.row, part.column, run=2), self._program.writes
                place = region.layout, region.origin, self._tensors.extents
                results = body(inputs, [f"{access.name}_tile" for access in writes], place)
                self._store(number, dict(zip(writes, results, strict=True)))

    def _generated_body(self) -> Body:
        """In a fragment, each row lies in four neighbouring lanes, two columns to a lane."""
        k, program = self._k, self._program
        teams = [k.constant("TEAM", Team.of(x, (8, 4), (1, 2), program.multiples)) for x in program.folds]
        return Body.of(k, "epilogue", program.body, [x.dtype for x in program.writes], teams)

    @contextmanager
    def _sums(self, acc: Value, number: int) -> Iterator[list[Value]]:
        """A slice of each product."""
        part, (rows, columns) = self._footprint.slices[number], self._footprint.consumer_tile
        down, across = self._footprint.demands.counts
        corners = itertools.product(range(0, down * rows, rows), range(0, across * columns, columns))
        yield [self._take(acc, part._replace(row=part.row + i, column=part.column + j)) for i, j in corners]

    def _store(self, number: int, results: Mapping[Access, Value]) -> None:
        part = self._footprint.slices[number]
        for access, tile in results.items():
            region = self._region(access, part)
            if region.run > 2:
                narrow = replace(region, layout=self._layout(part))
                tile = v.trade_in_quads(tile, *(self._tensors.layout(access, x) for x in (narrow, region)))
            self._tensors.store(access, tile, region)

    def _hold(self, access: Access) -> Value:
        if not access.is_row:
            return self._tensors.load(access, self._whole())
        runs = ceil_div(self._footprint.consumer_tile[1], 64)
        layout = self._k.constant("ROW", call(self._k.imported("strips"), (1, 32), 2, (1, runs)))
        return self._tensors.load(access, Region(layout, (self._top, self._left + self._lane * 2), run=2))

    def _load_ahead(self, count: int) -> None:
        for part in self._footprint.slices[len(self._loaded) : count]:
            self._loaded.append({x: self._tensors.load(x, self._region(x, part)) for x in self._footprint.streamed})

    def _input(self, access: Access, number: int) -> Value:
        part = self._footprint.slices[number]
        if access in self._held:
            held = self._held[access]
            return v.share_row(held, self._layout(part), part.column) if access.is_row else self._take(held, part)
        region = self._region(access, part)
        tile = self._loaded[number][access] if access in self._loaded[number] else self._tensors.load(access, region)
        return v.trade_in_quads(tile, region.layout, self._layout(part)) if region.run > 2 else tile

    def _take(self, whole: Value, part: Slice) -> Value:
        return v.take(whole, (part.row, part.row + WARP_ROWS), (part.column, part.column + part.width))

    def _layout(self, part: Slice) -> Value:
        return self._k.constant(f"SLICE_{part.width}", call(self._k.imported("fragment"), WARP_ROWS, part.width))

    def _region(self, access: Access, part: Slice) -> Region:
        """A fragment gives a lane at most 4 bytes of a row. Moving 16 and trading them fills whole sectors."""
        size, is_result = access.dtype.itemsize, access in self._program.writes
        run = ALIGNMENT // size * access.block[1]
        is_narrow = (size == 2 and access.is_dense) or (size == 1 and is_result and access.spans in ((1, 1), (1, 2)))
        is_aligned = access.vector * size == ALIGNMENT and self._footprint.consumer_tile[1] % run == 0
        if is_narrow and is_aligned and part.width % (4 * run) == 0:
            wide = call(self._k.imported("fragment"), WARP_ROWS, part.width, run=run)
            return self._placed(self._k.constant(f"WIDE_{part.width}", wide), part.row, part.column, run)
        return self._placed(self._layout(part), part.row, part.column, run=2)

    def _whole(self) -> Region:
        shape = *self._footprint.consumer_tile, self._footprint.schedule.instruction_tile[0]
        return self._placed(self._k.constant("WARP_TILE", call(self._k.imported("fragment"), *shape)), 0, 0, run=2)

    def _placed(self, layout: Value, row: int, column: int, run: int) -> Region:
        lane = self._lane
        return Region(layout, (self._top + row + lane // 4, self._left + column + lane % 4 * run), run)


class HopperEpilogue(Epilogue):
    """Adds the two things that need shared memory: store buffers, and the sums of blocks that split K."""

    _footprint: HopperFootprint

    def finish_in(self, acc: Value, smem: Value, warp: Value, body: Body | None) -> None:
        """`warp` counts from the first consumer's."""
        k, footprint, is_divided = self._k, self._footprint, self._footprint.schedule.partial_sums > 1
        self._warp = warp
        self._buffers = k.let(
            "buffers", smem + footprint.buffers_offset + warp * (footprint.buffers * footprint.buffer_bytes)
        )
        if is_divided:
            k.comment("Every warp leaves its sums where the ring was. Each then adds up and finishes some slices.")
            size = 128 * footprint.accumulator_registers
            posted = k.let("posted", smem + warp * size)
            self._first_posted = (
                k.let("first_posted", smem + warp % self._warps * size) if footprint.schedule.k_groups > 1 else posted
            )
            v.await_turn(1, WARPGROUP * footprint.schedule.consumers)
            for number in range(len(footprint.slices)):
                with super()._sums(acc, number) as sums:
                    for address, tile in zip(self._posts(posted, number), sums, strict=True):
                        v.post_sums(address, tile)
            v.cluster_sync()
        self.finish(acc, body)
        if is_divided:
            v.cluster_rendezvous()

    @property
    def _warps(self) -> int:
        """How many warps hold the sums of one part of K."""
        return 4 * self._footprint.schedule.consumers // self._footprint.schedule.k_groups

    def _posts(self, start: Value, number: int) -> list[Value]:
        products, slices = self._footprint.demands.products, self._footprint.slices
        before = products * sum(part.width for part in slices[:number])
        return [start + 4 * WARP_ROWS * (before + i * slices[number].width) for i in range(products)]

    @contextmanager
    def _sums(self, acc: Value, number: int) -> Iterator[list[Value]]:
        footprint, s, warps = self._footprint, self._footprint.schedule, self._warps
        if s.partial_sums == 1:
            with super()._sums(acc, number) as sums:
                yield sums
            return
        own = v.block_index() % s.split_k * s.k_groups + self._warp // warps
        with self._k.when((self._warp % warps * len(footprint.slices) + number) % s.partial_sums == own):
            format, layout = OPERAND_FORMATS[footprint.demands.dtype].sums, self._layout(footprint.slices[number])
            sources = s.split_k, s.k_groups, warps * 128 * footprint.accumulator_registers
            yield [v.gather_sums(x, format, layout, *sources) for x in self._posts(self._first_posted, number)]

    def _store(self, number: int, results: Mapping[Access, Value]) -> None:
        footprint, part = self._footprint, self._footprint.slices[number]
        super()._store(number, {access: tile for access, tile in results.items() if access not in footprint.staged})
        if not footprint.staged:
            return
        v.await_stores(self._stores_since_last_use(number))
        offset, places = number % footprint.buffers * footprint.buffer_bytes, {}
        for access in footprint.staged:
            places[access] = self._buffers + offset
            stage = v.stage_tile if access.column_stride == 1 else v.stage_transposed
            stage(places[access], self._layout(part), results[access])
            offset += WARP_ROWS * footprint.slice_width * access.dtype.itemsize
        v.publish_to_tma()
        top, left = self._top + part.row, self._left + part.column
        if footprint.mapped:
            with self._k.when(v.elect_one()):
                for access in footprint.mapped:
                    matrix = [batch_offset(self._p, access.name, self._batch)] if access.batched else []
                    corner = (left, top) if access.column_stride == 1 else (top, left)
                    v.tma_store(self._p[f"{access.name}_map{part.width}"], (*corner, *matrix), places[access])
                v.commit_stores()
        for access in (x for x in footprint.staged if x not in footprint.mapped):
            shape = (1, 32), 1, (WARP_ROWS, ceil_div(part.width, 32))
            layout = self._k.constant(f"ROWS_{part.width}", call(self._k.imported("strips"), *shape))
            tile = v.unstage_rows(places[access], FORMATS[access.dtype], layout, part.width)
            self._tensors.store(access, tile, Region(layout, (top, left + self._lane), 1, end=left + part.width))

    def _stores_since_last_use(self, number: int) -> int:
        """Slices take the buffers in turn, starting over with each tile. A block that splits K skips some."""
        count, buffers = len(self._footprint.slices), self._footprint.buffers
        previous = number - buffers if number >= buffers else range(number, count, buffers)[-1] - count
        return 0 if self._footprint.schedule.partial_sums > 1 else number - previous - 1
