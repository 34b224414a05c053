"""Other producers' checkpoints: upstream's vectors, and files written here from each producer's definition."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

import fuser
from fuser import FP8, MXFP4, NVFP4, ArgumentError, TraceError, UInt4
from fuser.nn import load_, save
from tests.helpers import vector_cases, without_kernels
from tests.nn.models import assert_near, assert_same_state, reference, refused

N, K = 128, 64
"""At this size ComfyUI's and ModelOpt's files look alike."""
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture
def write(tmp_path):
    """Writes one layer's tensors, and its `quantization_config` if it is given one."""

    def write(tensors, config=None, metadata=None):
        own = {f"0.{name}": x.contiguous() for name, x in tensors.items() if x is not None}
        save_file(own, tmp_path / "model.safetensors", metadata)
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
        return tmp_path

    return write


def one_layer(shape=(N, K), dtype=torch.float32):
    return nn.Sequential(nn.Linear(*shape[::-1], bias=False, dtype=dtype))


def loaded(path, producer=None, shape=(N, K), dtype=torch.float32):
    load_(model := one_layer(shape, dtype), path, producer)
    return model[0]


def only(case, *names):
    return {name: x for name, x in case.items() if name.startswith(names)}


@pytest.mark.parametrize(
    ("file", "producer"),
    [("comfy", "comfyui"), ("modelopt", "modelopt"), ("compressed_tensors", None), ("torchao", None)],
)
def test_nvfp4_vectors(file, producer, write):
    for case in vector_cases(f"nvfp4_{file}"):
        (n, k), tensors = case["x"].shape, only(case, "weight", "_weight")
        for changes in [{}, *([{"_weight_scale": case["scale_swizzled"]}] if file == "torchao" else [])]:
            weight = loaded(write(tensors | changes), producer, (n, k)).weight
            rtol = 3e-7 if file == "compressed_tensors" else 0
            torch.testing.assert_close(weight.dequantize(), case["dequant"][:n, :k], rtol=rtol, atol=0)


def test_gemv_vectors(write):
    for case in vector_cases("nvfp4_gemv"):
        shape = len(case["weight"]), case["x"].shape[1]
        layer = loaded(write(only(case, "weight")), "comfyui", shape)
        assert_near(layer(case["x"].float()) + case.get("bias", 0), case["out_exact"])


def test_checkpoint_vectors(write):
    for case in vector_cases("checkpoints"):
        expected = case.pop("dequant")
        model = one_layer(expected.shape[-2:], expected.dtype)
        if "blocks" in case:
            model[0].weight, case = (
                nn.Parameter(torch.empty_like(expected)),
                {f"weight.{k}": x for k, x in case.items()},
            )
        load_(model, write(case), "gptq" if "g_idx" in case else None)
        assert torch.equal(model[0].weight.dequantize(), expected)


def packed(codes, per_word=2, axis=1):
    """Lowest nibble first, in bytes or in int32."""
    words = (codes.movedim(axis, -1).unflatten(-1, (-1, per_word)) << 4 * torch.arange(per_word)).sum(-1)
    return words.to(torch.uint8 if per_word == 2 else torch.int32).movedim(-1, axis)


def nvfp4(producer):
    """A layer's tensors, and the values that they stand for."""
    codes, scale, overall = torch.randint(16, (N, K)), (torch.rand(N, 4) * 9).to(torch.float8_e4m3fn), torch.tensor(4.0)
    low_first, high_first = packed(codes), packed(codes.view(N, -1, 2).flip(2).flatten(1))
    tiled = scale.view(4, 32, 4).transpose(0, 1).reshape(N, 4)
    tensors = {
        "comfyui": {"weight": high_first, "weight_scale": tiled.view(torch.uint8), "weight_scale_2": overall},
        "modelopt": {"weight": low_first, "weight_scale": scale, "weight_scale_2": overall, "input_scale": overall + 1},
        "modelopt-swizzled": {"weight": low_first, "weight_scale": tiled, "weight_scale_2": overall},
        "compressed-tensors": {
            "weight_packed": low_first,
            "weight_scale": scale,
            "weight_global_scale": 1 / overall[None],
        },
        "torchao": {
            "_weight_qdata": low_first,
            "_weight_scale": tiled.view(32, 16),
            "_weight_per_tensor_scale": overall,
        },
    }
    return tensors[producer], E2M1[codes] * scale.float().repeat_interleave(16, 1) * overall


