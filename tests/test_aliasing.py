"""In-place ops, views and gradients mean what they do in eager torch, on the CPU and as kernels."""

import collections
import contextlib
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fuser


@pytest.fixture(params=["evaluated", "simulated"], autouse=True)
def path(request):
    with fuser.simulate() if request.param == "simulated" else contextlib.nullcontext():
        yield


def through_a_view(x, y):
    h = x * 2
    row = h[1]
    h.T.unsqueeze(0).relu_()
    return h, row


def a_real_copy(x, y):
    old = x.T.contiguous()
    x.add_(1)
    return old, x.T.reshape(-1).mul_(2)


def a_cast_that_returns_its_input(x, y):
    same = x.float().contiguous()
    same *= 2
    x[:] += y
    y.data.add_(x[0], alpha=-0.5)
    return x.view(-1)


def a_half_of_an_intermediate(x, y):
    return F.relu((x + y).chunk(2)[1], inplace=True)


def asks_about_strides(x, y):
    return x * x.T.is_contiguous() + (x.T * 2).stride(1) + y.requires_grad


def fills_in_pieces(x, y):
    out = torch.empty(4, 8)
    out[:, :6] = x * y
    out[:, 6:] = 1
    out[-1, 2] = y[0]
    return out


def parts_of_an_argument(x, y):
    old, q = x * 1, x[:, :4].view(4, 2, 2)
    q.mul_(2)
    q[1:, :, 1] += y[:2]
    x.T[5].copy_(y[2:])
    x[3:1] = 7
    y[4::9] = 5
    return old, q + 1, x[0]


def swaps_halves(x, y):
    low, high = x.chunk(2, -1)
    x[:, :3], x[:, 3:] = -high, low.clone()


@pytest.mark.parametrize(
    "function",
    [
        *(through_a_view, a_real_copy, a_cast_that_returns_its_input, a_half_of_an_intermediate, asks_about_strides),
        *(fills_in_pieces, parts_of_an_argument, swaps_halves),
    ],
)
def test_writes(function):
    ours = torch.randn(4, 6), torch.randn(6)
    theirs = [x.clone() for x in ours]
    torch.testing.assert_close(fuser.jit(function)(*ours), function(*theirs))
    torch.testing.assert_close(list(ours), theirs)


def test_a_returned_view_of_an_updated_argument_shares_its_memory():
    x = torch.zeros(2, 3)
    assert fuser.jit(lambda x: x.add_(1).view(-1))(x).data_ptr() == x.data_ptr()


def test_disjoint_columns_of_one_tensor_can_both_be_updated():
    update, packed = fuser.jit(lambda q, k: (q.add_(1), k.add_(2))), torch.zeros(3, 12)
    update(packed[:, 4:8], packed[:, :4])
    update(packed[:, :4], packed[:, 8:].view(torch.int16))
    assert packed[:, :8].tolist() == [[3] * 4 + [1] * 4] * 3
    for q, k in [
        (packed[:, 3:7], packed[:, :4]),
        (packed[:, :4], packed.view(torch.int16)[:, 7:15]),
        (packed[1:, :4], packed.view(-1)[9:33].view(2, 12)[:, :4]),
    ]:
        with pytest.raises(fuser.ArgumentError, match="`q` is updated in place, so it must not overlap `k`"):
            update(q, k)


def no_op_cast_under_no_grad(x):
    with torch.no_grad():
        y = x.float()
    return y * x


def accumulates(x):
    total = torch.zeros(x.shape)
    flat = total.view(-1)
    total += x * x
    return flat * 2


def overwrites_a_part(x):
    y, z = x * 2, torch.ones(x.shape)
    y[2:4] = 0
    z[:3] = x[4:7] * 3
    return y * z


@pytest.mark.parametrize(
    "function",
    [
        *(F.softplus, F.elu, F.mish, F.logsigmoid, F.relu6, F.hardtanh, F.hardswish, F.hardsigmoid, F.leaky_relu),
        lambda x: x.clamp(0, 1),
        no_op_cast_under_no_grad,
        accumulates,
        overwrites_a_part,
    ],
)
def test_gradients_at_corners_and_extremes(function):
    x = torch.tensor([-100.0, -3, -1, 0, 0.5, 1, 3, 6, 100], requires_grad=True)
    ours, theirs = (torch.autograd.grad(f(x).sum(), x) for f in (fuser.jit(function), function))
    torch.testing.assert_close(ours, theirs)


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


def rounds_unseen(x):
    y = x.clone()
    with torch.no_grad():
        y.round_()
    return y


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: StraightThrough.apply(x) + x, "cannot hold a custom backward"),
        (lambda x: checkpoint(torch.sin, x, use_reentrant=True), "cannot hold a custom backward|not an op"),
        (rounds_unseen, "out of autograd's sight"),
    ],
)
def test_gradients_that_cannot_be_kept_are_refused(function, message):
    with pytest.raises(fuser.TraceError, match=message):
        fuser.jit(function)(torch.ones(3, requires_grad=True))


