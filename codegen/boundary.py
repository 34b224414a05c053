"""The records that cross the launch boundary, where the CUDA driver and the simulator are interchangeable."""

from typing import NamedTuple, TypeAlias


class TensorMap(NamedTuple):
    """A tiled TMA descriptor before the driver encodes it. Axes run innermost first; out-of-bounds reads give zero."""

    address: int
    element_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, for every axis but the innermost, which is contiguous."""
    box: tuple[int, ...]
    swizzle: int
    """The swizzle span in bytes (32, 64 or 128), or 0 for none."""
    rounds_to_tf32: bool = False
    """Whether loads round their fp32 elements to the nearest tf32. The tensor cores would only cut them short."""


class Geometry(NamedTuple):
    """The size of a launch. A cluster's size is not here, because the PTX entry declares it."""

    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int


Parameter: TypeAlias = bytes | TensorMap
"""One kernel parameter: its little-endian bytes, or a tensor map passed by value."""
