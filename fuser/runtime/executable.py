"""Runs a plan. Everything that can be settled in advance is, so that a call only allocates, looks up and launches."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from fuser.ir import Node
from fuser.ir.arithmetic import MultiplySum
from fuser.plan import Kernel, Plan
from fuser.runtime.launcher import Launcher
from fuser.schedulers.segment import Buffer, Window


class _Step(NamedTuple):
    allocate: list[tuple[int, Callable[[], torch.Tensor]]]
    run: Callable[[list[Any]], None]
    release: list[int]


class Executable:
    """A plan's kernels, loaded on a GPU or, for CPU tensors, handed to the simulator.

    A call keeps its values in numbered slots: the arguments, then the tensors that it allocates.
    """

    def __init__(self, plan: Plan, device: torch.device) -> None:
        returned = [window.buffer for window in plan.outputs]
        first: dict[Buffer, int] = {}
        last: dict[Buffer, int] = {}
        for index, buffers in enumerate([*(kernel.segment.buffers for kernel in plan.kernels), returned]):
            for buffer in buffers:
                first.setdefault(buffer, index)
                last[buffer] = index
        owned = [buffer for buffer in first if buffer.argument is None]
        slot: dict[Any, int] = {x: i for i, x in enumerate([*plan.fusion.inputs, *owned])}
        slot |= {buffer: buffer.argument for buffer in first if buffer.argument is not None}

        self._steps = [_Step([], _runner(kernel, slot, device), []) for kernel in plan.kernels]
        if len(self._steps) in (first[buffer] for buffer in owned):  # An empty result, which no kernel writes.
            self._steps.append(_Step([], lambda values: None, []))
        allocated_by_torch = {
            kernel.segment.windows[-1].buffer for kernel in plan.kernels if kernel.scheduler == "torch"
        }
        # An intermediate lives from the kernel that writes it to the last one that reads it.
        for buffer in owned:
            if buffer not in allocated_by_torch:
                shape, strides = buffer.layout.shape, buffer.layout.strides
                allocate = functools.partial(torch.empty_strided, shape, strides, dtype=buffer.dtype, device=device)
                self._steps[first[buffer]].allocate.append((slot[buffer], allocate))
            if last[buffer] < len(plan.kernels):
                self._steps[last[buffer]].release.append(slot[buffer])
        self._blanks = [None] * len(owned)
        self._outputs = [(slot[w.buffer], None if w.layout == w.buffer.layout else w) for w in plan.outputs]

    def run(self, arguments: list[Any]) -> list[torch.Tensor]:
        values, outputs = arguments + self._blanks, []
        for allocations, run, releases in self._steps:
            for index, allocate in allocations:
                values[index] = allocate()
            run(values)
            for index in releases:
                values[index] = None
        for index, window in self._outputs:
            outputs.append(values[index] if window is None else _view(values[index], window))
        return outputs


def _runner(kernel: Kernel, slot: Mapping[Buffer | Node, int], device: torch.device) -> Callable[[list[Any]], None]:
    if kernel.scheduler == "torch":
        return functools.partial(_multiply_in_torch, kernel, slot)
    return Launcher(kernel, slot, device).run


def _view(tensor: torch.Tensor, window: Window) -> torch.Tensor:
    layout = window.layout
    return tensor.as_strided(layout.shape, layout.strides, tensor.storage_offset() + layout.offset)


def _multiply_in_torch(kernel: Kernel, slot: Mapping[Buffer | Node, int], values: list[Any]) -> None:
    *operands, result = kernel.segment.windows
    a, b = (_view(values[slot[window.buffer]], window) for window in operands)
    op = MultiplySum(tuple(range(len(kernel.segment.shape), a.ndim)), result.buffer.dtype)
    with torch.autocast(a.device.type, enabled=False):
        values[slot[result.buffer]] = op.multiply(a, b).to(op.dtype).contiguous().view(result.buffer.layout.shape)
