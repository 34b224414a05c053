"""Quantizers as kernels. The reference is the same format evaluated through torch, and upstream's own vectors."""

import math

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser import FP8, MXFP4, NVFP4, Int8, UInt4
from fuser.ir import FUNCTIONS
from tests.helpers import assert_same_bits, guarded, in_torch, meta, needs_gpu, randn, small_integers, vector_cases

ROW_GROUPS = [FP8(), UInt4(), MXFP4(), NVFP4()]
FORMATS = [*ROW_GROUPS, FP8((128, 128)), FP8((1, -1)), FP8((-1, -1)), Int8(), Int8((-1, -1))]


def round_trip(x, format, **options):
    q = fuser.quantize(x, format, **options)
    return q, q.dequantize()


def check_bits(function, *args, kernels=None, schedule=None, **kwargs):
    jitted = fuser.jit(function, schedule=schedule)
    if kernels is not None:
        assert [kernel.scheduler for kernel in jitted.plan(*args, **kwargs).kernels] == kernels
    results = jitted(*args, **kwargs)
    assert_same_bits(results, in_torch(function, *args, **kwargs))
    return results


def given_scale(format):
    """Options under which no format needs a pass of its own over the whole tensor."""
    return {"tensor_scale": 0.01} if "tensor_scale" in format.options else {}


@pytest.mark.parametrize(
    ("file", "format"),
    [("fp8_row", FP8()), ("fp8_block", FP8((128, 128))), ("uint4_group", UInt4), ("fp4_group", MXFP4)],
)
def test_lmdeploys_vectors(device, file, format):
    for case in vector_cases(file):
        own = format(int(case["group_size"])) if "group_size" in case else format
        bits = case["rbits"].to(device) if "rbits" in case else None
        q, values = fuser.jit(round_trip)(guarded(case["x"].to(device)), own, random_bits=bits)
        scale = case["scale"].T if file == "fp8_row" else case["scale"]
        assert_same_bits((q.codes, q.scale, q.zero, values), (case["q"], scale, case.get("zero"), case["dequant"]))


def test_comfy_kitchens_vectors(device):
    for case in vector_cases("nvfp4_comfy"):
        q, (rows, columns) = fuser.quantize(case["x"].to(device), NVFP4()), case["x"].shape
        assert_same_bits(
            (q.codes, q.scale, q.tensor_scale), (case["weight"], case["weight_scale"], case["weight_scale_2"])
        )
        wide = fuser.QuantizedTensor(q.format, q.codes, q.scale, q.shape, torch.float32, tensor_scale=q.tensor_scale)
        assert_same_bits(wide.dequantize(), case["dequant"][:rows, :columns])


def codec(name, *args):
    fusion = fuser.ir.Fusion(name)
    inputs = [fusion.add_input(f"x{i}", x.shape, x.dtype) for i, x in enumerate(args)]
    fusion.add_output(fuser.ir.elementwise(name, *inputs))
    return fuser.jit(fusion)(*args)


def test_lmdeploys_e2m1_vectors(device):
    (case,) = vector_cases("e2m1")
    x, bits = case["x"].to(device), case["rbits"].to(device)
    assert_same_bits(codec("to_e2m1", x).byte(), case["code_nearest"])
    assert_same_bits(codec("to_e2m1_stochastic", x, bits).byte(), case["code_stochastic"])
    assert_same_bits(codec("from_e2m1", torch.arange(16, device=device)), case["decode_table"])


def every_half(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


@pytest.mark.parametrize("name", ["round_to_int", "biased_exponent", "to_e2m1", "to_e2m1_stochastic"])
def test_encoders_on_every_float16_and_its_neighbours(device, name):
    exact = every_half(torch.float16).float()
    x = torch.cat([exact, exact.nextafter(2 * exact), exact.nextafter(0 * exact), exact * 1e6])
    args = (x.masked_fill(x.isnan(), math.nan), torch.randint(-(2**31), 2**31, x.shape).int())[: FUNCTIONS[name].arity]
    assert_same_bits(codec(name, *(x.to(device) for x in args)), FUNCTIONS[name].reference(*args))


def test_a_shared_divisor_gives_ieee_quotients(device):
    scale = torch.rand(256, 1).add(1) * 2.0 ** torch.linspace(-149, 126, 256).round()[:, None]
    scale[:3, 0] = torch.tensor([0, math.inf, 2 - 2.0**-23])
    x = (torch.randn(256, 1024) * 8 * scale.nan_to_num(posinf=1).clamp(min=1e-45)).to(device)
    x[:, :4] = torch.tensor([0.0, -0.0, math.inf, -math.inf])
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]) * scale.nan_to_num(posinf=1)
    x[:, 4:25] = torch.cat([ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties)], 1)
    expected = FUNCTIONS["scaled_to_e2m1"].reference(x.cpu(), scale)
    assert_same_bits(codec("scaled_to_e2m1", x, scale.to(device))[1:], expected[1:])
    assert_same_bits(codec("quotient", x, scale.to(device)), x.cpu() / scale)


