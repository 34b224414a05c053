"""Each check, shown by a small kernel that is right with one value of a hole and wrong with another."""

import re
from typing import NamedTuple

import pytest
import torch

from fuser.simulator import SimulationError
from tests.simulator.harness import TMA_LOAD, Map, initialize, wait

CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
BARRIER = "base+256"
ARRIVE_AT_PEER = "add.u32 %r1, base, 256; mapa.shared::cluster.u32 %r1, %r1, 1;"
LOAD = f"""{initialize((BARRIER, 1))} @%p0 mbarrier.arrive.expect_tx.shared::cta.b64 _, [{BARRIER}], 256;
    @%p0 {TMA_LOAD.format(2)} [base], [rows, {{0, 0}}], [{BARRIER}];"""
READ_SHARED = "mad.lo.u32 %r1, tid, 4, base; ld.shared.f32 %r2, [%r1]; st.global.f32 [out_row], %r2;"


class Twins(NamedTuple):
    body: str
    right: str
    wrong: str
    message: str = ""

    def run(self, launch, filling):
        """Two blocks of 64 threads, in one cluster."""
        x, out = torch.ones(128), torch.zeros(128)
        launch(
            self.body.replace("HOLE", filling),
            threads=64,
            blocks=2,
            cluster=2,
            shared=264,
            x=x,
            rows=Map(x.view(2, 64), (1, 64)),
            out=out,
        )
        return out


FAULTS = {
    "global load": Twins(
        "ld.global.f32 %r1, [x_row+HOLE];", "0", "4", r"out-of-range.*\n.*block \(1, 0, 0\), thread \(63, 0, 0\)"
    ),
    "global store": Twins(
        "st.global.f32 [out_row+HOLE], tid;", "0", "-4", r"out-of-range.*\n.*block \(0, 0, 0\), thread \(0, 0, 0\)"
    ),
    "null pointer": Twins("mov.u64 %rd1, HOLE; ld.f32 %r1, [%rd1];", "x", "0", "out-of-range.*global address 0x0 "),
    "shared": Twins("mad.lo.u32 %r1, tid, 4, base; st.shared.b32 [%r1+HOLE], tid;", "8", "12", "out-of-range.*shared"),
    "local": Twins(".local .align 4 .b8 own[8]; st.local.b32 [own+HOLE], tid;", "4", "8", "out-of-range.*local"),
    "vector alignment": Twins(
        "ld.global.v4.f32 {%r1, %r2, %r3, %r4}, [x+HOLE];",
        "16",
        "8",
        r"misaligned.*multiple of 16\n.*" + re.escape("ld.global.v4.f32 {%r1, %r2, %r3, %r4}, [x+8];"),
    ),
    "matrix row alignment": Twins(
        "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [base+HOLE];", "16", "8", "misaligned"
    ),
    "cp.async source": Twins(
        "mad.lo.u32 %r1, tid, 4, base; cp.async.ca.shared.global [%r1], [x_row+4], 4, HOLE; cp.async.wait_all;",
        "0",
        "4",
        "out-of-range",
    ),
    "opcode": Twins("HOLE.b32 %r1, tid;", "not", "knot", r"unknown instruction.*\n.*: knot.b32 %r1, tid;"),
    "modifier": Twins("add.HOLE.f32 %r1, tid, tid;", "rz", "rx", r"unknown instruction.*\.rx"),
    "operand": Twins("mov.u32 %r1, HOLE;", "%laneid", "%smid", "unknown instruction.*%smid"),
    "immediate": Twins("lop3.b32 %r1, tid, tid, tid, HOLE;", "0x80", "tid", "tid is not an integer"),
    "trap": Twins("setp.eq.u32 %p1, gid, HOLE; @%p1 trap;", "128", "70", r"trapped\n.*block \(1, 0, 0\), thread \(6,"),
    "barrier count too high": Twins(
        "bar.sync 1, HOLE;", "64", "96", r"deadlock.*\n.*thread \(0, 0, 0\): bar.sync 1, 96"
    ),
    "barrier count too low": Twins("bar.sync 1, HOLE;", "64", "32", "more than the 32 threads"),
    "barrier number": Twins("bar.sync HOLE, 64;", "1", "warp", "deadlock"),
    "cluster barrier": Twins("HOLE barrier.cluster.wait;", "barrier.cluster.arrive;", "", "deadlock"),
    "member mask": Twins("shfl.sync.bfly.b32 %r1, tid, 1, 31, HOLE;", "-1", "0xffff", "not in its own member mask"),
    "spin": Twins(
        "L: ld.volatile.global.b32 %r1, [HOLE]; setp.eq.u32 %p1, %r1, 0; @%p1 bra L;", "x", "out", "deadlock"
    ),
    "mbarrier parity": Twins(initialize((BARRIER, 1)) + wait(BARRIER, "HOLE"), "1", "0", "deadlock"),
    "mbarrier address": Twins(initialize((BARRIER, 1)) + wait("base+HOLE", 1), "256", "248", "never initialized"),
    "mbarrier overwritten": Twins(
        initialize((BARRIER, 1)) + "@%p0 st.shared.b32 [base+HOLE], 0; bar.sync 0;" + wait(BARRIER, 1),
        "252",
        "260",
        "overwritten",
    ),
    "exit during a load": Twins(LOAD + "HOLE", wait(BARRIER, 0), "", "exited without waiting for this copy"),
    "arrival at an exited block": Twins(
        f"""{initialize((BARRIER, 64))} setp.eq.u32 %p1, rank, 0; @%p1 bra SEND; HOLE ret;
        SEND: {CLUSTER_SYNC} {ARRIVE_AT_PEER} mbarrier.arrive.shared::cluster.b64 _, [%r1];""",
        CLUSTER_SYNC + wait(BARRIER, 0),
        "",
        "the block of rank 1 has exited",
    ),
    "arrival racing with an exit": Twins(
        f"{initialize((BARRIER, 128))} {ARRIVE_AT_PEER} mbarrier.arrive.shared::cluster.b64 _, [%r1]; HOLE",
        CLUSTER_SYNC,
        "",
        r"without waiting for this remote arrival\n.*block \(0, 0, 0\)",
    ),
    "multicast to an exited block": Twins(
        f"""{initialize((BARRIER, 1))} setp.eq.u32 %p1, rank, 1; HOLE {CLUSTER_SYNC}
        @%p0 mbarrier.arrive.expect_tx.shared::cta.b64 _, [{BARRIER}], 256; setp.eq.u32 %p1, gid, 0; mov.b16 %h0, 3;
        @%p1 {TMA_LOAD.format(2)}.multicast::cluster [base], [rows, {{0, 0}}], [{BARRIER}], %h0;
        {wait(BARRIER, 0)} {CLUSTER_SYNC}""",
        "",
        "@%p1 ret;",
        "the block of rank 1 has exited",
    ),
}

