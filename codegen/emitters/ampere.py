"""The Ampere matmul kernel: one tile for each block, whose warps all feed the ring and multiply with `mma.sync`."""

from collections.abc import Callable, Sequence

from fuser.codegen import vocabulary as v
from fuser.codegen.builder import Builder, Value, call
from fuser.codegen.emitters.body import Body
from fuser.codegen.emitters.epilogue import Epilogue
from fuser.codegen.emitters.ring import CopyRing
from fuser.codegen.emitters.tensors import Parameters, clear_paddings, matrix_of
from fuser.codegen.emitters.tiles import consumer_corner, locate, operand_tiles
from fuser.codegen.formats import FORMATS
from fuser.schedulers.matmul.scheduler import MatmulDesign


def emit_ampere(k: Builder, p: Parameters, design: MatmulDesign) -> None:
    epilogue, acc = _multiply(k, p, design)
    epilogue.finish(acc)
    clear_paddings(k, p, design.program, range(design.footprint.threads))


def emit_ampere_pieces(k: Builder, p: Parameters, design: MatmulDesign, inputs: Sequence[str]) -> None:
    """The same parts as device functions. `finish` takes the epilogue's arithmetic, a function of `inputs`."""
    with k.piece("multiply"):
        epilogue, acc = _multiply(k, p, design)
        k.give(v.carry(k.variables))
    with k.piece("finish", "arithmetic") as (arithmetic,):
        epilogue.finish(acc, Body(k, arithmetic, inputs))


def _multiply(k: Builder, p: Parameters, design: MatmulDesign) -> tuple[Epilogue, Value]:
    footprint, schedule = design.footprint, design.footprint.schedule
    format, tiles = FORMATS[footprint.demands.dtype], operand_tiles(k, design)
    parts = [
        k.constant(name, call(k.imported("Part"), part.side, tiles[part.side], part.extent, part.offset))
        for name, part in zip(("A", "B", "B2"), footprint.parts, strict=False)
    ]
    mma = k.constant("MMA", call(k.imported("Mma"), format, *footprint.consumer_tile, parts))
    batch, *corner = locate(k, p, design, v.block_index())
    corner = k.unpack(["block_top", "block_left"], corner)
    sources = [matrix_of(k, p, access, batch) for access in design.operands]
    own = k.unpack(
        ["warp_top", "warp_left"],
        [x if isinstance(x, Value) else v.u32(x) for x in consumer_corner(design, v.thread_index() // 32)],
    )

    def copy_stage(slot: Value, k_tile: Value) -> None:
        copy = v.copy_part_async if schedule.async_loads else v.copy_part
        for part, name, access, source in zip(footprint.parts, parts, design.operands, sources, strict=True):
            order = 1 if part.tile.k_major else -1
            at = (corner[part.side], k_tile * schedule.cta_tile[2])[::order]
            extents = (p["columns" if part.side else "rows"], p["depth"])[::order]
            copy(slot, name, format, access.vector, source, at, extents, footprint.threads)

    if footprint.target.overlaps_launches:
        v.overlap_launches()
    ring = CopyRing(k, footprint, k.let("smem", v.shared_base()), copy_stage)
    epilogue = Epilogue(k, p, design, batch, k.let("top", corner[0] + own[0]), k.let("left", corner[1] + own[1]))
    acc = k.let(
        "acc", v.zeros(format.sums, k.constant("SUMS", call(k.imported("fragment"), *schedule.warp_tile[:2], 16)))
    )
    mainloop = _double_buffered_mainloop if schedule.double_buffer_reads else _mainloop
    mainloop(
        k,
        ring,
        p["k_tiles"],
        range(0, schedule.cta_tile[2], 32 // format.bytes),
        lambda depth: v.read_fragments(mma, ring.slot, own, depth),
        lambda fragments: k.assign(acc, v.mma_sync(mma, acc, fragments)),
    )
    v.await_copies(0)
    return epilogue, acc


Read = Callable[[int], Value]
Multiply = Callable[[Value], None]


def _mainloop(k: Builder, ring: CopyRing, k_tiles: Value, depths: range, read: Read, multiply: Multiply) -> None:
    with k.loop("k_tile", v.u32(0), k_tiles) as k_tile:
        ring.wait()
        ring.refill(k_tile)
        for depth in depths:
            multiply(read(depth))
        ring.advance()


def _double_buffered_mainloop(
    k: Builder, ring: CopyRing, k_tiles: Value, depths: range, read: Read, multiply: Multiply
) -> None:
    """Each product runs while the next one's fragments are read, so the ring moves on one product early."""
    ring.wait()
    fragments = k.let("fragments", read(0))
    with k.loop("k_tile", v.u32(0), k_tiles) as k_tile:
        # Shared memory is accessed in program order, so the first read goes ahead of the slower copies.
        upcoming = k.let("upcoming", read(depths[1]) if len(depths) > 1 else fragments)
        ring.refill(k_tile)
        for number, depth in enumerate((*depths[1:], 0)):
            if not depth:
                ring.advance()
                ring.wait()
            if number or not depth:
                k.assign(upcoming, read(depth))
            multiply(fragments)
            k.assign(fragments, upcoming)
