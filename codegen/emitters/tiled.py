"""The pointwise and reduction kernel: each block loads a tile of every input, computes, and stores."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from fuser.codegen import vocabulary as v
from fuser.codegen.builder import Builder, Value, call
from fuser.codegen.emitters.body import Body, combiner
from fuser.codegen.emitters.tensors import Parameters, Region, Tensors, clear_paddings, numbers_of, split_batch
from fuser.codegen.formats import FORMATS, U32, Format
from fuser.ir import Fusion, Node
from fuser.ir.dtypes import compute_dtype
from fuser.ir.node import Input
from fuser.schedulers.access import Access
from fuser.schedulers.folds import excerpt, fold_nodes, outputs_by_stage
from fuser.schedulers.segment import unique_name
from fuser.schedulers.tiles import TileDesign


def emit_tiled(k: Builder, p: Parameters, design: TileDesign, index: Format, overlap: bool) -> None:
    """`index` is the format of row and column numbers."""
    program, schedule = design.program, design.schedule
    own = k.unpack(["i", "j"], v.divide(v.thread_index(), schedule.threads[1]))
    kernel = _Kernel(k, p, design, index, own, v.block_index())
    prefetches = any(x.is_streamed for x in program.reads)
    if overlap and prefetches:
        k.comment("The first blocks may start under the previous kernel. Until that ends, they can only warm L2.")
        with k.when(v.block_index() < p["wave"]):
            kernel.prefetch(kernel.moved(design.axis, p["last_step"]) if design.streams else kernel.region)
    if overlap:
        v.overlap_launches()

    def look_ahead() -> None:
        if schedule.look_ahead and prefetches:
            with k.when((successor := k.let("successor", v.block_index() + p["wave"])) < v.block_count()):
                theirs = _Kernel(k, p, design, index, own, successor)
                theirs.prefetch(theirs.region)

    if design.axis is not None and design.streams:
        kernel.stream(design.axis, p["last_step"], p["step"])
    else:
        kernel.run("compute", program.body, program.writes, kernel.region, kernel.teams, after_loads=look_ahead)
    clear_paddings(k, p, program, range(math.prod(schedule.threads)))
    if design.cluster > 1:
        k.comment("Other blocks may still be reading this one's shared memory.")
        v.cluster_rendezvous()


class _Kernel:
    """One block's tile, as the thread at `own` sees it."""

    def __init__(
        self, k: Builder, p: Parameters, design: TileDesign, index: Format, own: Sequence[Value], block: Value
    ) -> None:
        program, schedule = design.program, design.schedule
        batch, tile = split_batch(k, p, program.batch_rank, block // design.cluster)
        corner = k.unpack(["down", "across"], v.divide_by_inverse(tile, p["tiles_across"], p["inverse"]))
        if design.axis is not None and design.cluster > 1:
            corner[design.axis] = corner[design.axis] * design.cluster + block % design.cluster
        if index != U32:
            corner, own = ([v.CONVERSIONS[index](x) for x in pair] for pair in (corner, own))
        row, column = (
            k.let(name, corner[axis] * schedule.tile[axis] + own[axis] * schedule.steps[axis])
            for axis, name in enumerate(("row", "column"))
        )
        layout = k.constant("TILE", call(k.imported("strips"), schedule.threads, schedule.run, schedule.repeats))
        self._k, self._program, self._tensors = k, program, Tensors(k, p, program.accesses, batch)
        self._numbers = numbers_of(p, program)
        self.region = Region(layout, (row, column), schedule.run, schedule.repeats[0])
        self.teams = [k.constant("TEAM", team) for team in design.teams]

    def moved(self, axis: int | None, distance: Value) -> Region:
        row, column = self.region.origin
        return replace(self.region, origin=(row, column + distance) if axis else (row + distance, column))

    def prefetch(self, region: Region) -> None:
        for access in (x for x in self._program.reads if x.is_streamed):
            self._tensors.prefetch(access, region)

    def run(
        self,
        name: str,
        body: Fusion,
        writes: Sequence[Access],
        region: Region,
        teams: Sequence[Value] = (),
        known: Mapping[str, Value] | None = None,
        after_loads: Callable[[], None] = lambda: None,
    ) -> list[Value]:
        """Load what a body reads, evaluate it, and store its first results. Returns the others."""
        tensors, names, kept = self._tensors, {x.op.label for x in body.inputs}, body.outputs[len(writes) :]
        tiles = {x.name: tensors.load(x, region) for x in self._program.reads if x.name in names}
        after_loads()
        function = Body.of(
            self._k, name, body, [*(x.dtype for x in writes), *(compute_dtype(x.dtype) for x in kept)], teams
        )
        labels = [*(f"{access.name}_tile" for access in writes), *["terms"] * len(kept)]
        results = function(self._numbers | tiles | dict(known or {}), labels, self._place(region))
        for access, result in zip(writes, results, strict=False):
            tensors.store(access, result, region)
        return results[len(writes) :]

    def stream(self, axis: int, last: Value, step: Value) -> None:
        """Each thread combines its own elements of tiles `step` apart, and the team only meets at the end.

        It goes backwards, from where the previous kernel ended to where the next will start, since L2 holds those ends.
        """
        k, body = self._k, self._program.body
        folds, writes = fold_nodes(body), self._program.writes
        early, late = ({writes[i]: body.outputs[i] for i in part} for part in outputs_by_stage(body))
        functions = [combiner(k, node) for node in folds]
        totals = [
            k.let(node.op.label, v.neutral(function, FORMATS[node.dtype], team, self.region.layout))
            for node, function, team in zip(folds, functions, self.teams, strict=True)
        ]
        with k.loop("done", last * 0, last + 1, step) as done:
            region = self.moved(axis, k.let("distance", last - done))
            terms = self.run(
                "terms_of", excerpt(body, [*early.values(), *(x.inputs[0] for x in folds)]), list(early), region
            )
            for total, function, tile, team in zip(totals, functions, terms, self.teams, strict=True):
                k.assign(total, call(function, total, v.fold_own(function, tile, team, self._place(region))))

        known: dict[str, Value] = {}
        taken, substitutes = {x.op.label for x in body.inputs}, {}
        for node, total, function, team in zip(folds, totals, functions, self.teams, strict=True):
            k.assign(total, v.fold_team(function, total, team))
            name = unique_name(f"total_{node.op.label}", {*taken, *known})
            known[name], substitutes[node] = total, Node(Input(name, (), node.dtype))
        self.run("finish", excerpt(body, list(late.values()), substitutes), list(late), self.region, known=known)

    def _place(self, region: Region) -> tuple[Value, tuple[Value, Value], tuple[Value, Value]]:
        return region.layout, region.origin, self._tensors.extents
