"""Matmuls of small integers, which must be exact, over layouts, sizes, strides and batches."""

import pytest
import torch
import torch.nn.functional as F

import fuser
from tests.helpers import check, needs_gpu, operands, randn, small_integers


def matmul(a, b):
    return a @ b


@pytest.mark.parametrize("layout", ["TT", "TN", "NT", "NN"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_layouts(device, layout, dtype):
    a, b = operands(device, layout, 136, 200, 152, dtype)
    assert layout in fuser.jit(matmul).plan(a, b).kernels[0].reasons[0]
    check(matmul, a, b, exact=True, kernels=["matmul"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_result_dtypes(device, dtype):
    check(lambda a, b: (a @ b).to(dtype), *operands(device, "TN", 72, 88, 64), exact=True, kernels=["matmul"])


def test_the_irs_own_ops_give_the_fp32_sum(device):
    @fuser.jit
    def tt(a, b):
        a, b = fuser.broadcast(a, (False, False, True)), fuser.broadcast(b, (True, False, False))
        return fuser.fused_multiply_sum(a, b, (1,))

    a, b = operands(device, "TT", 64, 64, 256, make=randn)
    torch.testing.assert_close(tt(a, b), (a.double() @ b.double()).float(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("layout", ["TT", "TN", "NT", "NN"])
@pytest.mark.parametrize("size", [(1, 17, 249), (67, 1, 33), (1, 1, 1), (5, 7, 1), (65, 129, 67), (1, 64, 128)])
def test_ragged_sizes(device, layout, size):
    check(matmul, *operands(device, layout, *size), exact=True)


def test_every_term_of_a_ragged_sum_counts(device):
    a, b = (torch.ones(shape, dtype=torch.float16, device=device) for shape in ((1, 249), (249, 17)))
    assert fuser.jit(matmul)(a, b).tolist() == [[249.0] * 17]


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((3, 40, 64), (3, 64, 24)),
        ((3, 40, 64), (64, 24)),
        ((40, 64), (3, 64, 24)),
        ((2, 1, 16, 32), (1, 3, 32, 8)),
        ((2, 1, 2, 1, 8, 16), (2, 3, 2, 2, 16, 8)),
        ((64,), (3, 64, 24)),
        ((3, 40, 64), (64,)),
        ((64,), (64,)),
    ],
)
def test_batches_broadcast(device, a_shape, b_shape):
    check(matmul, small_integers(device, *a_shape), small_integers(device, *b_shape), exact=True, kernels=["matmul"])


def test_heads_inside_rows_are_read_in_place(device):
    q, k = small_integers(device, 2, 24, 3, 32), small_integers(device, 2, 40, 3, 32)
    check(lambda q, k: q.transpose(1, 2) @ k.permute(0, 2, 3, 1), q, k, exact=True, kernels=["matmul"])


@pytest.mark.parametrize(
    ("equation", "a_shape", "b_shape"),
    [
        ("mk,nk->nm", (24, 32), (40, 32)),
        ("bshd,hdn->bsn", (2, 8, 4, 16), (4, 16, 24)),
        ("mjk,kjn->mn", (8, 3, 5), (5, 3, 8)),
        ("bmk,kn->nbm", (2, 16, 32), (32, 8)),
        ("mj,kn->mn", (8, 4), (6, 8)),
    ],
)
def test_einsum(device, equation, a_shape, b_shape):
    a, b = small_integers(device, *a_shape), small_integers(device, *b_shape)
    check(lambda a, b: torch.einsum(equation, a, b), a, b, exact=True)


def test_windows_of_larger_tensors(device):
    a, b = (torch.full((128, 128), float("nan"), dtype=torch.float16, device=device) for _ in range(2))
    a[8:72, 16:80], b[32:96, 64:] = operands(device, "TT", 64, 64, 64)
    check(matmul, a[8:72, 16:80], b[32:96, 64:], exact=True, kernels=["matmul"])


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, 3:],
        lambda x: x[0, :, ::2],
        lambda x: x[0, 0, 0].expand(3, 3),
        lambda x: x[0, :1].expand(16, 64),
        lambda x: x[:1].expand(3, 8, 64),
        lambda x: x[..., 1:33],
        lambda x: x.flatten().unfold(0, 32, 8),
    ],
)
def test_strided_operands(device, view):
    a = view(small_integers(device, 2, 8, 64))
    check(F.linear, a, small_integers(device, 24, a.shape[-1]), exact=True)
    check(lambda a, w: w @ a.mT, a, small_integers(device, 24, a.shape[-1]), exact=True)


def test_alignment_is_checked_on_every_call(device):
    linear = fuser.jit(F.linear)
    buffer, w, bias = (small_integers(device, *shape, dtype=torch.bfloat16) for shape in ((4104,), (64, 64), (72,)))
    for start, bias_start in ((0, 0), (1, 0), (0, 1), (4, 4), (0, 0)):
        args = buffer[start : start + 4096].view(64, 64), w, bias[bias_start : bias_start + 64]
        assert torch.equal(linear(*args), F.linear(*(x.double() for x in args)).bfloat16())


@pytest.mark.parametrize("size", [(0, 16, 128), (16, 0, 128), (16, 24, 0)])
def test_empty_tensors(device, size):
    check(lambda a, b, c: (a @ b + c).relu(), *operands(device, "TN", *size), randn(device, size[1]), exact=True)


def test_rows_more_than_4_gigabytes_apart(device):
    storage = torch.empty(2**31 + 64, dtype=torch.float16, device=device)
    a = storage.as_strided((3, 64), (2**30, 1)).copy_(small_integers(device, 3, 64))
    w = small_integers(device, 64, 64)
    assert torch.equal(fuser.jit(lambda a, w: a @ w + a)(a, w), (a.double() @ w.double() + a).half())


def test_more_batches_than_a_grid_axis_holds(device):
    check(matmul, small_integers(device, 65537, 8, 8), small_integers(device, 65537, 8, 8), exact=True)


@needs_gpu
@pytest.mark.parametrize("layout", ["TT", "TN", "NT", "NN"])
@pytest.mark.parametrize("size", [(2048, 3456, 512), (4099, 2056, 1000), (33, 50257, 96)])
def test_many_waves(device, layout, size):
    check(matmul, *operands(device, layout, *size), exact=True)


@needs_gpu
def test_a_result_of_more_than_2_to_the_31_elements(device):
    a, b = operands(device, "TN", 2**16 + 8, 2**15, 16)
    result = fuser.jit(matmul)(a, b)
    assert torch.equal(result[-200:], a[-200:] @ b)
    assert not result.isnan().any()


def test_fp32_operands_go_to_torch_and_the_plan_says_so(device):
    a, b = operands(device, "TN", 24, 40, 16, torch.float32)
    check(lambda a, b: (a @ b).relu(), a, b, exact=True, kernels=["torch", "pointwise"])
    assert "if torch allows tf32" in str(fuser.jit(matmul).plan(a, b))


@pytest.mark.parametrize("layout", ["TT", "TN", "NT", "NN"])
def test_tf32_rounds_its_operands_to_nearest(device, layout, allow_tf32):
    a, b = operands(device, layout, 72, 88, 100, torch.float32)
    a *= 1 - 2**-13  # Rounding undoes this, and cutting the low bits off would not.
    jitted = fuser.jit(matmul)
    assert not torch.equal(jitted(a, b), a.round() @ b)
    allow_tf32()
    assert jitted.plan(a, b).kernels[-1].scheduler == "matmul"
    assert torch.equal(jitted(a, b).double(), a.round().double() @ b.double())