def mark(format):
    return {"comfy_quant": torch.tensor(list(json.dumps({"format": format}).encode()), dtype=torch.uint8)}


@pytest.mark.parametrize("producer", ["comfyui", "modelopt", "modelopt-swizzled", "compressed-tensors", "torchao"])
def test_nvfp4(producer, write):
    tensors, values = nvfp4(producer)
    weight = loaded(write(tensors), producer).weight
    assert weight.format == NVFP4() and torch.equal(weight, values)


def test_evidence_for_nvfp4(write):
    tensors, values = nvfp4("comfyui")
    assert torch.equal(loaded(write(tensors | mark("nvfp4"))).weight, values)
    tensors, values = nvfp4("modelopt")
    assert torch.equal(loaded(write(tensors, {"quant_method": "modelopt"})).weight, values)
    ((folder := write(tensors)) / "hf_quant_config.json").write_text('{"producer": {"name": "modelopt"}}')
    assert torch.equal(loaded(folder / "model.safetensors").weight, values)
    with pytest.raises(fuser.CheckpointError, match="pass producer="):
        loaded(write(tensors, metadata={"_quantization_metadata": "{}"}))


def test_mxfp4(write):
    codes, scale = torch.randint(16, (2, K, K)), torch.randint(120, 130, (2, K, 2), dtype=torch.uint8)
    pairs, values = packed(codes, axis=2), E2M1[codes] * 2 ** (scale.repeat_interleave(32, 2) - 127.0)
    weight = loaded(write({"weight_packed": pairs[0], "weight_scale": scale[0]}), shape=(K, K)).weight
    assert weight.format == MXFP4() and torch.equal(weight, values[0])
    for separator, expected in {".": values, "_": values.mT}.items():
        model = nn.Sequential(nn.ParameterDict({"experts": torch.empty(2, K, K)}))
        folder = write({f"experts{separator}blocks": pairs.view(2, K, 2, 16), f"experts{separator}scales": scale})
        load_(model, folder)
        save(model, folder / "model.safetensors")
        load_(model, folder)
        assert model[0].experts.format == MXFP4() and torch.equal(model[0].experts, expected)


@pytest.mark.parametrize(
    ("name", "shape", "block", "config"),
    [
        ("weight_scale_inv", (1, 1), (128, 128), None),
        ("weight_scale_inv", (4, 2), (32, 32), {"weight_block_size": [32, 32]}),
        ("weight_scale", (N, 1), (1, -1), None),
        ("weight_scale", (), (-1, -1), None),
    ],
)
def test_fp8(name, shape, block, config, write):
    codes, scale = torch.randn(N, K).to(torch.float8_e4m3fn), torch.rand(shape)
    weight = loaded(write({"weight": codes, name: scale}, config)).weight
    assert weight.format == FP8(block)
    assert torch.equal(weight, codes.float() * F.interpolate(torch.atleast_2d(scale)[None, None], (N, K))[0, 0])


