"""`fuser.ops.gemm_w8a8` and `nvfp4_linear`."""

import pytest
import torch

import fuser
from fuser import MatmulSchedule
from fuser.ops import gemm_w8a8, nvfp4_linear, w8a8
from tests.helpers import in_torch, meta, randn, vector_cases

AMPERE = MatmulSchedule(instruction_tile=(16, 16, 32))


def int8(device, *shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8, device=device)


def assert_rounded(result, exact, dtype=torch.float16):
    """Within one rounding of the exact value, and the error of fp32 arithmetic before it."""
    assert result.dtype == dtype
    limit = (torch.finfo(dtype).eps / 2 + 1e-6) * exact.abs() + 1e-6 * exact.abs().max()
    assert ((result.double() - exact).abs() <= limit).all()


@pytest.fixture
def pin(monkeypatch):
    return lambda schedule: monkeypatch.setattr(w8a8, "planned", type(w8a8.planned)(w8a8.planned.source, schedule))


@pytest.mark.parametrize("schedule", [None, AMPERE], ids=["hopper", "ampere"])
def test_w8a8_vectors(device, pin, schedule):
    pin(schedule)
    for v in vector_cases("w8a8", device):
        result = gemm_w8a8(v["a"], v["w"], v["c"], v["alpha"].item(), v["beta"].item())
        assert result is v["c"]
        assert_rounded(result, v["out_exact"])


@pytest.mark.parametrize(
    "schedule",
    [
        None,
        AMPERE,
        MatmulSchedule((128, 128, 128), ping_pong=True, cluster=(2, 1)),
        MatmulSchedule((64, 16, 256), swap=True, split_k=2, half_sm=True),
    ],
    ids=repr,
)
def test_w8a8_with_every_option(device, pin, schedule):
    pin(schedule)
    x, w = int8(device, 3, 50, 1040)[..., :1024], int8(device, 200, 1024)
    tokens, channels = torch.rand(3, 50, 1, device=device), randn(device, 200)
    bias, whole = randn(device, 200, dtype=torch.bfloat16), randn(device, 3, 50, 208, dtype=torch.bfloat16)
    before, out = whole.clone(), whole[..., :200]
    exact = x.double() @ w.double().T * tokens * channels / 4096 + bias + 0.5 * out.double()
    gemm_w8a8(x, w, out, 2**-12, 0.5, token_scale=tokens, channel_scale=channels, bias=bias)
    assert_rounded(out, exact, torch.bfloat16)
    assert torch.equal(whole[..., 200:], before[..., 200:])


@pytest.mark.parametrize("shape", [(249,), (1, 249), (5, 0), (0, 16)])
def test_w8a8_odd_sizes(device, shape):
    x, w = int8(device, *shape), int8(device, 17, shape[-1])
    result = gemm_w8a8(x, w, alpha=torch.tensor([0.25], device=device), out_dtype=torch.bfloat16)
    assert torch.equal(result, (x.double() @ w.double().T / 4).bfloat16())


def test_w8a8_scales_before_it_narrows_and_only_reads_out_for_beta(device):
    x = torch.full((8, 128), 127, dtype=torch.int8, device=device)
    out = torch.full((8, 8), float("nan"), dtype=torch.float16, device=device)
    assert (gemm_w8a8(x, x, out, 2**-10) == 2016).all()


@pytest.mark.parametrize(("target", "name"), [("h100", "hopper_w8a8"), ("a100", "ampere_w8a8")])
def test_w8a8_is_one_handwritten_kernel(target, name):
    x, scale = meta(4096, 4096, dtype=torch.int8), meta(4096, dtype=torch.float32)
    (kernel,) = w8a8.planned.plan(x, x, None, 1.0, None, scale, scale, meta(4096), None, target=target).kernels
    assert kernel.binary.entry == f"fuser_{name}"
    assert kernel.resources.spilled_bytes == 0


