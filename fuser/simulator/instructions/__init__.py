"""The meaning of each instruction, a module to a family. Importing a module registers its definitions."""

from fuser.simulator.instructions import (
    access,
    barrier,
    bits,
    bulk_copy,
    compare,
    control,
    convert,
    cp_async,
    floating,
    integer,
    mbarrier,
    mma,
    warp,
    wgmma,
)

__all__ = [
    "access",
    "barrier",
    "bits",
    "bulk_copy",
    "compare",
    "control",
    "convert",
    "cp_async",
    "floating",
    "integer",
    "mbarrier",
    "mma",
    "warp",
    "wgmma",
]