def int4(producer, group=32, columns=K, shuffled=False):
    index = (torch.randperm(columns) if shuffled else torch.arange(columns)) // group
    codes, zero = torch.randint(16, (N, columns)), torch.randint(16, (N, int(index.max()) + 1))
    scale = torch.rand(zero.shape).half()
    if producer == "awq":
        order = torch.arange(N).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        tensors = {"qweight": packed(codes[order].T, 8), "qzeros": packed(zero[order].T, 8), "scales": scale.T}
    elif producer.startswith("gptq"):
        tensors = {"qweight": packed(codes, 8).T, "qzeros": packed((zero - int(producer == "gptq")).T % 16, 8)}
        tensors |= {"scales": scale.T, "g_idx": index.int(), "bias": torch.zeros(N)}
    else:
        tensors = {"weight_packed": packed(codes, 8), "weight_scale": scale, "weight_shape": torch.tensor([N, columns])}
        if shuffled:
            tensors |= {"weight_zero_point": packed(zero, 8, axis=0), "weight_g_idx": index.int()}
        else:
            zero.fill_(8)
    return tensors, (codes - zero[:, index]) * scale[:, index].float()


@pytest.mark.parametrize(
    ("producer", "options", "config", "group"),
    [
        ("awq", {}, None, 32),
        ("awq", {"group": 128, "columns": 192}, {"quant_method": "awq", "group_size": 128, "version": "GEMM"}, 128),
        ("gptq", {}, {"quant_method": "gptq"}, 32),
        ("gptq", {"group": 1024, "columns": 2048}, {"quant_method": "gptq", "checkpoint_format": "gptq"}, 256),
        ("gptq_v2", {"columns": 80, "shuffled": True}, {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}, 32),
        ("compressed-tensors", {"group": K}, None, K),
        (
            "compressed-tensors",
            {"group": 48, "columns": 96},
            {"config_groups": {"a": {"weights": {"group_size": 48}}}},
            16,
        ),
        ("compressed-tensors", {"shuffled": True}, None, 32),
    ],
)
def test_int4(producer, options, config, group, write):
    tensors, values = int4(producer, **options)
    layer, x = loaded(write(tensors, config), shape=values.shape), torch.randn(3, values.shape[1])
    assert layer.weight.format == UInt4(group) and torch.equal(layer.weight, values)
    assert (layer.weight.column_order is not None) == ("shuffled" in options)
    assert_near(layer(x), x @ values.T)


def test_a_reordered_weight_means_the_same_everywhere(write):
    tensors, values = int4("gptq", shuffled=True)
    ((folder := write(tensors)) / "quantize_config.json").write_text('{"bits": 4, "desc_act": true}')
    layer, x = loaded(folder), torch.randn(3, K)
    w = layer.weight
    for product in (F.linear(x, w), x @ w.T, fuser.jit(F.linear)(x[:, w.column_order], w.as_stored())):
        assert_near(product, x @ values.T)
    assert torch.equal(w.T.dequantize(), values.T) and torch.equal(w[5:9, 32:], values[5:9, 32:])
    with pytest.raises(TraceError, match="cannot reorder columns"):
        fuser.jit(F.linear)(x, w)
    with pytest.raises(ArgumentError, match="must have 64 features"):
        layer(torch.randn(3, K + 1))
    with pytest.raises(ArgumentError, match="`column_order` and one without"):
        fuser.quantize(values, w.format, out=w)
    save(nn.Sequential(layer), folder / "own.safetensors")
    assert_same_state(loaded(folder / "own.safetensors"), copy.deepcopy(layer))


def test_kernels_read_float16_scales_for_a_bfloat16_model(write, device):
    layer = loaded(write(int4("gptq", columns=256, shuffled=True)[0]), "gptq", (N, 256), torch.bfloat16)
    x = torch.randn(3, 256).bfloat16()
    expected = without_kernels(reference, layer, x)
    assert_near(layer.to(device)(x.to(device)).cpu(), expected)


def test_shards(tmp_path):
    tensors, values = nvfp4("compressed-tensors")
    places = {f"0.{name}": f"{name}.safetensors" for name in tensors}
    for (name, file), x in zip(places.items(), tensors.values(), strict=True):
        save_file({name: x}, tmp_path / file)
    assert torch.equal(loaded(tmp_path).weight, values)
    save_file({"0.weight_scale": torch.ones(1)}, tmp_path / "stray.safetensors")
    with refused(model := one_layer(), "`0.weight_scale` is in .* and in another file"):
        load_(model, tmp_path)
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for path in (tmp_path, str(index)):
        assert torch.equal(loaded(path).weight, values)
    save_file({}, tmp_path / "weight_scale.safetensors")
    with refused(model, "the index puts `0.weight_scale` in"):
        load_(model, index)
    (tmp_path / "weight_scale.safetensors").unlink()
    with refused(model, "`0.weight_scale` should be in .* does not exist"):
        load_(model, index)


