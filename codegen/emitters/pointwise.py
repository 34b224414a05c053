"""The pointwise kernel: each block loads one tile of every input, computes, and stores."""

from fuser.codegen import vocabulary as v
from fuser.codegen.builder import Builder, call
from fuser.codegen.emitters.tensors import Parameters, Region, Tensors, split_batch
from fuser.codegen.formats import U32, Format
from fuser.schedulers.pointwise import PointwiseDesign


def emit_pointwise(k: Builder, p: Parameters, design: PointwiseDesign, index: Format, overlap: bool) -> None:
    """`index` is the format of row and column numbers."""
    program, schedule = design.program, design.schedule
    batch, tile = split_batch(k, p, program.batch_rank, v.block_index())
    down, across = k.unpack(["down", "across"], v.divide(tile, p["tiles_across"]))
    i, j = k.unpack(["i", "j"], v.divide(v.thread_index(), schedule.threads[1]))
    if index != U32:
        down, across, i, j = map(v.CONVERSIONS[index], (down, across, i, j))
    row = k.let("row", down * schedule.tile[0] + i * schedule.repeats[0])
    column = k.let("column", across * schedule.tile[1] + j * schedule.run)
    layout = k.constant("TILE", call(k.imported("strips"), schedule.threads, schedule.run, schedule.repeats))
    region = Region(layout, (row, column), schedule.run, schedule.repeats[0])

    tensors = Tensors(k, p, program, batch, "compute")
    if overlap:
        v.overlap_launches()
    results = tensors.compute({access.name: tensors.load(access, region) for access in program.reads})
    for access, result in results.items():
        tensors.store(access, result, region)
