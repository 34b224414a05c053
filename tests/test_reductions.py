"""Reductions and norms, evaluated through torch on the CPU, agree with torch's own."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import fuser
from fuser import IRError, TraceError
from tests.helpers import check, meta

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")

OVER_AXES = [
    *(torch.sum, torch.mean, torch.amax, torch.amin, torch.any, torch.all),
    *(torch.var, torch.std, torch.var_mean, torch.std_mean, torch.linalg.vector_norm),
]
OVER_ONE_AXIS = [torch.max, torch.min, torch.argmax, torch.argmin, torch.aminmax, torch.logsumexp]
NORMS = [
    lambda x, w, b: x.softmax(-1),
    lambda x, w, b: F.softmax(x, dim=0),
    lambda x, w, b: torch.log_softmax(x, 1),
    lambda x, w, b: F.layer_norm(x, (6,), w, b),
    lambda x, w, b: F.layer_norm(x, x.shape[1:], eps=0.1),
    lambda x, w, b: torch.layer_norm(x, [6], None, b),
    lambda x, w, b: F.rms_norm(x, (6,), w, 1e-3),
    lambda x, w, b: F.rms_norm(x, x.shape[1:], eps=1e-3),
    lambda x, w, b: F.group_norm(x.mT, 2, w, b),
    lambda x, w, b: F.group_norm(x[0], 3),
    lambda x, w, b: F.normalize(x),
    lambda x, w, b: F.normalize(x, p=1, dim=-1, eps=5.0),
    lambda x, w, b: (x.norm(), x.norm(1, (0, 2)), torch.norm(x, math.inf, -1, True), x.norm(-math.inf)),
    lambda x, w, b: (torch.linalg.norm(x), torch.linalg.norm(x, 1, 2), torch.linalg.norm(x, "fro", (0, 1))),
    lambda x, w, b: (torch.einsum("ijk->ki", x), torch.einsum("...k->", x)),
]


def agree(function, *args):
    """Unlike `check`, it takes torch's result in the arguments' own dtypes."""
    ours, theirs = fuser.jit(function)(*args), function(*args)
    assert type(ours) is type(theirs)
    torch.testing.assert_close(ours, theirs, equal_nan=True)
    return ours


def gradients_agree(function, *args):
    def gradients(f):
        torch.manual_seed(1)
        loss = sum((y * torch.randn(y.shape)).sum() for y in tree_leaves(f(*args)) if y.requires_grad)
        return torch.autograd.grad(loss, args, allow_unused=True)

    torch.testing.assert_close(gradients(fuser.jit(function)), gradients(function))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("op", OVER_AXES + OVER_ONE_AXIS)
def test_axes(op, dtype):
    dims = [0, 1, -1, *([None, (), (0, 2), [-1, 1]] if op in OVER_AXES else [])]
    x = torch.randn(3, 5, 6).relu().to(dtype)
    check(lambda x: [op(x, dim=dim, keepdim=keep) for dim in dims for keep in (False, True)], x)


@pytest.mark.parametrize("op", OVER_AXES + OVER_ONE_AXIS)
def test_no_axes_and_no_elements(op):
    agree(lambda x: [op(x, dim=0), op(x, dim=-1, keepdim=True)], torch.tensor(2.0))
    agree(lambda x: op(x, dim=1), torch.ones(0, 3))
    try:
        op(torch.ones(0, 3), dim=0)
    except (IndexError, RuntimeError):
        with pytest.raises(IRError, match="no result over an empty axis of `x`"):
            fuser.jit(lambda x: op(x, dim=0))(torch.ones(0, 3))
    else:
        agree(lambda x: op(x, dim=0), torch.ones(0, 3))


@pytest.mark.parametrize(
    "op",
    [
        torch.sum,
        torch.mean,
        torch.amax,
        torch.any,
        torch.var,
        torch.std,
        torch.softmax,
        torch.log_softmax,
        *OVER_ONE_AXIS,
    ],
)
def test_nan_infinity_and_ties(op):
    inf, nan = math.inf, math.nan
    x = torch.tensor([[1, nan, 3, nan], [-inf] * 4, [inf, 0, inf, 1], [-inf, 2, 2, -inf], [1e4, -1e4, 0, 1e4]])
    agree(lambda x: [op(x, dim=1), op(x.T, dim=0)], x)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64])
def test_integers(dtype):
    def reductions(x):
        sums = x.sum(), x.sum(0, dtype=torch.int8), x.sum(1, dtype=torch.bool), x.mean(1, dtype=torch.float64)
        return *sums, x.amax(0), x.min(), x.max(1), x.any(1), x.all(0), x.logsumexp(1)

    agree(reductions, (torch.randint(0, 3, (4, 7)) * 60).to(dtype))
    agree(lambda x: x.sum(), torch.tensor([2**60, 1]))


def test_signatures():
    def calls(x, out, places):
        whole = x.sum(), x.mean(), x.max(), x.argmin(), x.argmax(keepdim=True), x.aminmax(), x.any(), x.var()
        spreads = x.var(False), x.std(1, False, True), x.var(0, unbiased=False), x.var(correction=0.5)
        dtypes = x.sum(dtype=torch.float64), x.softmax(0, torch.float16), x.half().norm(dtype=torch.float32)
        torch.max(x, 1, out=(out, places))
        others = x.sum(axis=1, keepdims=True), x.max(dim=0).values, x.max(other=-x), x.var(correction=99)
        return *whole, *spreads, *dtypes, *others, out * places

    agree(calls, torch.randn(4, 6), torch.zeros(4), torch.zeros(4, dtype=torch.int64))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("function", NORMS)
def test_norms(function, dtype):
    args = [torch.randn(shape).to(dtype) for shape in ((3, 5, 6), 6, 6)]
    check(function, *args)


@pytest.mark.parametrize("function", NORMS[:12])
def test_norms_have_torchs_strides(function):
    args = torch.randn(5, 3, 6).transpose(0, 1), torch.randn(6), torch.randn(6)
    assert agree(function, *args).stride() == function(*args).stride()


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_norms_at_the_edges():
    tiny, weight = torch.full((2, 4), 1e-3, dtype=torch.bfloat16), torch.randn(4)
    agree(lambda x, w: (F.rms_norm(x, (4,)), F.rms_norm(x, (4,), w), F.layer_norm(x, (4,), w)), tiny, weight)
    agree(lambda x, eps: (F.layer_norm(x, (4,), eps=eps), F.rms_norm(x, (4,), eps=eps)), weight, 0.5)
    agree(lambda x: (x.softmax(0), x.softmax(1), F.layer_norm(x, (4,)), F.normalize(x)), torch.ones(0, 4))
    agree(lambda x: (x.softmax(0), x.log_softmax(-1), F.normalize(x, dim=0)), torch.tensor(3.0))


@pytest.mark.parametrize(("shape", "dim"), [((4, 3000), 1), ((2, 40000), 1), ((3000, 4), 0)])
def test_variance_far_from_zero(shape, dim):
    check(lambda x: torch.var_mean(x, dim), torch.randn(shape) + 1e4, rtol=1e-5, atol=0)


def test_16_bit_results_are_not_rounded_on_the_way():
    def sums(x):
        return x.mean(1), x.std(1), x.norm(dim=1), F.rms_norm(x, (64,), eps=1e-6), x.softmax(1)

    x = (torch.randn(3, 64) * 1e4).half()
    torch.testing.assert_close(fuser.jit(lambda x: [y.float() for y in sums(x)])(x), list(sums(x.float())))


@pytest.mark.parametrize("op", [op for op in OVER_AXES + OVER_ONE_AXIS if op.__name__[:3] not in ("any", "all", "arg")])
def test_gradients_of_reductions(op):
    if op.__name__ == "aminmax" and torch.__version__ < "2.12":
        pytest.skip("this torch has no derivative of aminmax to compare with")
    gradients_agree(lambda x: [op(x, dim=0), op(x, dim=-1)], torch.randn(5, 6, requires_grad=True))


@pytest.mark.parametrize("function", NORMS)
def test_gradients_of_norms(function):
    gradients_agree(function, *(torch.randn(shape).double().requires_grad_() for shape in ((3, 5, 6), 6, 6)))


def test_gradients_at_zero_and_at_ties():
    x = torch.zeros(3, 4, requires_grad=True)
    gradients_agree(lambda x: (x.norm(dim=1), x.std(0), x.std(1), F.normalize(x, eps=0.1), x.amax(1), x.max()), x)


def test_autocast():
    def calls(x):
        widened = x.sum(0), x.softmax(0), x.logsumexp(0), x.norm(), F.layer_norm(x, (4,)), F.normalize(x)
        return *widened, x.mean(), x.var(), x.amax(), x.sum(dtype=x.dtype), torch.einsum("ij->i", x.float())

    with torch.autocast("cpu", dtype=torch.bfloat16):
        check(calls, torch.randn(3, 4).bfloat16())
    # Meta tensors follow CUDA's rules, which are listed in torch's ATen/autocast_mode.h.
    torch.set_autocast_enabled("cuda", True)
    try:
        results = fuser.jit(calls)(meta(3, 4))
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert [y.dtype for y in results] == [torch.float32] * 6 + [torch.float16] * 5


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x.sum(2), IRError, "axis 2 is out of range for `x`"),
        (lambda x: x.amax((1, -1)), IRError, "amax of `x` .* is given an axis twice"),
        (lambda x: x.int().mean(), IRError, "mean needs a floating-point dtype, not int32"),
        (lambda x: x.long().softmax(0), IRError, "softmax needs a floating-point dtype"),
        (lambda x: x.to(torch.float8_e5m2).sum(), IRError, "sum does not work on float8_e5m2"),
        (lambda x: x.norm(3), TraceError, "supports the orders 1, 2, inf and -inf"),
        (lambda x: torch.linalg.norm(x, 2), TraceError, "matrix norm of order 2"),
        (lambda x: F.layer_norm(x, (4,)), IRError, r"needs \[4\] to be the sizes of one or more last axes of `x`"),
        (lambda x: F.rms_norm(x, (6,), x[:1]), IRError, r"rms_norm needs a weight and a bias of shape \[6\]"),
        (lambda x: F.group_norm(x, 4), IRError, "into 4 equal groups"),
    ],
)
def test_refusals(function, error, message):
    with pytest.raises(error, match=message):
        fuser.jit(function)(torch.ones(4, 6))
