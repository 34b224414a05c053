"""Launches one kernel, on the GPU or in the simulator, with whatever tensors and floats a call brings."""

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fuser.codegen.binding import Address, Argument, Fixed, FloatArgument, Mapped
from fuser.codegen.boundary import Parameter
from fuser.ir import Node
from fuser.plan import Kernel
from fuser.runtime.driver import Function
from fuser.schedulers.segment import Buffer

_pack_float = struct.Struct("<d").pack


class Launcher:
    """`slot` says where in a call's values each buffer and float argument is."""

    def __init__(self, kernel: Kernel, slot: Mapping[Buffer | Node, int], device: torch.device) -> None:
        self._binary, self._geometry = kernel.binary, kernel.launch.geometry
        self._arguments = list(kernel.launch.arguments.values())
        self._buffers = list(dict.fromkeys(x.buffer for x in self._arguments if isinstance(x, Address | Mapped)))
        self._floats = [x.node for x in self._arguments if isinstance(x, FloatArgument)]
        self._tensor_slots, self._float_slots = [slot[x] for x in self._buffers], [slot[x] for x in self._floats]
        self._gpu, self._function = device.index, None
        if device.type == "cuda":
            overlap = kernel.target.overlaps_launches
            self._function = Function(self._binary.cubin, self._binary.entry, self._geometry, device.index, overlap)

    def run(self, values: Sequence[Any]) -> None:
        varying = [torch._C._cuda_getCurrentRawStream(self._gpu) if self._function else 0]
        for index in self._tensor_slots:
            varying.append(values[index].data_ptr())
        for index in self._float_slots:
            varying.append(_pack_float(values[index]))  # type: ignore[arg-type]  # As bytes, 0.0 differs from -0.0.
        _packed_launch(self, *varying)()

    def pack(self, stream: int, *varying: Any) -> Callable[[], None]:
        known = dict(zip([*self._buffers, *self._floats], varying, strict=True))
        parameters = [_parameter(argument, known) for argument in self._arguments]
        if self._function:
            return self._function.bind(parameters, stream)
        from fuser import simulator

        memory = [range(known[x], known[x] + x.layout.span * x.dtype.itemsize) for x in self._buffers]
        return functools.partial(simulator.run, self._binary.ptx, self._geometry, parameters, memory)


_packed_launch = functools.lru_cache(maxsize=8192)(Launcher.pack)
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
