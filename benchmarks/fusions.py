"""Matmuls with epilogues, beside torch.compile and cuBLASLt's own epilogue."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from tqdm import tqdm

import fuser
from benchmarks.harness import Goal, Report, Row, compare

Tensor = torch.Tensor


def linear_gelu(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, w, bias))


def linear_tanh_gelu(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, w, bias), approximate="tanh")


def cublaslt_gelu(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    return torch._addmm_activation(bias, x, w.T, use_gelu=True)


def linear_residual(x: Tensor, w: Tensor, residual: Tensor) -> Tensor:
    return F.linear(x, w) + residual


def swiglu(x: Tensor, w: Tensor) -> Tensor:
    gate, up = F.linear(x, w).chunk(2, dim=-1)
    return F.silu(gate) * up


def random_arguments(*shapes: Sequence[int]) -> list[Tensor]:
    """bf16 tensors. The second is a weight, scaled so that the product has unit variance."""
    args = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]
    args[1] *= args[1].shape[-1] ** -0.5
    return args


def fusions() -> Report:
    """The peer is the faster of torch.compile's default and max-autotune modes, unless cuBLASLt has the epilogue."""
    linear = (8192, 768), (3072, 768)
    cases: list[tuple[Callable[..., Tensor], Sequence[Sequence[int]], dict[str, Any], float | None]] = [
        (linear_gelu, (*linear, (3072,)), {}, 1.5),
        (linear_tanh_gelu, (*linear, (3072,)), {"cuBLASLt": cublaslt_gelu}, 1.05),
        (linear_residual, (*linear, (8192, 3072)), {}, None),
        (swiglu, ((4096, 4096), (2 * 14336, 4096)), {}, 1.1),
    ]
    rows: list[Row] = []
    goals = []
    for function, shapes, peers, limit in tqdm(cases, "fusions", leave=False):
        name, jitted, args = function.__name__, fuser.jit(function), random_arguments(*shapes)
        peers = peers or {
            mode: torch.compile(function, mode=mode, dynamic=False)
            for mode in ("default", "max-autotune-no-cudagraphs")
        }
        times = compare(function, args, {"fuser": jitted, "eager": function, **peers})
        peer = min(peers, key=times.__getitem__)
        ratio, kernels, spare = (
            times[peer] / times["fuser"],
            len(jitted.plan(*args).kernels),
            _spare_bytes(jitted, args),
        )
        rows.append(
            {
                "work": name,
                "eager us": times["eager"],
                "peer": peer,
                "peer us": times[peer],
                "fuser us": times["fuser"],
                "ratio": ratio,
            }
        )
        goals += [Goal(f"{name} over its peer", ratio, limit)] if limit else []
        goals += [
            Goal(f"{name}: kernels", kernels, 1, at_most=True),
            Goal(f"{name}: bytes beyond the result", spare, 0, at_most=True),
        ]
    return Report(rows, goals)


def _spare_bytes(function: Callable[..., Tensor], args: Sequence[Tensor]) -> int:
    """How far a call's peak memory exceeds what it leaves allocated."""
    torch.cuda.reset_peak_memory_stats()
    result = function(*args)
    spare = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result
    return spare