def test_w8a8_in_a_fusion_gets_a_generated_epilogue(device):
    fused = fuser.jit(lambda x, w: gemm_w8a8(x, w, alpha=2**-8).relu())
    x, w = int8(device, 24, 64), int8(device, 40, 64)
    assert [(kernel.scheduler, kernel.handwritten) for kernel in fused.plan(x, w).kernels] == [("matmul", None)]
    assert_rounded(fused(x, w), (x.double() @ w.double().T / 256).relu())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": meta(4, 32)}, "`input` must be int8, not float16"),
        ({"weight": meta(8, 32, dtype=torch.uint8)}, "`weight` must be int8, not uint8"),
        ({"weight": meta(8, 16, dtype=torch.int8)}, r"`input` must have shape \[..., 16\], not \[4, 32\]"),
        ({"beta": 1}, "`beta` .* no `out`"),
        ({"out": meta(8, 4)}, r"`out` must have shape \[4, 8\]"),
        ({"out": meta(4, 8), "out_dtype": torch.bfloat16}, "`out` must be bfloat16, not float16"),
        ({"out_dtype": torch.int32}, "`out_dtype` must be"),
        ({"token_scale": meta(8)}, r"`token_scale` must have shape \[4\] or \[4, 1\], not \[8\]"),
        ({"channel_scale": 0.5}, "`channel_scale` must be a plain tensor, not float"),
        ({"alpha": meta(8)}, "`alpha` must have shape"),
        (dict.fromkeys(["input", "weight"], meta(1, 2**17, dtype=torch.int8)), "K must be at most 131071"),
    ],
)
def test_w8a8_refusals(change, message):
    with pytest.raises(fuser.ArgumentError, match=message):
        gemm_w8a8(**{"input": meta(4, 32, dtype=torch.int8), "weight": meta(8, 32, dtype=torch.int8)} | change)


def test_nvfp4_vectors(device):
    for v in vector_cases("nvfp4_gemv", device):
        result = nvfp4_linear(v["x"], v["weight"], v["weight_scale"], v["weight_scale_2"], v.get("bias"))
        assert_rounded(result, v["out_exact"], torch.bfloat16)


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 20)])
def test_nvfp4_reads_the_high_nibble_first_and_multiplies_by_tiled_scales(device, leading):
    """Byte 0x21 at block scale 1 and tensor scale 4 is (4, 2). Each of 130 rows has a block scale of its own."""
    blocks = (torch.arange(130) % 100 + 8).to(torch.uint8)
    rows, tiled = torch.arange(130), torch.full((256 * 4,), 0x7F, dtype=torch.uint8)
    tiled[512 * (rows // 128) + 16 * (rows % 32) + 4 * (rows % 128 // 32)] = blocks
    x = torch.zeros(*leading, 16, dtype=torch.bfloat16)
    x[..., :2] = torch.tensor([1.0, 0.5])
    parts = torch.full((130, 8), 0x21, dtype=torch.uint8), tiled.view(256, 4), torch.tensor(4.0)
    result = nvfp4_linear(*(part.to(device) for part in (x, *parts)))
    expected = (4 + 2 * 0.5) * blocks.view(torch.float8_e4m3fn).float()
    assert torch.equal(result.cpu(), expected.bfloat16().expand(*leading, 130))


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, torch.zeros(1, 64), "`input` must be float16 or bfloat16"),
        (1, torch.zeros(256, 64, dtype=torch.uint8), r"`packed_weight` must have shape \[N, 32\]"),
        (2, torch.zeros(64, 16, dtype=torch.uint8), r"`block_scales` must have shape \[256, 4\], not \[64, 16\]"),
        (3, torch.ones(2), "`tensor_scale` must have shape"),
        (3, 1.0, "`tensor_scale` must be a plain tensor"),
        (4, torch.zeros(256), "`bias` must be bfloat16"),
    ],
)
def test_nvfp4_refusals(position, value, message):
    x = torch.randn(256, 64, dtype=torch.bfloat16)
    args = [x, *in_torch(fuser.quantize, x, fuser.NVFP4()).parts.values(), None]
    args[position] = value
    with pytest.raises(fuser.ArgumentError, match=message):
        nvfp4_linear(*args)
