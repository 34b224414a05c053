"""Calibrates the matmul cost model: `measure` sweeps random problems on a GPU, and `fit` fits `Rates` to that."""

import argparse
import dataclasses
import json
import random
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from tqdm import tqdm

import fuser
from benchmarks.harness import matmul, operands
from benchmarks.matmuls import SWEEP, draw_case
from fuser.schedulers.matmul import ScheduledMatmul
from fuser.schedulers.matmul.cost import CostModel, Work
from fuser.schedulers.matmul.legality import footprint_kind
from fuser.schedulers.matmul.rates import RATES, Rates
from fuser.schedulers.matmul.scheduler import work_of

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
    """Problems, each with the model's favourites and with some long shots, which show where it is too gloomy."""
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
        ranked = [candidate.schedule for candidate in kernel_of(case, pins).candidates]
        long_shots = (ranked[12:60], 11), (ranked[60:300], 5)
        yield case, ranked[:12] + [x for pool, n in long_shots for x in generator.sample(pool, min(n, len(pool)))]


def measure(count: int, seed: int) -> list[dict[str, Any]]:
    records = []
    for case, schedules in tqdm(experiments(count, seed), "Sweeping", count):
        trials = fuser.sweep(kernel_of(case), schedules, rounds=7).trials
        records.append({"case": case, "times": [(trial.schedule.pinned(), trial.microseconds) for trial in trials]})
    return records


class Sample(NamedTuple):
    """One problem's timed schedules, grouped by the model that prices them."""

    models: list[tuple[CostModel, Work]]
    microseconds: np.ndarray

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Sample":
        kernel, times = kernel_of(tuple(record["case"])), []
        models: list[tuple[CostModel, Work]] = []
        assert isinstance(kernel.step, ScheduledMatmul)
        for way in kernel.step.orientations:
            options = []
            for fields, time in record["times"]:
                schedule = fuser.MatmulSchedule(**fields)
                footprint = footprint_kind(schedule, kernel.target)(schedule, way.model.demands, kernel.target)
                if footprint.schedule.swap == way.model.demands.swapped:
                    options.append((footprint, footprint.clusterings(footprint.schedule)))
                    times.append(time)
            models += (
                [(CostModel(options), work_of(way.segment, way.model.demands, record["case"][2]))] if options else []
            )
        return cls(models, np.array(times))

    @property
    def weight(self) -> float:
        """Operands whose rows are whole cache lines are rare among random sizes, but usual in models."""
        return 2.5 if all(operand.alignment == 128 for operand in self.models[0][1].operands) else 1

    def estimates(self, rates: Rates) -> np.ndarray:
        return np.concatenate([model.estimate(work, rates)[0] for model, work in self.models])

    def regret(self, rates: Rates) -> float:
        """The time of the model's choice over that of the fastest schedule."""
        return self.microseconds[np.argmin(self.estimates(rates))] / self.microseconds.min()


def fit(samples: Sequence[Sample]) -> Rates:
    """Least squares on logarithms. Errors within a problem count most, as does the time lost by its likely choice."""
    from scipy.optimize import least_squares

    start = np.log(dataclasses.astuple(RATES))

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        rates, parts = Rates(*np.exp(logarithms)), [0.4 * (logarithms - start)]
        for sample in samples:
            estimates = sample.estimates(rates)
            errors = np.log(estimates / sample.microseconds)
            weights = (sample.microseconds.min() / sample.microseconds) ** 3
            offset = np.average(errors, weights=weights)
            odds = (estimates.min() / estimates) ** 50
            regret = np.average(np.log(sample.microseconds / sample.microseconds.min()), weights=odds)
            parts += [sample.weight * weights * (errors - 0.8 * offset), np.array([6 * sample.weight * regret])]
        return np.concatenate(parts)

    solution = least_squares(residuals, start, loss="soft_l1", f_scale=0.15, max_nfev=15)
    return Rates(*(float(f"{value:.3g}") for value in np.exp(solution.x)))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.calibrate", description=__doc__)
    parser.add_argument("action", choices=["measure", "fit"])
    parser.add_argument("files", type=Path, nargs="+", help="where measure writes its times, or fit reads them")
    parser.add_argument("--problems", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.action == "measure":
        options.files[0].write_text(json.dumps(measure(options.problems, options.seed)))
        return
    samples = [Sample.of(record) for path in options.files for record in json.loads(path.read_text())]
    for name, rates in {"present": RATES, "fitted": fit(samples)}.items():
        regrets = [sample.regret(rates) for sample in samples]
        print(f"{name}: {statistics.geometric_mean(regrets):.3f}x the best time, and {max(regrets):.2f}x at worst")
        print(rates)


if __name__ == "__main__":
    main()
