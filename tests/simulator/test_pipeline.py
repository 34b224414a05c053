"""A small warp-specialised matmul, and the same kernel with one mistake at a time.

Each of a cluster's two blocks loads its own 64 rows of A and multicasts half of B, through a ring of two stages.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fuser.simulator import SimulationError
from tests.simulator.harness import TMA_LOAD, TMA_STORE, Map, initialize, registers, wait

STEPS, STAGE, STAGING, FULL, EMPTY = 6, 10240, 20480, 22528, 22544
WGMMA = "wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16"
ACCUMULATOR = registers(20, 8)
DESCRIPTOR = 1 << 16 | 64 << 32 | 1 << 62


def stage_of(step):
    """Sets the registers that locate the ring's stage for a step."""
    return f"""and.b32 slot, {step}, 1; bfe.u32 parity, {step}, 1, 1; mad.lo.u32 tile, slot, {STAGE}, base;
        mad.lo.u32 slot, slot, 8, base;"""


def describe(register, offset):
    return f"""add.u32 %r1, tile, {offset}; bfe.u32 %r1, %r1, 4, 14; cvt.u64.u32 {register}, %r1;
        or.b64 {register}, {register}, {DESCRIPTOR:#x};"""


def release(step):
    return f"""{stage_of(step)} add.u32 %r1, slot, {EMPTY};
        @%p2 mapa.shared::cluster.u32 %r1, %r1, lane; @%p2 mbarrier.arrive.shared::cluster.b64 _, [%r1];"""


PRODUCTS = "".join(f"{WGMMA} {ACCUMULATOR}, %rd{k}, %rd{4 + k}, {1 if k else '%p1'}, 1, 1, 0, 0;" for k in range(4))
AWAIT_FULL = wait(f"slot+{FULL}", "parity")
AWAIT_PREVIOUS_PRODUCTS = "wgmma.wait_group.sync.aligned 1;"
AWAIT_LAST_PRODUCTS = "wgmma.wait_group.sync.aligned 0;"
EXPECT = f"_, [slot+{FULL}], {STAGE};"
PRODUCER_TAIL = f"setp.lt.u32 %p1, step, {STEPS + 2};"
FENCE = "fence.proxy.async.shared::cta;"
AWAIT_STORE = "cp.async.bulk.wait_group.read 0;"

KERNEL = f"""
    .reg .b32 step, previous, slot, parity, tile, row;
    {initialize(*[(f"base+{FULL + 8 * s}", 1) for s in range(2)], *[(f"base+{EMPTY + 8 * s}", 8) for s in range(2)])}
    mov.u32 step, 0; mov.u32 row, %ctaid.x; shl.b32 row, row, 6;
    shfl.sync.idx.b32 warp, warp, 0, 31, -1; setp.lt.u32 %p1, warp, 4; @%p1 bra CONSUMER;
    setp.ne.u32 %p1, tid, 128; @%p1 ret;

    PRODUCE: {stage_of("step")} xor.b32 parity, parity, 1;
    {wait(f"slot+{EMPTY}", "parity")}
    setp.ge.u32 %p1, step, {STEPS}; @%p1 bra PRODUCED;
    mbarrier.arrive.expect_tx.shared::cta.b64 {EXPECT}
    shl.b32 %r1, step, 6; shl.b32 %r2, rank, 3; mad.lo.u32 %r3, rank, 1024, tile; mov.b16 %h0, 3;
    {TMA_LOAD.format(2)} [tile], [a, {{%r1, row}}], [slot+{FULL}];
    {TMA_LOAD.format(2)}.multicast::cluster [%r3+8192], [b, {{%r1, %r2}}], [slot+{FULL}], %h0;
    PRODUCED: add.u32 step, step, 1; {PRODUCER_TAIL} @%p1 bra PRODUCE;
    ret;

    CONSUMER: {"".join(f"mov.b32 %r{20 + i}, 0;" for i in range(8))}
    CONSUME: {stage_of("step")}
    {"".join(describe(f"%rd{k}", 32 * k) + describe(f"%rd{4 + k}", 8192 + 32 * k) for k in range(4))}
    {AWAIT_FULL}
    setp.ne.u32 %p1, step, 0;
    wgmma.fence.sync.aligned; {PRODUCTS} wgmma.commit_group.sync.aligned;
    {AWAIT_PREVIOUS_PRODUCTS}
    setp.lt.and.u32 %p2, lane, 2, %p1; sub.u32 previous, step, 1; {release("previous")}
    add.u32 step, step, 1; setp.lt.u32 %p1, step, {STEPS}; @%p1 bra CONSUME;
    {AWAIT_LAST_PRODUCTS}
    mov.u32 previous, {STEPS - 1}; {release("previous")}

    {"".join(f"cvt.rn.f16x2.f32 %r{10 + i}, %r{21 + 2 * i}, %r{20 + 2 * i};" for i in range(4))}
    mad.lo.u32 tile, warp, 512, base; and.b32 %r1, lane, 15; mad.lo.u32 %r1, %r1, 32, tile;
    and.b32 %r2, lane, 16; add.u32 %r1, %r1, %r2;
    stmatrix.sync.aligned.m8n8.x4.shared.b16 [%r1+{STAGING}], {registers(10, 4)};
    {FENCE} bar.warp.sync -1;
    setp.eq.u32 %p1, lane, 0; mad.lo.u32 row, warp, 16, row;
    @%p1 {TMA_STORE.format(2)} [c, {{0, row}}], [tile+{STAGING}];
    cp.async.bulk.commit_group; {AWAIT_STORE}
"""


