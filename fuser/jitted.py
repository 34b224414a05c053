"""`fuser.jit`: trace, plan and compile once for each kind of call, then only look up and launch."""

from __future__ import annotations

import functools
import math
import sys
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

import torch
from torch.compiler import is_dynamo_compiling

from fuser.arguments import Faked, Key, describe, reject_unusable
from fuser.benchmarking.sweeping import tuned
from fuser.codegen.recipe import Recipe
from fuser.ir import Fusion
from fuser.ir.errors import ArgumentError, ScheduleError
from fuser.ir.node import Strided
from fuser.plan import Plan
from fuser.runtime.devices import default_target, has_kernels, simulated_target
from fuser.runtime.program import Program, allows_tf32
from fuser.schedulers import Schedule, Target
from fuser.schedulers.planner import Pins, schedule_fusion
from fuser.schedulers.segment import ALIGNMENT, Buffer
from fuser.schedulers.target import find_target
from fuser.tracing.traced import Traced, argument_names, trace
from fuser.tracing.tracer import tracing

MAX_PROGRAMS = 4096
"""How many kinds of call one function remembers. Beyond that the least recent is traced and planned again."""
JITTED: weakref.WeakValueDictionary[str, Jitted] = weakref.WeakValueDictionary()
"""By their tokens, which is how Dynamo's graphs refer to them."""


class Jitted:
    """A function, or a fusion built by hand, that runs as fused kernels."""

    def __init__(self, source: Callable[..., Any] | Fusion, schedule: Pins = None, tune: bool = False) -> None:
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
        self.tune, self.token = tune, uuid.uuid4().hex
        JITTED[self.token] = self
        self._program = functools.lru_cache(MAX_PROGRAMS)(self._prepare)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            from fuser.compiling.dynamo import call_in_graph

            return call_in_graph(self, args, kwargs)
        if tracing.get() and callable(self.source):
            return self.source(*args, **kwargs)
        values: list[Any] = []
        try:
            key = describe((*args, *kwargs.values()) if kwargs else args, values)
            autocast = torch._C._is_any_autocast_enabled() and _autocast_state()
            program = self._program(
                key, tuple(kwargs), simulated_target.get(), autocast, torch.is_grad_enabled(), torch.get_default_dtype()
            )
        except Faked:
            from fuser.compiling.calls import record

            return record(self, args, kwargs)
        except (TypeError, RuntimeError):
            self._reject_unusable(args, kwargs)
            raise
        return program.run(values)

    def plan(self, /, *args: Any, target: str | Target | None = None, **kwargs: Any) -> Plan:
        """What a call with these arguments would run. It needs no GPU, and meta tensors will do."""
        self._reject_unusable(args, kwargs)
        traced = trace(self.source, describe((*args, *kwargs.values()), []), tuple(kwargs))
        return self._plan(
            traced, default_target(traced.device) if target is None else find_target(target), allows_tf32()
        )

    def recipes(self, key: Key) -> list[Recipe]:
        """Of the kernels that a call with positional arguments like these will need."""
        traced = trace(self.source, key, ())
        if not has_kernels(traced.device, simulated_target.get()):
            return []
        return self._plan(traced, default_target(traced.device), allows_tf32()).recipes

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        bound: Any = functools.partial(self, instance)
        bound.plan = functools.partial(self.plan, instance)
        return bound

    def __reduce__(self) -> Any:
        """A decorated function is pickled by its name, as it would be undecorated. Nothing compiled goes along."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Jitted, (self.source, self.schedule, self.tune)

    def _reject_unusable(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        names = argument_names(self.source, len(args) + len(kwargs), tuple(kwargs))
        for name, value in zip(names, (*args, *kwargs.values()), strict=True):
            reject_unusable(name, value)

    def _plan(self, traced: Traced, target: Target, tf32: bool) -> Plan:
        buffers = {}
        for position, tensor in traced.tensors.items():
            node, alignment = traced.fusion.inputs[position], math.gcd(tensor.misalignment, ALIGNMENT)
            buffers[node] = Buffer(node.op.label, node.dtype, Strided(node.shape, tensor.strides), position, alignment)
        plan = Plan(schedule_fusion(traced.fusion, buffers, target, self.schedule, tf32), target)
        if self.tune and traced.device.type == "cuda" and target == default_target(traced.device):
            plan.kernels = [tuned(kernel, traced.device) for kernel in plan.kernels]
        return plan

    def _prepare(self, key: Key, keywords: Sequence[str], simulated: Target | None, *settings: object) -> Program:
        """`settings` are those of torch that tracing reads for itself. They are only here to be part of the key."""
        traced = trace(self.source, key, keywords)
        if has_kernels(traced.device, simulated):
            return Program(traced, functools.partial(self._plan, traced, default_target(traced.device)))
        return Program(traced, None)


def _autocast_state() -> object:
    return tuple(torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cuda", "cpu"))


@overload
def jit(source: Callable[..., Any] | Fusion, /, *, schedule: Pins = None, tune: bool = False) -> Jitted: ...
@overload
def jit(*, schedule: Pins = None, tune: bool = False) -> Callable[[Callable[..., Any] | Fusion], Jitted]: ...
def jit(source: Callable[..., Any] | Fusion | None = None, /, *, schedule: Pins = None, tune: bool = False) -> Any:
    """Compile a function of tensors into fused kernels. Use it as `@jit`, `@jit(schedule=...)` or `jit(function)`.

    `schedule` pins fields of every kernel of its pattern; a dict by kernel index pins some kernels only.
    With `tune`, a matmul's best candidates are timed when it is first planned, and the winner is kept on disk.
    """
    return functools.partial(Jitted, schedule=schedule, tune=tune) if source is None else Jitted(source, schedule, tune)
