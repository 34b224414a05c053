"""Elementwise functions on the device agree with torch, special values included."""

import math

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.ir import FUNCTIONS
from tests.helpers import check, needs_gpu, randn, small_integers

SPECIAL = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -3.0, 1e-30, 100.0, -100.0, 1e20, math.inf, -math.inf, math.nan]


def samples(device, dtype, arity):
    if dtype.is_floating_point:
        values = torch.cat([torch.tensor(SPECIAL), 3 * torch.randn(48 if arity == 2 else 1008)])
    else:
        values = torch.tensor([1, 2, 3, 7, 100, 127, -2, -7, -127])
    values = values.to(device, dtype)
    return (values[:, None], values) if arity == 2 else (values,)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (name, dtype)
        for name, function in FUNCTIONS.items()
        for dtype in (torch.float32, torch.int8, torch.uint8)
        if dtype in function.kind.value and name != "where" and not function.signature
    ],
)
def test_every_function(device, name, dtype):
    function = FUNCTIONS[name]
    args = samples(device, dtype, function.arity)
    if name.startswith("gelu"):  # Torch's own answer for infinity differs from one device to another.
        args = (args[0][args[0] != math.inf],)
    if name in ("remainder", "floor_divide") and dtype.is_floating_point:  # Torch's CPU code overflows on these.
        args = tuple(x.where(x.abs() != 1e-30, 2.0) for x in args)
    result = fuser.jit(function.reference)(*args)
    torch.testing.assert_close(result, function.reference(*args), equal_nan=True, rtol=3e-6, atol=1.5e-6)


def test_signed_zeros(device):
    x = torch.tensor([0.0, -0.0], device=device)
    signs = fuser.jit(lambda x, zero: (-x, x * zero, x.abs(), F.gelu(x), x * -0.0))
    for zero in (0.0, -0.0):
        for result, expected in zip(signs(x, zero), signs.source(x, zero), strict=True):
            assert torch.equal(result.signbit(), expected.signbit())


@pytest.mark.parametrize("source", fuser.ir.dtypes.DTYPES)
def test_casts(device, source):
    def casts(x):
        return [x.to(dtype) for dtype in fuser.ir.dtypes.DTYPES]

    x = (torch.arange(64, device=device) * 1.7).to(source)
    for result, expected in zip(fuser.jit(casts)(x), casts(x), strict=True):
        torch.testing.assert_close(result, expected, rtol=0, atol=0)


def test_integers_stay_exact(device):
    x = torch.tensor([2**53 + 1, -(2**40) - 3], device=device)
    check(lambda x: (x * 3 + 1, x // 7, x % 1000, x.int() * 65537, (x > 0) + (x < 0)), x, exact=True)


def test_fp64(device):
    x = randn(device, 100, dtype=torch.float64)
    check(
        lambda x: F.gelu(x).maximum(x.sigmoid()) / 3 + x.abs() ** 1.5 + (x.trunc() * 2.0**40).sin(),
        x,
        rtol=1e-13,
        atol=1e-14,
    )


def test_a_written_cast_rounds(device):
    x = torch.full((8,), 1 + 2.0**-10, device=device)
    assert fuser.jit(lambda x: x.bfloat16().float() - 1)(x).unique().tolist() == [0]


@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [((), ()), ((1031,), ()), ((33, 520), (520,)), ((300, 3), (300, 1)), ((3, 1, 5, 7), (4, 1, 7)), ((0, 4), (4,))],
)
def test_broadcasting(device, x_shape, y_shape):
    check(lambda x, y: x * y + y, small_integers(device, *x_shape), small_integers(device, *y_shape), exact=True)


@pytest.mark.parametrize(
    "view",
    [lambda x: x.permute(2, 0, 1), lambda x: x[:, 3:], lambda x: x[..., 1::3], lambda x: x[0, 0, 0].expand(3, 3)],
)
def test_views_outside_and_inside(device, view):
    x = small_integers(device, 2, 8, 64)
    assert check(lambda x: x + 1, view(x), exact=True).stride() == (view(x) + 1).stride()
    check(lambda x: view(x * 2) + 1, x, exact=True, kernels=["pointwise"])


def test_factories(device):
    def fresh(x):
        return (
            torch.zeros_like(x),
            x.new_full((3,), 0.1),
            torch.arange(3, 20, 4, device=x.device),
            x + torch.ones(()).half(),
        )

    check(fresh, randn(device, 5))


def test_rows_more_than_2_gigabytes_apart(device):
    storage = torch.empty(2**31 + 16, dtype=torch.int8, device=device)
    x = storage.as_strided((3, 16), (2**30, 1)).copy_(small_integers(device, 3, 16, dtype=torch.int8))
    check(lambda x: x + 1, x, exact=True)


@needs_gpu
def test_more_than_2_to_the_32_elements(device):
    x = torch.ones(2**32 + 16, dtype=torch.int8, device=device)
    assert fuser.jit(lambda x: x + 1)(x).aminmax() == (2, 2)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32, torch.int64])
@pytest.mark.parametrize("shape", [(48, 80), (3, 34, 20), (7, 9)])
def test_transposing_copies(device, dtype, shape):
    assert check(lambda x: x.mT.contiguous(), small_integers(device, *shape, dtype=dtype), exact=True).is_contiguous()


def test_comparisons_that_differ_only_in_their_working_dtype(device):
    greater, x = fuser.jit(torch.gt), torch.full((8,), 0.1, device=device)
    for shape in ((), (1,)):
        threshold = torch.full(shape, 0.1, dtype=torch.float64, device=device)
        assert torch.equal(greater(x, threshold), x > threshold)


def test_many_tensors_do_not_share_one_kernel(device):
    xs = [small_integers(device, 64) for _ in range(24)]
    doubled = fuser.jit(lambda xs: [x * 2 for x in xs])
    assert 1 < len(doubled.plan(xs).kernels) < 8
    torch.testing.assert_close(doubled(xs), doubled.source(xs))


def test_a_constant_nan_is_not_equal_to_itself(device):
    check(lambda x: (torch.zeros_like(x) / 0).isnan(), randn(device, 8), exact=True)
