"""Reductions, norms and concatenation as kernels: their values, and how many kernels they take."""

import math

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser import ReductionSchedule
from tests.helpers import check, meta, needs_gpu, randn, small_integers

ONE = ["reduction"]


def kernels_of(function, *args, target="h100"):
    return [kernel.scheduler for kernel in fuser.jit(function).plan(*args, target=target).kernels]


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_sums_and_extrema_over_any_axes(device, axes, order):
    x = small_integers(device, 5, 37, 24, dtype=torch.float32).permute(order)
    check(lambda x: (x.sum(axes), (x - 4).amax(axes), (x + 4).amin(axes, keepdim=True)), x, exact=True)


def test_axes_that_a_tile_cannot_span_are_finished_by_a_second_kernel(device):
    x = small_integers(device, 3, 4, 5, 6, 7, dtype=torch.float32)
    check(lambda x: x.sum((0, 2, 4)), x, exact=True, kernels=ONE * 2)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, torch.bfloat16, torch.float64])
def test_dtypes(device, dtype):
    x = small_integers(device, 9, 300, dtype=dtype)
    check(lambda x: (x.sum(1), x.amax(1), x.any(1)), x, exact=True)


def test_large_integers_stay_exact(device):
    check(lambda x: x.sum(), torch.full((1000,), 2**53 + 1, device=device), exact=True)


def test_nan_and_infinity_reach_only_their_own_rows(device):
    x = randn(device, 6, 100, dtype=torch.float32)
    x[1, 99], x[2, 0], x[3], x[4, 5] = math.nan, math.inf, -math.inf, -math.inf
    check(
        lambda x: (x.amax(1), x.amin(1), x.sum(1), x.softmax(1), x.logsumexp(1), x.argmax(1)), x, atol=1e-5, rtol=1e-5
    )


@pytest.mark.parametrize("shape", [(5, 0), (0, 5), (1, 1), (7, 1), (1, 7), ()])
def test_empty_and_single_axes(device, shape):
    x = small_integers(device, *shape, dtype=torch.float32)
    check(lambda x: (x.sum(0), x.sum(-1), x.mean(), x.softmax(-1)), x)


@pytest.mark.parametrize("shape", [(3, 40000), (300, 33), (4, 5, 200)])
@pytest.mark.parametrize("axis", [0, -1, None])
def test_variance_survives_a_large_mean_and_an_outlier(device, shape, axis):
    x = randn(device, *shape, dtype=torch.float32) + 1000
    x.view(-1)[0] = 1e6
    check(lambda x: torch.var_mean(x, axis), x, rtol=2e-4, atol=1e-4)


