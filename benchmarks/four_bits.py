"""4-bit weights, beside Humming, GemLite, torch's int4 kernel and bf16 cuBLAS. It needs the `peers` extra."""

import copy
import functools
import random
import statistics
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from benchmarks.harness import Goal, Report, Row, geometric_mean, in_parallel, least
from benchmarks.layers import SIZES, Contender, Layer, linear, row_of, timed

GROUP = 128
_HUMMING_FORMATS = {
    "NVFP4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "MXFP4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "uint4": {"dtype": "uint4", "group_size": GROUP, "has_zero_point": True},
}
DECODING = [Layer(kind, m, n, k) for kind in _HUMMING_FORMATS for n, k in SIZES for m in (1, 8, 16)]
PREFILL = [Layer("NVFP4", m, n, k) for n, k in SIZES for m in (32, 64, 128, 256, 1024, 4096)]


def humming(layer: Layer, x: Tensor, w: Tensor) -> Contender:
    """It is given the configuration that it would choose for this M, so that it compiles no others."""
    config = copy.deepcopy(_HUMMING_FORMATS[layer.kind])
    module = import_module("humming.layer").HummingLayer(layer.n, layer.k, config, torch_dtype=w.dtype).cuda()
    module.load_from_unquantized(w)
    module.transform()
    tuning = import_module("humming.tune").get_heuristics_config(module.humming_config, layer.m)
    return _with_state(module, x, tuning_config=tuning)


def _with_state(module: torch.nn.Module, x: Tensor, **options: Any) -> Contender:
    """A module as a function of its tensors, so that those can be rotated."""
    return lambda x, state: torch.func.functional_call(module, state, x, options), (x, dict(module.state_dict()))


def _uint4(w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, with the scale and the least value of each group."""
    low, high = w.float().unflatten(-1, (-1, GROUP)).aminmax(dim=-1, keepdim=True)
    step = (high - low) / 15
    return ((w.unflatten(-1, (-1, GROUP)) - low) / step).round().byte().view(w.shape), step, low


def gemlite(layer: Layer, x: Tensor, w: Tensor) -> Contender:
    codes, step, low = _uint4(w)
    helper = import_module("gemlite.helper").A16W4_HQQ_INT(dtype=w.dtype)
    module = helper.from_weights(codes, step.view(-1, 1), -(low / step).view(-1, 1))
    forward, settings = import_module("gemlite.core").forward_functional, module.get_meta_args()
    return lambda x, tensors: forward(x, None, tensors, settings), (x, [y.data for y in module.get_tensor_args()])


def torch_int4(layer: Layer, x: Tensor, w: Tensor) -> Contender:
    codes, step, low = _uint4(w)
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    factors = torch.cat([step, low + 8 * step], -1).transpose(0, 1).to(w.dtype).contiguous()
    return torch._weight_int4pack_mm, (x, packed, GROUP, factors)


def cublas(layer: Layer, x: Tensor, w: Tensor) -> Contender:
    return F.linear, (x, w)


def _contenders(layer: Layer) -> dict[str, Contender]:
    """GemLite and torch multiply uint4 weights in MXFP4's cases too."""
    x, w = layer.arguments()
    peers: dict[str, Any] = {"Humming": humming}
    if layer in DECODING:
        peers |= {"cuBLAS": cublas} if layer.kind == "NVFP4" else {"GemLite": gemlite, "torch int4": torch_int4}
    values = w.dequantize()
    return {"fuser": (linear, (x, w))} | {name: peer(layer, x, values) for name, peer in peers.items()}


@torch.no_grad()
def _compile(layer: Layer) -> None:
    for function, args in _contenders(layer).values():
        function(*args)
    torch.cuda.empty_cache()


def _rows(layers: list[Layer]) -> list[Row]:
    def row(layer: Layer) -> Row:
        contenders = _contenders(layer)
        x, w = contenders["fuser"][1]
        return row_of(layer, w, timed(x, w, contenders, loose=["Humming", "GemLite", "torch int4"]))

    in_parallel(_compile, layers, "compiling")
    return list(map(row, tqdm(layers, "timing", leave=False)))


def decoding() -> Report:
    """4-bit weights at M = 1, 8 and 16."""
    rows = _rows(DECODING)
    nvfp4, others = ([row for row in rows if (row["operands"] == "NVFP4") == wanted] for wanted in (True, False))
    over_cublas = statistics.geometric_mean(row["cuBLAS us"] / row["fuser us"] for row in nvfp4)
    goals = [
        Goal("NVFP4 over Humming, geometric mean", geometric_mean(nvfp4), 1.4),
        Goal("NVFP4 over bf16 cuBLAS, geometric mean", over_cublas, 3),
        Goal("NVFP4 over Humming, smallest layer", geometric_mean(nvfp4[:3]), 2),
        Goal("NVFP4 TB/s, largest layer", geometric_mean(nvfp4[-3:], "TB/s"), 2.75),
        Goal("uint4 and MXFP4 over the fastest peer, worst case", least(others), 1),
    ]
    return Report(rows, goals)


def draw_layer(generator: random.Random) -> Layer:
    """Sizes are log-uniform. N and K are multiples of 256, which every peer takes."""
    m, n, k = (round(low * (high / low) ** generator.random()) for low, high in ((1, 4096), (4, 96), (4, 64)))
    return Layer(generator.choice(list(_HUMMING_FORMATS)), m, 256 * n, 256 * k)


def prefill() -> Report:
    """4-bit weights at M = 32 to 4096, and on 16 layers drawn afresh."""
    generator = random.Random()
    rows = _rows(PREFILL + sorted((draw_layer(generator) for _ in range(16)), key=lambda layer: layer.m))
    parts = {"M from 32": rows[: len(PREFILL)], "fresh layers": rows[len(PREFILL) :]}
    summaries = {"geometric mean": geometric_mean, "worst case": least}
    goals = [
        Goal(f"{x} over Humming, {y}", summary(own), 1) for x, own in parts.items() for y, summary in summaries.items()
    ]
    return Report(rows, goals)


def cliffs() -> Report:
    """What one more token costs an NVFP4 layer, wherever that changes its schedule."""
    rows = []
    for layer in tqdm([Layer("NVFP4", 2**i, n, k) for n, k in SIZES[:2] for i in range(3, 11)], "cliffs", leave=False):
        x, w = layer._replace(m=layer.m + 1).arguments()
        times = timed(x[:1], w, {m: (functools.partial(_first_row, linear), (x[:m], w)) for m in (layer.m, len(x))})
        before, after = times.values()
        rows.append({"M": layer.m, "N": layer.n, "K": layer.k, "us": before, "M + 1 us": after, "step": after / before})
    return Report(rows, [Goal("largest step", max(row["step"] for row in rows), 1.25, at_most=True)])


def _first_row(function: Any, *args: Tensor) -> Tensor:
    return function(*args)[:1]
