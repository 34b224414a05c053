"""The problems that calibrate the matmul cost model."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tqdm import tqdm

import fuser
from benchmarks.calibrate.fitting import Loss, Record, Sample, shortlist
from benchmarks.harness import matmul, operands
from benchmarks.matmuls import SWEEP, draw_case
from fuser.schedulers.matmul import ScheduledMatmul
from fuser.schedulers.matmul.cost import CostModel, Work
from fuser.schedulers.matmul.legality import footprint_kind
from fuser.schedulers.matmul.rates import RATES as RATES
from fuser.schedulers.matmul.rates import Rates
from fuser.schedulers.matmul.scheduler import work_of

LOSS = Loss(drift=0.4, focus=3, decisiveness=50, regret=6, evaluations=15)

EPILOGUES: dict[str, Any] = {
    "none": matmul,
    "gelu": lambda a, b, bias: F.gelu(a @ b + bias),
    "residual": lambda a, b, residual: a @ b + residual,
}

Case = tuple[str, str, int, int, int]
"""An epilogue, a layout, M, N and K."""


def kernel_of(case: Case, schedule: fuser.MatmulSchedule | None = None) -> fuser.Kernel:
    epilogue, layout, m, n, k = case
    shapes = {"gelu": [[n]], "residual": [[m, n]]}.get(epilogue, [])
    extras = [torch.empty(shape, dtype=torch.float16, device="meta") for shape in shapes]
    args = *operands(layout, m, n, k, device="meta"), *extras
    return fuser.jit(EPILOGUES[epilogue], schedule=schedule).plan(*args).kernels[-1]


def experiments(count: int, seed: int) -> Iterator[tuple[Case, list[fuser.MatmulSchedule]]]:
    generator = random.Random(seed)
    for index in range(count):
        # Large M has the most to choose from, so half of the problems take the larger of two.
        layout, m, n, k = max((draw_case(generator) for _ in range(1 + index % 2)), key=lambda case: case[1])
        if index % 16 == 0:
            layout, m, n, k = generator.choice(SWEEP)
        if index % 4 == 1:  # Models' layers mostly have rows of whole cache lines.
            layout, n, k = "TN", n // 128 * 128, k // 128 * 128
        case = generator.choice(["gelu", "residual"]) if index % 8 == 1 else "none", layout, m, n, k
        pins = fuser.MatmulSchedule(instruction_tile=(16, 16, 16)) if index % 8 == 7 else None
        yield case, shortlist(kernel_of(case, pins), generator, 12, {60: 11, 300: 5})


def measure(count: int, seed: int) -> list[Record]:
    records = []
    for case, schedules in tqdm(experiments(count, seed), "Sweeping", count):
        trials = fuser.sweep(kernel_of(case), schedules, rounds=7).trials
        records.append({"case": case, "times": [(trial.schedule.pinned(), trial.microseconds) for trial in trials]})
    return records


def estimator(
    kernel: fuser.Kernel, trials: Sequence[tuple[fuser.MatmulSchedule, float]], m: int
) -> tuple[Callable[[Rates], np.ndarray], list[float]]:
    """What gives the estimates for some timed schedules, and their times in the same order."""
    models: list[tuple[CostModel, Work]] = []
    times = []
    assert isinstance(kernel.step, ScheduledMatmul)
    for way in kernel.step.orientations:
        demands, options = way.model.demands, []
        for schedule, time in (trial for trial in trials if trial[0].swap == demands.swapped):
            footprint = footprint_kind(schedule, kernel.target)(schedule, demands, kernel.target)
            options.append((footprint, footprint.clusterings(schedule)))
            times.append(time)
        if options:
            models.append((CostModel(options), work_of(way.segment, demands, m)))
    return lambda rates: np.concatenate([model.estimate(work, rates)[0] for model, work in models]), times


def sample_of(record: Record) -> Sample:
    kernel = kernel_of(tuple(record["case"]))
    trials = [(fuser.MatmulSchedule(**fields), time) for fields, time in record["times"]]
    estimates, times = estimator(kernel, trials, record["case"][2])
    # Operands whose rows are whole cache lines are rare among random sizes, but usual in models.
    assert isinstance(kernel.step, ScheduledMatmul)
    is_usual = all(operand.alignment == 128 for operand in kernel.step.orientations[0].work.operands)
    return Sample(estimates, np.array(times), 2.5 if is_usual else 1)
