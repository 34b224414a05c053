"""The problems that calibrate the cost model of pointwise and reduction kernels."""

import dataclasses
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import fuser
from benchmarks import rows
from benchmarks.calibrate.fitting import Loss, Record, Sample, shortlist
from benchmarks.decoder import rotated
from benchmarks.harness import copies, in_parallel, replayed
from benchmarks.quantizers import SHAPE, TENSOR_SCALE, add_norm
from fuser.arguments import in_memory
from fuser.schedulers.tiles import ScheduledTiles, TileSchedule
from fuser.schedulers.tiles.cost import RATES as RATES
from fuser.schedulers.tiles.cost import estimate
from fuser.schedulers.tiles.options import Options
from fuser.schedulers.tiles.scheduler import work_of

LOSS = Loss(drift=0.15, focus=2, decisiveness=100, regret=10, evaluations=25)

FORMATS = {
    "fp8 groups": fuser.FP8(),
    "fp8 blocks": fuser.FP8((128, 128)),
    "fp8 rows": fuser.FP8((1, -1)),
    "fp8 tensor": fuser.FP8((-1, -1)),
    "int8 rows": fuser.Int8(),
    "int8 tensor": fuser.Int8((-1, -1)),
    "uint4": fuser.UInt4(),
    "mxfp4": fuser.MXFP4(),
    "nvfp4": fuser.NVFP4(),
}


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rotated(x.unflatten(1, (-1, 128)), cos[:128], sin[:128])


def _quantized(x: Tensor, format: str) -> Tensor:
    """With its tensor scale given, every format is one kernel."""
    given = TENSOR_SCALE if "tensor_scale" in FORMATS[format].options else None
    return fuser.quantize(x, FORMATS[format], tensor_scale=given)


def _workloads(format: str) -> dict[str, Callable[..., Any]]:
    return {
        **{function.__name__: function for kind in rows.KINDS for function in kind},
        "rope": rope,
        "transpose": lambda x: x.T.contiguous(),
        "row_sum": lambda x: x.sum(1),
        "peak": lambda x: x.abs().amax(),
        "quantize": lambda x: _quantized(x, format),
        "quantize_transposed": lambda x: _quantized(x.T, format),
        "silu_mul_quantize": lambda x, y: _quantized(rows.silu_mul(x, y), format),
        "add_norm_quantize": lambda x, y, weight: add_norm(x, y, weight, lambda h: _quantized(h, format)),
        "dequantize": lambda x: x.dequantize(),
    }


class Case(NamedTuple):
    work: str
    rows: int
    columns: int
    dtype: str = "bfloat16"
    format: str = "fp8 groups"
    """For work that quantizes or dequantizes."""

    def jitted(self, schedule: TileSchedule | None = None) -> Any:
        return fuser.jit(_workloads(self.format)[self.work], schedule=schedule and {0: schedule})

    def arguments(self, device: str) -> list[Tensor]:
        function = _workloads(self.format)[self.work]
        args = rows.Case(function, self.rows, self.columns, getattr(torch, self.dtype)).arguments(device)
        return [_quantized(args[0], self.format)] if self.work == "dequantize" else args

    def kernels(self, schedule: TileSchedule | None = None) -> list[fuser.Kernel]:
        return self.jitted(schedule).plan(*self.arguments("meta")).kernels


FIXED = [
    *(Case(work, *SHAPE, format=format) for work in ("quantize", "dequantize") for format in FORMATS),
    *(Case(work, *size) for work in ("add_norm_quantize", "quantize", "peak") for size in ((16, 4096), (300, 4096))),
    *(Case(work, *SHAPE) for work in ("add_norm_quantize", "peak")),
    *(Case(work, 4096, 4096) for work in ("quantize_transposed", "rope", "transpose", "row_sum")),
    *(Case("softmax", 64, 128256, "float32"), Case("softmax", 1024, 50257), Case("softmax", 4, 128256)),
    *(Case("silu_mul_quantize", 2048, 14336), Case("rms_norm", 65536, 128)),
]
"""The quantizers, and kinds of work and of size that `rows.draw_case` never gives."""


def experiments(count: int, seed: int) -> Iterator[tuple[Case, list[TileSchedule]]]:
    generator = random.Random(seed)
    drawn = [rows.draw_case(generator, index) for index in range(count)]
    named = [Case(x.function.__name__, x.rows, x.columns, str(x.dtype).removeprefix("torch.")) for x in drawn]
    for case in (*FIXED, *named):
        kernel = case.kernels()[0]
        chosen, legal = shortlist(kernel, generator, 6, {40: 4, 150: 2}), {x.schedule for x in kernel.candidates}
        # Pairs that differ only in looking ahead show what that is worth.
        twins = (dataclasses.replace(schedule, look_ahead=not schedule.look_ahead) for schedule in chosen[:4])
        yield case, list(dict.fromkeys([*chosen, *filter(legal.__contains__, twins)]))


def measure(count: int, seed: int) -> list[Record]:
    """Each time includes the second kernel of a schedule that leaves partial results."""
    planned, records = list(experiments(count, seed)), []
    in_parallel(_compile, planned, "compiling")
    for case, schedules in tqdm(planned, "Sweeping"):
        args = case.arguments("cuda")
        sets = copies(args, sum(x.nbytes for x in in_memory((args, case.jitted()(*args)))))[:32]
        times = replayed({schedule: (case.jitted(schedule), sets) for schedule in schedules}, rounds=5)
        records.append({"case": case, "times": [(schedule.pinned(), time) for schedule, time in times.items()]})
    return records


def _compile(experiment: tuple[Case, list[TileSchedule]]) -> None:
    case, schedules = experiment
    for kernel in (kernel for schedule in schedules for kernel in case.kernels(schedule)):
        _ = kernel.binary


def sample_of(record: Record) -> Sample:
    case, (fields, times) = Case(*record["case"]), zip(*record["times"], strict=True)
    kernel = case.kernels()[0]
    assert isinstance(kernel.step, ScheduledTiles)
    options, work = Options.of([type(kernel.schedule)(**x) for x in fields]), work_of(kernel.step.problem)
    # Large problems are where a few percent are worth having, and their times are the steadiest.
    weight = 2 if case.rows * case.columns > 2e7 else 1
    return Sample(lambda rates: estimate(options, work, kernel.target, rates)[0], np.array(times), weight)
