"""Traced functions, evaluated through torch on the CPU, agree with running them as they are."""

import collections
import math

import numpy
import pytest
import torch
import torch.nn.functional as F

import fuser
from tests.helpers import meta

Pair = collections.namedtuple("Pair", "first second")

PROGRAMS = [
    lambda x, y: (1 - x, 2 / x, x // y, x % 0.7, 2**x, x**2, y.abs() ** -0.5, y.abs() ** x, -x, +x, abs(x)),
    lambda x, y: (torch.add(x, y, alpha=2), x.sub(other=y), torch.rsub(x, y), x.div(y, rounding_mode="trunc")),
    lambda x, y: (x.addcmul(x, y, value=0.5), x.addcdiv(x, y), x.lerp(y, 0.8), x.square(), x.abs().log10(), x.sign()),
    lambda x, y: (x.clamp(-0.5, 0.5), x.clamp(max=y), x.clamp_min(0), torch.max(x, y), x.minimum(y), x.floor()),
    lambda x, y: (F.leaky_relu(x), F.elu(x, 0.5), F.softplus(x, 2, 1), F.mish(x), F.logsigmoid(x), F.softsign(x)),
    lambda x, y: (
        F.hardtanh(x),
        F.relu6(9 * x),
        F.hardswish(4 * x),
        F.hardsigmoid(4 * x),
        F.glu(x),
        F.dropout(x, training=False),
    ),
    lambda x, y: (
        torch.special.erf(x),
        torch.nn.GELU("tanh")(x),
        torch.nn.SiLU()(x),
        F.sigmoid(x),
        torch.special.expit(x),
    ),
    lambda x, y: (
        x > y,
        (x < 0) & (y >= 0),
        ~(x == y),
        torch.logical_or(x, y),
        x.log().isnan(),
        (x / 0).isinf(),
        x.isfinite(),
    ),
    lambda x, y: (
        torch.where(x > 0, x, 0.0),
        x.where(y > 0, y),
        x.masked_fill(y > 0, -math.inf),
        torch.where(y > 0, 1, 0),
    ),
    lambda x, y: (
        x.half(),
        x.to(torch.int32) ** 3,
        x.long() / 2,
        x.bool(),
        x.to(y.device, torch.float64),
        x.type_as(y > 0),
    ),
    lambda x, y: (
        x.T,
        x.mT,
        x.t(),
        x.permute(1, 0),
        x.transpose(-1, 0),
        x[None].movedim(0, -1),
        x.T.reshape(-1),
        x.view(2, -1, 3),
    ),
    lambda x, y: (x[1], x[-1, 2:], x[..., ::2], x[None, :, None, 1:-1], x[3:1], x.narrow(1, -3, 2), x.select(0, 2), *x),
    lambda x, y: (
        *x.chunk(4, 1),
        *x.split(3),
        *x.split([1, 5], -1),
        x.flatten(),
        x.unflatten(1, (2, -1)),
        x[:1].squeeze(),
    ),
    lambda x, y: (
        y.expand(3, -1),
        y.unsqueeze(1).expand_as(x.T),
        torch.broadcast_to(y, x.shape),
        x.T.contiguous(),
        x.data,
    ),
    lambda x, y: (
        torch.zeros(2, 3),
        torch.ones((2,), dtype=torch.int8),
        torch.full_like(x, 3),
        x.new_ones(2),
        torch.tensor(2.5) * x,
    ),
    lambda x, y: (torch.arange(6) * y, torch.arange(5, 0, -2), torch.arange(0, 1, 0.3), torch.arange(3, dtype=x.dtype)),
    lambda x, y: (
        x @ y,
        y @ x.T,
        y @ y,
        torch.mm(x, x.T),
        x.mv(y),
        torch.outer(y, y),
        F.linear(x, x, x[:, 0]),
        F.linear(x, y),
    ),
    lambda x, y: (
        torch.addmm(y, x.T, x, beta=2, alpha=0.5),
        torch.addmm(y * math.nan, x.T, x, beta=0),
        x[None].baddbmm(x[None], y.expand(1, 6, 6)),
    ),
    lambda x, y: (
        torch.einsum("ij->ji", x),
        torch.einsum("...j,j", x, y),
        torch.einsum("ij,kj,kl->li", x, x, x),
        torch.einsum("ij,j->ij", [x, y]),
    ),
    lambda x, y: (
        torch.cat([x, y[None]]),
        torch.concat((x, x.T[:4].half(), x.long()), dim=-1),
        torch.concatenate([x[:0], x], axis=0),
        torch.cat([torch.empty(0, dtype=torch.float64), x], 1),
        torch.cat([y[:0], y[:0]], 1),
        torch.cat([x[:0], x[:0]], 1),
        torch.cat([x]).zero_() + x,
    ),
    lambda x, y: (
        torch.stack([x, -x], -1),
        torch.stack([y[0], y[1].double()]),
        torch.hstack([x, x]),
        torch.hstack([y, y[0]]),
        torch.vstack([y, x]),
    ),
    lambda x, y: (
        x.repeat(2, 1, 3),
        y.repeat([0]),
        x.tile(2),
        torch.tile(y[0], (2, 2)),
        x.repeat_interleave(3, dim=0),
        torch.repeat_interleave(x.T, 2),
        x.repeat(1, 1).zero_() + x,
    ),
    lambda x, y: (
        x.roll(1),
        x.roll((-1, 8), (0, 1)),
        torch.roll(y, 6, 0),
        F.pad(x, (1, 2)),
        F.pad(x, (-1, 2, 3, -2), value=-math.inf),
        F.pad(x, (0, -1)).zero_() + x[:, 1:],
    ),
    lambda x, y: (
        x * numpy.float32(2),
        x / x.size(1) / len(x),
        x.shape,
        x.dtype,
        None,
        x if x.is_floating_point() else y,
    ),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_ops(program):
    x, y = torch.randn(4, 6), torch.randn(6)
    for result, expected in zip(fuser.jit(program)(x, y), program(x, y), strict=True):
        if isinstance(expected, torch.Tensor):
            torch.testing.assert_close(result, expected, equal_nan=True)
        else:
            assert result == expected


def test_structures_keywords_and_names():
    @fuser.jit
    def combine(pair, *rest, weights, mode="add"):
        total = pair.first * weights["a"] + pair.second * weights["b"][0] + rest[0]
        return {"total": total if mode == "add" else -total, "parts": Pair(pair.first, [weights["a"] * 2])}

    x, y = torch.randn(2, 3)
    result = combine(Pair(x, y), x, weights={"a": 2.0, "b": [y]}, mode="negate")
    torch.testing.assert_close(result["total"], -(x * 2 + y * y + x))
    assert result["parts"].first is x
    assert result["parts"].second == [4.0]
    plan = combine.plan(Pair(x, y), x, weights={"a": 2.0, "b": [y]})
    assert [node.op.label for node in plan.fusion.inputs] == [
        "pair[0]",
        "pair[1]",
        "rest[0]",
        "weights['a']",
        "weights['b'][0]",
    ]


def test_floats_are_arguments_and_everything_else_specialises():
    traces = []

    @fuser.jit
    def scale(x, factor):
        traces.append(type(factor))
        return x * (1 - factor)

    x = torch.ones(2)
    for factor in (0.5, 0.999, numpy.float32(2), 3, 3, 4, True):
        assert torch.equal(scale(x, factor), x * float(1 - factor))
    assert traces[1:] == [int, int, bool]


def test_in_place_ops_on_intermediates():
    def block(x):
        y = (x * 2).view(-1)
        y += 1
        alias = y
        F.relu(y, inplace=True).mul_(3)
        return alias

    x = torch.randn(2, 3)
    torch.testing.assert_close(fuser.jit(block)(x), block(x))


def test_equal_results_do_not_share_memory():
    first, second = fuser.jit(lambda x: (x + 1, x + 1))(torch.ones(3))
    assert first.data_ptr() != second.data_ptr()


def test_a_jitted_function_is_inlined_into_another():
    inner = fuser.jit(lambda x, w: x @ w)
    outer = fuser.jit(lambda x, w: inner(x, w).relu())
    assert len(outer.plan(meta(64, 64), meta(64, 64)).kernels) == 1


def test_16_bit_values_are_only_rounded_when_stored():
    x = torch.tensor([2.0**-10], dtype=torch.bfloat16)
    assert fuser.jit(lambda x: (x + 1) - 1)(x) == x
    assert fuser.jit(lambda x: (x + 1).bfloat16() - 1)(x) == 0
    assert fuser.jit(lambda x: x == 0.1)(torch.tensor(0.1, dtype=torch.bfloat16))


def test_autocast_is_part_of_the_key():
    linear, args = fuser.jit(F.linear), (torch.randn(4, 8), torch.randn(6, 8), torch.randn(6))
    assert linear(*args).dtype == torch.float32
    with torch.autocast("cpu", dtype=torch.bfloat16):
        torch.testing.assert_close(linear(*args), F.linear(*args), atol=0.02, rtol=0.02)
    assert linear(*args).dtype == torch.float32


def test_the_irs_ops_work_outside_a_fusion():
    a, b = torch.randn(4, 8).half(), torch.randn(6, 8).half()
    result = fuser.fused_multiply_sum(
        fuser.broadcast(a, (False, True, False)), fuser.broadcast(b, (True, False, False)), (2,)
    )
    torch.testing.assert_close(result, a.float() @ b.float().T)


def test_meta_tensors_give_shapes():
    assert fuser.jit(F.linear)(meta(3, 5, 8), meta(7, 8)).shape == (3, 5, 7)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_parameter_has_no_say_in_the_dtype_and_keeps_its_precision(dtype, shape):
    def program(x, s):
        results = [x.addcmul(x, x, value=s), F.hardtanh(x, -s, s), torch.add(x, s, alpha=s)]
        return [*results, x.lerp(x * x, s), x.lerp(x * x, 0.7)] if x.is_floating_point() else results

    x, tolerances = torch.full(shape, 3, dtype=dtype), {"rtol": 1e-14, "atol": 0} if dtype == torch.float64 else {}
    torch.testing.assert_close(fuser.jit(program)(x, 2.3), program(x, 2.3), **tolerances)


def test_memory_formats():
    def program(x):
        last = torch.channels_last
        return x.contiguous(memory_format=last), x.half(memory_format=last), x.to(x, False, True, memory_format=last)

    x = torch.randn(2, 3, 4, 5)
    torch.testing.assert_close(fuser.jit(program)(x), program(x), check_stride=True)


def test_updates_of_overlapping_elements_are_refused_on_the_cpu_too():
    with pytest.raises(fuser.ArgumentError, match="`x` is updated in place, so its elements must not share memory"):
        fuser.jit(lambda x: x.add_(1))(torch.zeros(4).unfold(0, 2, 1))
