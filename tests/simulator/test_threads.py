"""Control flow, warp instructions, barriers and ordinary memory."""

import pytest
import torch

from tests.simulator.harness import store_row

LANES = torch.arange(64) % 32


def words(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def test_each_thread_loops_its_own_number_of_times(launch):
    def collatz_steps(n):
        return 0 if n == 1 else 1 + collatz_steps(3 * n + 1 if n % 2 else n // 2)

    body = """
        add.u32 %r1, gid, 1; mov.u32 %r2, 0;
        LOOP: setp.eq.u32 %p1, %r1, 1; @%p1 bra DONE;
        and.b32 %r3, %r1, 1; setp.eq.u32 %p2, %r3, 1; @%p2 bra ODD;
        shr.u32 %r1, %r1, 1;
        JOIN: add.u32 %r2, %r2, 1; bra LOOP;
        DONE: st.global.b32 [out_row], %r2; ret;
        ODD: mad.lo.u32 %r1, %r1, 3, 1; bra JOIN;
    """
    out = words(3 * 200)
    launch(body, threads=200, blocks=3, out=out)
    assert out.tolist() == [collatz_steps(n + 1) for n in range(600)]


def test_braces_scope_registers_and_labels(launch):
    count = """{{ .reg .b32 n; .reg .pred p; mov.b32 n, {};
        L: add.u32 %r1, %r1, n; sub.u32 n, n, 1; setp.gt.s32 p, n, 0; @p bra L; }}"""
    out = words(32)
    body = f".reg .b32 n; mov.b32 n, 100; mov.b32 %r1, 0; {count.format(3)} {count.format(4)} add.u32 %r1, %r1, n;"
    launch(body + store_row("out", 1, 1), out=out)
    assert out.tolist() == [116] * 32


def test_block_coordinates_over_a_large_grid_of_clusters(launch):
    body = """
        mov.u32 %r1, %ctaid.x; mov.u32 %r2, %ctaid.y; mov.u32 %r3, %ctaid.z; mov.u32 %r4, %clusterid.x;
        mov.u32 %r5, %nctaid.x; mov.u32 %r6, %nctaid.y;
        mad.lo.u32 %r7, %r3, %r6, %r2; mad.lo.u32 %r7, %r7, %r5, %r1; mad.wide.u32 %rd1, %r7, 16, out;
        setp.eq.u32 %p1, tid, 255; @%p1 st.global.v4.b32 [%rd1], {%r2, %r3, %r4, rank};
    """
    out = words(5, 7, 6, 4)
    launch(body, threads=256, blocks=(6, 7, 5), cluster=2, out=out)
    z, y, x = torch.meshgrid(torch.arange(5), torch.arange(7), torch.arange(6), indexing="ij")
    assert torch.equal(out, torch.stack([y, z, x // 2, x % 2], -1).int())


@pytest.mark.parametrize(
    ("mode", "operand", "control", "source"),
    [
        ("bfly", 5, 31, LANES ^ 5),
        ("idx", 3, 31, torch.full((64,), 3)),
        ("idx", 3, 0x181F, LANES // 8 * 8 + 3),
        ("down", 3, 0x101F, torch.where(LANES % 16 < 13, LANES + 3, -1)),
        ("up", 3, 0x1000, torch.where(LANES % 16 >= 3, LANES - 3, -1)),
    ],
)
def test_shuffles(launch, mode, operand, control, source):
    out = words(64, 2)
    body = f"shfl.sync.{mode}.b32 %r1|%p1, tid, {operand}, {control}, -1; selp.b32 %r2, 1, 0, %p1;"
    launch(body + store_row("out", 1, 2), threads=64, out=out)
    assert out[:, 0].tolist() == (torch.arange(64) - LANES + torch.where(source < 0, LANES, source)).tolist()
    assert out[:, 1].tolist() == (source >= 0).tolist()


def test_votes_and_reductions_among_half_a_warp(launch):
    body = """
        setp.lt.u32 %p1, lane, 16; @%p1 ret;
        ld.global.b32 %r9, [x_row]; setp.lt.s32 %p2, %r9, 0;
        vote.sync.ballot.b32 %r1, %p2, 0xffff0000;
        vote.sync.any.pred %p3, %p2, 0xffff0000; selp.b32 %r2, 1, 0, %p3;
        vote.sync.all.pred %p3, !%p2, 0xffff0000; selp.b32 %r3, 1, 0, %p3;
        redux.sync.add.s32 %r4, %r9, 0xffff0000;
        redux.sync.min.s32 %r5, %r9, 0xffff0000;
    """
    x, out = torch.randint(-50, 50, (64,), dtype=torch.int32), words(64, 5)
    x[32:] = x[32:].abs()
    launch(body + store_row("out", 1, 5), threads=64, x=x, out=out)
    for first in (16, 48):
        team = x[first : first + 16].tolist()
        ballot = sum(1 << 16 + i for i, each in enumerate(team) if each < 0)
        expected = torch.tensor([ballot, min(team) < 0, min(team) >= 0, sum(team), min(team)]).int()
        assert (out[first : first + 16] == expected).all()
        assert not out[first - 16 : first].any()


def test_one_lane_of_each_warp_is_elected(launch):
    out = words(96, 2)
    launch("elect.sync %r1|%p1, -1; selp.b32 %r2, 1, 0, %p1;" + store_row("out", 1, 2), threads=96, out=out)
    assert out[:, 1].tolist() == (out[:, 0] == torch.arange(96) % 32).tolist()
    assert out[:, 1].sum() == 3


def test_barrier_waits_for_slow_warps_but_not_for_exited_ones(launch):
    body = """
        setp.eq.u32 %p1, warp, 3; @%p1 ret;
        shl.b32 %r1, warp, 3;
        DAWDLE: sub.s32 %r1, %r1, 1; setp.gt.s32 %p1, %r1, 0; @%p1 bra DAWDLE;
        mad.lo.u32 %r2, tid, 4, base; st.shared.b32 [%r2], gid;
        bar.sync 0;
        mad.lo.s32 %r2, tid, -4, base; ld.shared.b32 %r3, [%r2+380];
    """
    out = words(5 * 128)
    launch(body + store_row("out", 3, 1), threads=128, blocks=5, shared=384, out=out)
    assert torch.equal(out.view(5, 128)[:, :96], torch.arange(640).view(5, 128)[:, :96].flip(1).int())


def test_warpgroups_take_turns_through_named_barriers(launch):
    body = """
        shr.u32 %r1, tid, 7; add.u32 %r2, %r1, 1; sub.u32 %r3, 2, %r1; mov.u32 %r4, 256;
        and.b32 %r5, tid, 127; mad.lo.u32 %r5, %r5, 4, base; mov.u32 %r6, 0;
        setp.eq.u32 %p1, %r1, 0; @%p1 bra TURN;
        st.shared.b32 [%r5], 0; bar.arrive 1, 256;
        TURN: bar.sync %r2, %r4;
        ld.shared.b32 %r7, [%r5]; mad.lo.u32 %r7, %r7, 10, %r2; st.shared.b32 [%r5], %r7;
        add.u32 %r6, %r6, 1; setp.lt.u32 %p2, %r6, 3; or.pred %p3, %p1, %p2;
        @%p3 bar.arrive %r3, %r4;
        @%p2 bra TURN;
    """
    out = words(256)
    launch(body + store_row("out", 7, 1), threads=256, shared=512, out=out)
    assert out.tolist() == [12121] * 128 + [121212] * 128


def test_blocks_of_a_cluster_read_each_others_shared_memory(launch):
    body = """
        mad.lo.u32 %r1, tid, 4, base; st.shared.b32 [%r1], gid;
        barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;
        xor.b32 %r2, rank, 3; mapa.shared::cluster.u32 %r1, %r1, %r2; ld.shared::cluster.b32 %r3, [%r1];
        barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;
    """
    out = words(8 * 32)
    launch(body + store_row("out", 3, 1), blocks=8, cluster=4, shared=128, out=out)
    assert out.tolist() == [gid ^ 96 for gid in range(256)]


def test_narrow_and_vector_accesses(launch):
    body = """
        ld.global.nc.L1::no_allocate.v2.b64 {%rd1, %rd2}, [x_row]; st.global.cs.v2.b64 [out_row], {%rd2, %rd1};
        ld.global.s8 %r1, [x_row+3]; ld.global.u8 %r2, [x_row+3]; ld.global.v2.s16 {%r3, %r4}, [x_row+4];
        st.global.v4.b32 [out_row+16], {%r1, %r2, %r3, %r4};
        prefetch.global.L2 [x_row]; griddepcontrol.launch_dependents; griddepcontrol.wait;
        st.global.u8 [out_row+33], %r3;
    """
    x, out = torch.randint(-(2**31), 2**31, (32, 4), dtype=torch.int32), words(32, 12)
    launch(body, x=x, out=out)
    narrow = [x.view(torch.int8)[:, 3], x.view(torch.uint8)[:, 3], *x.view(torch.int16)[:, 2:4].T]
    assert torch.equal(out[:, :4], x.roll(2, 1))
    assert torch.equal(out[:, 4:8], torch.stack([each.int() for each in narrow], 1))
    assert torch.equal(out[:, 8], (x[:, 1] & 255) << 8)


def test_generic_addresses_reach_every_space(launch):
    body = """
        .local .align 4 .b8 scratch[8];
        .shared .align 4 .b8 fixed[128];
        mov.u32 %r1, fixed; mad.lo.u32 %r1, tid, 4, %r1; add.u32 %r2, tid, 100; st.shared.b32 [%r1], %r2;
        cvt.u64.u32 %rd1, %r1; cvta.shared.u64 %rd1, %rd1;
        add.u32 %r2, tid, 200; st.local.b32 [scratch+4], %r2; mov.u64 %rd2, scratch; cvta.local.u64 %rd2, %rd2;
        mov.u64 %rd3, table; cvta.global.u64 %rd3, %rd3;
        rem.u32 %r3, tid, 3; setp.eq.u32 %p1, %r3, 1; setp.eq.u32 %p2, %r3, 2;
        @%p1 add.u64 %rd1, %rd2, 4; @%p2 add.u64 %rd1, %rd3, 4;
        mad.lo.u32 %r5, tid, 4, base; st.shared.b32 [%r5], 0;
        ld.b32 %r4, [%rd1]; isspacep.shared %p3, %rd1; @%p3 add.u32 %r4, %r4, 1000;
    """
    out = words(32)
    module = ".global .align 4 .b8 table[8] = {1, 0, 0, 0, 44, 1};"
    launch(body + store_row("out", 4, 1), shared=128, module=module, out=out)
    assert out.tolist() == [(1100 + tid, 200 + tid, 300)[tid % 3] for tid in range(32)]


def test_atomics_take_effect_one_at_a_time(launch):
    body = """
        atom.global.add.u32 %r1, [totals], 1;
        red.relaxed.gpu.global.max.s32 [totals+4], gid;
        red.global.add.f32 [totals+8], 0.5;
        mov.b32 %r4, 0x3C003800; red.global.add.noftz.f16x2 [totals+12], %r4;
        atom.global.inc.u32 %r4, [totals+16], 99;
        st.shared.b32 [base], 0; bar.sync 0;
        atom.shared.cas.b32 %r2, [base], 0, 7;
    """
    totals, out = words(5), words(256, 2)
    launch(body + store_row("out", 1, 2), threads=64, blocks=4, shared=4, totals=totals, out=out)
    assert sorted(out[:, 0].tolist()) == list(range(256))
    assert totals[[0, 1, 4]].tolist() == [256, 255, 56]
    assert totals[2:3].view(torch.float32) == 128
    assert totals[3:4].view(torch.float16).tolist() == [128, 256]
    assert out[:, 1].view(4, 64).sort().values.tolist() == [[0] + [7] * 63] * 4


def test_blocks_spin_on_a_flag_until_their_turn(launch):
    body = """
        setp.ne.u32 %p1, tid, 0; @%p1 ret;
        mov.u32 %r1, %ctaid.x; sub.u32 %r1, 3, %r1;
        SPIN: ld.acquire.gpu.global.b32 %r2, [state]; setp.ne.u32 %p1, %r2, %r1; @%p1 bra SPIN;
        ld.global.b32 %r3, [state+4]; mad.lo.u32 %r3, %r3, 10, %r1; st.global.b32 [state+4], %r3;
        red.release.gpu.global.add.u32 [state], 1;
    """
    state = words(2)
    launch(body, blocks=4, state=state)
    assert state.tolist() == [4, 123]
