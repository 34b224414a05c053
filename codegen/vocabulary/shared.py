"""Tiles in shared memory: swizzled store buffers, asynchronous copies by threads, and sums passed between blocks."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from llvmlite import ir

from fuser.codegen.formats import I32, Format
from fuser.codegen.vocabulary.convert import convert
from fuser.codegen.vocabulary.functions import add, maximum, minimum, where
from fuser.codegen.vocabulary.layout import Layout
from fuser.codegen.vocabulary.memory import Matrix, Pair, accesses, load, tile_of, words_of
from fuser.codegen.vocabulary.staging import primitive
from fuser.codegen.vocabulary.threads import lane_index, thread_index
from fuser.codegen.vocabulary.tile import WORD, Tile, element_type, ptx
from fuser.schedulers.matmul.footprint import Part
from fuser.schedulers.matmul.hopper import store_swizzle


def swizzled(offset: Any, span: int) -> Any:
    """Each 128 bytes has its 16-byte chunks permuted by its own index, so that a column spreads over the banks."""
    return offset ^ (offset >> 3 & span - 16)


def _in_box(buffer: Tile, line: int, own: Tile, shared: int) -> Tile:
    """An address in a store buffer, from a lane's own offset and one that all lanes share."""
    # The swizzle is linear over XOR and the two offsets have no bit in common, so each is swizzled by itself.
    span = store_swizzle(line)
    return buffer + (swizzled(own, span) ^ swizzled(shared, span) if span else own + shared)


@primitive
def stage_tile(buffer: Tile, layout: Layout, tile: Tile) -> None:
    """Write a warp's 16 rows of an accumulator fragment to shared memory, as one swizzled TMA box."""
    size, groups = tile.format.bytes, len(layout.columns or ()) // 2
    line, lane, words = 8 * groups * size, lane_index(), words_of(tile, layout)
    if size == 2:
        own = lane % 16 * line + lane // 16 * 16
        _store_matrices(words, "", lambda group: _in_box(buffer, line, own, 16 * group))
    else:
        own = lane // 4 * line + lane % 4 * 8
        for i, (row, column) in list(enumerate(layout.positions))[::2]:
            address = _in_box(buffer, line, own, row * line + column * size)
            ptx("st.shared.v2.b32 [{0}], {{{1}}};", address, words[i : i + 2])


