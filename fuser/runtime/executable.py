"""Runs a plan. Everything that can be settled in advance is, so that a call only allocates, looks up and launches."""

import functools
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from fuser.codegen.binding import Address, Argument, Fixed, FloatArgument, Mapped
from fuser.ir import Node
from fuser.ir.arithmetic import MultiplySum
from fuser.plan import Kernel, Plan
from fuser.runtime.boundary import Parameter
from fuser.runtime.driver import Function
from fuser.schedulers.segment import COUNTER, Buffer, Window

Slots = list[Any]
"""One call's values: its arguments, then the tensors that it allocates."""

_pack_float = struct.Struct("<d").pack


class _Step(NamedTuple):
    allocate: list[tuple[int, Buffer]]
    run: Callable[[Slots, int], None]
    release: list[int]


class Executable:
    """A plan's kernels, loaded on a GPU or, for CPU tensors, handed to the simulator."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._device, self._gpu = device, device.index if device.type == "cuda" else None
        inputs = plan.fusion.inputs
        uses = [[w.buffer for w in kernel.segment.windows if w.buffer is not COUNTER] for kernel in plan.kernels]
        returned = [window.buffer for window in plan.outputs]
        first, last = {}, {}
        for index, buffers in enumerate([*uses, returned]):
            for buffer in buffers:
                first.setdefault(buffer, index)
                last[buffer] = index
        owned = [buffer for buffer in first if buffer.argument is None]
        slot: dict[Buffer | Node, int] = {x: i for i, x in enumerate([*inputs, *owned])}
        slot |= {buffer: buffer.argument for buffer in first if buffer.argument is not None}

        # An intermediate lives from the kernel that writes it to the last one that reads it.
        self._steps = [_Step([], self._runner(kernel, slot, plan), []) for kernel in plan.kernels]
        self._steps.append(_Step([], lambda slots, stream: None, []))  # Allocates the results that are empty.
        for buffer in owned:
            if not any(k.scheduler == "torch" and buffer is k.segment.windows[-1].buffer for k in plan.kernels):
                self._steps[first[buffer]].allocate.append((slot[buffer], buffer))
            if buffer not in returned:
                self._steps[last[buffer]].release.append(slot[buffer])
        if not self._steps[-1].allocate:
            self._steps.pop()
        self._blanks = [None] * len(owned)
        self._outputs = [(slot[w.buffer], None if w.layout == w.buffer.layout else w) for w in plan.outputs]

    def __call__(self, arguments: Slots) -> list[torch.Tensor]:
        slots, device = arguments + self._blanks, self._device
        stream = 0 if self._gpu is None else torch._C._cuda_getCurrentRawStream(self._gpu)
        for allocate, run, release in self._steps:
            for index, buffer in allocate:
                layout = buffer.layout
                slots[index] = torch.empty_strided(layout.shape, layout.strides, dtype=buffer.dtype, device=device)
            run(slots, stream)
            for index in release:
                slots[index] = None
        return [slots[index] if window is None else _view(slots[index], window) for index, window in self._outputs]

    def _runner(self, kernel: Kernel, slot: Mapping[Buffer | Node, int], plan: Plan) -> Callable[[Slots, int], None]:
        if kernel.scheduler == "torch":
            return functools.partial(_multiply_in_torch, kernel, slot)
        return _Launcher(kernel, slot, self._gpu, plan.target.overlaps_launches).run


def _view(tensor: torch.Tensor, window: Window) -> torch.Tensor:
    layout = window.layout
    return tensor.as_strided(layout.shape, layout.strides, tensor.storage_offset() + layout.offset)


def _multiply_in_torch(kernel: Kernel, slot: Mapping[Buffer | Node, int], slots: Slots, stream: int) -> None:
    *operands, result = kernel.segment.windows
    a, b = (_view(slots[slot[window.buffer]], window) for window in operands)
    op = MultiplySum(tuple(range(len(kernel.segment.shape), a.ndim)), result.buffer.dtype)
    with torch.autocast(a.device.type, enabled=False):
        slots[slot[result.buffer]] = op.multiply(a, b).to(op.dtype).contiguous().view(result.buffer.layout.shape)


class _Launcher:
    """Launches one kernel on whatever tensors and floats a call brings."""

    def __init__(self, kernel: Kernel, slot: Mapping[Buffer | Node, int], gpu: int | None, overlap: bool) -> None:
        self._binary, self._geometry = kernel.binary, kernel.launch.geometry
        self._arguments = list(kernel.launch.arguments.values())
        self._buffers = list(dict.fromkeys(x.buffer for x in self._arguments if isinstance(x, Address | Mapped)))
        self._floats = [x.node for x in self._arguments if isinstance(x, FloatArgument)]
        self._tensor_slots, self._float_slots = [slot[x] for x in self._buffers], [slot[x] for x in self._floats]
        self._function = None
        if gpu is not None:
            self._function = Function(self._binary.cubin, self._binary.entry, self._geometry, gpu, overlap)

    def run(self, slots: Slots, stream: int) -> None:
        values = [slots[index].data_ptr() for index in self._tensor_slots]
        for index in self._float_slots:
            values.append(_pack_float(slots[index]))  # As bytes, 0.0 differs from -0.0 and NaN equals itself.
        _packed_launch(self, stream, *values)()

    def pack(self, stream: int, *values: Any) -> Callable[[], None]:
        known = dict(zip([*self._buffers, *self._floats], values, strict=True))
        parameters = [_parameter(argument, known) for argument in self._arguments]
        if self._function:
            return self._function.bind(parameters, stream)
        from fuser import simulator

        memory = [range(known[x], known[x] + x.layout.span * x.dtype.itemsize) for x in self._buffers]
        return functools.partial(simulator.run, self._binary.ptx, self._geometry, parameters, memory)


_packed_launch = functools.lru_cache(maxsize=8192)(_Launcher.pack)
"""Torch's allocator hands out the same addresses again and again, so packed launches are kept. They hold no tensor."""


def _parameter(argument: Argument, known: Mapping[Any, Any]) -> Parameter:
    match argument:
        case Fixed(format, value):
            return struct.pack(f"<{format.struct_code}", value)
        case Address(buffer, offset):
            return struct.pack("<Q", known[buffer] + offset)
        case Mapped(buffer, record):
            return record._replace(address=known[buffer] + record.address)
        case FloatArgument(node):
            return known[node]
