"""Bad input is refused by name before anything is launched, and the next call works."""

import math

import numpy
import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser import ArgumentError, IRError, TraceError
from tests.helpers import needs_gpu, small_integers

CAPTURED = torch.ones(8)


def branches(x, w):
    return x if (x > 0)[0, 0] else w


def masked_assignment(x, w):
    x[x > 0] = 0


@pytest.fixture
def no_launch(monkeypatch):
    monkeypatch.setattr("fuser.runtime.executable.packed_launch", lambda *_: pytest.fail("a kernel was launched"))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (
            lambda x, w: x @ w[:7],
            IRError,
            r"inner sizes must be equal, but `x` \(float16\[8, 8\]\) has 8 and `w` .* has 7",
        ),
        (lambda x, w: x @ w.bfloat16(), IRError, "one floating-point dtype, but got `x`"),
        (lambda x, w: x.int() @ w.int(), IRError, "one floating-point dtype"),
        (lambda x, w: x @ w + x[:3], IRError, "add cannot broadcast the result of fused_multiply_sum .* and `x`"),
        (lambda x, w: x.expand(2, 8, 8) @ w.expand(3, 8, 8), IRError, "batch sizes must be equal or 1"),
        (lambda x, w: torch.bmm(x, w), IRError, "bmm needs operands of 3 and 3 axes"),
        (lambda x, w: F.linear(x, w, w[0].float()), IRError, "linear needs .* to have the dtype of the product"),
        (lambda x, w: x[8], IRError, "do not fit in axis 0 of `x`"),
        (lambda x, w: x.copy_(w.view(4, 16)), IRError, "cannot become"),
        (lambda x, w: x.add_(w.expand(2, 8, 8)), IRError, "add_ cannot write .* into `x`"),
        (lambda x, w: x.chunk(0), IRError, "at least 1 chunk"),
        (lambda x, w: torch.cat([x, w[:, 1:]]), IRError, "cat needs operands that differ only along axis 0"),
        (lambda x, w: torch.stack([x, w[1:]]), IRError, "differ only along axis 0"),
        (lambda x, w: torch.cat([]), IRError, "at least one tensor"),
        (lambda x, w: x.repeat(2), IRError, "a count for each axis of `x`"),
        (lambda x, w: x.repeat(1, -1), IRError, "a negative number of times"),
        (lambda x, w: x.repeat_interleave(w[0].long(), 0), TraceError, "needs an int for `repeats`"),
        (lambda x, w: x.roll((1, 2), 0), IRError, "one shift for each axis"),
        (lambda x, w: F.pad(x, (1,)), IRError, "two widths for each"),
        (lambda x, w: F.pad(x, (1, 1), mode="reflect"), TraceError, "the mode 'constant', not 'reflect'"),
        (lambda x, w: torch.sort(x), TraceError, "torch.sort is not an op that fuser supports"),
        (lambda x, w: x + torch.randn(8), TraceError, "torch.randn is not an op that fuser supports"),
        (
            lambda x, w: x.round(decimals=2),
            TraceError,
            r"round is not supported with the arguments \(Symbolic, decimals=\)",
        ),
        (lambda x, w: x.view(torch.int16), TraceError, "view is not supported with the arguments"),
        (lambda x, w: x[w.long()], TraceError, "must be made of ints, slices"),
        (lambda x, w: F.dropout(x), TraceError, "dropout is random"),
        (lambda x, w: x.to("meta"), TraceError, "stays on its arguments' device"),
        (lambda x, w: x * CAPTURED, TraceError, "mul uses a tensor of shape .* captured .* pass it as an argument"),
        (lambda x, w: x * w[0, 0].item(), TraceError, "needs the value of `w`"),
        (branches, TraceError, "branches needs the value of the result of gt .* as an `if`"),
        (lambda x, w: x[::2].zero_(), TraceError, "zero_ writes to `x` .* through a slice with a step"),
        (lambda x, w: (x + 1)[:1].expand(8, 8).add_(w), TraceError, "add_ writes to .* through an expanded view"),
        (masked_assignment, TraceError, "must be made of ints, slices"),
        (lambda x, w: object(), TraceError, "returns a object"),
    ],
)
def test_bad_functions(device, no_launch, function, error, message):
    with pytest.raises(error, match=message):
        fuser.jit(function)(small_integers(device, 8, 8), small_integers(device, 8, 8))


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda bias: bias.to("meta"), ArgumentError, "one device, but `x` is on .* and `bias` is on meta"),
        pytest.param(lambda bias: bias.cpu(), ArgumentError, "`bias` is on cpu", marks=needs_gpu),
        (lambda bias: bias[:7], IRError, "add cannot broadcast .* `bias`"),
        (lambda bias: bias.to(torch.complex64), IRError, "`bias` has dtype complex64"),
        (lambda bias: bias.to_sparse(), ArgumentError, "`bias` must be a dense tensor"),
        (lambda bias: bias._neg_view(), ArgumentError, "`bias` is a lazily negated view"),
        (lambda bias: numpy.ones(8), ArgumentError, "`bias` is a ndarray"),
    ],
)
def test_bad_arguments_leave_the_function_working(device, spoil, error, message):
    linear = fuser.jit(lambda x, w, bias: x @ w + bias)
    x, w, bias = small_integers(device, 8, 8), small_integers(device, 8, 8), small_integers(device, 8)
    with pytest.raises(error, match=message):
        linear(x, w, spoil(bias))
    assert torch.equal(linear(x, w, bias), x @ w + bias)


def test_a_float_has_no_value_while_tracing():
    with pytest.raises(TraceError, match="needs the value of the float `size`"):
        fuser.jit(lambda x, size: x / math.sqrt(size))(torch.ones(2), 4.0)


def test_a_call_needs_a_tensor():
    with pytest.raises(ArgumentError, match="at least one tensor argument"):
        fuser.jit(lambda n: torch.zeros(n))(3)


def test_updates_that_would_be_ambiguous(device, no_launch):
    accumulate, x = fuser.jit(lambda total, x: total.add_(x)), small_integers(device, 16)
    with pytest.raises(ArgumentError, match="`total` is updated in place, so it must not overlap `x`"):
        accumulate(x[:8], x[4:12])
    with pytest.raises(ArgumentError, match="`total` is updated in place, so its elements must not share memory"):
        accumulate(x[0].expand(8), x[8:])
    with pytest.raises(TraceError, match=r"updates `total` .* which cannot be differentiated"):
        accumulate(x[:8], x[8:].requires_grad_())


def test_timing_needs_a_gpu():
    with pytest.raises(ArgumentError, match="timing needs tensors on a CUDA GPU"):
        fuser.benchmark(torch.relu, torch.ones(2))


def test_floats_that_leave_the_reals():
    with pytest.raises(ArgumentError, match="give a complex number"):
        fuser.jit(lambda x, s: x * s**0.5)(torch.ones(2), -2.0)
