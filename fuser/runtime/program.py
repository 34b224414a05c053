"""One kind of call, ready to run: the checks that depend on the tensors themselves, and gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from fuser.ir import evaluate
from fuser.ir.arithmetic import MultiplySum
from fuser.ir.errors import ArgumentError
from fuser.ir.node import Strided
from fuser.plan import Plan
from fuser.runtime.executable import Executable
from fuser.runtime.gradients import Recompute
from fuser.tracing.traced import Traced


def allows_tf32() -> bool:
    """Torch's setting for fp32 matmuls, however it was made."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


class Program:
    """`make_plan` takes torch's tf32 setting. Without it the call is evaluated by torch, which records gradients."""

    def __init__(self, traced: Traced, make_plan: Callable[[bool], Plan] | None) -> None:
        self._traced, self._runs_kernels = traced, make_plan is not None
        self._differentiable = list(traced.tensors) if torch.is_grad_enabled() else []
        self._updated = [traced.fusion.inputs.index(x) for x in traced.fusion.updates]
        self._run: Callable[[list[Any]], Sequence[torch.Tensor]] = functools.partial(evaluate, traced.fusion)
        if make_plan:
            executable = functools.cache(lambda tf32: Executable(make_plan(tf32), traced.device))
            self._run = executable(allows_tf32()).run
            # Reading the setting takes a microsecond, so only calls that depend on it do.
            if any(isinstance(x.op, MultiplySum) and x.inputs[0].dtype == torch.float32 for x in traced.fusion.graph()):
                self._run = lambda values: executable(allows_tf32()).run(values)

    def run(self, values: list[Any]) -> Any:
        traced, needs_gradients = self._traced, False
        if traced.formulas:
            values += [formula(values) for formula in traced.formulas]
        for position in self._differentiable:
            needs_gradients |= values[position].requires_grad
        if self._updated:
            self._check_updates(values, needs_gradients)
        if forward_ad._current_level >= 0 and self._runs_kernels:
            self._reject_tangents(values)
        if needs_gradients and self._runs_kernels:
            return traced.pack(Recompute.apply(traced.fusion, self._run, *values), values)
        outputs = self._run(values)
        for position in self._updated:
            torch.autograd.graph.increment_version(values[position])
        return traced.pack(outputs, values)

    def _name(self, position: int) -> str:
        return f"`{self._traced.fusion.inputs[position].op.label}`"

    def _reject_tangents(self, values: Sequence[Any]) -> None:
        for position in self._traced.tensors:
            if forward_ad.unpack_dual(values[position]).tangent is not None:
                raise ArgumentError(
                    f"{self._name(position)} has a tangent, but kernels only have reverse-mode gradients"
                )

    def _check_updates(self, values: Sequence[Any], needs_gradients: bool) -> None:
        if needs_gradients:
            raise ArgumentError(
                f"{self._name(self._updated[0])} is updated in place, which cannot be differentiated; "
                "call the function under torch.no_grad()"
            )
        extents = {}
        for position, tensor in self._traced.tensors.items():
            start = values[position].data_ptr()
            extents[position] = start, start + Strided(tensor.shape, tensor.strides).span * tensor.dtype.itemsize
        for written in self._updated if self._traced.device.type != "meta" else ():
            for other, (start, stop) in extents.items():
                if other != written and max(start, extents[written][0]) < min(stop, extents[written][1]):
                    raise ArgumentError(
                        f"{self._name(written)} is updated in place, so it must not overlap {self._name(other)}"
                    )
