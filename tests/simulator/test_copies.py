"""Asynchronous copies: TMA, plain bulk copies and cp.async."""

import pytest
import torch
import torch.nn.functional as F

from tests.simulator.harness import TMA_LOAD, TMA_STORE, Map, copy_shared, initialize, store_row, swizzled, wait

BARRIER = "base+8192"
SHARED = 8200


def numbered(*shape, dtype=torch.int16):
    return (torch.arange(torch.Size(shape).numel()) + 1).to(dtype).view(shape)


def coordinates(corner):
    return "{" + ", ".join(map(str, corner[::-1])) + "}"


def box_of(tensor, corner, box):
    """Negative padding crops, so one pad both cuts the box out and fills it with zeros."""
    ends = [(-start, start + size - limit) for start, size, limit in zip(corner, box, tensor.shape, strict=True)]
    return F.pad(tensor, [amount for pair in reversed(ends) for amount in pair])


def load_box(launch, source, corner, span=None, offset=0):
    """The bytes of shared memory after one TMA load."""
    size = torch.Size(source.box).numel() * source.tensor.element_size()
    out = torch.zeros(span or size, dtype=torch.uint8)
    body = f"""
        {initialize((BARRIER, 1))}
        @%p0 prefetch.tensormap [x];
        @%p0 mbarrier.arrive.expect_tx.shared::cta.b64 _, [{BARRIER}], {size};
        @%p0 {TMA_LOAD.format(len(corner))} [base+{offset}], [x, {coordinates(corner)}], [{BARRIER}];
        {wait(BARRIER, 0)}
        {copy_shared("out", len(out), 32, to_shared=False)}
    """
    launch(body, shared=SHARED, x=source, out=out)
    return out


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
@pytest.mark.parametrize("corner", [(3, 8), (30, 56), (-5, -8), (40, 0)], ids=["inside", "edge", "before", "outside"])
def test_tma_load_swizzles_and_fills_with_zeros(launch, swizzle, corner):
    x, box = numbered(40, 80)[:, :67], (16, swizzle // 2 or 24)
    assert torch.equal(load_box(launch, Map(x, box, swizzle), corner), swizzled(box_of(x, corner, box), swizzle))


def test_tma_swizzle_follows_the_address_not_the_box(launch):
    x = numbered(8, 64)
    image = load_box(launch, Map(x, (8, 64), 128), (0, 0), span=1280, offset=256)
    assert torch.equal(image[256:], swizzled(F.pad(x, (0, 0, 2, 0)), 128)[256:])


def test_tma_gives_a_short_row_a_whole_swizzle_span(launch):
    x = numbered(8, 32)
    image, expected = load_box(launch, Map(x, (8, 32), 128), (0, 0), span=1024), swizzled(F.pad(x, (0, 32)), 128)
    written = expected.view(torch.int16) != 0
    assert torch.equal(image.view(torch.int16)[written], expected.view(torch.int16)[written])


@pytest.mark.parametrize(
    ("x", "box", "corner"),
    [
        (numbered(3, 5, 16).transpose(0, 1), (4, 2, 16), (2, 1, 8)),
        (numbered(64).as_strided((2, 2, 2, 24), (8, 16, 8, 1)), (2, 2, 2, 8), (0, 1, 0, 16)),
        (numbered(2, 3, 2, 3, 8, dtype=torch.int32), (2, 2, 1, 4, 4), (1, -1, 1, 0, 4)),
        (numbered(3, 3, 64, dtype=torch.int64), (2, 2, 64), (1, 2, 0)),
    ],
    ids=["3d permuted", "4d overlapping", "5d", "3d of 8-byte elements"],
)
def test_tma_load_of_any_rank_and_strides(launch, x, box, corner):
    assert torch.equal(load_box(launch, Map(x, box), corner), swizzled(box_of(x, corner, box), 0))


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_tma_store_is_clipped_to_the_tensor(launch, swizzle):
    tile, out = numbered(16, swizzle // 2 or 32), torch.zeros(30, 32, dtype=torch.int16)
    body = f"""
        {copy_shared("image", tile.nbytes, 32, to_shared=True)}
        fence.proxy.async.shared::cta; bar.sync 0;
        elect.sync _|%p1, -1;
        @%p1 {TMA_STORE.format(2)} [out, {{16, 10}}], [base];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;
    """
    launch(body, shared=SHARED, image=swizzled(tile, swizzle), out=Map(out[:20, :24], tuple(tile.shape), swizzle))
    assert torch.equal(out, F.pad(tile[:10, :8], (16, 8, 10, 10)))


def test_multicast_reaches_the_blocks_in_its_mask(launch):
    body = f"""
        {initialize((BARRIER, 1))}
        @%p0 mbarrier.arrive.expect_tx.shared::cta.b64 _, [{BARRIER}], 128;
        setp.lt.and.u32 %p1, rank, 2, %p0; mov.b16 %h0, 5; shl.b16 %h0, %h0, rank;
        mov.u32 %r1, %ctaid.x; mov.b64 %rd1, 0x1000000000000000;
        @%p1 {TMA_LOAD.format(2)}.multicast::cluster.L2::cache_hint [base], [x, {{0, %r1}}], [{BARRIER}], %h0, %rd1;
        {wait(BARRIER, 0)}
        mad.lo.u32 %r1, tid, 4, base; ld.shared.b32 %r2, [%r1];
        barrier.cluster.arrive.relaxed; barrier.cluster.wait;
    """
    x, out = numbered(8, 32, dtype=torch.int32), torch.zeros(256, dtype=torch.int32)
    launch(body + store_row("out", 2, 1), blocks=8, cluster=4, shared=SHARED, x=Map(x, (1, 32)), out=out)
    assert torch.equal(out.view(8, 32), x[[0, 1, 0, 1, 4, 5, 4, 5]])


def test_bulk_copy_there_and_back_polled_with_test_wait(launch):
    body = f"""
        {initialize((BARRIER, 1))}
        @!%p0 ret;
        mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [{BARRIER}], 208;
        cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [base+16], [x+32], 208, [{BARRIER}];
        mbarrier.arrive.shared::cta.b64 %rd1, [{BARRIER}];
        POLL: mbarrier.test_wait.shared::cta.b64 %p1, [{BARRIER}], %rd1; @!%p1 bra POLL;
        cp.async.bulk.global.shared::cta.bulk_group [out+16], [base+32], 192;
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;
    """
    x, out = numbered(128), torch.zeros(128, dtype=torch.int16)
    launch(body, shared=SHARED, x=x, out=out)
    assert torch.equal(out, F.pad(x[24:120], (8, 24)))


@pytest.mark.parametrize(("cache", "size"), [("ca", 4), ("ca", 8), ("cg", 16)])
def test_cp_async_fills_past_the_source_size_with_zeros(launch, cache, size):
    body = f"""
        mad.lo.u32 %r1, tid, {size}, base; rem.u32 %r2, tid, {size + 1};
        cp.async.{cache}.shared.global [%r1], [x_row], {size}, %r2;
        cp.async.wait_all; bar.sync 0;
        {copy_shared("out", 32 * size, 32, to_shared=False)}
    """
    x, out = torch.randint(1, 256, (32, size), dtype=torch.uint8), torch.zeros(32, size, dtype=torch.uint8)
    launch(body, shared=SHARED, x=x, out=out)
    assert torch.equal(out, x * (torch.arange(size) < torch.arange(32)[:, None] % (size + 1)))


@pytest.mark.parametrize(
    "arrive",
    [
        f"cp.async.mbarrier.arrive.noinc.shared::cta.b64 [{BARRIER}];",
        f"cp.async.mbarrier.arrive.shared::cta.b64 [{BARRIER}]; mbarrier.arrive.shared::cta.b64 _, [{BARRIER}];",
    ],
    ids=["noinc", "inc"],
)
def test_cp_async_reports_to_an_mbarrier(launch, arrive):
    body = f"""
        {initialize((BARRIER, 32))}
        mad.lo.u32 %r1, lane, 4, base; setp.eq.u32 %p1, warp, 1; @%p1 bra CONSUME;
        setp.eq.u32 %p2, lane, 5; cp.async.ca.shared.global [%r1], [x_row], 4, %p2; {arrive}
        {wait(BARRIER, 0)} ret;
        CONSUME: {wait(BARRIER, 0)} ld.shared.b32 %r2, [%r1];
    """
    x, out = numbered(64, dtype=torch.int32), torch.zeros(64, dtype=torch.int32)
    launch(body + store_row("out", 2, 1), threads=64, shared=SHARED, x=x, out=out)
    assert torch.equal(out[32:], x[:32] * (torch.arange(32) != 5))
