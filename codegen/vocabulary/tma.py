"""Asynchronous copies by the tensor memory accelerator, and the mbarriers that they report to."""

from collections.abc import Sequence

from fuser.codegen.formats import I16, U64
from fuser.codegen.vocabulary.convert import convert
from fuser.codegen.vocabulary.functions import where
from fuser.codegen.vocabulary.staging import primitive
from fuser.codegen.vocabulary.threads import lane_index, warp_sync
from fuser.codegen.vocabulary.tile import Tile, ptx
from fuser.schedulers.matmul.hopper import BARRIER_BYTES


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
def barrier_expect(barrier: Tile, count: Tile) -> None:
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
def l2_policy(read_once: Tile) -> Tile:
    """Lines that will not be read again should make way for each other, and not push out what L2 already holds."""
    # The other policy must be evict_unchanged. With evict_normal, reused operands were up to a fifth slower.
    first, unchanged = (
        Tile.from_ptx(f"createpolicy.fractional.L2::{priority}.b64 {{out}}, 1.0;", format=U64)
        for priority in ("evict_first", "evict_unchanged")
    )
    return where(read_once, first, unchanged)


@primitive
def tma_load(
    to: Tile, tensor_map: Tile, at: Sequence[Tile], barrier: Tile, policy: Tile, blocks: Tile | None = None
) -> None:
    """Copy the box whose corner is `at` into shared memory: this block's, or that of each block in a bit mask."""
    name = f"cp.async.bulk.tensor.{len(at)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    name, last = (name, [policy]) if blocks is None else (f"{name}.multicast::cluster", [convert(I16, blocks), policy])
    ptx(name + ".L2::cache_hint [{0}], [{1}, {{{2}}}], [{3}], {4};", to, tensor_map, at, barrier, last)


@primitive
def tma_prefetch(tensor_map: Tile, at: Sequence[Tile]) -> None:
    ptx(f"cp.async.bulk.prefetch.tensor.{len(at)}d.L2.global" + " [{0}, {{{1}}}];", tensor_map, at)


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