FILL_WITH_ONES = "mad.lo.u32 %r1, tid, 4, base; st.shared.f32 [%r1], 1.0;"
COPY = "cp.async.ca.shared.global [%r1], [x_row], 4; cp.async.commit_group;"
POISONS = {
    "unwritten shared memory": Twins("HOLE" + READ_SHARED, FILL_WITH_ONES, ""),
    "unwritten register": Twins("HOLE st.global.f32 [out_row], %r9;", "mov.f32 %r9, 1.0;", ""),
    "cp.async group": Twins(
        FILL_WITH_ONES + COPY + "cp.async.commit_group; cp.async.wait_group HOLE;" + READ_SHARED, "1", "2"
    ),
    "TMA load": Twins(
        FILL_WITH_ONES + "fence.proxy.async;" + LOAD + wait(BARRIER, "HOLE") + READ_SHARED + wait(BARRIER, 0), "0", "1"
    ),
    "shuffle from an absent lane": Twins(
        """mov.f32 %r1, 1.0; setp.lt.u32 %p1, lane, 16; selp.b32 %r2, 0xffff, 0xffff0000, %p1; @%p1 bra LOW;
        shfl.sync.bfly.b32 %r1, %r1, HOLE, 31, %r2; st.global.f32 [out_row], %r1; ret;
        LOW: shfl.sync.bfly.b32 %r1, %r1, HOLE, 31, %r2; st.global.f32 [out_row], %r1;""",
        "8",
        "16",
    ),
}


@pytest.mark.parametrize("twins", FAULTS.values(), ids=FAULTS)
def test_fault(launch, simulate, twins):
    twins.run(launch, twins.right)
    with pytest.raises(SimulationError, match=twins.message):
        twins.run(simulate, twins.wrong)


@pytest.mark.parametrize("twins", POISONS.values(), ids=POISONS)
def test_poison(launch, simulate, twins):
    assert (twins.run(launch, twins.right) == 1).all()
    assert twins.run(simulate, twins.wrong).isnan().all()


def test_a_released_producer_runs_before_its_consumer_goes_on(launch, simulate):
    def consume(launch, actions):
        refill = f"""mbarrier.arrive.expect_tx.shared::cta.b64 _, [{BARRIER}], 128;
            {TMA_LOAD.format(2)} [base], [rows, {{0, 0}}], [{BARRIER}];"""
        body = f"""
            {initialize((BARRIER, 1), ("base+128", 32))}
            setp.eq.u32 %p1, warp, 0; @%p1 bra CONSUME; setp.ne.u32 %p1, lane, 0; @%p1 ret;
            {refill} {wait("base+128", 0)} {refill} {wait(BARRIER, 1)} ret;
            CONSUME: {wait(BARRIER, 0)} {actions}
        """
        out = torch.zeros(32)
        launch(body, threads=64, shared=264, rows=Map(torch.ones(1, 32), (1, 32)), out=out)
        return out

    release = "mbarrier.arrive.shared::cta.b64 _, [base+128];"
    assert (consume(launch, READ_SHARED + release) == 1).all()
    assert consume(simulate, release + READ_SHARED).isnan().all()
