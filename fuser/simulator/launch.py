"""Checks a launch as the driver would, and runs its grid a wave at a time."""

import math
from collections.abc import Sequence

import numpy as np

from fuser.codegen.boundary import Geometry, Parameter, TensorMap
from fuser.simulator.errors import SimulationError
from fuser.simulator.lanes import WARP, round_up
from fuser.simulator.memory import GlobalSpace, ParameterSpace
from fuser.simulator.program import Program, load
from fuser.simulator.registers import POISON
from fuser.simulator.tensor_maps import TENSOR_MAP_BYTES, broken_rule
from fuser.simulator.wave import Wave

# A wave should be wide enough to hide the cost of a NumPy call, and small enough to stay near the cache.
WAVE_LANES = 1 << 14
WAVE_BYTES = 1 << 26

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
MAX_CLUSTER_BLOCKS = 16
MAX_SHARED_BYTES = 227 * 1024


def run(ptx: str, geometry: Geometry, parameters: Sequence[Parameter], memory: Sequence[range]) -> None:
    """Run the one kernel in `ptx` to completion, or raise SimulationError.

    Global addresses are the host's own, and the kernel may touch only those in `memory`.
    """
    launch = Launch(load(ptx), geometry, parameters, memory)
    with np.errstate(all="ignore"):
        for clusters in launch.waves():
            Wave(launch, clusters).run()


class Launch:
    """What all the waves of a launch share."""

    def __init__(
        self, program: Program, geometry: Geometry, parameters: Sequence[Parameter], memory: Sequence[range]
    ) -> None:
        self.program, self.geometry = program, geometry
        self.shared_bytes = program.shared.size + geometry.shared_bytes
        self._check_geometry()
        self.tensor_maps: dict[int, TensorMap] = {}
        """By offset among the parameters."""
        self.parameters = ParameterSpace(self._pack(parameters))
        self.globals_address = self._allocate_globals()
        self.memory = GlobalSpace([*memory, range(self.globals_address, self.globals_address + program.globals.size)])

    def waves(self) -> list[range]:
        cluster_size = math.prod(self.program.cluster_shape)
        clusters = math.prod(self.geometry.grid) // cluster_size
        lanes = round_up(math.prod(self.geometry.block), WARP)
        block_bytes = lanes * (self.program.registers.bytes_per_lane + self.program.local.size) + self.shared_bytes
        width = max(1, min(WAVE_LANES // lanes, WAVE_BYTES // max(block_bytes, 1)) // cluster_size)
        return [range(first, min(first + width, clusters)) for first in range(0, clusters, width)]

    def _check_geometry(self) -> None:
        grid, block, _ = self.geometry
        cluster, directives = self.program.cluster_shape, self.program.directives
        most_threads = min(MAX_THREADS, math.prod(directives.get("maxntid", [MAX_THREADS])))
        required_block = (*directives.get("reqntid", block), 1, 1)[:3]
        rules = {
            f"the grid must be within {MAX_GRID}": _within(grid, MAX_GRID),
            f"the block must be within {MAX_BLOCK}": _within(block, MAX_BLOCK),
            f"a block may have {most_threads} threads": math.prod(block) <= most_threads,
            f"the kernel requires blocks of {required_block}": tuple(block) == required_block,
            f"the grid must divide into clusters of {cluster}": not np.mod(grid, cluster).any(),
            f"a cluster may have {MAX_CLUSTER_BLOCKS} blocks": math.prod(cluster) <= MAX_CLUSTER_BLOCKS,
            f"a block may have {MAX_SHARED_BYTES} bytes of shared memory": self.shared_bytes <= MAX_SHARED_BYTES,
        }
        for rule, holds in rules.items():
            if not holds:
                raise SimulationError(f"cannot launch {self.geometry}: {rule}")

    def _pack(self, parameters: Sequence[Parameter]) -> bytes:
        segment = self.program.parameters
        if len(parameters) != len(segment.variables):
            raise SimulationError(f"the kernel takes {len(segment.variables)} parameters, not {len(parameters)}")
        contents = bytearray(segment.size)
        for declared, parameter in zip(segment.variables, parameters, strict=True):
            offset = segment.offsets[declared.name]
            if isinstance(parameter, TensorMap):
                if rule := broken_rule(parameter):
                    raise SimulationError(f"parameter {declared.name} is an invalid {parameter}: {rule}")
                if declared.alignment < 64:
                    raise SimulationError(f"parameter {declared.name} is a tensor map, so it needs .align 64")
                self.tensor_maps[offset] = parameter
                parameter = bytes([POISON]) * TENSOR_MAP_BYTES
            if len(parameter) != declared.size:
                raise SimulationError(f"parameter {declared.name} takes {declared.size} bytes, not {len(parameter)}")
            contents[offset : offset + declared.size] = parameter
        return bytes(contents)

    def _allocate_globals(self) -> int:
        """Give the module's own variables their initial values, and return the address of the first."""
        segment = self.program.globals
        alignment = max((variable.alignment for variable in segment.variables), default=1)
        self._globals = np.zeros(segment.size + alignment, np.uint8)
        padding = -self._globals.ctypes.data % alignment
        for variable in segment.variables:
            start = padding + segment.offsets[variable.name]
            self._globals[start : start + len(variable.initial)] = np.frombuffer(variable.initial, np.uint8)
        return self._globals.ctypes.data + padding


def _within(shape: Sequence[int], limits: Sequence[int]) -> bool:
    return all(1 <= size <= limit for size, limit in zip(shape, limits, strict=True))
