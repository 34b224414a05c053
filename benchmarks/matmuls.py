"""Plain matmuls beside eager torch, which calls cuBLAS."""

import functools
import itertools
import math
import random
from collections.abc import Callable

import torch
from tqdm import tqdm

import fuser
from benchmarks.harness import (
    Goal,
    Report,
    beside_cublas,
    compare,
    copies,
    geometric_mean,
    in_parallel,
    least,
    matmul,
    operands,
    replayed,
)
from fuser.benchmarking.sweeping import TUNED_CANDIDATES
from fuser.runtime.cache import binary_for
from fuser.runtime.devices import default_target
from fuser.schedulers.matmul import ScheduledMatmul

LAYOUTS = ("TT", "TN", "NT", "NN")
SWEEP = [(layout, 2048, 3456, k) for layout in LAYOUTS[:3] for k in range(512, 4097, 512)]


def sweep() -> Report:
    """nvFuser's matmul sweep. nvFuser writes fp32, so that is timed too; the ratio is of fp16 results."""
    wide = fuser.jit(lambda a, b: (a @ b).float())
    rows = [beside_cublas(*case, fp32=wide) for case in tqdm(SWEEP, "sweep", leave=False)]
    return Report(
        rows, [Goal("geometric mean over cuBLAS", geometric_mean(rows), 1.05), Goal("worst case", least(rows), 0.97)]
    )


def ampere() -> Report:
    """The same sweep under nvFuser's four schedules, which use mma.sync and cp.async."""
    schedules = {
        f"{rows}x128 s{stages}": fuser.MatmulSchedule((rows, 128, 32), (64, 64, 32), (16, 16, 16), stages)
        for rows, stages in itertools.product((128, 256), (3, 4))
    }
    pinned = {name: fuser.jit(matmul, schedule=schedule) for name, schedule in schedules.items()}
    rows = []
    for case in tqdm(SWEEP, "ampere", leave=False):
        row = beside_cublas(*case, **pinned)
        row["T/s"] = 2e-6 * math.prod(case[1:]) / min(row[f"{name} us"] for name in pinned)
        rows.append({name: value for name, value in row.items() if name not in ("fuser us", "ratio")})
    longest = [row for row in rows if row["K"] == 4096]
    return Report(rows, [Goal("best schedule's T/s at K=4096, worst layout", least(longest, "T/s"), 400)])


def square() -> Report:
    """Large cubes, where both sides are held back by the power limit."""
    rows = [beside_cublas("TN", size, size, size) for size in tqdm((4096, 8192), "square", leave=False)]
    return Report(rows, [Goal(f"{row['M']} cubed over cuBLAS", row["ratio"], 1.0) for row in rows])


def draw_case(generator: random.Random) -> tuple[str, int, int, int]:
    """Sizes are log-uniform, and multiples of 8 from 8 up."""

    def size(lowest: int) -> int:
        drawn = round(lowest * (16384 / lowest) ** generator.random())
        return drawn if drawn < 8 else drawn // 8 * 8

    return generator.choice(LAYOUTS), size(1), size(256), size(256)


def _compile_candidates(target: fuser.Target, case: tuple[str, int, int, int]) -> None:
    step = fuser.jit(matmul).plan(*operands(*case, device="meta"), target=target).kernels[-1].step
    assert isinstance(step, ScheduledMatmul)
    for rank in range(TUNED_CANDIDATES):
        binary_for(fuser.Kernel(step.choosing(rank), target).recipe)


def shapes() -> Report:
    """60 shapes drawn afresh, as the cost model schedules them and as `tune=True` does."""
    generator, tuned = random.Random(), fuser.jit(matmul, tune=True)
    cases = [draw_case(generator) for _ in range(60)]
    # Tuning compiles some 900 kernels, so every core fills the disk cache first.
    in_parallel(functools.partial(_compile_candidates, default_target(torch.device("cuda"))), cases, "compiling")
    rows = [beside_cublas(*case, tuned=tuned) for case in tqdm(cases, "shapes", leave=False)]
    for row in rows:
        row["over tuned"] = row["fuser us"] / row["tuned us"]
    goals = [
        Goal("geometric mean over cuBLAS", geometric_mean(rows), 1.0),
        Goal("worst case", least(rows), 0.85),
        Goal("time over the tuned time, geometric mean", geometric_mean(rows, "over tuned"), 1.04, at_most=True),
    ]
    return Report(sorted(rows, key=lambda row: row["M"]), goals)


def odd() -> Report:
    """Sizes that leave rows unaligned. fuser's time includes its aligning copies."""
    cases = [("TT", 4095, 4095, 4095), ("TN", 4095, 4095, 4095), ("TN", 2048, 50257, 768), ("TT", 2048, 50257, 768)]
    rows = [beside_cublas(*case) for case in tqdm(cases, "odd", leave=False)]
    return Report(rows, [Goal("worst case over eager torch", least(rows), 2.0)])


def other() -> Report:
    """Batches and tf32, which have no target."""
    rows, jitted = [], fuser.jit(matmul)
    for batch, m, n, k in tqdm(
        [(32, 1024, 1024, 128), (32, 1024, 128, 1024), (8, 2048, 2048, 2048), (4096, 64, 64, 64)], "other", leave=False
    ):
        args = [torch.randn(batch, *shape, dtype=torch.float16, device="cuda") for shape in ((m, k), (k, n))]
        times = compare(matmul, args, {"torch": torch.bmm, "fuser": jitted})
        rows.append({"work": f"fp16 TT, {batch} x {m} x {n} x {k}", **times, "ratio": times["torch"] / times["fuser"]})
    torch.set_float32_matmul_precision("high")
    for layout in LAYOUTS[:2]:
        row = beside_cublas(layout, 4096, 4096, 4096, torch.float32)
        rows.append(
            {
                "work": f"tf32 {layout}, 4096 cubed",
                "torch": row["torch us"],
                "fuser": row["fuser us"],
                "ratio": row["ratio"],
            }
        )
    torch.set_float32_matmul_precision("highest")
    return Report(rows, [])


def replay() -> Report:
    """Back-to-back calls in a CUDA graph: over weights that together exceed L2 threefold, and over just one."""
    rows = []
    contenders: dict[str, Callable[..., torch.Tensor]] = {"torch": torch.mm, "fuser": fuser.jit(matmul)}
    for m, n, k in tqdm(
        [(8, 4096, 4096), (256, 4096, 4096), (1024, 1024, 1024), (2048, 3456, 1024)], "replay", leave=False
    ):
        x, w = operands("TN", m, n, k)
        compare(matmul, (x, w), contenders)
        many = [weight for (weight,) in copies([w], w.nbytes)]
        for label, weights in {"rotated": many, "one": [w] * len(many)}.items():
            times = replayed({name: (run, [(x, weight) for weight in weights]) for name, run in contenders.items()})
            row = {"M": m, "N": n, "K": k, "weights": label, **{f"{name} us": time for name, time in times.items()}}
            rows.append(row | {"ratio": times["torch"] / times["fuser"]})
    return Report(rows, [])
