"""Two matmuls that share an operand and meet in an epilogue are one kernel."""

import pytest
import torch
import torch.nn.functional as F

from fuser import MatmulSchedule
from tests.helpers import check, operands, small_integers

M, N, K = 72, 136, 72


def gated(x, gate, up):
    return (x @ gate).relu() - 2 * (x @ up)


@pytest.mark.parametrize("layout", ["TN", "TT"])
@pytest.mark.parametrize(
    "schedule",
    [
        None,
        MatmulSchedule(cta_tile=(128, 256, 64), warp_tile=(64, 256, 64), cluster=(2, 1)),
        MatmulSchedule(cta_tile=(64, 128, 128), ping_pong=True, cluster=(1, 2)),
        MatmulSchedule(cta_tile=(64, 128, 64), split_k=2),
        MatmulSchedule((128, 128, 32), (64, 64, 32), (16, 16, 16)),
    ],
    ids=str,
)
def test_two_weights(device, layout, schedule):
    (x, gate), (_, up) = operands(device, layout, M, N, K), operands(device, layout, M, N, K)
    check(gated, x, gate, up, exact=True, kernels=["matmul"], schedule=schedule)


def test_weights_that_lie_differently(device):
    (x, gate), (_, up) = operands(device, "TN", M, N, K), operands(device, "TT", M, N, K)
    check(gated, x, gate, up, exact=True, kernels=["pointwise", "matmul"])


@pytest.mark.parametrize(
    "halves", [lambda y: y.chunk(2, -1), lambda y: (y[..., 1::2], y[..., ::2])], ids=["chunks", "interleaved"]
)
def test_the_halves_of_one_weight(device, halves):
    def swiglu(x, w, bias):
        gate, up = halves(F.linear(x, w, bias))
        return F.silu(gate) * up

    args = (small_integers(device, *shape, dtype=torch.bfloat16) for shape in ((2, 40, K), (2 * N, K), (2 * N,)))
    check(swiglu, *args, kernels=["matmul"])


def test_both_products_can_be_results_too(device):
    def with_parts(x, gate, up):
        g, u = x @ gate, x @ up
        return g * u, g, u

    (x, gate), (_, up) = operands(device, "TN", M, N, 16), operands(device, "TN", M, N, 16)
    check(with_parts, x, gate, up, exact=True, kernels=["matmul"])


def test_a_product_that_needs_the_other_is_not_paired(device):
    def chained(x, w):
        y = x @ w
        return y + x @ y

    check(chained, *(small_integers(device, 32, 32).clamp(-1, 1) for _ in range(2)), exact=True, kernels=["matmul"] * 2)