def test_an_optimiser_step_beside_a_differentiable_result():
    @fuser.jit
    def step(p, g, x):
        y = x * g
        with torch.no_grad():
            p.sub_(g)
            g.zero_()
        return y, x.detach() * 2

    p, g, x = torch.nn.Parameter(torch.ones(3)), torch.full((3,), 0.25), torch.ones(3, requires_grad=True)
    y, constant = step(p, g, x)
    y.sum().backward()
    assert (p.tolist(), g.tolist(), x.grad.tolist()) == ([0.75] * 3, [0] * 3, [0.25] * 3)
    assert not constant.requires_grad


def test_gradients_turned_on_inside():
    x = torch.ones(3, requires_grad=True)
    with torch.no_grad():
        assert fuser.jit(torch.enable_grad()(lambda x: x * 2))(x).requires_grad
        assert not fuser.jit(lambda x: x * 2)(x).requires_grad


def test_a_returned_view_can_be_updated_and_differentiated():
    x = torch.ones(2, 3, requires_grad=True)
    whole, flat = fuser.jit(lambda x: (y := x * 2, y.view(-1)))(x)
    flat.mul_(3)
    assert torch.equal(torch.autograd.grad(whole.sum(), x)[0], torch.full((2, 3), 6.0))


def test_operands_are_promoted_before_they_are_scaled():
    def sums(x, narrow):
        return x.add(narrow, alpha=2), x.addcmul(narrow, narrow), F.hardtanh(narrow.int()), (narrow > 0).square()

    args = torch.ones(1), torch.tensor([200], dtype=torch.uint8)
    torch.testing.assert_close(fuser.jit(sums)(*args), sums(*args))


def test_floats_behave_as_floats():
    gate = fuser.jit(lambda x, s: x * (s > 0.1) if isinstance(s, float) else -x)
    assert gate(torch.ones(1), 0.1 + 1e-10).item() == 1


class Layer(torch.nn.Module):
    @fuser.jit
    def forward(self, x):
        return collections.defaultdict(list, y=x * (2 if self.training else 3))


def test_methods():
    layer, x = Layer(), torch.ones(1)
    assert (layer(x)["y"].item(), layer.eval()(x)["y"].item()) == (2, 3)
    assert len(layer.forward.plan(x).kernels) == 1


@fuser.jit
def decorated(x):
    return -x


def test_pickling():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert pickle.loads(pickle.dumps(fuser.jit(torch.neg)))(torch.ones(1)).item() == -1


VIEWS = [
    lambda x: x.T,
    lambda x: x.contiguous(),
    lambda x: x.reshape(2, 8).T.reshape(4, 4),
    lambda x: x.flatten().unflatten(0, (4, 4)),
    lambda x: x[None].permute(2, 0, 1)[:, 0],
    lambda x: x.float(),
    lambda x: x.detach(),
    lambda x: x[:],
    lambda x: x.clone(),
    lambda x: x + 1,
]
WRITES = [
    lambda x, y: x.add_(y * 1),
    lambda x, y: x.copy_(y.T * 2),
    lambda x, y: torch.neg(y * 1, out=x),
    lambda x, y: x[1:3].sub_(y[2:] * 1).repeat(2, 1),
    lambda x, y: x[:3, -1].copy_(y[0, 1:] * 2).sum() + x,
]


@pytest.mark.parametrize("seed", range(12))
def test_random_views_and_writes(seed):
    def program(*inputs):
        draw, values = random.Random(seed), list(inputs)
        for _ in range(12):
            x, y = draw.choices(values, k=2)
            values.append(draw.choice(WRITES)(x, y) if draw.random() < 0.3 else draw.choice(VIEWS)(x))
        return values

    ours = [torch.arange(16.0).view(4, 4), torch.arange(16.0, 32).view(4, 4).T]
    theirs = [x.clone() for x in ours]
    torch.testing.assert_close(fuser.jit(program)(*ours), program(*theirs))


@pytest.mark.parametrize("part", [slice(None), slice(1, 3)])
def test_a_write_leaves_strides_as_they_were(part):
    def overwrite(x, y):
        h = x * 2
        h[part], x[part] = y[part], y[part]
        return h, x + 1

    x, y = torch.randn(6, 4).T, torch.randn(4, 6)
    torch.testing.assert_close(fuser.jit(overwrite)(x.clone(), y), overwrite(x, y), check_stride=True)


def test_padding_one_axis_and_cropping_another_leaves_no_gaps():
    def pad(x):
        return F.pad(x, [0, 1, 0, -1])

    torch.testing.assert_close(fuser.jit(pad)(x := torch.randn(2, 3, 4)), pad(x), check_stride=True)


def test_unflatten_infers_a_size_beside_an_empty_axis():
    assert fuser.jit(lambda x: x.unflatten(1, (4, -1)) + 1)(torch.empty(0, 8)).shape == (0, 4, 2)