def matmul(launch, *edits):
    """The result of the kernel after some (old, new) replacements, and what it should be."""
    body = KERNEL
    for old, new in edits:
        assert body.count(old) == 1
        body = body.replace(old, new)
    a, b = (torch.randint(-2, 3, (rows, 64 * STEPS)).half() for rows in (250, 16))
    c = torch.zeros(250, 16).half()
    maps = {"a": Map(a, (64, 64), 128), "b": Map(b, (8, 64), 128), "c": Map(c, (16, 16))}
    launch(body, threads=256, blocks=4, cluster=2, shared=EMPTY + 16, **maps)
    return c, (a.float() @ b.float().T).half()


def test_the_kernel_as_written_is_right(launch):
    assert torch.equal(*matmul(launch))


def test_several_threads_can_simulate_at_once(simulate):
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(*pair) for pair in pool.map(matmul, [simulate] * 8))


def test_an_accumulator_in_flight_may_be_moved(simulate):
    """Compilers do this around inline assembly, and ptxas removes the moves."""
    away = "".join(f"mov.b32 %r{40 + i}, %r{20 + i}; mov.b32 %r{20 + i}, 0;" for i in range(8))
    back = "".join(f"mov.b32 %r{20 + i}, %r{40 + i};" for i in range(8))
    edits = [(each, away + each + back) for each in (AWAIT_PREVIOUS_PRODUCTS, AWAIT_LAST_PRODUCTS)]
    assert torch.equal(*matmul(simulate, *edits))


def test_a_stage_released_early_gives_a_wrong_answer(simulate):
    result, expected = matmul(simulate, (AWAIT_PREVIOUS_PRODUCTS, "wgmma.wait_group.sync.aligned 2;"))
    assert (result != expected).float().mean() > 0.9


@pytest.mark.parametrize(
    "edits",
    [
        [(AWAIT_LAST_PRODUCTS, "")],
        [
            (
                AWAIT_LAST_PRODUCTS,
                "".join(f"add.f32 %r{20 + i}, %r{20 + i}, 0.0;" for i in range(8)) + AWAIT_LAST_PRODUCTS,
            )
        ],
        [(AWAIT_FULL, ""), (AWAIT_PREVIOUS_PRODUCTS, AWAIT_LAST_PRODUCTS + AWAIT_FULL)],
        [
            (
                AWAIT_STORE,
                f"bar.warp.sync -1; stmatrix.sync.aligned.m8n8.x4.shared.b16 [%r1+{STAGING}], {registers(90, 4)};"
                + AWAIT_STORE,
            )
        ],
    ],
    ids=[
        "no wait for the products",
        "arithmetic before the wait",
        "products before the data",
        "staging reused early",
    ],
)
def test_a_race_gives_nan(simulate, edits):
    result, _ = matmul(simulate, *edits)
    assert result.isnan().all()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (EXPECT, f"_, [slot+{FULL}], {STAGE + 16};", r"deadlock(.|\n)*thread \(128, 0, 0\): mbarrier.try_wait"),
        (wait(f"slot+{EMPTY}", "parity"), "", "more than the mbarrier's 1 arrivals"),
        (PRODUCER_TAIL, f"setp.lt.u32 %p1, step, {STEPS};", "exited without waiting for this remote arrival"),
        (FENCE, "", r"no fence.proxy.async since\n.*cp.async.bulk.tensor.2d.global"),
        (AWAIT_STORE, "", "exited before this store has read its source"),
        ("mov.b16 %h0, 3;", "mov.b16 %h0, 7;", "the mask does not suit a cluster of 2"),
        ("[tile], [a,", "[tile+64], [a,", "misaligned access.*multiple of 128"),
        ("shl.b32 %r1, step, 6;", "mov.u32 %r1, 4;", "misaligned access: innermost coordinate 4"),
        ("[c, {0, row}]", "[c, {-16, row}]", "negative coordinate"),
        (
            "setp.ne.u32 %p1, step, 0;",
            "setp.ne.u32 %p1, step, 0; add.u64 %rd0, %rd0, 2048;",
            "out-of-range.*descriptor",
        ),
        ("setp.ne.u32 %p1, step, 0;", "setp.ne.u32 %p1, warp, 0;", "disagree about a descriptor or scale-d"),
        ("CONSUMER: ", "CONSUMER: setp.eq.u32 %p1, warp, 3; @%p1 ret;", r"deadlock(.|\n)*wgmma.fence"),
    ],
    ids=[
        "too many bytes expected",
        "producer never waits",
        "producer leaves early",
        "no proxy fence",
        "no wait for the store",
        "multicast beyond the cluster",
        "misaligned box",
        "misaligned coordinate",
        "negative store coordinate",
        "descriptor out of range",
        "divergent scale-d",
        "warpgroup lacks a warp",
    ],
)
def test_a_broken_rule_is_reported(simulate, old, new, message):
    with pytest.raises(SimulationError, match=message):
        matmul(simulate, (old, new))