@pytest.mark.parametrize("target", ["h100", "a100"])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_casts_with_and_without_the_instructions(device, target, dtype):
    def casts(x, codes):
        return x.to(dtype), codes.float()

    exact = every_half(torch.float16).float()
    args = torch.cat([exact, exact.nextafter(2 * exact), exact * 3]), torch.arange(256).byte().view(dtype)
    with fuser.simulate(target):  # Tensors on a GPU run there, so this only changes the target of those on the CPU.
        check_bits(casts, *(x.to(device if target == "h100" else "cpu") for x in args))


@pytest.mark.parametrize("format", FORMATS, ids=repr)
@pytest.mark.parametrize(
    ("shape", "dtype"), [((130, 1728), torch.bfloat16), ((3, 5, 77), torch.float32), ((256,), torch.float16)]
)
def test_every_format(device, format, shape, dtype):
    x = randn(device, *shape, dtype=dtype)
    q, values = check_bits(round_trip, x, format)
    assert_same_bits(q.dequantize(), values)
    assert (values - x).norm() < (0.16 if q.codes.dtype == torch.uint8 else 0.03) * x.norm()


@pytest.mark.parametrize("format", [*ROW_GROUPS, FP8((128, 128))], ids=repr)
@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[1::2, 3:], lambda x: x[:1].expand(9, -1)])
def test_any_strides(device, format, view):
    x = view(randn(device, 136, 264))
    assert_same_bits(fuser.quantize(x, format), in_torch(fuser.quantize, x.contiguous(), format))


@pytest.mark.parametrize(
    "format", [UInt4(8), UInt4(256), MXFP4(8), MXFP4(256), FP8((1, 32), torch.float8_e5m2)], ids=repr
)
def test_group_sizes(device, format):
    check_bits(round_trip, randn(device, 9, 1728), format, kernels=["reduction"])


@pytest.mark.parametrize("format", [MXFP4(), NVFP4()], ids=repr)
def test_stochastic_rounding_is_unbiased(device, format):
    x = torch.tensor([6.0, *[1.1] * 15], device=device).repeat(64, 16)
    bits = torch.randint(-(2**31), 2**31, x.shape, device=device).int()
    _, values = check_bits(round_trip, x, format, random_bits=bits)
    assert values[x < 6].mean().item() == pytest.approx(1.1, abs=0.01)


@pytest.mark.parametrize("format", FORMATS, ids=repr)
def test_empty_tensors(device, format):
    for shape in ((0, 128), (4, 0)):
        assert check_bits(round_trip, randn(device, *shape), format)[1].shape == shape


@pytest.mark.parametrize("format", [*FORMATS, FP8((1, -1), torch.float8_e5m2)], ids=repr)
def test_zero_and_tiny_scales_stay_finite(device, format):
    rows = torch.randn(4, 256)
    rows[1], rows[2], rows[3, ::2] = 0, 1e-36, 0
    for x in (rows, rows[1:3], rows[1:2]):
        q, values = check_bits(round_trip, x.to(device, torch.bfloat16), format)
        assert all(part.float().isfinite().all() for part in (*q.parts.values(), values))
        assert not values.cpu()[x == 0].any()


def test_a_uint4_group_of_one_sign_keeps_its_values(device):
    rising = torch.arange(15.0, 23)
    x = torch.stack([rising, -rising, torch.full((8,), 3.0)]).to(device, torch.float16)
    q, values = fuser.jit(round_trip)(x, UInt4(8))
    assert ((values - x).abs() <= 0.51 * q.scale).all()
    assert q.scale.max() < 1.5


