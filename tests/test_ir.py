"""Fusions built by hand: their rules, their text, their passes and their evaluation."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fuser
from fuser import ir
from fuser.ir.dtypes import DTYPES
from fuser.ir.fusion import MAX_NODES
from fuser.ir.node import Strided
from fuser.ir.views import Reshape


def linear_relu():
    fusion = ir.Fusion("layer")
    a, b = fusion.add_input("a", (4, 8), torch.float16), fusion.add_input("b", (8, 6), torch.float16)
    product = ir.fused_multiply_sum(ir.broadcast(a, (False, False, True)), ir.broadcast(b, (True, False, False)), (1,))
    fusion.add_output(ir.elementwise("relu", ir.elementwise("mul", product, fusion.add_scalar("scale"))))
    return fusion


def test_text():
    assert str(linear_relu()).splitlines() == [
        "fusion layer(a: float16[4, 8], b: float16[8, 6], scale: float):",
        "    %0: float16[4, 8, 1] = broadcast(a, new_axes=(False, False, True))",
        "    %1: float16[1, 8, 6] = broadcast(b, new_axes=(True, False, False))",
        "    %2: float32[4, 6] = fused_multiply_sum(%0, %1, axes=(1,))",
        "    %3: float32[4, 6] = mul(%2, scale)",
        "    %4: float32[4, 6] = relu(%3)",
        "    return %4",
    ]


def test_a_fusion_built_by_hand_runs_on_the_cpu_and_as_a_kernel():
    a, b = torch.randn(4, 8).half(), torch.randn(8, 6).half()
    jitted, expected = fuser.jit(linear_relu()), (a.float() @ b.float() * 0.5).relu()
    torch.testing.assert_close(jitted(a, b, 0.5), expected)
    with fuser.simulate():
        torch.testing.assert_close(jitted(a, b=b, scale=0.5), expected)
    with pytest.raises(fuser.ArgumentError, match=r"`b` must be float16\[8, 6\], not torch.float16 \[8, 5\]"):
        jitted(a, b[:, :5], 0.5)
    with pytest.raises(fuser.ArgumentError, match=r"takes the tensors and floats \['a', 'b', 'scale'\]"):
        jitted(a, b)


def test_each_pass_can_be_printed():
    fusion = ir.Fusion()
    x = fusion.add_input("x", (2, 3), torch.float32)
    twice = [ir.elementwise("exp", ir.permute(ir.permute(x, (1, 0)), (1, 0))) for _ in range(2)]
    fusion.add_output(ir.elementwise("add", *twice))
    texts = {name: str(after) for name, after in ir.run_passes(fusion)}
    assert [texts[name].count("permute") for name in ("fold_empty_sums", "merge_views")] == [4, 0]
    assert [texts[name].count("exp") for name in ("drop_identities", "share_common_nodes")] == [2, 1]


def test_verify_names_what_is_wrong():
    fusion, other = ir.Fusion("f"), ir.Fusion()
    x = fusion.add_input("x", (2,), torch.float32)
    fusion.outputs = [ir.elementwise("add", x, other.add_input("stray", (2,), torch.float32))]
    with pytest.raises(fuser.IRError, match=r"reads `stray`.* not one of its inputs"):
        fusion.verify()
    fusion.outputs, fusion.updates = [], {x: ir.cast(x, torch.float16)}
    with pytest.raises(fuser.IRError, match="must keep the shape and dtype of `x`"):
        fusion.verify()
    fusion.outputs, fusion.updates = [x], {x: ir.elementwise("neg", x)}
    with pytest.raises(fuser.IRError, match="both overwrites and returns `x`"):
        fusion.verify()
    fusion.add_scalar("x")
    with pytest.raises(fuser.IRError, match="2 inputs named `x`"):
        fusion.verify()


def test_the_size_limit():
    fusion = ir.Fusion()
    x = fusion.add_input("x", (2,), torch.float32)
    for _ in range(MAX_NODES):
        x = ir.copy(x)
    fusion.add_output(x)
    with pytest.raises(fuser.IRError, match=f"the limit is {MAX_NODES}"):
        fusion.verify()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: ir.broadcast(x, (True, False)), "one False for each of the 2 axes of `x`"),
        (lambda x: ir.permute(x, (0, 0)), "each axis of `x`"),
        (lambda x: ir.reshape(x, (4, -1)), "must keep the 6 elements of `x`"),
        (lambda x: ir.expand(x, (4, 3)), "only stretch axes of size 1"),
        (lambda x: ir.fused_multiply_sum(x, x, (0, 0)), "distinct axes"),
        (lambda x: ir.fused_multiply_sum(x, x, (2,)), "axis 2 is out of range"),
        (lambda x: ir.elementwise("bitwise_not", x), "bitwise_not does not work on float32"),
        (lambda x: ir.elementwise("frobnicate", x), "'frobnicate' is not an elementwise function"),
        (lambda x: ir.elementwise("add", x), "add takes 2 operands, not 1"),
        (lambda x: ir.cast(x, torch.complex64), "has dtype complex64"),
    ],
)
def test_ops_check_their_operands(build, message):
    with pytest.raises(fuser.IRError, match=message):
        build(ir.Fusion().add_input("x", (2, 3), torch.float32))


def test_promotion_is_torchs():
    fusion = ir.Fusion()
    tensors = [torch.ones(shape, dtype=dtype) for dtype in DTYPES for shape in ((), (1,))]
    nodes = {x: fusion.add_input("x", x.shape, x.dtype) for x in tensors}
    for x, y in itertools.product(tensors, [*tensors, True, 2, 2.5]):
        for name in ("mul", "div"):
            assert ir.elementwise(name, nodes[x], nodes.get(y, y)).dtype == getattr(torch, name)(x, y).dtype, (x, y)


@given(st.data())
def test_a_reshape_has_strides_exactly_when_torch_can_view_it(data):
    factors = data.draw(st.lists(st.sampled_from([1, 2, 3]), min_size=1, max_size=6))

    def grouped(sizes):
        cuts = sorted(data.draw(st.sets(st.integers(0, len(sizes)))) | {0, len(sizes)})
        return tuple(math.prod(sizes[a:b]) for a, b in itertools.pairwise(cuts))

    old, new = grouped(factors), grouped(data.draw(st.permutations(factors)))
    strides = tuple(data.draw(st.sampled_from([0, 1, 2, 3, 4, 6, 12])) for _ in old)
    memory = torch.arange(10_000)
    layout, tensor = Reshape(new).apply(Strided(old, strides)), memory.as_strided(old, strides)
    if layout is None:
        with pytest.raises(RuntimeError):
            tensor.view(new)
    else:
        assert torch.equal(memory.as_strided(new, layout.strides), tensor.reshape(new))