@primitive
def stage_transposed(buffer: Tile, layout: Layout, tile: Tile) -> None:
    """As `stage_tile`, for a 16-bit box with one line of 32 bytes for each of the fragment's columns."""
    lane = lane_index()
    own = (lane // 16 * 8 + lane % 8) * 32 + lane // 8 % 2 * 16
    _store_matrices(words_of(tile, layout), ".trans", lambda group: buffer + swizzled(own, 32) + 8 * 32 * group)


def _store_matrices(words: Sequence[ir.Value], modifier: str, address: Callable[[int], Tile]) -> None:
    """Store both halves of two groups of 8 columns at a time. Each 8 lanes give the addresses of one matrix."""
    groups = len(words) // 2
    for first in range(0, groups, 2):
        matrices = [words[half * groups + g] for g in range(first, min(first + 2, groups)) for half in (0, 1)]
        text = f"stmatrix.sync.aligned.m8n8.x{len(matrices)}{modifier}.shared.b16"
        ptx(text + " [{0}], {{{1}}};", address(first), matrices)


@primitive
def unstage_rows(buffer: Tile, format: Format, layout: Layout, width: int) -> Tile:
    """Read a staged box back with one column to a lane. Lanes past `width` repeat its last column."""
    line, words = width * format.bytes, []
    for row, column in layout.positions:
        own = minimum(lane_index() + column, width - 1) * format.bytes
        words += ptx(
            f"ld.shared.u{format.bits} {{out}}, [{{0}}];", _in_box(buffer, line, own, row * line), returns=[WORD]
        )
    return tile_of(format, layout, words, format.bits)


@primitive
def copy_part(
    slot: Tile, part: Part, format: Format, vector: int, source: Matrix, at: Pair, extents: Pair, threads: int
) -> None:
    """Copy a part of a stage through registers. `at` and `extents` count lines, then positions along them."""
    layout, origin, addresses = _chunks(slot, part, at, threads)
    words = words_of(load(format, vector, source, layout, origin, extents), layout)
    for i, address in enumerate(addresses):
        ptx("st.shared.v4.b32 [{0}], {{{1}}};", address, words[4 * i : 4 * i + 4])


@primitive
def copy_part_async(
    slot: Tile, part: Part, format: Format, vector: int, source: Matrix, at: Pair, extents: Pair, threads: int
) -> None:
    """As `copy_part`, but straight to shared memory. What lies out of bounds is filled with zeros, and not read."""
    layout, origin, addresses = _chunks(slot, part, at, threads)
    run, copy = 16 // format.bytes, "cp.async.cg.shared.global.L2::128B [{0}], [{1}+{2}], 16, "
    chunks = zip(
        addresses, accesses(format, run, source, layout, origin, extents), layout.positions[::run], strict=True
    )
    for to, (inside, address, offset), (_, position) in chunks:
        if vector == run:
            ptx("{{ .reg .pred p; setp.eq.u32 p, {3}, 0; " + copy + "p; }}", to, address, offset, inside)
        else:
            left = minimum(maximum(convert(I32, extents[1] - origin[1]) - position, 0), run)
            ptx(copy + "{3};", to, address, offset, where(inside != 0, left * format.bytes, 0))


def _chunks(slot: Tile, part: Part, at: Pair, threads: int) -> tuple[Layout, Pair, list[Tile]]:
    """A thread's 16-byte chunks of a part: their layout and origin in the tensor, and their places in the stage."""
    tile, per_line = part.tile, part.tile.swizzle // 16
    run, line, chunk = 16 // tile.element_bytes, thread_index() // per_line, thread_index() % per_line
    lines = range(0, part.lines, threads // per_line)
    layout = Layout(
        tuple(lines), tuple(panel * tile.panel_width + i for panel in range(part.panels) for i in range(run))
    )
    own = slot + swizzled(thread_index() * 16, tile.swizzle)
    addresses = [
        own + (part.offset + i * tile.swizzle + panel * tile.panel_bytes) for i in lines for panel in range(part.panels)
    ]
    return layout, (at[0] + line, at[1] + chunk * run), addresses


@primitive
def commit_copies() -> None:
    ptx("cp.async.commit_group;")


@primitive
def await_copies(pending: int) -> None:
    """Wait until all but this thread's last `pending` groups of copies have landed."""
    ptx("cp.async.wait_group {0};", pending)


@primitive
def post_sums(address: Tile, sums: Tile) -> None:
    """Leave a warp's sums in shared memory, four to a lane in every 512 bytes, for `gather_sums`."""
    for i in range(0, len(sums.registers), 4):
        ptx("st.shared.v4.b32 [{0}+{1}], {{{2}}};", address + lane_index() * 16, 128 * i, sums.registers[i : i + 4])


@primitive
def gather_sums(address: Tile, format: Format, layout: Layout, blocks: int, warps: int, apart: int) -> Tile:
    """Add up what the same lane has posted in `warps` places `apart`, in each block of a cluster, in a fixed order."""
    own = address + lane_index() * 16
    remote = "mapa.shared::cluster.u32 {out}, {0}, {1};"
    starts = [Tile.from_ptx(remote, own, rank) for rank in range(blocks)] if blocks > 1 else [own]
    text, totals = f"ld.shared{'::cluster' * (blocks > 1)}.v4.b32 " + "{{{out}}}, [{0}+{1}];", []
    for i in range(0, len(layout.positions), 4):
        parts = [
            ptx(text, start, 128 * i + n * apart, returns=[element_type(format)] * 4)
            for start in starts
            for n in range(warps)
        ]
        totals += reduce(add, (Tile(format, Layout(None, (0, 1, 2, 3)), part) for part in parts)).registers
    return Tile(format, layout, totals)
