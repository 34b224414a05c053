"""Times one kernel under many schedules: `fuser.sweep`, and the tuner that remembers the winner."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from tabulate import tabulate
from tqdm import tqdm

from fuser.benchmarking.timing import race, require_gpu
from fuser.ir.errors import ArgumentError
from fuser.plan import Kernel
from fuser.runtime import cache
from fuser.runtime.launcher import Launcher, pack_float
from fuser.schedulers import MatmulSchedule
from fuser.schedulers.matmul import ScheduledMatmul
from fuser.schedulers.segment import ALIGNMENT, Buffer

TUNED_CANDIDATES = 16


@dataclass(frozen=True)
class Trial:
    schedule: MatmulSchedule
    estimate: float
    """The cost model's time, in microseconds."""
    microseconds: float


@dataclass(frozen=True)
class Sweep:
    title: str
    trials: tuple[Trial, ...]
    """In the order that they were asked for, which by default is the cost model's."""

    @property
    def best(self) -> Trial:
        return min(self.trials, key=lambda trial: trial.microseconds)

    def __str__(self) -> str:
        fields = [trial.schedule.pinned() for trial in self.trials]
        varying = [name for name in fields[0] if len({field[name] for field in fields}) > 1]
        rows = [
            (trial.microseconds, trial.estimate, *(str(field[name]) for name in varying))
            for trial, field in zip(self.trials, fields, strict=True)
        ]
        return f"{self.title}\n{tabulate(sorted(rows), ['us', 'estimate', *varying], floatfmt='.1f')}"

    def plot(self, path: str | Path) -> None:
        """Save a chart of measured against estimated times. This needs matplotlib, the `plot` extra."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 5), layout="constrained")
        axes = figure.subplots()
        for tile in dict.fromkeys(trial.schedule.cta_tile[0] for trial in self.trials):
            trials = [trial for trial in self.trials if trial.schedule.cta_tile[0] == tile]
            axes.scatter([t.estimate for t in trials], [t.microseconds for t in trials], label=f"tiles of {tile} rows")
        best = self.best
        axes.axline((best.estimate, best.estimate), slope=1, color="grey", linewidth=0.5, label="as estimated")
        label = " x ".join(map(str, best.schedule.cta_tile))
        axes.annotate(label, (best.estimate, best.microseconds), xytext=(6, -3), textcoords="offset points")
        axes.set(title=self.title, xlabel="estimated microseconds", ylabel="measured microseconds")
        axes.legend()
        figure.savefig(path)


def sweep(
    kernel: Kernel,
    schedules: int | Iterable[MatmulSchedule] = TUNED_CANDIDATES,
    rounds: int = 15,
    device: torch.device | None = None,
) -> Sweep:
    """Time a plan's matmul kernel on random data, under the cost model's best few schedules or under given ones."""
    step = kernel.step
    if not isinstance(step, ScheduledMatmul):
        raise ArgumentError(f"sweep takes a matmul kernel of a plan, not a {kernel.scheduler} one")
    if isinstance(schedules, int):
        steps = [step.choosing(rank) for rank in range(min(schedules, step.candidate_count))]
    else:
        steps = [ScheduledMatmul(step.problem, kernel.target, schedule) for schedule in schedules]
    if not steps:
        raise ArgumentError("sweep needs at least one schedule")
    device = require_gpu(device)

    segment, generator = kernel.segment, torch.Generator(device)  # The user's own random stream is left alone.
    tensors = {buffer: _random_like(buffer, generator) for buffer in segment.buffers}
    contenders = {}
    for rival in tqdm(steps, desc=f"Compiling schedules for {segment.body.name}", leave=False, delay=0.5):
        launcher = Launcher(Kernel(rival, kernel.target), device)
        varying = [*(tensors[x].data_ptr() for x in launcher.buffers), *(pack_float(1) for _ in launcher.floats)]
        contenders[rival] = launcher.pack(torch.cuda.current_stream(device).cuda_stream, *varying)
    seconds = race(contenders, rounds, device)
    return Sweep(step.notes[0], tuple(Trial(x.best.schedule, x.best.microseconds, seconds[x] * 1e6) for x in steps))


def tuned(kernel: Kernel, device: torch.device) -> Kernel:
    """The kernel under the fastest of its best candidates. A graph capture cannot time them, but can use a winner."""
    step = kernel.step
    if not isinstance(step, ScheduledMatmul) or step.candidate_count == 1:
        return kernel
    rank = cache.load("winner", step.ranking_key)
    if rank is None and torch.cuda.is_current_stream_capturing():
        return kernel
    if rank is None:
        result = sweep(kernel, TUNED_CANDIDATES, device=device)
        cache.save("winner", step.ranking_key, rank := result.trials.index(result.best))
    return Kernel(step.choosing(rank), kernel.target)


def _random_like(buffer: Buffer, generator: torch.Generator) -> torch.Tensor:
    """Memory that a kernel can take for `buffer`, with the same alignment."""
    skipped = buffer.alignment % ALIGNMENT // buffer.dtype.itemsize
    memory = torch.empty(skipped + buffer.layout.span, dtype=buffer.dtype, device=generator.device)[skipped:]
    return memory.normal_(generator=generator) if buffer.dtype.is_floating_point else memory.fill_(1)
