"""fuser's own files."""

import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from fuser import NVFP4, ArgumentError, CheckpointError, Int8
from fuser.nn import load_, quantize_, save
from tests.helpers import without_kernels
from tests.nn.models import assert_same_state, mlp, recipes, refused, tied_model

DATA = Path(__file__).parent / "data"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@recipes
@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_round_trip(weights, activations, place, path):
    save(model := mlp(weights, activations), path)
    with torch.device(place):
        load_(loaded := mlp(), path)
    path.write_bytes(bytes(path.stat().st_size))  # The model must not depend on the file.
    assert_same_state(loaded, model)
    assert loaded[0].bias.requires_grad


@recipes
def test_the_model_keeps_its_dtype(weights, activations, path):
    save(model := mlp(weights, activations), path)
    load_(loaded := mlp(dtype=torch.float16), path)
    assert_same_state(loaded, model.half())


def test_loading_onto_the_device(device, path):
    save(model := without_kernels(mlp, NVFP4()), path)
    load_(loaded := mlp().to(device), path)
    assert {x.device for x in loaded.parameters()} == {device}
    save(loaded, path)
    load_(loaded := mlp(), path)
    assert_same_state(loaded, model)


def test_a_file_of_version_1_still_opens():
    """Never write these files again: they stand for those that users hold. A new version adds its own."""
    expected = load_file(DATA / "version_1_values.safetensors")
    names = [key.removesuffix(".weight") for key in expected if key.endswith(".weight")]
    model = nn.ModuleDict({name: nn.Linear(136, 3, dtype=torch.bfloat16) for name in names})
    load_(model, DATA / "version_1.safetensors")
    for name, layer in model.items():
        assert torch.equal(layer.weight, expected[f"{name}.weight"])
        torch.testing.assert_close(layer(expected["input"]), expected[f"{name}.output"])
    assert (model.w8a8.activations, model.nvfp4.weight.format) == (Int8(), NVFP4())


@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_ties(place, path):
    quantize_(model := tied_model(), NVFP4(), Int8())
    for head_is_tied in (True, False):
        save(model, path)
        with torch.device(place):
            loaded = tied_model()
        load_(loaded, path)
        assert_same_state(loaded, model)
        assert loaded.a.weight is loaded.b.weight and "b.weight.codes" not in load_file(path)
        assert (loaded.head.weight is loaded.embed.weight) == head_is_tied
        if head_is_tied:
            quantize_(model, Int8(), filter_fn=lambda layer, name: name == "head")


def test_plain_models_buffers_and_views(path):
    def build():
        model, packed = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(5, 4)
        model[0].weight, model[0].bias = nn.Parameter(packed[:4].T), nn.Parameter(packed[4])
        model.register_buffer("table", torch.ones(3), persistent=False)
        return model

    (model := build())(torch.randn(8, 4))
    save(model, path)
    weight = (loaded := build())[0].weight
    load_(loaded, path)
    assert_same_state(loaded, model)
    assert loaded[0].weight is weight
    with pytest.warns(UserWarning, match="`table`, so they are still on the meta device"):
        load_(build().to("meta"), path)


def test_loading_over_quantized_layers(path):
    save(plain := mlp(), path)
    load_(model := mlp(Int8(), Int8()), path)
    x = torch.randn(3, 160).bfloat16()
    torch.testing.assert_close(model[0](x), plain[0](x))


def test_a_failed_save_loses_nothing(path, monkeypatch):
    def fill_the_disk(tensors, aside, metadata):
        aside.write_bytes(b"half")
        raise SafetensorError("No space left on device")

    save(model := mlp(NVFP4()), path)
    before = path.read_bytes()
    with pytest.raises(ArgumentError, match=r"`0\.weight` cannot be saved: it is on the meta device"):
        save(copy.deepcopy(model).to("meta"), path)
    for other in (path.parent, path.parent / "absent" / "model.safetensors"):
        with pytest.raises(CheckpointError, match="cannot be written"):
            save(model, other)
    monkeypatch.setattr("fuser.nn.saving.save_file", fill_the_disk)
    with pytest.raises(CheckpointError, match="No space left"):
        save(model, path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def edit_format(metadata, **changes):
    manifest = json.loads(metadata["fuser_manifest"])
    manifest["encodings"]["2.weight"]["format"] |= changes
    metadata["fuser_manifest"] = json.dumps(manifest)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t, m: m.update(fuser_format_version="2"), "format version 2, but this release reads up to version 1"),
        (lambda t, m: m.update(fuser_manifest="{"), "metadata for `fuser_manifest` is damaged"),
        (lambda t, m: edit_format(m, name="FP6"), "metadata for `2.weight` is damaged"),
        (lambda t, m: t.pop("2.weight.scale"), "`2.weight.scale` is missing"),
        (lambda t, m: t.pop("1.bias"), "`1.bias` is missing"),
        (
            lambda t, m: t.update({"2.weight.codes": t["2.weight.codes"][1:]}),
            "`2.weight` .* `codes` .* must have shape",
        ),
        (lambda t, m: t.update({"1.bias": torch.zeros(3)}), r"`1.bias` must have shape \[64\], not \[3\]"),
        (lambda t, m: t.update({"1.bias": torch.zeros(64).byte()}), "`1.bias` must be float16 or .*, not uint8"),
        (lambda t, m: t.update({"2.bias": torch.ones(6)}), "no place for `2.bias`"),
    ],
)
def test_inconsistent_files(damage, message, path):
    save(mlp(NVFP4()), path)
    tensors, metadata = {name: x.clone() for name, x in load_file(path).items()}, safe_open(path, "pt").metadata()
    damage(tensors, metadata)
    save_file(tensors, path, metadata)
    with refused(model := mlp(), message):
        load_(model, path)


def test_unreadable_files(path):
    with refused(model := mlp(), "cannot be read"):
        load_(model, path)
    with refused(model, r"holds no \.safetensors file"):
        load_(model, path.parent)
    save(mlp(NVFP4(), sizes=(160, 64, 7)), path)
    with refused(model, r"`2.weight` must have shape \[6, 64\], not \[7, 64\]"):
        load_(model, path)
    whole = path.read_bytes()
    for size, message in [
        (-1, "truncated: it ends before the end of `2.weight.codes`"),
        (20, "cannot be"),
        (0, "cannot be"),
    ]:
        path.write_bytes(whole[:size])
        with refused(model, message):
            load_(model, path)
    torch.save(model.state_dict(), path)
    with refused(model, "cannot be read as a safetensors file"):
        load_(model, path)