NORMS = {
    "softmax": lambda x, w: x.softmax(-1),
    "rms_norm": lambda x, w: F.rms_norm(x, w.shape, w, 1e-6),
    "layer_norm": lambda x, w: F.layer_norm(x, w.shape, w, w),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(("rows", "width"), [(70, 3), (33, 64), (5, 1001), (3, 7168), (2, 128256)])
def test_a_norm_of_any_width_is_one_kernel(device, name, rows, width):
    check(NORMS[name], randn(device, rows, width), randn(device, width), kernels=ONE, atol=2e-3, rtol=2e-3)


def test_a_row_too_wide_for_registers_is_cut_with_the_reason(device):
    x = randn(device, 1, 1_100_000, dtype=torch.float32)
    check(NORMS["softmax"], x, x, atol=0, rtol=1e-5)
    assert "do not fit in registers" in str(fuser.jit(NORMS["softmax"]).plan(x, x))


def test_cards_without_clusters(device):
    x = randn(device, 2, 100_000, dtype=torch.float32)
    assert kernels_of(NORMS["softmax"], x[:, :30_000], x, target="a100") == ONE
    with fuser.simulate("a100"):
        check(NORMS["softmax"], x.cpu(), x.cpu(), atol=0, rtol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.softmax(0),
        lambda x: x.log_softmax(1),
        lambda x: x.transpose(0, 2).softmax(-1),
        lambda x: x[:, 1::2, 3:].softmax(-1),
        lambda x: F.layer_norm(x, x.shape[1:]),
        lambda x: F.group_norm(x, 2, x[0, :, 0], x[1, :, 0]),
        lambda x: F.rms_norm(x.unflatten(-1, (5, 8)), (8,)).flatten(1) * 2,
        lambda x: x - x.mean((0, 2), keepdim=True),
        lambda x: (x.softmax(-1).sum(0), x.sum(-1)),
        lambda x: x.sum(-1)[..., None] * x.sum(1)[:, None],
        lambda x: x[0].sum(1)[:, None] - x[0].sum(1),
        lambda x: x[0, 0, 0].expand(9, 50).sum(1),
        lambda x: F.normalize(x, dim=-1)[..., ::2] + x.amax(-1, keepdim=True),
    ],
)
def test_graphs(device, function):
    check(function, randn(device, 6, 10, 40, dtype=torch.float32), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("axis", "schedule"),
    [
        (1, ReductionSchedule((8, 4), 2, (2, 3), 1, 1)),
        (1, ReductionSchedule((2, 96), 4, (1, 1), 3, 1)),
        (1, ReductionSchedule((1, 224), 1, (3, 1), 1, 2)),
        (1, ReductionSchedule((1, 32), 4, (1, 1), 2, 2)),
        (0, ReductionSchedule((64, 1), 4, (1, 1), 2, 1)),
        (0, ReductionSchedule((32, 8), 8, (1, 2), 8, 1)),
        (0, ReductionSchedule((8, 64), 2, (3, 1), 1, 3)),
    ],
)
def test_pinned_schedules_are_exact(device, axis, schedule):
    x = small_integers(device, 150, 520, dtype=torch.float32)
    check(lambda x: x.sum(axis), x, exact=True, schedule=schedule, kernels=ONE * min(2, schedule.splits))


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (ReductionSchedule(threads=(1, 48)), "whole warps"),
        (ReductionSchedule((1, 32), 8, (1, 1), 1), "cover all 4096 columns"),
        (ReductionSchedule(splits=2), "only plain sums"),
        (ReductionSchedule(cluster=32), "at most 16 blocks"),
    ],
)
def test_impossible_schedules(schedule, message):
    with pytest.raises(fuser.ScheduleError, match=message):
        fuser.jit(lambda x: x.softmax(1), schedule=schedule).plan(meta(8, 4096), target="h100")


def test_results_repeat_bit_for_bit(device):
    total, x = fuser.jit(lambda x: (x.sum(), x.sum(0))), randn(device, 3000, 256, dtype=torch.float32)
    torch.testing.assert_close(total(x), total(x), rtol=0, atol=0)


def test_a_residual_stream_is_updated_by_the_norms_kernel(device):
    def add_norm(x, residual, w):
        residual += x
        return F.rms_norm(residual.view(-1, 256), w.shape, w)

    x, residual, w = (randn(device, *shape) for shape in ((2, 5, 256), (2, 5, 256), (256,)))
    expected = add_norm(x, own := residual.clone(), w)
    assert kernels_of(add_norm, x, residual, w) == ONE
    torch.testing.assert_close((fuser.jit(add_norm)(x, residual, w), residual), (expected, own), atol=4e-3, rtol=2e-3)


def test_accumulating_a_sum_in_place(device):
    def accumulate(total, x):
        total += x.sum(0)

    total, x = small_integers(device, 64, dtype=torch.float32), small_integers(device, 20, 64, dtype=torch.float32)
    expected = total + x.sum(0)
    assert kernels_of(accumulate, total, x) == ONE
    fuser.jit(accumulate)(total, x)
    assert torch.equal(total, expected)


