"""`fuser.jit`: trace, plan and compile once for each kind of call, then only look up and launch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

import torch
from torch.autograd import forward_ad

from fuser.arguments import Key, describe, reject_unusable
from fuser.ir import Fusion, evaluate
from fuser.ir.errors import ArgumentError, ScheduleError
from fuser.ir.node import Strided
from fuser.plan import Plan
from fuser.runtime.devices import default_target, simulated_target
from fuser.runtime.executable import Executable
from fuser.runtime.gradients import Recompute
from fuser.schedulers import Schedule, Target
from fuser.schedulers.planner import Pins, schedule_fusion
from fuser.schedulers.segment import ALIGNMENT, Buffer
from fuser.schedulers.target import find_target
from fuser.tracing.traced import Traced, argument_names, trace
from fuser.tracing.tracer import tracing

MAX_PROGRAMS = 4096
"""How many kinds of call one function remembers. Beyond that the least recent is traced and planned again."""


class Jitted:
    """A function, or a fusion built by hand, that runs as fused kernels."""

    def __init__(self, source: Callable[..., Any] | Fusion, schedule: Pins = None) -> None:
        pins = list(schedule.values()) if isinstance(schedule, Mapping) else [] if schedule is None else [schedule]
        if not all(isinstance(pin, Schedule) for pin in pins):
            raise ScheduleError(f"`schedule` must be a schedule, or a dict of them by kernel index, not {schedule!r}")
        if isinstance(source, Fusion):
            source = source.rebuilt(lambda node, inputs: None)  # Later edits must not reach cached programs.
        elif callable(source):
            functools.update_wrapper(self, source, updated=())
        else:
            raise ArgumentError(f"jit takes a function or a fuser.ir.Fusion, not {type(source).__name__}")
        self.source, self.schedule = source, dict(schedule) if isinstance(schedule, Mapping) else schedule
        self._program = functools.lru_cache(MAX_PROGRAMS)(self._prepare)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if tracing.get() and callable(self.source):
            return self.source(*args, **kwargs)
        values: list[Any] = []
        try:
            key = describe((*args, *kwargs.values()) if kwargs else args, values)
            program = self._program(key, tuple(kwargs), simulated_target.get(), _ambient_state())
        except (TypeError, RuntimeError):
            self._reject_unusable(args, kwargs)
            raise
        return program(values)

    def plan(self, /, *args: Any, target: str | Target | None = None, **kwargs: Any) -> Plan:
        """What a call with these arguments would run. It needs no GPU, and meta tensors will do."""
        self._reject_unusable(args, kwargs)
        traced = trace(self.source, describe((*args, *kwargs.values()), []), tuple(kwargs))
        return self._plan(traced, default_target(traced.device) if target is None else find_target(target))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def _reject_unusable(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        names = argument_names(self.source, len(args) + len(kwargs), tuple(kwargs))
        for name, value in zip(names, (*args, *kwargs.values()), strict=True):
            reject_unusable(name, value)

    def _plan(self, traced: Traced, target: Target) -> Plan:
        buffers = {}
        for position, tensor in traced.tensors.items():
            node, alignment = traced.fusion.inputs[position], math.gcd(tensor.misalignment, ALIGNMENT)
            buffers[node] = Buffer(node.op.label, node.dtype, Strided(node.shape, tensor.strides), position, alignment)
        return Plan(schedule_fusion(traced.fusion, buffers, target, self.schedule), target)

    def _prepare(self, key: Key, keywords: Sequence[str], simulated: Target | None, state: object) -> _Program:
        traced = trace(self.source, key, keywords)
        if traced.device.type == "cuda" or (simulated and traced.device.type == "cpu"):
            return _Program(traced, Executable(self._plan(traced, default_target(traced.device)), traced.device))
        return _Program(traced, None)


def _ambient_state() -> object:
    """The settings of torch that a trace depends on."""
    autocast = torch._C._is_any_autocast_enabled() and [
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cuda", "cpu")
    ]
    return torch.is_grad_enabled(), torch.get_default_dtype(), *(autocast or ())


class _Program:
    """One kind of call, ready to run: as kernels, or else through torch, which then records gradients itself."""

    def __init__(self, traced: Traced, executable: Executable | None) -> None:
        self._traced, self._executable = traced, executable
        self._differentiates = torch.is_grad_enabled()
        self._updated = [traced.fusion.inputs.index(x) for x in traced.fusion.updates]

    def __call__(self, values: list[Any]) -> Any:
        traced, executable = self._traced, self._executable
        if traced.formulas:
            values += [formula(values) for formula in traced.formulas]
        needs_gradients = self._differentiates and any([values[i].requires_grad for i in traced.tensors])  # noqa: C419
        if self._updated:
            self._check_updates(values, needs_gradients)
        if executable is None:
            return traced.pack(evaluate(traced.fusion, values), values)
        if forward_ad._current_level >= 0:
            self._reject_tangents(values)
        outputs = Recompute.apply(traced.fusion, executable, *values) if needs_gradients else executable(values)
        for position in self._updated:
            torch.autograd.graph.increment_version(values[position])
        return traced.pack(outputs, values)

    def _name(self, position: int) -> str:
        return f"`{self._traced.fusion.inputs[position].op.label}`"

    def _reject_tangents(self, values: Sequence[Any]) -> None:
        for position in self._traced.tensors:
            if forward_ad.unpack_dual(values[position]).tangent is not None:
                raise ArgumentError(
                    f"{self._name(position)} has a tangent, but kernels only support reverse-mode gradients"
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
            extents[position] = range(start, start + Strided(tensor.shape, tensor.strides).span * tensor.dtype.itemsize)
        for written in self._updated if self._traced.device.type != "meta" else ():
            for other, extent in extents.items():
                if other != written and max(extent.start, extents[written].start) < min(
                    extent.stop, extents[written].stop
                ):
                    raise ArgumentError(
                        f"{self._name(written)} is updated in place, so it must not overlap {self._name(other)} in memory"
                    )


@overload
def jit(source: Callable[..., Any] | Fusion, /, *, schedule: Pins = None) -> Jitted: ...
@overload
def jit(*, schedule: Pins = None) -> Callable[[Callable[..., Any] | Fusion], Jitted]: ...
def jit(source: Callable[..., Any] | Fusion | None = None, /, *, schedule: Pins = None) -> Any:
    """Compile a function of tensors into fused kernels. Use it as `@jit`, `@jit(schedule=...)` or `jit(function)`.

    `schedule` pins fields of every kernel of its pattern; a dict by kernel index pins some kernels only.
    """
    return functools.partial(Jitted, schedule=schedule) if source is None else Jitted(source, schedule)
