"""From a fusion to scheduled kernels: rewrite, split into segments, and hand each segment to its scheduler."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from fuser.ir import Fusion, Node, run_passes
from fuser.ir.errors import ScheduleError
from fuser.ir.layouts import eager_layouts
from fuser.schedulers.choice import Refusal, Schedule
from fuser.schedulers.matmul import MatmulSchedule, ScheduledMatmul, analyse, refuse_epilogue, refuse_matmul
from fuser.schedulers.segment import Buffer, Segment, Window
from fuser.schedulers.segmenter import Schedulers, split
from fuser.schedulers.target import Target
from fuser.schedulers.tiles import ScheduledTiles, refuse_tiles, schedule_kind

Pins: TypeAlias = Schedule | Mapping[int, Schedule] | None
"""One schedule for every kernel of its pattern, or schedules by kernel index."""

S = TypeVar("S", bound=Schedule)


@dataclass(frozen=True)
class LeftToTorch:
    """A matmul that no scheduler takes."""

    segment: Segment
    notes: tuple[str, ...]


Step: TypeAlias = ScheduledMatmul | ScheduledTiles | LeftToTorch


@dataclass(frozen=True)
class ScheduledFusion:
    fusion: Fusion
    """The fusion after the rewrite passes."""
    steps: tuple[Step, ...]
    outputs: tuple[Window, ...]


def schedule_fusion(
    fusion: Fusion, arguments: Mapping[Node, Buffer], target: Target, pins: Pins, tf32: bool
) -> ScheduledFusion:
    """A pure function of its arguments. `arguments` has each tensor input's buffer; `tf32` is torch's setting."""
    layouts = eager_layouts(fusion, {x: buffer.layout for x, buffer in arguments.items()})
    promised = [layouts[x.base] for x in fusion.outputs]
    *_, (_, fusion) = run_passes(fusion)

    def takes_epilogue(matmul: Node) -> bool:
        return refuse_matmul(matmul.inputs[0].dtype, target, tf32) is None

    def refuse(segment: Segment) -> Refusal | None:
        return None if segment.is_plain else (refuse_epilogue if segment.operands else refuse_tiles)(segment, target)

    results = {
        x.base: layout for x, layout in zip(fusion.outputs, promised, strict=True) if x.base.shape == layout.shape
    }
    segmentation = split(fusion, arguments, results, Schedulers(takes_epilogue, refuse))
    steps: list[Step] = []

    def add_tiles(segment: Segment, pins: Pins) -> None:
        steps.append(step := ScheduledTiles(segment, target, _pinned(pins, len(steps), schedule_kind(segment))))
        if step.remainder:  # A schedule for all reductions is not meant for one that it gave rise to.
            add_tiles(step.remainder, pins if isinstance(pins, Mapping) else None)

    for segment in segmentation.segments:
        if not segment.operands:
            add_tiles(segment, pins)
        elif refusal := refuse_matmul(segment.windows[0].buffer.dtype, target, tf32):
            if isinstance(pins, MatmulSchedule) or (isinstance(pins, Mapping) and len(steps) in pins):
                raise ScheduleError(f"kernel {len(steps)} has a pinned schedule, but {refusal.reason}")
            steps.append(LeftToTorch(segment, (refusal.reason,)))
        else:
            problem = analyse(segment)
            for copy in problem.copies:
                add_tiles(copy, pins)
            steps.append(ScheduledMatmul(problem, target, _pinned(pins, len(steps), MatmulSchedule)))

    # With empty tensors there may be nothing to run, whatever was pinned.
    if isinstance(pins, Mapping) and steps and (unknown := set(pins) - set(range(len(steps)))):
        raise ScheduleError(f"a schedule is pinned for kernel {unknown.pop()!r}, but the plan has {len(steps)} kernels")
    return ScheduledFusion(fusion, tuple(steps), tuple(segmentation.outputs))


def _pinned(pins: Pins, index: int, kind: type[S]) -> S:
    pin = pins.get(index) if isinstance(pins, Mapping) else pins
    if isinstance(pin, kind):
        return pin
    if pin is not None and isinstance(pins, Mapping):
        raise ScheduleError(f"kernel {index} takes a {kind.__name__}, but is pinned to {pin}")
    return kind()
