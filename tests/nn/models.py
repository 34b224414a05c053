"""Small models, and the formats that they are tested in."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuser
from fuser import FP8, MXFP4, NVFP4, Int8, Sparse24, UInt4
from fuser.encoded import Encoded
from tests.helpers import assert_same_bits

RECIPES = {
    "nvfp4": (NVFP4(), None),
    "mxfp4": (MXFP4(), None),
    "uint4": (UInt4(32), None),
    "w8a8": (Int8(), Int8()),
    "int8_tensor": (Int8((-1, -1)), None),
    "fp8_groups": (FP8(), None),
    "fp8_blocks": (FP8((128, 128)), FP8()),
    "e5m2_tensor": (FP8((-1, -1), torch.float8_e5m2), FP8((-1, -1), torch.float8_e5m2)),
    "sparse": (Sparse24(), None),
    "sparse_fp8": (Sparse24(FP8((1, -1)), block_k=64), FP8((1, -1))),
}
recipes = pytest.mark.parametrize(("weights", "activations"), RECIPES.values(), ids=RECIPES)


def mlp(*recipe, sizes=(160, 64, 6), dtype=torch.bfloat16):
    model = nn.Sequential(nn.Linear(*sizes[:2]), nn.LayerNorm(sizes[1]), nn.Linear(*sizes[1:], bias=False)).to(dtype)
    if recipe:
        fuser.nn.quantize_(model, *recipe)
    return model


def tied_model():
    """`head` shares the embedding's weight, and `b` shares `a`'s."""
    model = nn.ModuleDict({"embed": nn.Embedding(8, 32), "head": nn.Linear(32, 8, bias=False)})
    model.update({name: nn.Linear(32, 32) for name in "ab"})
    model.head.weight, model.b.weight = model.embed.weight, model.a.weight
    return model


def encode(w, format):
    if not isinstance(format, Sparse24):
        return fuser.quantize(w, format)
    return fuser.sparsify(fuser.quantize(w, format.values) if format.values else w, True, block_k=format.block_k)


def reference(layer, x):
    """The layer's result in float64, from its decoded operands."""
    x = fuser.quantize(x, layer.activations) if layer.activations else x
    return F.linear(x.double(), layer.weight.double(), None if layer.bias is None else layer.bias.double())


def assert_near(result, expected):
    assert result.shape == expected.shape
    assert (result.double() - expected).norm() <= 2**-7 * expected.double().norm()


def assert_same_state(a, b):
    assert repr(a) == repr(b)
    assert_same_bits(list(a.state_dict().values()), list(b.state_dict().values()))
    for x, y in zip(a.parameters(), b.parameters(), strict=True):
        if isinstance(x, Encoded):
            assert [part.stride() for part in x.parts.values()] == [part.stride() for part in y.parts.values()]


@contextlib.contextmanager
def refused(model, message, error=fuser.CheckpointError):
    """The block raises, and leaves the model as it was."""
    before = copy.deepcopy(model)
    with pytest.raises(error, match=message):
        yield
    assert_same_state(model, before)
