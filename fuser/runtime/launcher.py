"""Launches one kernel, on the GPU or in the simulator, with whatever tensors and floats a call brings."""

import functools
import struct
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch

from fuser.codegen.binding import Address, Argument, Fixed, FloatArgument, Launch, Mapped
from fuser.codegen.boundary import Parameter
from fuser.codegen.ptxas import Binary
from fuser.runtime.driver import Function
from fuser.schedulers.target import Target

pack_float = struct.Struct("<d").pack
"""Floats travel as bytes, so that as keys 0.0 differs from -0.0 and NaN equals itself."""


class Launchable(Protocol):
    """A plan's kernel, or one that stands alone."""

    @property
    def binary(self) -> Binary: ...
    @property
    def launch(self) -> Launch: ...
    @property
    def target(self) -> Target: ...


class Launcher:
    def __init__(self, kernel: Launchable, device: torch.device) -> None:
        self._binary, self._geometry = kernel.binary, kernel.launch.geometry
        self._arguments = list(kernel.launch.arguments.values())
        self.buffers = list(dict.fromkeys(x.buffer for x in self._arguments if isinstance(x, Address | Mapped)))
        self.floats = [x.node for x in self._arguments if isinstance(x, FloatArgument)]
        self._function = None
        if device.type == "cuda":
            overlap = kernel.target.overlaps_launches
            self._function = Function(self._binary.cubin, self._binary.entry, self._geometry, device.index, overlap)

    def pack(self, stream: int, *varying: Any) -> Callable[[], None]:
        """A launch that can be repeated. `varying` has an address for each of `buffers`, then each of `floats`."""
        known = dict(zip([*self.buffers, *self.floats], varying, strict=True))
        parameters = [_parameter(argument, known) for argument in self._arguments]
        if self._function:
            return self._function.bind(parameters, stream)
        from fuser import simulator

        memory = [range(known[x], known[x] + x.layout.span * x.dtype.itemsize) for x in self.buffers]
        return functools.partial(simulator.run, self._binary.ptx, self._geometry, parameters, memory)


packed_launch = functools.lru_cache(maxsize=8192)(Launcher.pack)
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
