"""One kind of call, ready to run: the checks that depend on the tensors themselves, and gradients."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from fuser.arguments import TensorKey
from fuser.ir import evaluate
from fuser.ir.arithmetic import MultiplySum
from fuser.ir.errors import ArgumentError
from fuser.ir.layouts import are_disjoint
from fuser.ir.node import Strided
from fuser.plan import Plan
from fuser.runtime.executable import load
from fuser.runtime.gradients import Recompute
from fuser.tracing.traced import Traced

MAX_DISTANCES = 64
"""How many verdicts on overlap a program remembers. Slices of a packed tensor lie alike in every call."""


def allows_tf32() -> bool:
    """Torch's setting for fp32 matmuls, however it was made."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


class Program:
    """`make_plan` takes torch's tf32 setting. Without it the call is evaluated by torch, which records gradients."""

    def __init__(self, traced: Traced, make_plan: Callable[[bool], Plan] | None) -> None:
        self._traced, self._needs_gradients = traced, any(traced.differentiable)
        self._updated = [traced.fusion.inputs.index(x) for x in traced.fusion.updates]
        self._spans = {position: _in_bytes(x).span for position, x in traced.tensors.items()}
        self._interleave = functools.lru_cache(MAX_DISTANCES)(functools.partial(_interleave, traced.tensors))
        self._is_plain = not (traced.formulas or self._updated or self._needs_gradients)
        self._run: Callable[[list[Any]], Sequence[torch.Tensor]] = functools.partial(evaluate, traced.fusion)
        # Torch differentiates its own evaluation, unless that overwrites what it would need for the backward pass.
        self._recomputes = bool(make_plan or self._updated)
        if make_plan:
            executable = functools.cache(lambda tf32: load(make_plan(tf32), traced.device))
            self._run = executable(allows_tf32())
            # Reading the setting takes a microsecond, so only calls that depend on it do.
            if any(isinstance(x.op, MultiplySum) and x.inputs[0].dtype == torch.float32 for x in traced.fusion.graph()):
                self._run = lambda values: executable(allows_tf32())(values)

    def run(self, values: list[Any]) -> Any:
        traced = self._traced
        if self._is_plain and forward_ad._current_level < 0:
            return traced.pack(self._run(values), values)
        if traced.formulas:
            values += self._derived_floats(values)
        if self._updated:
            self._check_updates(values)
        if forward_ad._current_level >= 0 and self._recomputes:
            self._reject_tangents(values)
        if self._needs_gradients:
            with torch.enable_grad():  # The function may have turned gradients on for itself.
                outputs = Recompute.apply(traced, self._run, *values) if self._recomputes else self._run(values)
        else:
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

    def _derived_floats(self, values: Sequence[Any]) -> list[float]:
        floats = [formula(values) for formula in self._traced.formulas]
        if any(isinstance(x, complex) for x in floats):
            raise ArgumentError(f"the float arguments of {self._traced.fusion.name} give a complex number: {floats}")
        return floats

    def _check_updates(self, values: Sequence[Any]) -> None:
        starts, spans = {i: values[i].data_ptr() for i in self._spans}, self._spans
        for written in self._updated if self._traced.device.type != "meta" else ():
            for other, start in starts.items():
                distance = start - starts[written]
                ranges_meet = other != written and -spans[other] < distance < spans[written]
                if ranges_meet and not self._interleave(written, other, distance):
                    raise ArgumentError(
                        f"{self._name(written)} is updated in place, so it must not overlap {self._name(other)}"
                    )


def _in_bytes(tensor: TensorKey, start: int = 0) -> Strided:
    size = tensor.dtype.itemsize
    return Strided((*tensor.shape, size), (*(stride * size for stride in tensor.strides), 1), start)


def _interleave(tensors: Mapping[int, TensorKey], first: int, second: int, distance: int) -> bool:
    """Whether two tensors that start `distance` bytes apart share no byte, though their address ranges meet."""
    return are_disjoint(_in_bytes(tensors[first]), _in_bytes(tensors[second], distance))