def test_a_norm_after_a_matmul_reads_one_16_bit_tensor(device):
    def layer(x, w, residual):
        return F.layer_norm(x @ w.T + residual, (512,))

    args = small_integers(device, 19, 32), small_integers(device, 512, 32), small_integers(device, 19, 512)
    check(layer, *args, kernels=["matmul", "reduction"], atol=2e-3, rtol=2e-3)
    first = fuser.jit(layer).plan(*args).kernels[0]
    assert [window.buffer.dtype for window in first.segment.writes.values()] == [torch.float16]
    assert "spans several of the matmul's tiles" in str(first)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x @ w[:60].T * 0.125).softmax(-1),
        lambda x, w: F.rms_norm((x @ w.T).view(-1, 4, 64), (64,), w[0]),
    ],
)
def test_short_rows_are_normalised_in_the_epilogue(device, function):
    x, w = small_integers(device, 70, 64), small_integers(device, 256, 64)
    check(function, x, w, kernels=["matmul"], atol=2e-3, rtol=2e-3)


def rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


@pytest.mark.parametrize(("key_heads", "count"), [(4, 1), (2, 2)])
def test_rope_on_slices_of_a_packed_qkv(device, key_heads, count):
    def rotate(qkv, cos, sin):
        q, k, v = qkv.view(2, 9, -1, 32).transpose(1, 2).split([4, key_heads, key_heads], 1)
        return rope(q, cos, sin), rope(k, cos, sin), v

    args = small_integers(device, 2, 9, (4 + 2 * key_heads) * 32), *(small_integers(device, 9, 32) for _ in "cs")
    results = check(rotate, *args, exact=True, kernels=["pointwise"] * count)
    assert [x.stride() for x in results] == [x.stride() for x in rotate(*args)]


def test_rope_in_place_is_one_kernel(device):
    def rotate(qkv, cos, sin):
        qk = qkv.view(9, 6, 32)[:, :4]
        qk.copy_(rope(qk, cos, sin))

    qkv, cos, sin = small_integers(device, 9, 192), small_integers(device, 9, 1, 32), small_integers(device, 9, 1, 32)
    rotate(expected := qkv.clone(), cos, sin)
    assert kernels_of(rotate, qkv, cos, sin) == ["pointwise"]
    fuser.jit(rotate)(qkv, cos, sin)
    assert torch.equal(qkv, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cat([x, x[:3] + 1, x[:0]]),
        lambda x: torch.stack([x, -x], -1).flatten(-2),
        lambda x: torch.cat([torch.cat([x, x * 2], 1), x], 1)[:, 5:70:3] + 1,
        lambda x: torch.cat([x, x.T], 1).sum(1),
        lambda x: torch.cat([x @ x, x.sum(1, keepdim=True)], 1),
        lambda x: torch.cat([x, x + 1], 1) @ torch.cat([x, x]),
        lambda x: (y := torch.cat([x, x]), y * 2),
    ],
)
def test_concatenation(device, function):
    check(function, small_integers(device, 24, 24), exact=True)


def test_overlapping_parts_are_read_before_they_are_written(device):
    def shift(x):
        x[:, 1:] = x[:, :-1] * 2

    x = small_integers(device, 40, 600)
    shift(expected := x.clone())
    fuser.jit(shift)(x)
    assert torch.equal(x, expected)


def test_a_number_rides_along_unless_other_blocks_read_it(device):
    def step(x, count, total):
        total.fill_(3)
        y = x * count
        count += 1
        return y

    x, count, total = small_integers(device, 64, 1024), *(torch.full((), 2.0, device=device) for _ in range(2))
    assert kernels_of(step, x, count, total) == ["pointwise"] * 2
    assert torch.equal(fuser.jit(step)(x, count, total), x * 2)
    assert (count.item(), total.item()) == (3, 3)


@needs_gpu
def test_a_sum_of_more_than_2_to_the_32_elements(device):
    x = torch.ones(2**32 + 16, dtype=torch.int8, device=device)
    assert fuser.jit(lambda x: x.sum())(x) == len(x)
