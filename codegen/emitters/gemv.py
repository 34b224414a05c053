"""The GEMV kernel: one block for each SM streams tiles of weights through registers into `mma.sync`."""

from fuser.codegen import vocabulary as v
from fuser.codegen.builder import Builder, Value, call
from fuser.codegen.emitters.body import Body
from fuser.codegen.emitters.steps import decoder_for
from fuser.codegen.emitters.tensors import Parameters, Region, Tensors, numbers_of, split_batch
from fuser.codegen.formats import F32
from fuser.schedulers.access import Access
from fuser.schedulers.gemv import ROWS, GemvDesign
from fuser.schedulers.segment import ACCUMULATORS

_OWN_ROWS = range(0, 4 * ROWS, ROWS)


def emit_gemv(k: Builder, p: Parameters, design: GemvDesign, overlap: bool) -> None:
    block, schedule = _Block(k, p, design), design.schedule
    if overlap and schedule.half_sm:
        v.admit_next_kernel()
    k.comment("L2 fetches some steps ahead of the loads. That is safe even while the previous kernel runs.")
    with k.loop("early", v.u32(0), p["ahead"]) as early:
        block.prefetch(early)
    if overlap:
        (v.await_previous_kernel if schedule.half_sm else v.overlap_launches)()
    block.run()


class _Block:
    """A block's steps are numbered through all of its tiles, so that loads run ahead from one tile into the next."""

    def __init__(self, k: Builder, p: Parameters, design: GemvDesign) -> None:
        self._k, self._p, self._design, schedule = k, p, design, design.schedule
        batch, within = split_batch(k, p, design.program.batch_rank, v.block_index())
        self._first_tile, across = k.unpack(["first_tile", "across"], v.divide(within, p["tiles_across"]))
        self._warp, self._lane = k.let("warp", v.warp_index()), k.let("lane", v.lane_index())
        self._left = k.let("left", across * schedule.tokens)
        self._streamed = [*design.weights, *(x for own in design.factors for x in own)]
        self._weights = Tensors(k, p, self._streamed, batch, ("rows", "depth"))
        self._activations = Tensors(k, p, [design.activations], batch, ("columns", "depth"))
        self._results = Tensors(k, p, design.program.accesses, batch)
        self._layouts = {
            name: k.constant(name, call(k.imported("runs"), list(rows), run, count))
            for name, rows, run, count in (
                ("WEIGHTS", _OWN_ROWS, design.run, schedule.loads),
                ("ACTIVATIONS", range(0, schedule.tokens, 8), design.run, schedule.loads),
                ("SUMS", _OWN_ROWS, 2, schedule.tokens // 8),
            )
        }

    def prefetch(self, number: Value) -> None:
        region = self._weights_at(number)
        for access in self._streamed:
            self._weights.prefetch(access, region)

    def run(self) -> None:
        k, p, design = self._k, self._p, self._design
        decoder = decoder_for(k, design.format, design.weights[0].dtype, design.activations.dtype)
        number, parity = k.unpack(["number", "parity"], (v.u32(0), v.u32(0)))
        first = self._weights_at(number)
        upcoming = {x: k.let(f"next_{x.name}", self._loading(x, first)) for x in self._streamed}
        with k.loop("tile", self._first_tile, p["tiles"], p["tiles_down"]) as tile:
            region = Region(self._layouts["SUMS"], (k.let("row", self._row(tile)), self._left + self._lane % 4 * 2), 2)
            inputs = {x.name: self._results.load(x, region) for x in design.program.reads}
            sums = [k.let("acc", v.zeros(F32, region.layout)) for _ in design.weights]
            with k.loop("step", v.u32(0), p["steps"]) as step:
                origin = self._left + self._lane // 4, self._depth(step)
                x = self._activations.load(design.activations, Region(self._layouts["ACTIVATIONS"], origin, design.run))
                current = {access: k.let(f"{access.name}_tile", tile) for access, tile in upcoming.items()}
                k.assign(number, number + 1)
                following = self._weights_at(number)
                for access, variable in upcoming.items():
                    k.assign(variable, self._loading(access, following))
                self.prefetch(number + p["ahead"] - 1)
                for acc, weight, factors in zip(sums, design.weights, design.factors, strict=True):
                    k.assign(acc, v.mma_decoded(decoder, acc, current[weight], [current[x] for x in factors], x))
            self._finish([v.at_full_scale(decoder, acc) for acc in sums], inputs, region, parity)
            k.assign(parity, parity ^ 1)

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
            body = Body(k, "epilogue", program.body, [access.dtype for access in writes])
            known = numbers_of(self._p, program) | inputs | dict(zip(ACCUMULATORS, totals, strict=False))
            for access, result in zip(writes, body(known, [f"{x.name}_tile" for x in writes]), strict=True):
                self._results.store(access, result, region)

    def _loading(self, access: Access, region: Region) -> Value:
        is_weight = access in self._design.weights
        tile = self._weights.loading(access, region, once=is_weight)
        return v.as_words(tile) if is_weight else tile

    def _weights_at(self, number: Value) -> Region:
        """Past the block's last step, the rows lie beyond the weight's, and nothing is read."""
        k, p = self._k, self._p
        done, step = k.unpack(["done", "within"], v.divide_by_inverse(number, p["steps"], p["inverse"]))
        origin = (
            self._row(k.let("own_tile", v.minimum(self._first_tile + done * p["tiles_down"], p["tiles"]))),
            self._depth(step),
        )
        row, depth = k.unpack(["line", "position"], origin)
        return Region(self._layouts["WEIGHTS"], (row, depth), self._design.run)

    def _row(self, tile: Value) -> Value:
        return tile // 4 * (4 * ROWS) + tile % 4 * 8 + self._lane // 4

    def _depth(self, step: Value) -> Value:
        design = self._design
        return (step * design.schedule.warps + self._warp) * design.warp_depth + self._lane % 4 * design.run
