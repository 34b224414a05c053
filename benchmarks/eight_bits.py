"""W8A8 and FP8 matmuls, beside torch's."""

import torch
from torch import Tensor
from tqdm import tqdm

import fuser
from benchmarks.harness import Goal, Report, Row, geometric_mean, least
from benchmarks.layers import SIZES, Contender, Layer, linear, row_of, timed


def _w8a8(x: Tensor, w: Tensor, tokens: Tensor, channels: Tensor) -> Tensor:
    return fuser.ops.gemm_w8a8(x, w, token_scale=tokens, channel_scale=channels)


@torch.compile(dynamic=False)
def _rescale(sums: Tensor, tokens: Tensor, channels: Tensor) -> Tensor:
    return (sums * tokens * channels.T).half()


def _int_mm(x: Tensor, w: Tensor, tokens: Tensor, channels: Tensor) -> Tensor:
    return _rescale(torch._int_mm(x, w.T), tokens, channels)


def _int8_row(layer: Layer) -> Row:
    x, w = layer.arguments()
    args = x.codes, w.codes, x.scale, w.scale
    contenders: dict[str, Contender] = {"fuser": (_w8a8, args)} | ({"_int_mm": (_int_mm, args)} if layer.m > 16 else {})
    return row_of(layer, w, timed(x, w, contenders))


def w8a8() -> Report:
    """`gemm_w8a8` with per-token and per-channel scales, beside `torch._int_mm` with a compiled rescale."""
    torch._dynamo.config.recompile_limit = 256
    layers = [Layer("int8", 4096, 4096, 4096), Layer("int8", 4608, 12288, 3072)]
    layers += [Layer("int8", m, n, k) for n, k in SIZES for m in (1, 16, 32, 64)]
    rows = list(map(_int8_row, tqdm(layers, "w8a8", leave=False)))
    goals = [Goal(f"{row['M']}x{row['N']}x{row['K']} over _int_mm", row["ratio"], 1.9) for row in rows[:2]]
    small = [row for row in rows[2:] if row["ratio"]]
    goals += [
        Goal("M up to 64 over _int_mm, geometric mean", geometric_mean(small), 1.5),
        Goal("M up to 64 over _int_mm, worst case", least(small), 1.5),
        Goal("TB/s on the largest layer, worst case", least(rows[-4:], "TB/s"), 2.6),
    ]
    return Report(rows, goals)


def _scaled_mm(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    return torch._scaled_mm(x, w.T, x_scale, w_scale.T, out_dtype=torch.bfloat16)


def _fp8_row(layer: Layer) -> Row:
    x, w = layer.arguments()
    x_scale = x.scale.T.contiguous().T if layer.kind == "FP8 blocks" else x.scale
    peer: Contender = _scaled_mm, (x.codes, w.codes, x_scale, w.scale)
    return row_of(layer, w, timed(x, w, {"fuser": (linear, (x, w)), "_scaled_mm": peer}))


def fp8() -> Report:
    """FP8 by FP8, beside `torch._scaled_mm`. Both promote their sums to fp32."""
    sizes = (4096, 4096, 4096), (32, 4096, 4096), (256, 14336, 4096), (2048, 7168, 2048)
    layers = [Layer(kind, *size) for kind in ("FP8 blocks", "FP8 rows", "FP8 tensors") for size in sizes]
    rows = list(map(_fp8_row, tqdm(layers, "fp8", leave=False)))
    goals = [Goal("blocks, 4096 cubed", rows[0]["ratio"], 1.1), Goal("blocks, 32x4096x4096", rows[1]["ratio"], 1.7)]
    return Report(rows, goals)
