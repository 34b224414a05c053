"""What calibrating any cost model takes: the schedules to time, and the fit of its rates to their times."""

import dataclasses
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import fuser

Record: TypeAlias = dict[str, Any]
"""One problem as JSON: its "case", and its "times" as pairs of a schedule's fields and microseconds."""


class Sample(NamedTuple):
    """One problem's timed schedules."""

    estimates: Callable[[Any], np.ndarray]
    """What a model with these rates expects of each."""
    microseconds: np.ndarray
    weight: float

    def regret(self, rates: Any) -> float:
        """The time of the model's choice over that of the fastest schedule."""
        return self.microseconds[np.argmin(self.estimates(rates))] / self.microseconds.min()


class Loss(NamedTuple):
    """How a fit weighs its errors."""

    drift: float
    """For a rate's leaving its present value."""
    focus: float
    """A schedule's error counts by this power of its speed, relative to the fastest."""
    decisiveness: float
    """A schedule's odds of being chosen go by this power of its estimated speed."""
    regret: float
    """For the time lost by the likely choice."""
    evaluations: int
    free: Sequence[str] = ()
    """The rates to fit, if not all."""


def shortlist(kernel: fuser.Kernel, generator: random.Random, top: int, long_shots: Mapping[int, int]) -> list[Any]:
    """The model's favourites, and for each rank some from before it, which show where the model is too gloomy."""
    ranked = [candidate.schedule for candidate in kernel.candidates]
    chosen, start = ranked[:top], top
    for stop, count in long_shots.items():
        pool, start = ranked[start:stop], stop
        chosen += generator.sample(pool, min(count, len(pool)))
    return chosen


def fit(samples: Sequence[Sample], present: Any, loss: Loss) -> Any:
    """Least squares on logarithms. Errors within a problem count most, as does the time lost by its likely choice."""
    from scipy.optimize import least_squares

    names = loss.free or [field.name for field in dataclasses.fields(present)]
    start = np.log([getattr(present, name) for name in names])

    def with_values(values: Iterable[float]) -> Any:
        return dataclasses.replace(present, **dict(zip(names, values, strict=True)))

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        rates, parts = with_values(np.exp(logarithms)), [loss.drift * (logarithms - start)]
        for sample in samples:
            estimates, slowness = sample.estimates(rates), sample.microseconds / sample.microseconds.min()
            errors, weights = np.log(estimates / sample.microseconds), slowness**-loss.focus
            offset = np.average(errors, weights=weights)
            regret = np.average(np.log(slowness), weights=(estimates.min() / estimates) ** loss.decisiveness)
            parts.append(sample.weight * np.append(weights * (errors - 0.8 * offset), loss.regret * regret))
        return np.concatenate(parts)

    solution = least_squares(residuals, start, loss="soft_l1", f_scale=0.15, max_nfev=loss.evaluations)
    return with_values(float(f"{value:.3g}") for value in np.exp(solution.x))
