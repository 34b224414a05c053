"""The GEMV kernel: one block for each SM streams tiles of weights through registers into `mma.sync`."""

from typing import Any

from fuser.codegen import vocabulary as v
from fuser.codegen.builder import Builder, Value, call
from fuser.codegen.emitters.body import Body
from fuser.codegen.emitters.steps import decoder_for
from fuser.codegen.emitters.tensors import Parameters, Region, Tensors, numbers_of, split_batch
from fuser.codegen.formats import F32
from fuser.schedulers.access import Access
from fuser.schedulers.gemv import BAND, GemvDesign
from fuser.schedulers.segment import ACCUMULATORS


def emit_gemv(k: Builder, p: Parameters, design: GemvDesign, overlap: bool) -> None:
    block = _Block(k, p, design)
    if overlap:
        v.overlap_launches()
    block.run()


class _Block:
    def __init__(self, k: Builder, p: Parameters, design: GemvDesign) -> None:
        self._k, self._p, self._design, schedule = k, p, design, design.schedule
        batch, within = split_batch(k, p, design.program.batch_rank, v.block_index())
        self.first_tile, across = k.unpack(["first_tile", "across"], v.divide(within, p["tiles_across"]))
        self._warp, self._lane = k.let("warp", v.warp_index()), k.let("lane", v.lane_index())
        self._left = k.let("left", across * schedule.tokens)
        self._streamed = [*design.weights, *(x for own in design.factors for x in own)]
        self._weights = Tensors(k, p, self._streamed, batch, ("rows", "depth"))
        activations = Tensors(k, p, [design.activations], batch, ("columns", "depth"))
        self._sources = dict.fromkeys(self._streamed, self._weights) | {design.activations: activations}
        self._results = Tensors(k, p, design.program.accesses, batch)
        self._decoder = decoder_for(k, design.format, design.weights[0].dtype, design.activations.dtype)
        own_rows = [quarter + i for quarter in range(0, BAND, BAND // 4) for i in range(0, schedule.rows // 4, 8)]
        self._layouts = {
            name: k.constant(name, call(k.imported("runs"), list(rows), run, count))
            for name, rows, run, count in (
                ("WEIGHTS", own_rows, design.run, schedule.loads),
                ("ACTIVATIONS", range(0, schedule.tokens, 8), design.run, schedule.loads),
                ("SUMS", own_rows, 2, schedule.tokens // 8),
            )
        }

    def run(self) -> None:
        k, p, design = self._k, self._p, self._design
        parity, last = k.let("parity", v.u32(0)), k.let("last", p["steps"] - 1)
        words = {x: k.let(f"{x.name}_words", load) for x, load in self._start_loads(self.first_tile, last).items()}
        with k.loop("tile", self.first_tile, p["tiles"], p["tiles_down"]) as tile:
            following = k.let("following", tile + p["tiles_down"])
            region = Region(self._layouts["SUMS"], (k.let("row", self._row(tile)), self._left + self._lane % 4 * 2), 2)
            inputs = {x.name: self._results.load(x, region) for x in design.program.reads}
            sums = [k.let("acc", v.zeros(F32, region.layout)) for _ in design.weights]
            k.comment(
                "Each step starts the loads of the next. The one at K's ragged end goes first, and only it is masked."
            )
            with k.loop("step", v.u32(0), last) as step:
                self._multiply(sums, words, self._start_loads(tile, step, is_inside=True))
            with k.scope():
                self._multiply(sums, words, self._start_loads(following, last))
            self._finish([v.at_full_scale(self._decoder, acc) for acc in sums], inputs, region, parity)
            k.assign(parity, parity ^ 1)

    def _start_loads(self, tile: Value, step: Value, is_inside: bool = False) -> dict[Access, Value]:
        """Past the last tile, the rows lie beyond the weight's, and no weight is read."""
        weights = self._design.weights
        return {
            x: tensors.start_load(x, self._region(x, tile, step), is_inside, once=x in weights)
            for x, tensors in self._sources.items()
        }

    def _multiply(self, sums: list[Value], words: dict[Access, Value], loads: dict[Access, Value]) -> None:
        design, anywhere = self._design, (self.first_tile, 0)
        tiles = {
            x: tensors.finish_load(x, self._region(x, *anywhere), words[x]) for x, tensors in self._sources.items()
        }
        for access, load in loads.items():
            self._k.assign(words[access], load)
        for acc, weight, factors in zip(sums, design.weights, design.factors, strict=True):
            groups = v.prepare(self._decoder, [tiles[x] for x in factors])
            self._k.assign(acc, v.mma_decoded(self._decoder, acc, tiles[weight], groups, tiles[design.activations]))
        v.keep_order()  # Or ptxas moves the new words into place early, and so waits for their loads.

    def _finish(self, sums: list[Value], inputs: dict[str, Value], region: Region, parity: Value) -> None:
        k, design, warps = self._k, self._design, self._design.schedule.warps
        k.comment("The warps post their sums. One adds them up and finishes the tile, while the others go on.")
        first = k.let("posts", v.shared_base() + parity * (warps * design.posted_bytes))
        places = [first + i * (design.posted_bytes // len(sums)) for i in range(len(sums))]
        for place, tile in zip(places, sums, strict=True):
            v.post_sums(place + self._warp * design.posted_bytes, tile)
        v.block_sync()
        with k.when(self._warp == parity % warps):
            totals = [
                k.let("total", v.gather_sums(x, F32, region.layout, 1, warps, design.posted_bytes)) for x in places
            ]
            program, writes = design.program, design.program.writes
            body = Body.of(k, "epilogue", program.body, [access.dtype for access in writes])
            known = numbers_of(self._p, program) | inputs | dict(zip(ACCUMULATORS, totals, strict=False))
            for access, result in zip(writes, body(known, [f"{x.name}_tile" for x in writes]), strict=True):
                self._results.store(access, result, region)

    def _region(self, access: Access, tile: Value, step: Any) -> Region:
        if access is self._design.activations:
            return Region(
                self._layouts["ACTIVATIONS"], (self._left + self._lane // 4, self._depth(step)), self._design.run
            )
        return Region(self._layouts["WEIGHTS"], (self._row(tile), self._depth(step)), self._design.run)

    def _row(self, tile: Value) -> Value:
        rows = self._design.schedule.rows
        return tile // (BAND // rows) * BAND + tile % (BAND // rows) * (rows // 4) + self._lane // 4

    def _depth(self, step: Any) -> Value:
        design = self._design
        return (step * design.schedule.warps + self._warp) * design.warp_depth + self._lane % 4 * design.run
