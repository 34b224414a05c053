"""Quantized operands in the GEMV and in the matmul. The reference is float64 on the dequantized values."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser import FP8, MXFP4, NVFP4, GemvSchedule, Int8, MatmulSchedule, UInt4
from tests.helpers import check, check_close, exact_values, guarded, in_torch, meta, quantized, randn, small_integers

PACKED = [NVFP4(), MXFP4(), UInt4()]
WEIGHT_FORMATS = [*PACKED, FP8((128, 128)), FP8((1, -1)), Int8()]
MATMUL = MatmulSchedule()


@pytest.mark.parametrize("format", [*WEIGHT_FORMATS, FP8(), FP8((-1, -1), torch.float8_e5m2)], ids=repr)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("m", "schedule"), [(3, GemvSchedule()), (40, MATMUL)], ids=["gemv", "matmul"])
def test_every_weight_format(device, format, dtype, m, schedule):
    x, w = randn(device, m, 1376, dtype=dtype), quantized(device, format, 200, 1376, dtype=dtype)
    check_close(F.linear, x, w, schedule=schedule, kernels=["gemv" if m < 8 else "matmul"])


@pytest.mark.parametrize("format", [*PACKED, FP8((128, 128))], ids=repr)
@pytest.mark.parametrize("schedule", [GemvSchedule(), MATMUL], ids=["gemv", "matmul"])
def test_decoding_gives_the_dequantized_values(device, format, schedule):
    w = quantized(device, format, 48, 256)
    result = fuser.jit(F.linear, schedule=schedule)(torch.eye(256, dtype=w.dtype, device=device), w)
    torch.testing.assert_close(result.T, w.dequantize(), rtol=2**-7 * (format == NVFP4()), atol=0)


@pytest.mark.parametrize(
    "schedule",
    [
        GemvSchedule(warps=1, loads=1, tokens=16),
        GemvSchedule(warps=2, loads=1, tokens=16, rows=64),
        MatmulSchedule((192, 32, 128), (64, 32, 128), split_k=1),
        GemvSchedule(warps=3, loads=2, tokens=8),
        MatmulSchedule((64, 16, 512), (64, 16, 256), split_k=2, half_sm=True),
        MatmulSchedule((64, 8, 256), (64, 8, 64), split_k=1),
        MatmulSchedule((128, 24, 256), (64, 24, 128), split_k=3),
        MatmulSchedule((128, 256, 64), (64, 256, 64), cluster=(2, 1)),
        MatmulSchedule((256, 64, 128), (128, 64, 128), cluster=(1, 2)),
        MatmulSchedule((64, 32, 128), ping_pong=True),
    ],
    ids=repr,
)
@pytest.mark.parametrize("format", [NVFP4(), UInt4(32), FP8()], ids=repr)
def test_pinned_schedules(device, format, schedule):
    check_close(
        F.linear, randn(device, 21, 1088), quantized(device, format, 300, 1088, dtype=torch.float16), schedule=schedule
    )


@pytest.mark.parametrize("format", [UInt4(), UInt4(256), MXFP4(), Int8((1, 64))], ids=repr)
@pytest.mark.parametrize(
    "schedule",
    [MatmulSchedule((64, 16, 512), (64, 16, 256), split_k=3), MatmulSchedule((192, 48, 64), (64, 48, 64), split_k=1)],
    ids=repr,
)
def test_aligned_scales_come_through_the_ring(device, format, schedule):
    def narrowed(x, w):
        return F.linear(x, w[:, :1792])

    args = randn(device, 21, 1792, dtype=torch.bfloat16), quantized(device, format, 200, 2048)
    assert fuser.jit(narrowed, schedule=schedule).plan(*args).kernels[0].step.design.footprint.scale_tiles
    check_close(narrowed, *args, schedule=schedule)


@pytest.mark.parametrize("format", [UInt4(8), MXFP4(256), NVFP4(), Int8((1, 64))], ids=repr)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 17, 249), (130, 19, 16), (5, 1, 1), (0, 8, 32), (2, 8, 0)])
def test_odd_sizes(device, format, m, n, k):
    check_close(F.linear, randn(device, m, k, dtype=torch.bfloat16), quantized(device, format, n, k))


@pytest.mark.parametrize("format", [None, *WEIGHT_FORMATS], ids=repr)
def test_a_gemv_reads_any_alignment_in_place(device, format):
    x = randn(device, 4, 403, dtype=torch.bfloat16)[:, 3:]
    w = quantized(device, format, 70, 400) if format else randn(device, 70, 401, dtype=torch.bfloat16)[:, 1:]
    check_close(F.linear, x, w, schedule=GemvSchedule(), kernels=["gemv"])


@pytest.mark.parametrize("format", [None, NVFP4(), UInt4(), FP8((128, 128))], ids=repr)
@pytest.mark.parametrize(
    ("m", "schedule"), [(2, GemvSchedule()), (48, MatmulSchedule(swap=True))], ids=["gemv", "matmul"]
)
def test_epilogues(device, format, m, schedule):
    def gated(x, w, bias, residual):
        gate, up = F.linear(x, w).chunk(2, -1)
        return F.silu(gate + bias) * up + residual

    x, bias, residual = (randn(device, *shape, dtype=torch.bfloat16) / 8 for shape in ((m, 384), (256,), (m, 256)))
    w = quantized(device, format, 512, 384) if format else randn(device, 512, 384, dtype=torch.bfloat16)
    check_close(gated, x, w, bias, residual, schedule=schedule, roundings=4, kernels=["gemv" if m < 8 else "matmul"])


@pytest.mark.parametrize("m", [2, 40])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x @ w.mT,
        lambda x, w: w @ x.mT,
        lambda x, w: x[0] @ w.mT,
        lambda x, w: F.linear(x, w[1]),
        lambda x, w: F.linear(x, w[2, 16:80]),
        lambda x, w: x[..., 32:] @ w[..., 32:].mT,
        lambda x, w: x[..., :96] @ w,
        lambda x, w: F.linear(x, w.flatten(0, 1)).unflatten(-1, (-1, 32)).transpose(1, 2) * 2,
    ],
)
@pytest.mark.parametrize("format", [NVFP4(), UInt4(32)], ids=repr)
def test_views_and_batches(device, format, function, m):
    check_close(function, randn(device, 3, m, 128, dtype=torch.bfloat16), quantized(device, format, 3, 96, 128))


@pytest.mark.parametrize(("m", "kernels"), [(1, ["gemv"]), (40, ["gemv"]), (300, ["pointwise", "matmul"])])
def test_cards_without_wgmma(m, kernels):
    x, w = randn("cpu", m, 256, dtype=torch.bfloat16), quantized("cpu", NVFP4(), 130, 256)
    with fuser.simulate("a100"):
        check_close(F.linear, x, w, kernels=kernels)


def test_the_plan_says_why_an_operand_is_dequantized_first():
    w = fuser.quantize(meta(256, 512), NVFP4())
    assert "dequantized first: the matmul does not sum over" in str(fuser.jit(torch.matmul).plan(meta(8, 256), w))


@pytest.mark.parametrize("format", WEIGHT_FORMATS, ids=repr)
def test_no_m_makes_a_copy_of_the_weight(format):
    linear, w = fuser.jit(F.linear), fuser.quantize(meta(4096, 4096), format)
    plans = {m: linear.plan(meta(m, 4096), w, target="h100").kernels for m in (1, 8, 16, 17, 64, 1000, 4096)}
    assert all(len(kernels) == 1 for kernels in plans.values())
    assert plans[4096][0].scheduler == "matmul"


def test_nvfp4s_tensor_scale_is_applied_in_fp32(device):
    codes = torch.full((8, 64), 0x77, dtype=torch.uint8, device=device)
    scale = torch.full((128, 8), 448.0, device=device).to(torch.float8_e4m3fn)
    w = fuser.QuantizedTensor(
        NVFP4(), codes, scale, dtype=torch.float16, tensor_scale=torch.tensor(0.001, device=device)
    )
    for m in (1, 40):
        result = F.linear(torch.ones(m, 128, dtype=torch.float16, device=device), w)
        assert result.unique().tolist() == [torch.tensor(128 * 6 * 448 * 0.001).half().item()]


@pytest.mark.parametrize("m", [1, 40])
def test_padding_never_reaches_a_product(device, m):
    x, w = randn(device, m, 48, dtype=torch.bfloat16), quantized(device, NVFP4(), 130, 48)
    clean, scales = F.linear(x, w), w.scale.view(torch.uint8)
    scales[scales == 0], w.codes[130:] = 0x7F, 0xFF
    assert torch.equal(F.linear(x, w), clean)


@pytest.mark.parametrize("m", [1, 40])
def test_extreme_scales_and_fractional_zero_points(device, m):
    x, codes = small_integers(device, m, 64, dtype=torch.bfloat16), torch.randint(256, (4, 32), device=device).byte()
    exponents = torch.tensor([[0], [20], [127], [240]], device=device).byte().expand(4, 2)
    w = fuser.QuantizedTensor(MXFP4(), codes, exponents)
    torch.testing.assert_close(
        F.linear(x, w)[:, 1:], F.linear(x.double(), exact_values(w))[:, 1:].bfloat16(), atol=0, rtol=2**-7
    )
    scale, zero = (torch.rand(4, 2, device=device).mul(top).bfloat16() for top in (1, 15))
    check_close(F.linear, x, fuser.QuantizedTensor(UInt4(32), codes, scale, zero=zero))


@pytest.mark.parametrize(
    ("x_format", "w_format"),
    [(FP8(), FP8((128, 128))), (FP8(), FP8()), (FP8((1, -1)), FP8((1, -1))), (FP8((-1, -1)),) * 2, (Int8(), Int8())],
    ids=repr,
)
@pytest.mark.parametrize(("m", "k"), [(5, 1376), (200, 1368)])
def test_8_bit_by_8_bit(device, x_format, w_format, m, k):
    x, w = quantized(device, x_format, m, k), quantized(device, w_format, 300, k)
    check_close(F.linear, x, w, kernels=["pointwise"] * (2 if k % 16 else 0) + ["matmul"], roundings=1)


@pytest.mark.parametrize(
    "schedule",
    [
        MatmulSchedule((256, 128, 128), (128, 128, 128), cluster=(1, 2), swap=False),
        MatmulSchedule((128, 32, 128), swap=True, split_k=2, half_sm=True),
        MatmulSchedule((64, 64, 128), ping_pong=True, swap=False),
    ],
    ids=repr,
)
def test_pinned_fp8_schedules(device, schedule):
    check_close(
        F.linear, quantized(device, FP8(), 270, 640), quantized(device, FP8((128, 128)), 260, 640), schedule=schedule
    )


def test_deepseeks_recipe_is_a_quantizer_and_one_matmul(device):
    def mlp(x, w):
        gate, up = F.linear(fuser.quantize(x, FP8()), w).chunk(2, -1)
        return fuser.quantize(F.silu(gate) * up, FP8())

    x, w = randn(device, 2, 50, 256, dtype=torch.bfloat16), quantized(device, FP8((128, 128)), 512, 256)
    result, expected = (exact_values(q) for q in (fuser.jit(mlp)(x, w), in_torch(mlp, x, w).to(device)))
    assert [kernel.scheduler for kernel in fuser.jit(mlp).plan(x, w).kernels] == ["reduction", "matmul"]
    assert (result - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(("x_format", "w_format"), list(itertools.permutations([NVFP4(), FP8(), Int8()], 2)), ids=repr)
def test_unlike_formats_multiply_too(device, x_format, w_format):
    check_close(F.linear, quantized(device, x_format, 20, 256), quantized(device, w_format, 64, 256))


def test_fp8_sums_are_promoted(device):
    a = guarded(torch.rand(64, 8192, device=device)).to(torch.float8_e4m3fn)
    product = fuser.jit(lambda a: fuser.fused_multiply_sum(a[:, None], a[None], (2,)))(a)
    torch.testing.assert_close(product.double(), a.double() @ a.double().T, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    "schedule",
    [None, MatmulSchedule(swap=True, split_k=2), MatmulSchedule(instruction_tile=(16, 16, 32))],
    ids=repr,
)
@pytest.mark.parametrize("transposed", [False, True])
def test_int8_sums_are_exact(device, schedule, transposed):
    a, b = (torch.randint(-128, 128, shape, device=device).char() for shape in ((70, 1200), (136, 1200)))
    b = b.T.contiguous() if transposed else b.T
    result = fuser.jit(lambda a, b: torch._int_mm(a, b) // 3, schedule=schedule)(a, b)
    assert torch.equal(result, (a.double() @ b.double()).int() // 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 300, 2500), (11, 129, 64), (20, 40, 136)])
def test_16_bit_gemvs_are_exact(device, dtype, m, n, k):
    x, w, bias = (small_integers(device, *shape, dtype=dtype) for shape in ((m, k), (n, k), (n,)))
    check(F.linear, x, w, bias, exact=True, schedule=GemvSchedule(), kernels=["gemv"])
