"""`fuser.benchmark`: one fusion beside eager PyTorch, and beside the hardware's limit."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tabulate import tabulate

from fuser.arguments import describe
from fuser.benchmarking.timing import preserving, race, require_gpu
from fuser.ir import Fusion, evaluate
from fuser.ir.arithmetic import MultiplySum, common_shape
from fuser.ir.node import Input
from fuser.jitted import Jitted
from fuser.schedulers import Target


@dataclass(frozen=True)
class Benchmark:
    name: str
    target: Target
    seconds: float
    eager_seconds: float
    flops: int
    """Two for each multiply-add of a matmul."""
    bytes: int
    """The least traffic: every argument read once, and every result written once."""

    @property
    def speedup(self) -> float:
        return self.eager_seconds / self.seconds

    @property
    def floor_seconds(self) -> float:
        """The roofline: the time that the work takes at the target's peak arithmetic rate or bandwidth."""
        return max(self.flops / self.target.peak_flops, self.bytes / self.target.bandwidth)

    def __str__(self) -> str:
        rows = [
            (
                name,
                t * 1e6,
                self.flops / t / 1e12,
                self.bytes / t / 1e12,
                self.floor_seconds / t,
                self.eager_seconds / t,
            )
            for name, t in (("fuser", self.seconds), ("eager PyTorch", self.eager_seconds))
        ]
        headers = (f"{self.name} on {self.target.name}", "us", "T/s", "TB/s", "of roofline", "speedup")
        return tabulate(rows, headers, floatfmt=("", ".1f", ".0f", ".2f", ".0%", ".2f"))


def benchmark(function: Callable[..., Any] | Fusion, /, *args: Any, **kwargs: Any) -> Benchmark:
    """Time a function, jitted or not, as fused kernels and as eager PyTorch. The arguments keep their values."""
    jitted = function if isinstance(function, Jitted) else Jitted(function)
    plan, source = jitted.plan(*args, **kwargs), jitted.source
    values: list[Any] = []
    describe((*args, *kwargs.values()), values)
    device = require_gpu(next(x.device for x in values if isinstance(x, torch.Tensor)))

    fusion = plan.fusion
    contenders = {
        "fuser": lambda: jitted(*args, **kwargs),
        "eager": lambda: evaluate(source, values) if isinstance(source, Fusion) else source(*args, **kwargs),
    }
    with (
        torch.no_grad(),
        preserving([x for node, x in zip(fusion.inputs, values, strict=False) if node in fusion.updates]),
    ):
        seconds = race(contenders, device=device)

    graph = fusion.graph()
    flops = sum(2 * math.prod(common_shape("", x.inputs)) for x in graph if isinstance(x.op, MultiplySum))
    read = [x for x in fusion.inputs if isinstance(x.op, Input) and graph[x]]
    moved = sum(x.numel * x.dtype.itemsize for x in (*read, *fusion.results))
    return Benchmark(fusion.name, plan.target, seconds["fuser"], seconds["eager"], flops, moved)
