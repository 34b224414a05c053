"""What the families share: checking, timing, and the shape of their reports."""

import functools
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tabulate import tabulate
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

import fuser
from fuser.arguments import in_memory
from fuser.benchmarking.timing import Name, race

Row = dict[str, Any]

TOLERANCES = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 1e-3}
"""The relative error allowed against float64: a few roundings of the operands' or the result's dtype."""


@dataclass(frozen=True)
class Goal:
    """A target, and what was measured for it."""

    name: str
    measured: float
    limit: float
    at_most: bool = False

    @property
    def met(self) -> bool:
        return self.measured <= self.limit if self.at_most else self.measured >= self.limit


@dataclass(frozen=True)
class Report:
    rows: list[Row]
    goals: list[Goal]

    def __str__(self) -> str:
        goals = [
            (
                goal.name,
                goal.measured,
                f"{'at most' if goal.at_most else 'at least'} {goal.limit:g}",
                "met" if goal.met else "MISSED",
            )
            for goal in self.goals
        ]
        tables = (
            tabulate(self.rows, "keys", "github", ".2f"),
            tabulate(goals, ("goal", "measured", "target", ""), "github", ".3f"),
        )
        return "\n\n".join(tables[: 1 + bool(goals)])


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


def operands(
    layout: str, m: int, n: int, k: int, dtype: torch.dtype = torch.float16, device: str = "cuda"
) -> tuple[torch.Tensor, torch.Tensor]:
    """Random A [m, k] and B [k, n], stored as nvFuser's name for the layout says."""

    def matrix(rows: int, columns: int, order: str) -> torch.Tensor:
        make = torch.empty if device == "meta" else torch.randn  # Random meta tensors would import Dynamo.
        stored = make((rows, columns) if order == "T" else (columns, rows), dtype=dtype, device=device)
        return stored if order == "T" else stored.T

    return matrix(m, k, layout[0]), matrix(k, n, layout[1])


def check(name: str, result: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    error = ((result - expected).norm() / expected.norm()).item()
    if not error < tolerance:
        raise AssertionError(f"{name} is wrong: its relative error is {error:.2g}")


def compare(
    reference: Callable[..., torch.Tensor],
    args: Sequence[torch.Tensor],
    contenders: Mapping[str, Callable[..., torch.Tensor]],
) -> dict[str, float]:
    """Check each contender against the reference in float64, then time them in turn. Gives microseconds."""
    expected = reference(*(x.double() for x in args))
    for name, contender in contenders.items():
        check(f"{name} on {[list(x.shape) for x in args]}", contender(*args), expected, TOLERANCES[args[0].dtype])
    del expected
    seconds = race({name: functools.partial(contender, *args) for name, contender in contenders.items()})
    return {name: time * 1e6 for name, time in seconds.items()}


def evaluated(function: Callable[..., Any], *args: Any) -> Sequence[torch.Tensor]:
    """The outputs of a function's fusion, computed by torch."""
    return fuser.ir.evaluate(fuser.jit(function).plan(*args).fusion, in_memory(args))


def copies(args: Sequence[Any], moved: int) -> list[Any]:
    """Enough copies of some arguments that calls which each move `moved` bytes go through six times L2."""
    count = min(64, max(6, math.ceil(6 * torch.cuda.get_device_properties().L2_cache_size / moved)))
    return [args, *(tree_map_only(torch.Tensor, torch.clone, args) for _ in range(count - 1))]


def replayed(
    contenders: Mapping[Name, tuple[Callable[..., Any], Sequence[Any]]], rounds: int = 15
) -> dict[Name, float]:
    """Microseconds a call, when a CUDA graph calls each contender on each of its sets of arguments, from a cold L2."""
    graphs, pool = {name: torch.cuda.CUDAGraph() for name in contenders}, torch.cuda.graph_pool_handle()
    for name, (function, sets) in contenders.items():
        function(*sets[0])
        with torch.cuda.stream(_capturing_stream()):  # `torch.cuda.graph` would empty the allocator's cache each time.
            graphs[name].capture_begin(pool)
            results = [function(*args) for args in sets]  # Each call writes to memory of its own.
            graphs[name].capture_end()
        del results
    seconds = race({name: graph.replay for name, graph in graphs.items()}, rounds, dirty=False)
    return {name: seconds[name] * 1e6 / len(sets) for name, (_, sets) in contenders.items()}


@functools.cache
def _capturing_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def compiled_peers(function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """torch.compile on static shapes: as it comes, and with all of its tuning of pointwise and reduction kernels."""
    torch._dynamo.config.recompile_limit = 256
    tuning: dict[str, Any] = {"max_autotune_pointwise": True, "coordinate_descent_tuning": True}
    return {
        "default": torch.compile(function, dynamic=False),
        "tuned": torch.compile(function, dynamic=False, options=tuning),
    }


def in_parallel(function: Callable[[Any], Any], items: Sequence[Any], label: str) -> None:
    """Fill compilers' disk caches on every core."""
    with multiprocessing.get_context("spawn").Pool(min(len(items), os.cpu_count() or 1)) as pool:
        list(tqdm(pool.imap_unordered(function, items), label, len(items), leave=False))


def seconds_printed(program: str, argument: str, caches: str) -> list[float]:
    """The times that a Python program prints, in a new process whose compilers keep their caches in this folder."""
    folders = {name: f"{caches}/{name}" for name in ("FUSER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    output = subprocess.check_output([sys.executable, "-c", program, argument], env=os.environ | folders, text=True)
    return list(map(float, output.split()))


def beside_cublas(layout: str, m: int, n: int, k: int, dtype: torch.dtype = torch.float16, /, **others: Any) -> Row:
    """A plain matmul's row. `others` are further contenders."""
    times = compare(matmul, operands(layout, m, n, k, dtype), {"torch": torch.mm, "fuser": _JITTED, **others})
    row: Row = {"layout": layout, "M": m, "N": n, "K": k, **{f"{name} us": time for name, time in times.items()}}
    return row | {"T/s": 2e-6 * m * n * k / times["fuser"], "ratio": times["torch"] / times["fuser"]}


def geometric_mean(rows: Iterable[Row], column: str = "ratio") -> float:
    return statistics.geometric_mean(row[column] for row in rows)


def least(rows: Iterable[Row], column: str = "ratio") -> float:
    return min(row[column] for row in rows)


_JITTED = fuser.jit(matmul)