@pytest.mark.parametrize(("format", "options"), [(MXFP4(16), {}), (NVFP4(), {"tensor_scale": 1.0})], ids=repr)
def test_fp4_ties_go_to_the_even_code(device, format, options):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], device=device)
    _, values = fuser.jit(round_trip)(torch.cat([ties, -ties])[None], format, **options)
    assert values[0].tolist() == [sign * size for sign in (1, -1) for size in (0, 1, 1, 2, 2, 4, 4, 6)]


def test_nvfp4_padding_is_written_as_zeros_and_never_read(device):
    q, values = fuser.jit(round_trip)(randn(device, 130, 48), NVFP4())
    scales = q.scale.view(torch.uint8)
    is_real = (scales != 0) & (scales != 0x7F)
    assert is_real.sum() == scales.count_nonzero() == 130 * 3
    assert not q.codes[130:].any()
    scales[~is_real], q.codes[130:] = 0x7F, 0xFF
    assert_same_bits(q.dequantize(), values)


@pytest.mark.parametrize("format", [FP8((1, -1)), Int8(), *ROW_GROUPS], ids=repr)
def test_rows_of_nan_leave_the_others_alone(device, format):
    x = randn(device, 8, 256)
    clean = fuser.jit(round_trip)(x, format, **given_scale(format))[1]
    x[5:] = math.nan
    assert_same_bits(fuser.jit(round_trip)(x, format, **given_scale(format))[1][:5], clean[:5])


@pytest.mark.parametrize("format", [FP8(), UInt4(), UInt4(64), MXFP4()], ids=repr)
def test_a_short_last_group_has_its_own_scale(device, format):
    x = randn(device, 3, 1728 + 8)
    x[:, 1664:] *= 2**-6
    whole, tail = (fuser.quantize(part, format).dequantize() for part in (x, x[:, 1664:]))
    assert_same_bits(whole[:, 1664:], tail)


@pytest.mark.parametrize("format", FORMATS, ids=repr)
def test_quantizing_behind_a_norm_gives_the_bytes_of_the_stored_result(device, format):
    def add_norm_quantize(x, residual, w):
        hidden = x + residual
        normed = F.rms_norm(hidden, w.shape, w)
        return hidden, normed, fuser.quantize(normed, format, **given_scale(format))

    args = randn(device, 1, 37, 1536), randn(device, 1, 37, 1536), randn(device, 1536)
    _, normed, q = fuser.jit(add_norm_quantize)(*args)
    assert_same_bits(q, in_torch(fuser.quantize, normed, format, **given_scale(format)))
    assert len(fuser.jit(add_norm_quantize).plan(*args).kernels) == 1


@pytest.mark.parametrize("format", [NVFP4(), FP8((-1, -1))], ids=repr)
def test_a_tensor_wide_scale_costs_one_more_pass_and_no_large_intermediate(format):
    kernels = fuser.jit(fuser.quantize).plan(meta(8192, 7168), format, target="h100").kernels
    assert len(kernels) == 3
    assert all(window.buffer.layout.span < 2**12 for kernel in kernels[:2] for window in kernel.segment.writes.values())


@pytest.mark.parametrize("shape", [(33, 8), (3, 1, 40), (2, 5, 16)])
def test_tiled_scales_of_one_row_or_one_column(device, shape):
    q, _ = check_bits(round_trip, randn(device, *shape), NVFP4())
    check_bits(fuser.QuantizedTensor.dequantize, q)


def test_nvfp4s_dequantized_copy_comes_from_the_quantizers_kernel():
    plan = fuser.jit(round_trip).plan(meta(4096, 4096), NVFP4(), target="h100")
    assert [math.prod(kernel.segment.shape) == 4096**2 for kernel in plan.kernels] == [True, False, True]


def test_packed_codes_read_their_groups_scales_from_an_earlier_kernel(device):
    def normalise(x):
        return fuser.quantize(x - x.amax(-1, keepdim=True), NVFP4())

    check_bits(normalise, randn(device, 40, 64))
    assert len(fuser.jit(normalise).plan(meta(4096, 4096), target="h100").kernels) == 4


def test_a_group_that_spans_axes_of_an_earlier_reduction(device):
    check_bits(lambda x: fuser.quantize(x.amax(-1).flatten(1), UInt4()), randn(device, 4, 2, 8, 1))