GPTQ = {"quant_method": "gptq"}
FP8_CODES = torch.zeros(N, K).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("kind", "changes", "config", "producer", "message"),
    [
        ("modelopt", {}, None, None, "`0.weight` .* pass producer='comfyui' or producer='modelopt'"),
        ("modelopt", {}, None, "awq", "pass producer="),
        ("comfyui", mark("nvfp4"), None, "modelopt", "follows 'comfyui', .* `producer` is 'modelopt'"),
        ("comfyui", mark("int4"), None, None, "`0.comfy_quant` names the format 'int4'"),
        ("modelopt", {"weight_scale_2": None}, None, "modelopt", "`0.weight_scale_2` is missing"),
        ("modelopt", {"weight_scale_2": torch.tensor(torch.nan)}, None, "modelopt", "must be finite"),
        ("modelopt", {"pre_quant_scale": torch.ones(K)}, None, "modelopt", "no place for `0.pre_quant_scale`"),
        ("compressed-tensors", {"weight_global_scale": torch.zeros(1)}, None, None, "cannot be 0"),
        ("compressed-tensors", {"weight_global_scale": None}, None, None, "`0.weight_global_scale` is missing"),
        ("compressed-tensors", {}, {"transform_config": {"config_groups": {}}}, None, "`transform_config`"),
        ("torchao", {"_weight_scale": torch.zeros(N, 2).byte()}, None, None, r"`0._weight_scale` must have shape"),
        ("gptq", {}, None, None, "`0.qzeros` .* pass producer='gptq' or producer='gptq_v2'"),
        ("gptq", {}, GPTQ | {"bits": 8}, None, "`0.qweight` has 8 bits"),
        ("gptq", {}, GPTQ | {"checkpoint_format": "marlin"}, None, "'marlin' layout"),
        ("gptq", {}, None, "awq", r"`0.qweight` must have shape \[64, 16\]"),
        ("gptq", {"g_idx": None}, GPTQ | {"desc_act": True}, None, "`0.g_idx` is missing"),
        ("gptq", {"g_idx": torch.arange(K)}, GPTQ, None, "`0.g_idx` must name groups from 0 to 1"),
        ("gptq", {"g_idx": torch.arange(K) // 35}, GPTQ, None, "`0.g_idx` must have groups of a multiple of 8"),
        ("gptq", {"bias": torch.ones(N)}, GPTQ, None, "no place for `0.bias`"),
        ("awq", {}, {"quant_method": "awq", "version": "gemv"}, None, "'gemv' layout"),
        ("awq", {}, {"quant_method": "awq", "group_size": 16}, None, r"2 groups .* `group_size` of \[16\]"),
        ("awq", {"scales": torch.ones(2, 3)}, None, None, r"`0.scales` must have shape \[groups, 128\]"),
        (None, {"weight": FP8_CODES}, None, None, "`0.weight_scale_inv` is missing"),
        (None, {"weight": FP8_CODES.view(torch.int8)}, None, None, "`0.weight` must be float16 or .*, not int8"),
    ],
)
def test_refusals(kind, changes, config, producer, message, write):
    tensors = (int4 if kind in ("awq", "gptq") else nvfp4)(kind)[0] if kind else {}
    with refused(model := one_layer(), message):
        load_(model, write(tensors | changes, config), producer)


def test_an_unknown_producer(write):
    with pytest.raises(ArgumentError, match="`producer` must be one of 'comfyui'"):
        loaded(write({}), "nvidia")
