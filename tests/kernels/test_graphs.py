"""Fusions that need several kernels, and in-place updates."""

import pytest
import torch
import torch.nn.functional as F

import fuser
from tests.helpers import check, operands, small_integers


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda x, w, v: (x @ w).relu() @ v + x, ["matmul", "matmul"]),
        (lambda x, w, v: x.relu() @ w, ["pointwise", "matmul"]),
        (lambda x, w, v: x.contiguous().view(2, 16, 32) @ w.clone(), ["matmul"]),
        (lambda x, w, v: (y := x @ w) @ v + y, ["matmul", "matmul"]),
        (lambda x, w, v: (y := x @ w) + y.T, ["matmul", "pointwise"]),
        (lambda x, w, v: torch.mul(*(x @ w).chunk(2, 0)), ["matmul", "pointwise"]),
        (lambda x, w, v: (x @ w)[None] + v[:3, None], ["matmul", "pointwise"]),
        (lambda x, w, v: (x[:6] @ w[:, :8]).view(8, 6) + v[:8, :6], ["matmul", "pointwise"]),
        (lambda x, w, v: (x + w[0]).flatten() * 2, ["pointwise", "pointwise"]),
        (lambda x, w, v: (y := x + w, y * v), ["pointwise"]),
        (lambda x, w, v: (y := x + w, y.T * v), ["pointwise", "pointwise"]),
        (lambda x, w, v: (x.T, w[3:, ::2]), []),
    ],
)
def test_graphs(device, function, kernels):
    args = (small_integers(device, 32, 32).clamp(-1, 1) for _ in range(3))
    check(function, *args, exact=True, kernels=kernels)


def test_a_long_stencil_is_not_recomputed_exponentially(device):
    def differences(x):
        for _ in range(24):
            x = x[1:] - x[:-1]
        return x

    check(differences, small_integers(device, 64, dtype=torch.int64), exact=True)


def check_update(function, *args, kernels=None):
    """Run the function in place on copies that keep the arguments' strides and surroundings."""

    def copies():
        storages = [torch.empty(0, dtype=x.dtype, device=x.device).set_(x.untyped_storage()).clone() for x in args]
        return storages, [
            s.as_strided(x.shape, x.stride(), x.storage_offset()) for s, x in zip(storages, args, strict=True)
        ]

    (storages, views), (expected_storages, expected_views) = copies(), copies()
    jitted = fuser.jit(function)
    if kernels:
        assert [kernel.scheduler for kernel in jitted.plan(*views).kernels] == kernels
    torch.testing.assert_close(jitted(*views), function(*expected_views), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(storages, expected_storages, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "window", [(slice(8, 72), slice(16, 80)), (slice(1, 65), slice(3, 67)), (slice(64), slice(0, 128, 2))]
)
def test_a_matmul_writes_only_its_window(device, window):
    out = small_integers(device, 128, 128)[window]
    check_update(
        lambda a, b, out: torch.mm(a, b, out=out), *operands(device, "TN", 64, 64, 64), out, kernels=["matmul"]
    )


def test_a_window_that_ends_inside_16_bytes(device):
    out = small_integers(device, 64, 64)[:, :37]
    check_update(lambda a, b, out: out.copy_(a @ b), *operands(device, "TN", 64, 37, 64), out)


def test_a_residual_is_updated_in_the_matmuls_kernel(device):
    args = *operands(device, "TN", 72, 88, 64), small_integers(device, 72, 88)
    check_update(lambda a, b, residual: residual.add_(a @ b), *args, kernels=["matmul"])


def test_an_operand_is_not_overwritten_while_it_is_read(device):
    check_update(lambda x, w: x.add_(x @ w), *operands(device, "TT", 64, 256, 256), kernels=["matmul", "pointwise"])


def test_earlier_readers_see_the_old_values(device):
    def step(x, y):
        total = x + y
        F.relu(x, inplace=True)
        return total, x * 2

    check_update(step, small_integers(device, 10, 2), small_integers(device, 2, 10, 2))


def test_a_swap_and_a_transpose_in_place(device):
    def swap(a, b):
        old = a.T.clone()
        a.copy_(b)
        b[:] = old

    check_update(swap, small_integers(device, 40, 40), small_integers(device, 40, 40))


def test_an_update_is_visible_to_autograd(device):
    x = small_integers(device, 8, dtype=torch.float32)
    loss = (torch.ones(8, device=device, requires_grad=True) * x).sum()
    fuser.jit(lambda x: x.add_(1))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
