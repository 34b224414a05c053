"""Matmuls that read what the 2:4 compressor wrote. Small integers make the 16-bit ones exact."""

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser import FP8, Int8, MatmulSchedule
from tests.helpers import check_close, meta, quantized, randn, small_integers


def pruned(device, n, k, dtype=torch.float16, block_k=None):
    """A weight with groups of no, one and two values, and its dense form."""
    kept = (torch.rand(n, k // 4, 4, device=device).argsort(-1) < 2).view(n, k) & (
        torch.rand(n, k, device=device) < 0.7
    )
    dense = small_integers(device, n, k, dtype=dtype) * kept
    return fuser.sparsify(dense, block_k=block_k), dense


def check_exact(function, x, sparse, dense, *others, schedule=None, kernels=("matmul",)):
    jitted = fuser.jit(function, schedule=schedule)
    plan = jitted.plan(x, sparse, *others)
    assert tuple(kernel.scheduler for kernel in plan.kernels) == kernels
    assert "wgmma.mma_async.sp" in plan.kernels[-1].ptx
    result = jitted(x, sparse, *others)
    assert torch.equal(result, function(*(y.double() for y in (x, dense, *others))).to(result.dtype))


@pytest.mark.parametrize("block_k", [32, 64, 128])
@pytest.mark.parametrize(("dtype", "m"), [(torch.float16, 3), (torch.bfloat16, 150)])
def test_16_bit(device, dtype, m, block_k):
    check_exact(F.linear, small_integers(device, m, 1064, dtype=dtype), *pruned(device, 200, 1064, dtype, block_k))


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 8), (5, 17, 48), (33, 65, 136)])
def test_empty_groups_and_padding_multiply_as_zeros(device, m, n, k):
    """Both have the nibble 0, which the PTX manual leaves undefined."""
    _, dense = pruned(device, n, k)
    dense[::2] = 0
    check_exact(F.linear, small_integers(device, m, k), fuser.sparsify(dense), dense)


@pytest.mark.parametrize(
    "schedule",
    [
        *(MatmulSchedule((64, n, 64), (64, n, 64), split_k=1) for n in (8, 24, 40, 56)),
        MatmulSchedule((128, 256, 64), (64, 256, 64), cluster=(2, 1)),
        MatmulSchedule((256, 192, 64), (128, 192, 64), cluster=(1, 2)),
        MatmulSchedule((128, 128, 128), ping_pong=True, cluster=(2, 2)),
        MatmulSchedule((64, 16, 256), (64, 16, 128), split_k=3, half_sm=True),
    ],
    ids=repr,
)
def test_pinned_schedules(device, schedule):
    check_exact(F.linear, small_integers(device, 300, 840), *pruned(device, 328, 840), schedule=schedule)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: w @ x.T,
        lambda x, w: x.T.contiguous().T @ w.T,
        lambda x, w: F.linear(x.view(2, 20, 256), w).view(2, 20, 3, 64).transpose(1, 2).contiguous(),
        lambda x, w: F.linear(x[:, 64:192], w[64:, 64:192]),
    ],
)
def test_views(device, function):
    x, (sparse, dense) = small_integers(device, 40, 256), pruned(device, 192, 256)
    jitted = fuser.jit(function)
    assert not jitted.plan(x, sparse).notes
    assert torch.equal(jitted(x, sparse), function(x.double(), dense.double()).half())


def test_activations_that_are_not_k_major(device):
    check_exact(lambda x, w: w @ x, small_integers(device, 264, 72), *pruned(device, 130, 264))


@pytest.mark.parametrize(
    "function", [lambda x, w: x @ w, lambda x, w: x @ w[8:].T, lambda x, w: x.float() @ w.float().T]
)
def test_other_products_use_the_dense_values(device, function):
    x, (sparse, dense) = small_integers(device, 8, 128), pruned(device, 128, 128)
    assert torch.equal(fuser.jit(function)(x, sparse).double(), function(x.double(), dense.double()).double())


@pytest.mark.parametrize("m", [4, 72])
def test_epilogues(device, m):
    def layer(x, gate, up, bias, residual):
        return F.silu(F.linear(x, gate, bias) / 16) * F.linear(x, up) + residual

    weights = (pruned(device, 136, 256)[0] for _ in range(2))
    args = randn(device, m, 256), *weights, randn(device, 136), randn(device, m, 136)
    check_close(layer, *args, kernels=["matmul"])


@pytest.mark.parametrize(
    ("x_format", "w_format", "block_k"),
    [
        (Int8(), Int8(), 64),
        (Int8(), Int8(), 256),
        (FP8((1, -1)), FP8((1, -1)), 128),
        (FP8(), FP8((128, 128)), 64),
        (None, FP8((128, 128)), 128),
        (None, Int8(), 64),
    ],
    ids=repr,
)
@pytest.mark.parametrize("m", [7, 130])
def test_8_bit(device, x_format, w_format, block_k, m):
    x = quantized(device, x_format, m, 1104) if x_format else randn(device, m, 1104, dtype=torch.bfloat16)
    w = fuser.sparsify(quantized(device, w_format, 200, 1104), prune=True, block_k=block_k)
    check_close(F.linear, x, w, kernels=["matmul"])


def test_activations_whose_groups_are_narrower_than_the_metadata_are_dequantized(device):
    w = fuser.sparsify(quantized(device, FP8((128, 128)), 128, 512), prune=True, block_k=256)
    check_close(F.linear, quantized(device, FP8(), 8, 512), w, kernels=["pointwise", "matmul"])


def test_plain_int8_sums_are_exact(device):
    x = torch.randint(-128, 128, (40, 512), dtype=torch.int8, device=device)
    check_exact(
        lambda x, w: fuser.fused_multiply_sum(x[:, None], w[None], (2,)), x, *pruned(device, 72, 512, torch.int8)
    )


def test_a_product_outside_a_fusion(device):
    x, (sparse, dense) = small_integers(device, 5, 64), pruned(device, 24, 64)
    assert torch.equal(F.linear(x, sparse), F.linear(x.double(), dense.double()).half())


@pytest.mark.parametrize(
    ("target", "schedule", "message"),
    [
        ("a100", None, "Sparse24.* needs sm_90a"),
        ("h100", fuser.GemvSchedule(), "not sparse"),
        ("h100", MatmulSchedule((128, 128, 64)), r"K must be one of \[128, 256, 512\]"),
        ("h100", MatmulSchedule(swap=False), "sparse operand must be A"),
    ],
)
def test_refusals(target, schedule, message):
    w = fuser.sparsify(meta(256, 256), block_k=128)
    with pytest.raises(fuser.ScheduleError, match=message):
        fuser.jit(F.linear, schedule=schedule).plan(meta(8, 256), w, target=target)
