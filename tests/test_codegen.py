"""The printed kernels, and the vocabulary that they are written in."""

import ast
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser import MatmulSchedule
from fuser.codegen.builder import Value
from fuser.codegen.compiler import compile_kernel
from fuser.codegen.formats import F16, I64
from fuser.codegen.recipe import Entry
from fuser.codegen.vocabulary import OperandTile, Wgmma, fragment, shared_base, wgmma_start
from tests.helpers import H100, meta, small_integers

SNAPSHOTS = Path(__file__).parent / "snapshots"


def mlp(x, w, bias):
    return F.gelu(x @ w.T + bias)


def scale(x, w, bias):
    return x * 0.25 + bias


@pytest.mark.parametrize(
    ("name", "function", "schedule"),
    [
        ("hopper", mlp, MatmulSchedule((128, 128, 64), ping_pong=True, cluster=(2, 1), band=8)),
        ("ampere", mlp, MatmulSchedule((128, 128, 32), (64, 64, 32), (16, 16, 16), stages=3, band=8)),
        ("pointwise", scale, None),
    ],
)
def test_printed_kernels(name, function, schedule):
    """To accept a change, run with UPDATE_SNAPSHOTS=1 and read the diff."""
    source = (
        fuser.jit(function, schedule=schedule)
        .plan(meta(1024, 1024), meta(1024, 1024), meta(1024), target="h100")
        .kernels[0]
        .source
    )
    if os.environ.get("UPDATE_SNAPSHOTS"):
        (SNAPSHOTS / f"{name}.py").write_text(source)
    assert source == (SNAPSHOTS / f"{name}.py").read_text()


def test_the_accumulator_layout_is_the_manuals():
    """In a wgmma result, register i of lane 0 holds row 8 ((i // 2) % 2) and column 8 (i // 4) + i % 2."""
    assert sorted((8 * (i // 2 % 2), 8 * (i // 4) + i % 2) for i in range(20)) == fragment(64, 40).positions


def test_a_staged_value_has_no_truth():
    with pytest.raises(TypeError, match="only known on the GPU"):
        bool(Value(ast.Name("x")) < 3)


def test_a_pending_accumulator_has_no_arithmetic():
    mma = Wgmma(F16, (0,), 8, 64, OperandTile(64, 64, True), OperandTile(8, 64, True))

    def kernel(out):
        wgmma_start(mma, shared_base(), shared_base()) + 1

    with pytest.raises(TypeError, match=r"unsupported operand .* 'Pending'"):
        compile_kernel(kernel, Entry({"out": I64}, (), 128), H100)


@pytest.mark.parametrize(
    "name", ["gelu", "acc", "lambda", "wgmma", "rows", "ünï cödé", "1st", '"""\nimport os', "", "a_row"]
)
def test_any_name_stays_a_name(device, name):
    fusion = fuser.ir.Fusion(name)
    a, b, c = (fusion.add_input(title, (16, 16), torch.float16) for title in ("a", f"{name}'", name))
    product = fuser.ir.fused_multiply_sum(
        fuser.ir.broadcast(a, (False, True, False)), fuser.ir.broadcast(b, (True, False, False)), (2,)
    )
    fusion.add_output(fuser.ir.elementwise("add", product, c))
    a, b, c = (small_integers(device, 16, 16) for _ in range(3))
    assert torch.equal(fuser.jit(fusion)(a, b, c), (a @ b.T + c).float())


@pytest.mark.parametrize("shape", [(2**32 + 256,), (2**31 + 5, 16), (3, 2**32)], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1,
        lambda x: (x.sum(0), x.amax(-1)),
        lambda x: x.softmax(-1),
        lambda x: fuser.quantize(x, fuser.FP8()).dequantize(),
        lambda x: fuser.quantize(x, fuser.UInt4()),
    ],
)
def test_kernels_with_64_bit_indices_compile(function, shape):
    assert all(kernel.resources.registers for kernel in fuser.jit(function).plan(meta(*shape)).kernels)
