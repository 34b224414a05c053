"""Asynchronous copies by the tensor memory accelerator, and the mbarriers that they report to."""

from collections.abc import Sequence

from fuser.codegen.formats import I16
from fuser.codegen.vocabulary.convert import convert
from fuser.codegen.vocabulary.layout import Layout
from fuser.codegen.vocabulary.memory import words_of
from fuser.codegen.vocabulary.staging import primitive
from fuser.codegen.vocabulary.threads import lane_index, warp_sync
from fuser.codegen.vocabulary.tile import Operand, Tile, ptx
from fuser.schedulers.matmul.resources import BARRIER_BYTES, store_swizzle


@primitive
def barriers_init(first: Tile, count: int, arrivals: int) -> None:
    for index in range(count):
        ptx("mbarrier.init.shared::cta.b64 [{0}+{1}], {2};", first, BARRIER_BYTES * index, arrivals)


@primitive
def fence_barrier_init() -> None:
    ptx("fence.mbarrier_init.release.cluster;")


@primitive
def barrier_wait(barrier: Tile, phase: Tile) -> None:
    """Wait until the phase of this parity has completed."""
    text = "{{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [{0}], {1}; @!p bra AGAIN; }}"
    ptx(text, barrier, phase)


@primitive
def barrier_expect(barrier: Tile, count: int) -> None:
    """Arrive, and hold the phase open until copies have delivered `count` bytes."""
    ptx("mbarrier.arrive.expect_tx.shared::cta.b64 _, [{0}], {1};", barrier, count)


@primitive
def barrier_arrive(barrier: Tile, blocks: int) -> None:
    """Arrive once for this warp, at the barrier's copy in each of the cluster's `blocks` blocks."""
    if blocks == 1:
        arrive = "@p mbarrier.arrive.shared::cta.b64 _, [{0}];"
    else:
        arrive = ".reg .b32 a; @p mapa.shared::cluster.u32 a, {0}, {1}; @p mbarrier.arrive.shared::cluster.b64 _, [a];"
    ptx("{{ .reg .pred p; setp.lt.u32 p, {1}, {2}; " + arrive + " }}", barrier, lane_index(), blocks)


@primitive
def prefetch_map(tensor_map: Tile) -> None:
    ptx("prefetch.tensormap [{0}];", tensor_map)


@primitive
def tma_load(to: Tile, tensor_map: Tile, at: Sequence[Tile], barrier: Tile, blocks: Tile | None = None) -> None:
    """Copy the box whose corner is `at` into shared memory: this block's, or that of each block in a bit mask."""
    name = f"cp.async.bulk.tensor.{len(at)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = " [{0}], [{1}, {{{2}}}], [{3}]"
    if blocks is None:
        ptx(f"{name}{operands};", to, tensor_map, at, barrier)
    else:
        ptx(f"{name}.multicast::cluster{operands}, {{4}};", to, tensor_map, at, barrier, convert(I16, blocks))


@primitive
def tma_store(tensor_map: Tile, at: Sequence[Tile], source: Tile) -> None:
    name = f"cp.async.bulk.tensor.{len(at)}d.global.shared::cta.bulk_group"
    ptx(name + " [{0}, {{{1}}}], [{2}];", tensor_map, at, source)


@primitive
def commit_stores() -> None:
    ptx("cp.async.bulk.commit_group;")


@primitive
def await_stores(pending: int) -> None:
    """Wait until all but the warp's last `pending` groups of stores have finished reading shared memory."""
    ptx("cp.async.bulk.wait_group.read {0};", pending)
    warp_sync()


@primitive
def publish_to_tma() -> None:
    """Make this warp's writes to shared memory visible to a TMA store that one of its lanes issues next."""
    ptx("fence.proxy.async.shared::cta;")
    warp_sync()


@primitive
def stage_tile(buffer: Tile, layout: Layout, tile: Tile) -> None:
    """Write a warp's 16 rows of an accumulator fragment to shared memory, as one swizzled TMA box."""
    size, groups = tile.format.bytes, len(layout.columns or ()) // 2
    line, lane = 8 * groups * size, lane_index()
    swizzle = store_swizzle(line)

    def place(own: Tile, shared: int) -> Tile:
        # The swizzle is linear over XOR and the two offsets have no bit in common, so each is swizzled by itself.
        return buffer + (_swizzled(own, swizzle) ^ _swizzled(shared, swizzle) if swizzle else own + shared)

    words = words_of(tile, layout)
    if size == 2:
        own = lane % 16 * line + lane // 16 * 16
        for first in range(0, groups, 2):
            matrices = [words[half * groups + g] for g in range(first, min(first + 2, groups)) for half in (0, 1)]
            text = f"stmatrix.sync.aligned.m8n8.x{len(matrices)}.shared.b16"
            ptx(text + " [{0}], {{{1}}};", place(own, 16 * first), matrices)
    else:
        own = lane // 4 * line + lane % 4 * 8
        for i, (row, column) in list(enumerate(layout.positions))[::2]:
            ptx("st.shared.v2.b32 [{0}], {{{1}}};", place(own, row * line + column * size), words[i : i + 2])


def _swizzled(offset: Operand, span: int) -> Operand:
    """Each 128 bytes has its 16-byte chunks permuted by its own index, so that a column spreads over the banks."""
    assert not isinstance(offset, float)
    return offset ^ (offset >> 3 & span - 16)
