"""From a fusion to scheduled kernels: rewrite, split into segments, and hand each segment to its scheduler."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from fuser.ir import Fusion, Node, run_passes
from fuser.ir.errors import ScheduleError
from fuser.ir.layouts import eager_layouts
from fuser.ir.node import Op
from fuser.ir.quantization import Dequantize
from fuser.schedulers.choice import Refusal, Schedule
from fuser.schedulers.gemv import GemvSchedule, ScheduledGemv, suits_gemv
from fuser.schedulers.matmul import MatmulSchedule, ScheduledMatmul, analyse, refuse_epilogue, refuse_matmul
from fuser.schedulers.matmul.problem import refuse_operands, weight_of
from fuser.schedulers.operands import reads_parts
from fuser.schedulers.segment import Buffer, Segment, Window
from fuser.schedulers.segmenter import Schedulers, Undecodable, split
from fuser.schedulers.target import Target
from fuser.schedulers.tiles import PointwiseSchedule, ScheduledTiles, refuse_tiles, schedule_kind

Pins: TypeAlias = Schedule | Mapping[int, Schedule] | None
"""One schedule for every kernel of its pattern, or schedules by kernel index."""

S = TypeVar("S", bound=Schedule)


@dataclass(frozen=True)
class LeftToTorch:
    """A matmul that no scheduler takes."""

    segment: Segment
    notes: tuple[str, ...]


Step: TypeAlias = ScheduledMatmul | ScheduledGemv | ScheduledTiles | LeftToTorch


@dataclass(frozen=True)
class ScheduledFusion:
    fusion: Fusion
    """The fusion after the rewrite passes."""
    steps: tuple[Step, ...]
    outputs: tuple[Window, ...]
    notes: tuple[str, ...]


def schedule_fusion(
    fusion: Fusion, arguments: Mapping[Node, Buffer], target: Target, pins: Pins, tf32: bool
) -> ScheduledFusion:
    """A pure function of its arguments. `arguments` has each tensor input's buffer; `tf32` is torch's setting."""
    layouts = eager_layouts(fusion, {x: buffer.layout for x, buffer in arguments.items()})
    promised = [layouts[x.base] for x in fusion.outputs]

    def takes_epilogue(matmul: Node) -> bool:
        is_quantized = any(isinstance(x.base.op, Dequantize) for x in matmul.inputs)
        return is_quantized or refuse_matmul(matmul.inputs[0].dtype, target, tf32) is None

    def refuse(segment: Segment) -> Refusal | None:
        if segment.is_plain and not segment.codings:
            return None
        return (_refuse_product if segment.operands else refuse_tiles)(segment, target)

    decoded: dict[Op, str] = {}
    """The quantized operands that go through memory as values, and why."""
    while True:
        *_, (_, rewritten) = run_passes(fusion, functools.partial(reads_parts, target=target, decoded=decoded))
        results = {x.base: own for x, own in zip(rewritten.outputs, promised, strict=True) if x.base.shape == own.shape}
        try:
            segmentation = split(rewritten, arguments, results, Schedulers(takes_epilogue, refuse))
            break
        except Undecodable as error:
            decoded[error.operand.op] = error.reason
    steps: list[Step] = []

    def add_tiles(segment: Segment, pins: Pins) -> None:
        steps.append(step := ScheduledTiles(segment, target, _pinned(pins, len(steps), schedule_kind(segment))))
        if step.remainder:  # A schedule for all reductions is not meant for one that it gave rise to.
            add_tiles(step.remainder, pins if isinstance(pins, Mapping) else None)

    for segment in segmentation.segments:
        if not segment.operands:
            add_tiles(segment, pins)
        elif not segment.codings and (refusal := refuse_matmul(segment.windows[0].buffer.dtype, target, tf32)):
            if isinstance(pins, MatmulSchedule | GemvSchedule) or (isinstance(pins, Mapping) and len(steps) in pins):
                raise ScheduleError(f"kernel {len(steps)} has a pinned schedule, but {refusal.reason}")
            steps.append(LeftToTorch(segment, (refusal.reason,)))
        else:
            product = _schedule_product(segment, target, pins, len(steps))
            for copy in product.problem.copies:
                add_tiles(copy, pins)
            steps.append(product)

    # With empty tensors there may be nothing to run, whatever was pinned.
    if isinstance(pins, Mapping) and steps and (unknown := set(pins) - set(range(len(steps)))):
        raise ScheduleError(f"a schedule is pinned for kernel {unknown.pop()!r}, but the plan has {len(steps)} kernels")
    notes = (f"a matmul's operand in {op.format} is dequantized first: {why}" for op, why in decoded.items())  # type: ignore[attr-defined]
    return ScheduledFusion(rewritten, tuple(steps), tuple(segmentation.outputs), tuple(dict.fromkeys(notes)))


def _schedule_product(segment: Segment, target: Target, pins: Pins, index: int) -> ScheduledMatmul | ScheduledGemv:
    """The pinned kind of kernel, or else the one that the cost models expect to be faster."""
    if isinstance(pin := pins.get(index) if isinstance(pins, Mapping) else pins, GemvSchedule):
        return ScheduledGemv(segment, target, pin)
    problem = analyse(segment)
    index += len(problem.copies)  # A GEMV needs no copies, so beside one this index is a later kernel's.
    pin = pins.get(index) if isinstance(pins, Mapping) else pins
    if isinstance(pin, MatmulSchedule) or not suits_gemv(segment, target):
        return ScheduledMatmul(problem, target, _pinned(pins, index, MatmulSchedule))
    gemv = ScheduledGemv(segment, target, GemvSchedule())
    if segment.codings and not target.is_hopper:
        return gemv
    matmul = ScheduledMatmul(problem, target, MatmulSchedule())
    copying = sum(ScheduledTiles(copy, target, PointwiseSchedule()).best.microseconds for copy in problem.copies)
    if gemv.best.microseconds < matmul.best.microseconds + copying:
        return gemv
    return ScheduledMatmul(problem, target, _pinned(pins, index, MatmulSchedule)) if pin else matmul


def _refuse_product(segment: Segment, target: Target) -> Refusal | None:
    if refusal := refuse_operands(segment):
        return refusal
    if weight_of(segment) and not segment.is_plain:
        return Refusal("a kernel for decoded or sparse weights computes the transpose, which has no row groups", fold=0)
    return None if suits_gemv(segment, target) else refuse_epilogue(segment, target)


def _pinned(pins: Pins, index: int, kind: type[S]) -> S:
    pin = pins.get(index) if isinstance(pins, Mapping) else pins
    if isinstance(pin, kind):
        return pin
    if pin is not None and isinstance(pins, Mapping):
        raise ScheduleError(f"kernel {index} takes a {kind.__name__}, but is pinned to {pin}")
    return kind()
