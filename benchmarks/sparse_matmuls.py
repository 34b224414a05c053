"""2:4 sparse matmuls, beside cuSPARSELt, torchao and dense cuBLAS. It needs the `peers` extra."""

import functools
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import fuser
from benchmarks.harness import Goal, Report, Row, least
from benchmarks.layers import Contender, Layer, linear, row_of, timed


def _cusparselt(x: Tensor, dense: Tensor) -> dict[str, Contender]:
    """Writing the result transposed, with the algorithm that its search finds, and writing it as `linear` does.

    That way keeps the default algorithm, since one of those that the search tries for it has an illegal instruction.
    """
    args = x, torch._cslt_compress(dense)
    algorithm, split, mode, _ = torch._C._cusparselt.mm_search(args[1], x.T, None, None, None, False)  # type: ignore[attr-defined]
    searched = functools.partial(torch._cslt_sparse_mm, alg_id=algorithm, split_k=split, split_k_mode=mode)
    return {
        "cuSPARSELt transposed": (lambda x, w: searched(w, x.T).T, args),
        "cuSPARSELt": (lambda x, w: torch._cslt_sparse_mm(w, x.T, transpose_result=True), args),
    }


def _torchao(x: fuser.QuantizedTensor, w: fuser.SparseTensor) -> Contender:
    """Its compressor writes the same bytes as fuser's."""
    multiply = import_module("torchao.ops").rowwise_scaled_linear_sparse_cutlass_f8f8
    parts = x.codes, x.scale.flatten(), w.codes, w.metadata, w.parts["scale"].flatten()
    return functools.partial(multiply, out_dtype=torch.bfloat16), parts


def _row(layer: Layer) -> Row:
    x, w = layer.arguments()
    peers: dict[str, Contender] = {}
    if layer.kind == "sparse FP8":
        peers["torchao"] = _torchao(x, w)
    elif layer.kind == "sparse fp16":
        peers = _cusparselt(x, w.to_dense())
    elif layer.kind == "sparse bf16":
        peers["dense cuBLAS"] = F.linear, (x, w.to_dense())
    return row_of(layer, w, timed(x, w, {"fuser": (linear, (x, w))} | peers))


def sparse() -> Report:
    """Operations count as for the dense product."""
    layers = [Layer(kind, n, n, n) for kind in ("sparse fp16", "sparse FP8", "sparse int8") for n in (4096, 8192)]
    layers += [Layer("sparse fp16", 1000, 5120, 13824), Layer("sparse FP8", 300, 11008, 4096)]
    layers += [Layer("sparse bf16", m, 14336, 4096) for m in (1, 8, 16, 32, 64)]
    rows = list(map(_row, tqdm(layers, "sparse", leave=False)))
    goals = [Goal(f"fp16 over cuSPARSELt, {row['M']} cubed", row["ratio"], 1.1) for row in rows[:2]]
    goals += [
        Goal("FP8 over torchao, 8192 cubed", rows[3]["ratio"], 1.5),
        Goal("bf16 over dense cuBLAS, M up to 64, worst case", least(rows[-5:]), 1.6),
    ]
    return Report(rows, goals)
