"""`quantize_`, and what torch's module methods do with its layers."""

import copy
import io
import pickle
import weakref

import pytest
import torch
from torch import nn

import fuser
from fuser import FP8, NVFP4, ArgumentError, Int8, Sparse24, UInt4
from fuser.encoded import Encoded
from fuser.nn import quantize_
from fuser.nn.functional import quantized_linear
from tests.helpers import assert_same_bits, without_kernels
from tests.nn.models import (
    RECIPES,
    assert_near,
    assert_same_state,
    encode,
    mlp,
    recipes,
    reference,
    refused,
    tied_model,
)


@recipes
def test_layers_change_in_place(weights, activations):
    model, x, seen = mlp(), torch.randn(2, 3, 160).bfloat16(), []
    layer, expected, old = model[0], encode(model[0].weight, weights), weakref.ref(model[0].weight)
    layer.register_forward_hook(lambda *_: seen.append(1))
    quantize_(model, weights, activations)
    assert model[0] is layer and isinstance(layer, nn.Linear) and isinstance(layer.weight, nn.Parameter)
    assert_same_bits(layer.weight, expected)
    assert_near(layer(x), reference(layer, x))
    assert seen and old() is None


@pytest.mark.parametrize(("recipe", "kernels"), [("nvfp4", 1), ("w8a8", 2), ("sparse", 1)])
def test_a_layer_runs_as_one_plan(recipe, kernels, device):
    layer = without_kernels(mlp, *RECIPES[recipe], sizes=(256, 64, 8))[0].requires_grad_(False)
    x = torch.randn(3, 256).bfloat16()
    expected, x = without_kernels(reference, layer, x), x.to(device)
    assert_near(layer.to(device)(x).cpu(), expected)
    assert len(quantized_linear.plan(x, layer.weight, layer.bias, layer.activations).kernels) == kernels


@recipes
@pytest.mark.parametrize("peak", [50.0, float("nan")])
def test_bands_give_the_same_bytes(weights, activations, peak, monkeypatch):
    monkeypatch.setattr("fuser.nn.quantizing.BAND_ELEMENTS", 1000)
    layer = nn.Linear(40, 600, dtype=torch.bfloat16).requires_grad_(False)
    layer.weight[300, 7] = -peak
    expected = encode(layer.weight, weights)
    quantize_(layer, weights)
    assert_same_bits(layer.weight, expected)


@recipes
def test_copies(weights, activations):
    model, other = mlp(weights, activations), mlp(weights, activations)
    torch.save(model.state_dict(), file := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    empty = copy.deepcopy(model).to("meta").to_empty(device="cpu")
    empty.load_state_dict(model.state_dict())
    for each in (other, empty, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_state(each, model)
        assert each[0].weight.codes.data_ptr() != model[0].weight.codes.data_ptr()
    assert model.share_memory()[0].weight.codes.is_shared()
    (plain := mlp()).load_state_dict(model.state_dict())
    assert torch.equal(plain[0].weight, model[0].weight)
    with pytest.raises(RuntimeError, match="cannot be overwritten with plain values"):
        model.load_state_dict(plain.state_dict())


@recipes
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_cast_keeps_the_codes(weights, activations, dtype):
    model, x = mlp(weights, activations), torch.randn(3, 160, dtype=dtype)
    state, before = model.state_dict(), copy.deepcopy(model[0].weight)
    layer = model.to(dtype)[0]
    assert isinstance(layer.weight, Encoded) and layer.weight.dtype == layer.bias.dtype == dtype
    if weights != Sparse24():
        assert_same_bits(list(layer.weight.parts.values()), list(before.parts.values()))
    assert_near(layer.weight.double(), before.double())
    assert_near(layer(x), reference(layer, x))
    model.load_state_dict(state)
    with refused(layer, "cannot be cast to float64", ArgumentError):
        layer.double()


def test_ties():
    model = tied_model()
    quantize_(model, NVFP4())
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).half().cpu()):
        assert each.head.weight is each.embed.weight and type(each.head) is nn.Linear
        assert each.a.weight is each.b.weight and each.a.weight.format == NVFP4()
    embedding = model.embed.weight
    quantize_(model, Int8(), filter_fn=lambda layer, name: name == "head")
    assert model.head.weight.format == Int8() and model.embed.weight is embedding


def test_gradients_pass_straight_through_quantized_activations():
    layer, x = mlp(Int8(), Int8(), dtype=torch.float32)[0], torch.randn(2, 3, 160, requires_grad=True)
    y = layer(x)
    layer.cpu()
    y.mul_(2).sum().backward()
    torch.testing.assert_close(x.grad, 2 * layer.weight.sum(0).expand_as(x))
    assert layer.bias.grad.unique().tolist() == [12]


def test_autocast_and_inference_mode():
    x = torch.randn(3, 160)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        layer = mlp(FP8((1, -1)), FP8((1, -1)), dtype=torch.float32)[0]
        y = layer(x)
    assert y.dtype == torch.bfloat16
    assert_near(y, reference(layer, x))


class Doubling(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


def test_modules_with_code_of_their_own_keep_it():
    model, x = (
        nn.Sequential(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), Doubling(32, 8)),
        torch.randn(1, 3, 32),
    )
    plain = copy.deepcopy(model).eval()
    with refused(model, "layer `1` .* Doubling has code of its own", ArgumentError):
        quantize_(model, Int8(), Int8())
    quantize_(model.eval(), UInt4(32))
    plain.load_state_dict(model.state_dict())
    assert model[1].weight.format == model[0].linear1.weight.format == UInt4(32)
    with torch.no_grad():
        torch.testing.assert_close(model(x), plain(x))


@pytest.mark.parametrize(
    ("last", "recipe", "message"),
    [
        (lambda: nn.Linear(6, 4).half(), [Sparse24()], r"layer `1` .* multiple of 4, not \[4, 6\]"),
        (lambda: nn.Linear(8, 4).half(), [Sparse24(block_k=256)], "`block_k` for float16"),
        (lambda: nn.Linear(8, 4).double(), [FP8()], "layer `1` .* is float64"),
        (lambda: mlp(Int8()), [FP8()], r"layer `1.0` .* already in Int8"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 4)), [FP8()], "parametrization"),
        (nn.ReLU, [FP8], "`weights` must be a format"),
        (nn.ReLU, [FP8(), Sparse24()], "`activations` must be a dense format"),
    ],
)
def test_every_layer_is_checked_first(last, recipe, message):
    model = nn.Sequential(nn.Linear(8, 8).half(), last())
    with refused(model, message, ArgumentError):
        quantize_(model, *recipe)


def test_nothing_to_quantize():
    with pytest.warns(UserWarning, match="no nn.Linear"):
        quantize_(nn.ReLU(), FP8())
    with pytest.raises(ArgumentError, match=r"must be a torch\.nn\.Module"):
        fuser.nn.quantize_({}, FP8())
