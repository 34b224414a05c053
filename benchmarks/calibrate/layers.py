"""The layers that calibrate the rates for quantized and sparse operands, for GEMVs and for early starts."""

import random
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch.nn.functional as F
from tqdm import tqdm

import fuser
from benchmarks.calibrate.fitting import Loss, Record, Sample, shortlist
from benchmarks.calibrate.matmul import estimator
from benchmarks.layers import KINDS, SIZES, Layer, timed
from fuser.schedulers.gemv import MOST_TOKENS, ScheduledGemv
from fuser.schedulers.matmul.rates import RATES as RATES
from fuser.schedulers.matmul.rates import Rates

_OWN = "early", "crowd", "decode", "promote", "sparse", "gemv", "starved", "restart", "short", "scale", "last_products"
LOSS = Loss(0.15, 3, 50, 6, 40, free=[field.name for field in fields(Rates) if field.name.startswith(_OWN)])
REPLAY_SAVING = 4.5
"""In microseconds. These times come from graph replays, while the other rates were fitted to single launches."""


def experiments(count: int, seed: int) -> Iterator[tuple[Layer, list[Any]]]:
    generator = random.Random(seed)
    for index in range(count):
        n, k = generator.choice(SIZES) if index % 2 else (256 * generator.randint(4, 64) for _ in range(2))
        layer = Layer(generator.choice(list(KINDS)), 2 ** generator.choice([0, 3, 4, 4, *range(5, 13)]), n, k)
        yield layer, schedules_for(layer, generator)


def schedules_for(layer: Layer, generator: random.Random, top: int = 6) -> list[Any]:
    kind = KINDS[layer.kind]
    schedules = shortlist(layer.kernel(fuser.MatmulSchedule()), generator, top, {30: 3, 120: 1})
    if layer.m <= MOST_TOKENS and not (kind.activations or kind.is_sparse):
        schedules += [candidate.schedule for candidate in layer.kernel(fuser.GemvSchedule()).candidates[:4]]
    return schedules


def record_of(layer: Layer, schedules: list[Any]) -> Record:
    args = layer.arguments()
    times = timed(*args, {x: (fuser.jit(F.linear, schedule=x), args) for x in schedules}, rounds=5)
    return {"case": layer, "times": [(schedule.pinned(), time) for schedule, time in times.items()]}


def measure(count: int, seed: int) -> list[Record]:
    return [record_of(*experiment) for experiment in tqdm(experiments(count, seed), "Sweeping", count)]


def sample_of(record: Record) -> Sample:
    layer = Layer(*record["case"])
    gemvs = [(fuser.GemvSchedule(**own), time) for own, time in record["times"] if "warps" in own]
    matmuls = [(fuser.MatmulSchedule(**own), time) for own, time in record["times"] if "warps" not in own]
    matmul_estimates, times = estimator(layer.kernel(fuser.MatmulSchedule()), matmuls, layer.m)
    step = layer.kernel(fuser.GemvSchedule()).step if gemvs else None

    def estimates(rates: Rates) -> np.ndarray:
        if not isinstance(step, ScheduledGemv):
            return matmul_estimates(rates)
        own = [step.estimate(replace(step.design, schedule=x), rates).microseconds for x, _ in gemvs]
        return np.append(matmul_estimates(rates), own)

    return Sample(estimates, np.array([*times, *(time for _, time in gemvs)]) + REPLAY_SAVING, 1)
