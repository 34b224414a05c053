"""`quantize` and `QuantizedTensor` on CPU tensors, which are evaluated through torch."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser import FP8, MXFP4, NVFP4, ArgumentError, Int8, IRError, QuantizedTensor, TraceError, UInt4
from fuser.arguments import describe
from fuser.ir.arithmetic import MultiplySum
from fuser.ir.quantization import Dequantize
from fuser.tracing.traced import trace

# With each format, its worst error as a share of the tensor's largest magnitude.
ERRORS = {
    FP8(): 1 / 16,
    FP8((128, 128)): 1 / 16,
    FP8((1, -1), torch.float8_e5m2): 1 / 8,
    FP8((-1, -1)): 1 / 16,
    Int8(): 1 / 250,
    Int8((-1, -1)): 1 / 250,
    UInt4(32): 1 / 14,
    MXFP4(): 1 / 4,
    NVFP4(): 1 / 5,
}
formats = pytest.mark.parametrize("format", ERRORS, ids=repr)


def quantized(format, *shape, dtype=torch.float32):
    return fuser.quantize(torch.randn(shape or (6, 160)).to(dtype), format)


def assert_same_bytes(a, b):
    assert type(a) is type(b) is QuantizedTensor
    assert (a.format, a.shape, a.dtype) == (b.format, b.shape, b.dtype)
    for name in a.__tensor_flatten__()[0]:
        first, second = (getattr(q, name) for q in (a, b))
        assert (first.dtype, first.stride()) == (second.dtype, second.stride())
        torch.testing.assert_close(first, second, rtol=0, atol=0)


def fusion_of(function, *args):
    return trace(function, describe(args, []), ()).fusion


@formats
@pytest.mark.parametrize("shape", [(6, 160), (2, 3, 37), (70,), (0, 128)])
def test_round_trip(format, shape):
    x = torch.randn(shape)
    q = fuser.quantize(x, format)
    assert (q.shape, q.dtype, q.format, q.requires_grad) == (x.shape, x.dtype, format, False)
    values = q.dequantize()
    assert type(values) is torch.Tensor
    torch.testing.assert_close(values, x, rtol=0, atol=ERRORS[format] * max(x.abs().flatten().tolist(), default=0))
    again = QuantizedTensor(format, q.codes, q.scale, shape, x.dtype, q.zero, q.tensor_scale)
    assert torch.equal(again.dequantize(), values)


@formats
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fusing_changes_no_byte(format, dtype):
    def block(x, w):
        y = F.rms_norm(x, (160,), w)
        q = fuser.quantize(y, format)
        return y, {"q": q}, q.scale, q.dequantize()

    x, w = torch.randn(6, 160).to(dtype), torch.nn.Parameter(torch.randn(160).to(dtype))
    for grad_mode in (torch.enable_grad, torch.no_grad):
        with grad_mode():
            y, results, scale, values = fuser.jit(block)(x, w)
        assert_same_bytes(results["q"], fuser.quantize(y, format))
        assert scale is results["q"].scale
        assert not scale.requires_grad
        torch.testing.assert_close(values, results["q"].dequantize(), rtol=0, atol=0)


def test_fp8_groups_are_stored_group_major():
    x = torch.randn(6, 256)
    q = fuser.quantize(x, FP8())
    assert q.scale.stride() == (1, 8)
    assert torch.equal(q.scale, x.view(6, 2, 128).abs().amax(-1) / 448)


def test_options():
    x = torch.tensor([[1.0, -2.0, 300.0, 0.26]])
    for scale in (0.5, torch.tensor([0.5])):
        assert fuser.quantize(x, Int8((-1, -1)), tensor_scale=scale).codes.tolist() == [[2, -4, 127, 1]]
        q = fuser.quantize(x, NVFP4(), tensor_scale=scale)
        assert fuser.quantize(-x, NVFP4(), tensor_scale=scale, out=q).tensor_scale.item() == 0.5
    x = torch.tensor([4.0, *[1.125] * 31]).repeat(64, 1)
    bits = torch.randint(-(2**31), 2**31, x.shape, dtype=torch.int32).view(torch.uint32)
    assert fuser.quantize(x, MXFP4()).dequantize()[:, 1:].mean() == 1
    assert fuser.quantize(x, MXFP4(), random_bits=bits).dequantize()[:, 1:].mean() == pytest.approx(1.125, abs=0.02)


@formats
def test_out_overwrites_the_parts(format):
    def refresh(q, x):
        before = q.dequantize()
        return before, fuser.quantize(x * 2, format, out=q), q + 0

    q, x = quantized(format), torch.randn(6, 160)
    codes = q.codes
    assert fuser.quantize(x, format, out=q) is q
    assert_same_bytes(q, fuser.quantize(x, format))
    before, returned, after = fuser.jit(refresh)(q, x)
    assert returned.codes is q.codes is codes
    assert_same_bytes(q, fuser.quantize(x * 2, format))
    assert torch.equal(before, fuser.quantize(x, format).dequantize())
    assert torch.equal(after, q.dequantize())


def test_a_fusion_takes_the_parts_and_multiplies_by_one_node():
    def products(x, w):
        return F.linear(x, w), x @ w.T, x @ w.to(x.dtype).t()

    fusion = fusion_of(products, torch.randn(2, 160).half(), quantized(UInt4(), dtype=torch.float16))
    assert [x.op.label for x in fusion.inputs] == ["x", "w.codes", "w.scale", "w.zero"]
    (weight,) = {x.inputs[1].base for x in fusion.nodes() if isinstance(x.op, MultiplySum)}
    assert isinstance(weight.op, Dequantize)
    assert list(weight.inputs) == fusion.inputs[1:]


def test_the_format_is_part_of_the_key():
    double, codes = fuser.jit(lambda q: q * 2), torch.ones(2, 2, dtype=torch.int8)
    scale = torch.tensor([[1.0, 2.0]])
    assert double(QuantizedTensor(Int8((2, 1)), codes, scale, dtype=torch.half)).dtype == torch.half
    assert double(QuantizedTensor(Int8((2, 1)), codes, scale)).tolist() == [[2, 4], [2, 4]]
    assert double(QuantizedTensor(Int8((2, 1)), codes, scale).T).tolist() == [[2, 2], [4, 4]]


def test_wrapping_parts_inside_a_fusion():
    decode = fuser.jit(lambda codes, scale: QuantizedTensor(FP8(), codes, scale, dtype=torch.float32).relu())
    q = quantized(FP8())
    assert torch.equal(decode(q.codes, q.scale), q.dequantize().relu())


PRODUCTS = [
    lambda x, w, b: F.linear(x, w, b),
    lambda x, w, b: F.linear(x[None], weight=w),
    lambda x, w, b: x @ w.T,
    lambda x, w, b: w @ x.T,
    lambda x, w, b: torch.matmul(x, w.mT),
    lambda x, w, b: x.mm(w.t()),
    lambda x, w, b: w.T.T.mv(x[0]),
    lambda x, w, b: torch.addmm(b, x, w.transpose(-1, 0), alpha=0.5),
]


@pytest.mark.parametrize("product", PRODUCTS)
def test_products_read_the_parts_and_pass_gradients_on(product, monkeypatch):
    x, w, b = torch.randn(3, 160, requires_grad=True), quantized(NVFP4()), torch.randn(6)
    expected = product(x, w.dequantize(), b)
    gradient = torch.autograd.grad(expected.sum(), x)
    monkeypatch.setattr("fuser.encoded_ops.dequantize", lambda _: pytest.fail("the weight was dequantized first"))
    for y in (product(x, w, b), fuser.jit(product)(x, w, b)):
        torch.testing.assert_close(y, expected)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x), gradient)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_other_ops_see_the_values(mode):
    def ops(q):
        views = q[1], q.view(-1), q.transpose(0, 1), q.mT.contiguous(), q.mT.flatten(), q.mT[0], *q.chunk(2)
        written = torch.zeros(q.shape).copy_(q), torch.ones(q.shape).add_(q)
        return *views, *written, q + 1, q.sum(), q.double(), torch.cat([q, q]), torch.tensor(q.tolist())

    q = quantized(Int8(), 2, 3, 8)
    with mode():
        for result, expected in zip(ops(q), ops(q.dequantize()), strict=True):
            assert type(result) is torch.Tensor
            assert torch.equal(result, expected)


def saved_and_loaded(q):
    torch.save(q, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def flattened_and_restored(q):
    names, context = q.__tensor_flatten__()
    return type(q).__tensor_unflatten__({name: getattr(q, name) for name in names}, context, q.shape, q.stride())


@pytest.mark.parametrize("format", [FP8(), UInt4(), NVFP4()], ids=repr)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_what_keeps_it_quantized(format, mode):
    copies = [torch.clone, copy.deepcopy, saved_and_loaded, lambda q: pickle.loads(pickle.dumps(q))]
    copies += [lambda q: q.to("cpu", q.dtype, copy=True)]
    aliases = [torch.detach, flattened_and_restored, lambda q: q.cpu(), lambda q: q.data, lambda q: q.T.T]
    aliases += [lambda q: torch.nn.Parameter(q, requires_grad=False)]
    original = quantized(format)
    with mode():
        for q in (original, original.T):
            for function in copies + aliases:
                result = function(q)
                assert_same_bytes(result, q)
                assert (result.codes.data_ptr() == q.codes.data_ptr()) == (function in aliases)
        moved = original.to("meta")
    assert (moved.device.type, moved.codes.device.type) == ("meta", "meta")
    assert moved.scale.stride() == original.scale.stride()
    assert repr(original) == f"QuantizedTensor({format} for torch.float32 [6, 160], on cpu)"


def test_as_a_layers_weight():
    def layer():
        linear = torch.nn.Linear(160, 6)
        linear.weight = torch.nn.Parameter(fuser.quantize(linear.weight, FP8()), requires_grad=False)
        return linear

    first, second, x = layer(), layer(), torch.randn(3, 160)
    second.load_state_dict(saved_and_loaded(first.state_dict()))
    for each in (first, second, copy.deepcopy(first)):
        torch.testing.assert_close(each(x), F.linear(x, first.weight.dequantize(), first.bias))
    assert torch.equal(second.half().weight, first.weight.dequantize().half())
    assert first.cpu().to("meta").weight.codes.is_meta
    assert isinstance(first.weight, torch.nn.Parameter)


def test_wrapping_checkpoint_tensors():
    q = quantized(NVFP4(), 16, 32, dtype=torch.bfloat16)
    codes, scale = q.codes.view(torch.float4_e2m1fn_x2), q.scale.view(torch.uint8)
    assert_same_bytes(QuantizedTensor(NVFP4(), codes, scale, tensor_scale=torch.nn.Parameter(q.tensor_scale)), q)
    q = quantized(UInt4(), dtype=torch.float16)
    assert_same_bytes(QuantizedTensor(UInt4(), q.codes, q.scale, zero=q.zero), q)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"format": "nvfp4"}, IRError, "`format` must be a format"),
        ({"codes": None}, ArgumentError, "`codes` must be a plain tensor, not NoneType"),
        ({"tensor_scale": 1.0}, ArgumentError, "`tensor_scale` must be a plain tensor, not float"),
        ({"tensor_scale": None}, IRError, r"NVFP4\(\) needs `tensor_scale`"),
        ({"zero": torch.zeros(1)}, IRError, "has no `zero`"),
        ({"shape": (16, 48)}, IRError, r"`codes` of NVFP4\(\) for \[16, 48\] must have shape \[16, 24\]"),
        ({"shape": 32}, ArgumentError, "`shape` must be a sequence of sizes"),
        ({"dtype": torch.int8}, IRError, "stands for float16, bfloat16, float32, not int8"),
        ({"scale": torch.zeros(128, 4)}, IRError, "`scale` of .* must be float8_e4m3fn, not float32"),
        ({"scale": torch.zeros(32, 16).byte()}, IRError, r"must have shape \[128, 4\], not \[32, 16\]"),
        ({"scale": torch.zeros(4, 128).byte().T}, ArgumentError, "its last two axes must be contiguous"),
        ({"scale": torch.zeros(128, 4, device="meta")}, ArgumentError, "`codes` is on cpu, but `scale` is on meta"),
    ],
)
def test_bad_parts(changes, error, message):
    q = quantized(NVFP4(), 16, 32)
    with pytest.raises(error, match=message):
        QuantizedTensor(
            **{"format": NVFP4(), "codes": q.codes, "scale": q.scale, "tensor_scale": q.tensor_scale} | changes
        )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, q: fuser.quantize(x, UInt4(24)), IRError, "UInt4's group size must be a power of two .* not 24"),
        (lambda x, q: fuser.quantize(x, FP8((1, 100))), IRError, r"FP8 cannot take the block \(1, 100\)"),
        (lambda x, q: fuser.quantize(x.double(), FP8()), IRError, "not float64"),
        (lambda x, q: fuser.quantize(x[0, 0], FP8()), IRError, "at least one axis"),
        (lambda x, q: fuser.quantize(x, FP8), IRError, "`format` must be a format"),
        (lambda x, q: fuser.quantize([1.0], FP8()), ArgumentError, "takes a tensor, not list"),
        (lambda x, q: fuser.quantize(x, FP8(), tensor_scale=1.0), IRError, "takes no `tensor_scale`"),
        (lambda x, q: fuser.quantize(x, NVFP4(), tensor_scale=x), IRError, "`tensor_scale` must be one"),
        (lambda x, q: fuser.quantize(x, MXFP4(), random_bits=x), IRError, "`random_bits` must have a uint32"),
        (lambda x, q: fuser.quantize(x, Int8(), out=x), ArgumentError, "`out` must be a QuantizedTensor"),
        (lambda x, q: fuser.quantize(x, FP8(), out=q), ArgumentError, "in Int8.* cannot be overwritten with FP8"),
        (lambda x, q: fuser.quantize(x[1:], Int8(), out=q), ArgumentError, r"overwritten with .* \[5, 160\]"),
        (
            lambda x, q: fuser.quantize(x, Int8(), out=QuantizedTensor(Int8(), q.codes, q.scale.half(), dtype=x.dtype)),
            ArgumentError,
            "`scale` of the destination must be torch.float32",
        ),
        (lambda x, q: F.linear(x.half(), q), IRError, "one floating-point dtype"),
    ],
)
@pytest.mark.parametrize("wrap", [lambda f: f, fuser.jit], ids=["outside", "inside"])
def test_bad_calls(call, error, message, wrap):
    with pytest.raises(error, match=message):
        wrap(call)(torch.randn(6, 160), quantized(Int8()))


@pytest.mark.parametrize(
    "write",
    [
        lambda x, q: q.mul_(2),
        lambda x, q: q.T.add_(1),
        lambda x, q: q.copy_(x),
        lambda x, q: torch.neg(x, out=q),
        lambda x, q: F.relu(q, inplace=True),
        lambda x, q: q.__setitem__(0, 1),
    ],
)
def test_in_place_ops_are_refused(write):
    for function, error in ((write, ArgumentError), (fuser.jit(write), TraceError)):
        with pytest.raises(error, match=r"use fuser\.quantize\(\.\.\., out=\)"):
            function(torch.randn(6, 160), quantized(Int8()))


def test_it_cannot_be_trained_or_replaced():
    q = quantized(Int8())
    with pytest.raises(ArgumentError, match="cannot require a gradient"):
        torch.nn.Parameter(q)
    with pytest.raises(ArgumentError, match="assigning to `data` cannot update a QuantizedTensor"):
        q.data = quantized(Int8())
    with pytest.raises(TraceError, match="captured from outside"):
        fuser.jit(lambda x: x + q)(torch.ones(160))


def test_dynamo_is_not_imported():
    script = """
import sys, torch, fuser
x = torch.randn(4, 32)
q = fuser.quantize(x, fuser.NVFP4()).clone()
x @ q.T, q + 1, fuser.jit(lambda x: torch.cat([x.softmax(1), x.var(0)[None]]))(x)
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
