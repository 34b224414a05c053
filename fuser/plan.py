"""A plan: the kernels that a call runs, each with its schedule, its reasons and its code."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fuser.codegen.binding import Launch, bind
from fuser.codegen.ptxas import Binary
from fuser.codegen.recipe import Entry, Recipe
from fuser.ir.errors import ScheduleError
from fuser.runtime.cache import binary_for
from fuser.schedulers import Candidate, Target
from fuser.schedulers.gemv import ScheduledGemv
from fuser.schedulers.matmul import ScheduledMatmul
from fuser.schedulers.planner import LeftToTorch, ScheduledFusion, Step
from fuser.schedulers.tiles import ScheduledTiles


@dataclass(frozen=True)
class Resources:
    """What a compiled kernel takes of the GPU."""

    blocks: int
    threads: int
    shared_bytes: int
    registers: int
    """For each thread at launch. A matmul then moves the producer's registers to its consumers."""
    spilled_bytes: int


class Kernel:
    """One step of a plan. Reading `ptx` or `resources` compiles it, which needs no GPU."""

    def __init__(self, step: Step, target: Target, handwritten: str | None = None) -> None:
        self.segment, self.step, self.target, self.handwritten = step.segment, step, target, handwritten
        self.scheduler = "torch" if isinstance(step, LeftToTorch) else step.design.kind
        self.schedule: Any = None if isinstance(step, LeftToTorch) else step.best.schedule

    @property
    def candidates(self) -> tuple[Candidate[Any], ...]:
        """Every legal schedule, fastest first by the cost model."""
        return () if isinstance(self.step, LeftToTorch) else self.step.candidates

    @property
    def reasons(self) -> tuple[str, ...]:
        return (*self.step.notes, *(f"writes {reason}" for reason in self.segment.reasons))

    @cached_property
    def launch(self) -> Launch:
        return bind(self._generated)

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe(self._generated.design, Entry.of(self.launch), self.target, self.handwritten)

    @cached_property
    def source(self) -> str:
        """The numba.cuda module that is compiled."""
        from fuser.codegen.compiler import emit

        return emit(self.recipe)

    @cached_property
    def binary(self) -> Binary:
        return binary_for(self.recipe)

    @property
    def ptx(self) -> str:
        return self.binary.ptx

    @property
    def resources(self) -> Resources:
        grid, block, shared_bytes = self.launch.geometry
        return Resources(grid[0], block[0], shared_bytes, self.binary.registers, self.binary.spilled_bytes)

    @property
    def _generated(self) -> ScheduledMatmul | ScheduledGemv | ScheduledTiles:
        if isinstance(self.step, LeftToTorch):
            raise ScheduleError(f"this step runs in torch and has no kernel: {self.reasons[0]}")
        return self.step

    def __repr__(self) -> str:
        segment = self.segment
        reads = ", ".join([*segment.operands, *segment.factors, *segment.reads])
        ops = dict.fromkeys(node.op.label for node in segment.body.nodes() if node.inputs)
        lines = [repr(self.schedule)] if self.schedule else []
        lines += [f"- computes {', '.join(ops)}"] if ops else []
        lines += [f"- {reason}" for reason in self.reasons]
        return f"{self.scheduler} ({reads}) -> {', '.join(segment.writes)}\n" + textwrap.indent("\n".join(lines), "  ")


class Plan:
    """A pure function of a fusion, its arguments' shapes and strides, the target and any pinned schedule."""

    def __init__(self, scheduled: ScheduledFusion, target: Target) -> None:
        self.fusion, self.outputs, self.target = scheduled.fusion, scheduled.outputs, target
        self.notes = scheduled.notes
        self.kernels = [Kernel(step, target) for step in scheduled.steps]

    @property
    def recipes(self) -> list[Recipe]:
        return [kernel.recipe for kernel in self.kernels if kernel.schedule]

    def __repr__(self) -> str:
        count = len(self.kernels)
        title = f"{self.fusion.name} on {self.target.name}: {count} kernel{'s' * (count != 1)}"
        return "\n".join(
            [title, *(f"- {note}" for note in self.notes), *(f"kernel {i}: {x}" for i, x in enumerate(self.kernels))]
        )