def test_a_norms_kernel_starts_on_the_tensor_wide_scale(device):
    def norm_quantize(x):
        normed = F.rms_norm(x, x.shape[1:])
        return normed, fuser.quantize(normed, FP8((-1, -1)))

    x = randn(device, 300, 2048)
    normed, q = fuser.jit(norm_quantize)(x)
    assert_same_bits(q, in_torch(fuser.quantize, normed, q.format))
    assert [k.segment.shape[-2:] for k in fuser.jit(norm_quantize).plan(x).kernels][:2] == [(300, 2048), (1, 300)]


@pytest.mark.parametrize("target", ["h100", "a100"])
@pytest.mark.parametrize("format", ROW_GROUPS, ids=repr)
@pytest.mark.parametrize(("m", "n"), [(70, 512), (3, 200)])
def test_row_groups_join_a_matmuls_epilogue(device, target, format, m, n):
    def linear(x, w, bias):
        return round_trip(F.linear(x, w, bias).relu(), format, **given_scale(format))

    args = (small_integers(device if target == "h100" else "cpu", *shape) for shape in ((m, 64), (n, 64), (n,)))
    with fuser.simulate(target):
        check_bits(linear, *args, kernels=["matmul"])


@pytest.mark.parametrize("schedule", [None, fuser.MatmulSchedule(split_k=2)])
def test_swiglu_to_fp8_groups_is_one_kernel(device, schedule):
    def swiglu(x, w):
        gate, up = F.linear(x, w).chunk(2, -1)
        hidden = F.silu(gate) * up
        return hidden, fuser.quantize(hidden, FP8())

    x, w, fused = randn(device, 2, 50, 256), randn(device, 768, 256) / 16, fuser.jit(swiglu, schedule=schedule)
    hidden, q = fused(x, w)
    assert len(fused.plan(x, w).kernels) == 1
    assert_same_bits(q, in_torch(fuser.quantize, hidden, FP8()))
    torch.testing.assert_close(
        hidden.double(),
        F.glu(F.linear(x.double(), w.double()).roll(384, -1)) * F.linear(x.double(), w[:384].double()),
        atol=2e-3,
        rtol=2e-3,
    )


@pytest.mark.parametrize("format", [FP8((128, 128)), Int8(), NVFP4()], ids=repr)
def test_what_an_epilogue_cannot_reduce_gets_its_own_kernel(device, format):
    x, w = small_integers(device, 130, 32), small_integers(device, 520, 32)
    check_bits(lambda x, w: fuser.quantize(x @ w.T, format), x, w)


@pytest.mark.parametrize("format", [*ROW_GROUPS, FP8((128, 128))], ids=repr)
@pytest.mark.parametrize(
    "reader",
    [
        lambda q, x: q.dequantize().T.contiguous(),
        lambda q, x: q.dequantize()[3:, 5:].amax(0),
        lambda q, x: q.dequantize().view(-1, 24) * 2,
        lambda q, x: x @ x.T @ x + q.dequantize(),
        lambda q, x: fuser.quantize(q.dequantize().T, Int8((1, 32))),
    ],
)
def test_dequantized_values_can_be_read_in_any_order(device, format, reader):
    x = small_integers(device, 24, 256).sign()
    check_bits(reader, fuser.quantize(randn(device, 24, 256), format), x)


@pytest.mark.parametrize("format", ROW_GROUPS, ids=repr)
def test_out_is_written_by_the_same_kernel(device, format):
    def overwrite(x, q):
        fuser.quantize(x, format, out=q, **given_scale(format))

    x, q = randn(device, 37, 200), fuser.quantize(randn(device, 37, 200), format)
    q.codes.view(torch.uint8).fill_(0xFF)
    fuser.jit(overwrite)(x, q)
    assert_same_bits(q, in_torch(fuser.quantize, x, format, **given_scale(format)))
    assert len(fuser.jit(overwrite).plan(x, q).kernels) == 1


@needs_gpu
def test_more_than_2_to_the_32_elements(device):
    row = randn(device, 1, 2**16)
    q = fuser.quantize(row.expand(2**16 + 1, -1), FP8())
    assert_same_bits(q.dequantize()[-1:], fuser.quantize(row, FP8()).dequantize())
