"""Linear layers with quantized or sparse operands: how they are made, checked and timed."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

import fuser
from benchmarks.harness import Row, check, copies, replayed
from fuser import FP8, MXFP4, NVFP4, Int8, UInt4
from fuser.arguments import in_memory
from fuser.encoded import Encoded
from fuser.encoded_ops import dequantize
from fuser.ir.formats import QuantizedFormat

SIZES = (4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192)
"""N and K of layers in Llama's 8B and 70B models."""

Contender: TypeAlias = tuple[Callable[..., Tensor], Sequence[Any]]
"""A function and its arguments."""


class Kind(NamedTuple):
    activations: QuantizedFormat | None
    weights: QuantizedFormat | None
    is_sparse: bool = False
    dtype: torch.dtype = torch.bfloat16


KINDS = {
    "bf16": Kind(None, None),
    "NVFP4": Kind(None, NVFP4()),
    "uint4": Kind(None, UInt4()),
    "MXFP4": Kind(None, MXFP4()),
    "int8 weights": Kind(None, Int8()),
    "FP8 weights": Kind(None, FP8((128, 128))),
    "int8": Kind(Int8(), Int8(), dtype=torch.float16),
    "FP8 blocks": Kind(FP8(), FP8((128, 128))),
    "FP8 rows": Kind(FP8((1, -1)), FP8((1, -1))),
    "FP8 tensors": Kind(FP8((-1, -1)), FP8((-1, -1))),
    "sparse bf16": Kind(None, None, True),
    "sparse fp16": Kind(None, None, True, torch.float16),
    "sparse FP8": Kind(FP8((1, -1)), FP8((1, -1)), True),
    "sparse int8": Kind(Int8(), Int8(), True),
}


class Layer(NamedTuple):
    kind: str
    m: int
    n: int
    k: int

    def arguments(self, device: str = "cuda") -> tuple[Any, Any]:
        """Random activations and weights. Layers that differ only in M share their weights."""
        kind = KINDS[self.kind]
        return _random(kind.activations, kind.dtype, (self.m, self.k), device), _weight(kind, self.n, self.k, device)

    def kernel(self, schedule: fuser.schedulers.Schedule | None = None) -> fuser.Kernel:
        return fuser.jit(F.linear, schedule=schedule).plan(*self.arguments("meta")).kernels[-1]


def _random(format: QuantizedFormat | None, dtype: torch.dtype, shape: tuple[int, int], device: str) -> Any:
    x = (torch.empty if device == "meta" else torch.randn)(shape, dtype=dtype, device=device)
    return fuser.quantize(x, format) if format else x


@functools.lru_cache(1)
def _weight(kind: Kind, n: int, k: int, device: str) -> Any:
    w = _random(kind.weights, kind.dtype, (n, k), device)
    return fuser.sparsify(w, prune=True) if kind.is_sparse else w


def _values(x: Tensor) -> Tensor:
    return (dequantize(x) if isinstance(x, Encoded) else x).float()


def timed(
    x: Tensor, w: Tensor, contenders: Mapping[Any, Contender], loose: Sequence[str] = (), rounds: int = 15
) -> dict[Any, float]:
    """Check each contender against the product of `x` and `w`, then time it with its arguments rotated through L2.

    Those that are `loose` quantize the weight for themselves, so they only agree roughly.
    """
    expected = _values(x) @ _values(w).T
    for name, (function, args) in contenders.items():
        check(
            f"{name} on {list(x.shape)} by {list(w.shape)}", function(*args), expected, 0.25 if name in loose else 8e-3
        )
    del expected
    rotations = {id(args): copies(args, sum(y.nbytes for y in in_memory(args))) for _, args in contenders.values()}
    return replayed({name: (function, rotations[id(args)]) for name, (function, args) in contenders.items()}, rounds)


def row_of(layer: Layer, w: Tensor, times: Mapping[str, float]) -> Row:
    """The ratio is to the fastest peer. Bandwidth counts only the weight's bytes."""
    own, peers = times["fuser"], [time for name, time in times.items() if name != "fuser"]
    return {
        **dict(zip(("operands", "M", "N", "K"), layer, strict=True)),
        **{f"{name} us": time for name, time in times.items()},
        "TB/s": sum(x.nbytes for x in in_memory(w)) / own / 1e6,
        "T/s": 2e-6 * layer.m * layer.n * layer.k / own,
        "ratio": min(peers) / own if peers else None,
    }


linear = fuser.jit(F.linear)
