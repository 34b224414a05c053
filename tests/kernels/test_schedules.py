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
