"""What a call costs the host: repeated, for the first time, and for a new shape."""

import statistics
import tempfile
import time
from collections.abc import Callable, Sequence

import torch
from tqdm import tqdm

import fuser
from benchmarks.fusions import linear_gelu, random_arguments
from benchmarks.harness import Goal, Report, Row, matmul, operands, seconds_printed

_FIRST_CALL = """
import sys, time, torch
args = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in ((8192, 768), (3072, 768), (3072,))]
torch.cuda.synchronize()
start = time.perf_counter()
compiler = __import__("fuser").jit if sys.argv[1] == "fuser" else torch.compile
imported = time.perf_counter()
compiler(lambda x, w, bias: torch.nn.functional.gelu(x @ w.T + bias))(*args)
torch.cuda.synchronize()
print(imported - start, time.perf_counter() - imported)
"""


def host() -> Report:
    """Host time of a repeated call. The matrices are small, so the GPU keeps up and never makes the host wait."""
    plain, fused = operands("TN", 256, 256, 256), random_arguments((256, 256), (256, 256), (256,))
    calls: dict[str, tuple[Callable[..., object], Sequence[torch.Tensor]]] = {
        "torch.mm": (torch.mm, plain),
        "fuser, matmul": (fuser.jit(matmul), plain),
        "torch.compile, linear + GELU": (torch.compile(linear_gelu, dynamic=False), fused),
        "fuser, linear + GELU": (fuser.jit(linear_gelu), fused),
    }
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(21):
        for name, (function, args) in calls.items():
            samples[name].append(_microseconds_per_call(function, args))
    mm, ours, compiled, ours_fused = times = [statistics.median(values) for values in samples.values()]
    goals = [
        Goal("over torch.mm's", ours / mm, 1, at_most=True),
        Goal("over torch.compile's", ours_fused / compiled, 0.25, at_most=True),
    ]
    return Report([{"call": name, "host us": time} for name, time in zip(calls, times, strict=True)], goals)


def _microseconds_per_call(function: Callable[..., object], args: Sequence[torch.Tensor], calls: int = 200) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function(*args)
    return (time.perf_counter() - start) / calls * 1e6


def startup() -> Report:
    """The first call of linear + GELU in a new process, with empty caches and then with full ones."""
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as folder:
        runs = [(compiler, cache) for cache in ("cold", "warm") for compiler in ("fuser", "torch.compile")]
        for compiler, cache in tqdm(runs, "startup", leave=False):
            importing, calling = seconds_printed(_FIRST_CALL, compiler, folder)
            rows.append({"compiler": compiler, "cache": cache, "import s": importing, "first call s": calling})
    cold, peer, warm, _ = (row["first call s"] for row in rows)
    return Report(
        rows,
        [
            Goal("cold, over torch.compile's", cold / peer, 0.25, at_most=True),
            Goal("warm, seconds", warm, 0.3, at_most=True),
        ],
    )


def planning() -> Report:
    """Every M from 1 to 4096 against one weight: how many kernels that takes, and the time to plan each."""
    rows, jitted = [], fuser.jit(matmul)
    for n, k in ((4096, 4096), (14336, 4096)):
        x, w = operands("TN", 4096, n, k, device="meta")
        recipes: set[str] = set()
        times = []
        for m in tqdm(range(1, 4097), "planning", leave=False):
            rows_of_x = torch.empty(m, k, dtype=x.dtype, device="meta")
            start = time.perf_counter()
            kernels = [kernel.recipe for kernel in jitted.plan(rows_of_x, w).kernels]
            times.append((time.perf_counter() - start) * 1e3)
            recipes.update(map(repr, kernels))
        rows.append(
            {
                "N": n,
                "K": k,
                "compilations": len(recipes),
                "median ms": statistics.median(times),
                "99th percentile ms": statistics.quantiles(times, n=100)[-1],
            }
        )
    goals = [
        Goal("compilations", max(row["compilations"] for row in rows), 24, at_most=True),
        Goal("milliseconds to plan, 99th percentile", max(row["99th percentile ms"] for row in rows), 5, at_most=True),
    ]
    return Report(rows, goals)
