"""What follows a matmul joins its kernel."""

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser import MatmulSchedule
from tests.helpers import check, operands, randn, small_integers

M, N, K = 72, 88, 64


def fused(function, *args, **options):
    return check(function, *args, kernels=["matmul"], **{"schedule": fuser.MatmulSchedule()} | options)


@pytest.mark.parametrize(
    "activation",
    [F.relu, F.gelu, F.silu, torch.tanh, torch.sin, lambda x: F.gelu(x, approximate="tanh"), lambda x: x / 3],
)
def test_bias_and_activation(device, activation):
    x, w = operands(device, "TN", M, N, K, torch.bfloat16)
    fused(lambda x, w, b: activation(x @ w / 8 + b), x, w, randn(device, N, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    "schedule", [None, MatmulSchedule(cta_tile=(128, 208, 64), ping_pong=True)], ids=["preloaded", "no spare registers"]
)
def test_residual_and_scales(device, schedule):
    def block(a, b, rows, columns, residual, overall):
        return (a @ b) * rows[:, None] * columns * overall + residual

    scales = small_integers(device, M, dtype=torch.float32), small_integers(device, N, dtype=torch.float32)
    others = small_integers(device, M, N), small_integers(device, dtype=torch.float32)
    fused(block, *operands(device, "TN", M, N, K), *scales, *others, exact=True, schedule=schedule)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int32, torch.int64, torch.float64])
@pytest.mark.parametrize("shape", [(N,), (M, N)])
def test_inputs_of_other_dtypes(device, dtype, shape):
    extra = small_integers(device, *shape, dtype=dtype)
    fused(lambda a, b, c: a @ b * c, *operands(device, "TN", M, N, K), extra, exact=True)


def test_strided_inputs(device):
    residual, bias = small_integers(device, N, M).T, small_integers(device, 2 * N + 1)[1::2]
    fused(lambda a, b, r, c: a @ b + r + c, *operands(device, "TN", M, N, K), residual, bias, exact=True)


@pytest.mark.parametrize("n", [N, N + 1])
def test_several_outputs(device, n):
    def many(a, b):
        y = a @ b
        return y, y.relu().float(), y > 0, y.to(torch.int8), (y + 1).bfloat16(), y * 2, y.long()

    fused(many, *operands(device, "TN", M, n, K), exact=True)


def test_float_arguments_change_without_recompiling(device):
    scale = fuser.jit(lambda a, b, alpha: (a @ b) * (1 - alpha))
    a, b = operands(device, "TN", M, N, K)
    for alpha in (0.5, -2.0, 0.75):
        assert torch.equal(scale(a, b, alpha), ((a.double() @ b.double()) * (1 - alpha)).half())
    assert scale.plan(a, b, 0.5).kernels[0].source == scale.plan(a, b, 3.0).kernels[0].source


def test_a_causal_mask_from_arange(device):
    def scores(q, k):
        position = torch.arange(q.shape[-2], device=q.device)
        return (q @ k.mT).masked_fill(position[:, None] < position, float("-inf"))

    fused(scores, small_integers(device, 2, 40, 32), small_integers(device, 2, 40, 32), exact=True)


@pytest.mark.parametrize(
    ("function", "extra_shape"),
    [
        (lambda y, r: y.T + r, (48, 24)),
        (lambda y, r: (y + r).T.contiguous(), (48,)),
        (lambda y, r: y.view(4, 6, 48) + r, (6, 48)),
        (lambda y, r: y.view(2, 12, 3, 16).transpose(1, 2) * r, (3, 1, 1)),
        (lambda y, r: (y + r).view(2, 12, 3, 16).transpose(1, 2).reshape(2, 3, -1), (48,)),
        (lambda y, r: (y + r).flatten().relu(), (48,)),
        (lambda y, r: (y * r, y.T.relu()), (24, 1)),
    ],
)
def test_views_inside_the_epilogue(device, function, extra_shape):
    args = *operands(device, "TN", 24, 48, 32), small_integers(device, *extra_shape)
    results = fused(lambda a, b, r: function(a @ b, r), *args, exact=True)
    if isinstance(results, torch.Tensor):
        assert results.stride() == function(args[0] @ args[1], args[2]).stride()


def test_a_written_cast_rounds(device):
    """The sum is 1 + 2^-10, which bfloat16 cannot hold."""
    a = torch.tensor([[1.0, 2.0**-10] + [0.0] * 6], dtype=torch.bfloat16, device=device)
    b, bias = torch.ones(8, 8, dtype=torch.bfloat16, device=device), -torch.ones(8, device=device)
    assert fuser.jit(lambda a, b, bias: (a @ b).to(torch.bfloat16) + bias)(a, b, bias).unique().tolist() == [0]
    assert fuser.jit(lambda a, b, bias: a @ b + bias)(a, b, bias).unique().tolist() == [2.0**-10]


def test_readers_of_a_stored_value_see_it_rounded(device):
    @fuser.jit
    def both(a, b):
        y = a @ b
        return y, y.float()

    rounded, widened = both(*operands(device, "TN", M, N, K, make=randn))
    assert torch.equal(rounded.float(), widened)


@pytest.mark.parametrize(
    "function",
    [lambda y: y.long() // (y.long().abs() // 2 + 1), lambda y: y.double().abs() ** 1.5],
    ids=["int64", "fp64"],
)
def test_arithmetic_that_compiles_to_calls(device, function):
    check(lambda a, b: function(a @ b), *operands(device, "TN", 64, 16, K))
