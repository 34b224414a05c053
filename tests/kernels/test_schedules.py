"""Every schedule that is accepted must be exact."""

import pytest
import torch

import fuser
from fuser import MatmulSchedule, PointwiseSchedule
from tests.helpers import TINY_H100, check, operands, randn, small_integers


def linear(a, b, bias):
    return a @ b + bias


@pytest.fixture
def few_sms(device, monkeypatch):
    """With four SMs, small matmuls still give each block several tiles."""
    monkeypatch.setattr("fuser.jitted.default_target", lambda _: TINY_H100)
    return device


def run(device, schedule, layout="TN", size=(200, 264, 136)):
    check(linear, *operands(device, layout, *size), small_integers(device, size[1]), exact=True, schedule=schedule)


@pytest.mark.parametrize("layout", ["TN", "NT"])
@pytest.mark.parametrize("width", [8, 24, 40, 56, 72, 104, 144, 216, 256])
def test_widths(few_sms, layout, width):
    run(few_sms, MatmulSchedule(instruction_tile=(64, width, 16)), layout, size=(136, 2 * width + 8, 72))


@pytest.mark.parametrize("layout", ["TN", "NT"])
@pytest.mark.parametrize(
    "schedule",
    [
        MatmulSchedule(cta_tile=(64, 64, 64), ping_pong=False, cluster=(1, 1), stages=2),
        MatmulSchedule(cta_tile=(64, 64, 64), ping_pong=True, cluster=(1, 1), stages=2),
        MatmulSchedule(cta_tile=(128, 96, 64), ping_pong=True, cluster=(2, 1), stages=5),
        MatmulSchedule(cta_tile=(64, 32, 64), ping_pong=True, cluster=(1, 2), band=2),
        MatmulSchedule(cta_tile=(128, 64, 64), warp_tile=(64, 64, 64), cluster=(2, 2)),
        MatmulSchedule(cta_tile=(64, 128, 64), warp_tile=(64, 64, 64), cluster=(1, 2)),
        MatmulSchedule(cta_tile=(192, 80, 64), warp_tile=(64, 80, 64), cluster=(2, 1)),
        MatmulSchedule(cta_tile=(256, 208, 64), warp_tile=(128, 208, 64)),
        MatmulSchedule(cta_tile=(128, 128, 32), warp_tile=(64, 64, 32)),
        MatmulSchedule(cta_tile=(128, 64, 128), stages=3),
        MatmulSchedule(cta_tile=(64, 48, 16), band=3),
        MatmulSchedule(cta_tile=(64, 40, 64), cluster=(4, 1)),
        MatmulSchedule(cta_tile=(128, 104, 64), cluster=(1, 3), swap=True),
        MatmulSchedule(cta_tile=(128, 152, 64), cluster=(2, 1), swap=True, ping_pong=True),
        MatmulSchedule(cta_tile=(64, 96, 64), split_k=2, swap=True),
    ],
    ids=str,
)
def test_roles_clusters_and_depths(few_sms, layout, schedule):
    run(few_sms, schedule, layout)


@pytest.mark.parametrize("ping_pong", [False, True])
def test_a_ring_deeper_than_the_loop(few_sms, ping_pong):
    run(few_sms, MatmulSchedule(cta_tile=(64, 64, 64), stages=4, ping_pong=ping_pong), size=(192, 192, 64))


@pytest.mark.parametrize("cluster", [(2, 1), (1, 2)])
def test_a_cluster_with_no_partner_for_the_last_tile(device, cluster):
    a, b = small_integers(device, 2, 384, 64), small_integers(device, 2, 64, 384)
    check(torch.bmm, a, b, exact=True, schedule=MatmulSchedule(cta_tile=(128, 128, 64), cluster=cluster))


def test_results_repeat_bit_for_bit(device):
    args = *operands(device, "TN", 128, 128, 512, make=randn), randn(device, 128)
    jitted = fuser.jit(linear)
    assert torch.equal(jitted(*args), jitted(*args))


@pytest.mark.parametrize(
    "schedule", [PointwiseSchedule(threads=(3, 5), run=2, repeats=(2, 3)), PointwiseSchedule(run=16)], ids=str
)
def test_pointwise_schedules(device, schedule):
    check(torch.add, small_integers(device, 37, 44), small_integers(device, 44), exact=True, schedule=schedule)


@pytest.mark.parametrize("layout", ["TN", "NT"])
@pytest.mark.parametrize(
    "schedule",
    [
        MatmulSchedule(cta_tile=(64, 8, 64), split_k=8),
        MatmulSchedule(cta_tile=(128, 144, 64), warp_tile=(64, 144, 64), split_k=3),
        MatmulSchedule(cta_tile=(64, 16, 128), split_k=2, swap=True),
        MatmulSchedule(cta_tile=(128, 256, 64), split_k=2, stages=2),
    ],
    ids=str,
)
def test_split_k(device, layout, schedule):
    run(device, schedule, layout, size=(72, 152, 520))


@pytest.mark.parametrize("k", [64, 512])
def test_k_split_more_ways_than_it_has_tiles_or_as_many(device, k):
    run(device, MatmulSchedule(cta_tile=(64, 64, 64), split_k=8), size=(64, 64, k))


@pytest.mark.parametrize("layout", ["TT", "TN", "NT", "NN"])
def test_swapped_operands(few_sms, layout):
    def block(a, b, bias, residual):
        return a @ b + bias + residual

    others = small_integers(few_sms, 200), small_integers(few_sms, 24, 200)
    check(block, *operands(few_sms, layout, 24, 200, 72), *others, exact=True, schedule=MatmulSchedule(swap=True))


def nvfuser_schedule(rows, stages, **others):
    return MatmulSchedule((rows, 128, 32), (64, 64, 32), (16, 16, 16), stages, **others)


@pytest.mark.parametrize("layout", ["TT", "TN", "NT", "NN"])
@pytest.mark.parametrize(("rows", "stages"), [(128, 3), (256, 4)])
def test_nvfusers_schedules(device, layout, rows, stages):
    run(device, nvfuser_schedule(rows, stages), layout)


@pytest.mark.parametrize("async_loads", [False, True])
@pytest.mark.parametrize("double_buffer_reads", [False, True])
def test_ampere_options_on_lines_that_end_inside_16_bytes(device, async_loads, double_buffer_reads):
    schedule = nvfuser_schedule(128, 2, async_loads=async_loads, double_buffer_reads=double_buffer_reads)
    run(device, schedule, "TT", size=(131, 67, 75))


@pytest.mark.parametrize("layout", ["TN", "NT"])
@pytest.mark.parametrize(
    "tiles",
    [
        ((16, 64, 64), (16, 16, 64)),
        ((64, 64, 128), (32, 32, 128)),
        ((32, 16, 16), (32, 16, 16)),
        ((192, 128, 64), (48, 64, 64)),
    ],
    ids=str,
)
def test_ampere_tiles(device, layout, tiles):
    run(device, MatmulSchedule(*tiles, instruction_tile=(16, 8, 16)), layout)


@pytest.mark.parametrize("target", ["a100", "l40s"])
def test_other_targets_in_the_simulator(target):
    def block(a, b, residual):
        return (a.relu() @ b).relu() + residual

    args = (small_integers("cpu", *shape, dtype=torch.bfloat16) for shape in ((2, 72, 88), (2, 88, 96), (72, 96)))
    with fuser.simulate(target=target):
        check(block, *args, exact=True, kernels=["pointwise", "matmul"])
