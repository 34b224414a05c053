"""Sets of threads, and where each thread of a wave sits in the grid."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from fuser.codegen.boundary import Geometry
from fuser.simulator.errors import Fault
from fuser.simulator.formats import Array

WARP, WARPGROUP = 32, 128


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def distinct(values: Array) -> list[int]:
    """The different values of a non-empty array that mostly comes in runs."""
    return list(dict.fromkeys([int(values[0]), *values[1:][values[1:] != values[:-1]].tolist()]))


class Lanes:
    """An ascending set of lanes. `index` picks them from a register, as a slice if they are evenly spaced."""

    def __init__(self, ids: Array) -> None:
        self.ids = ids
        self.count = len(ids)
        self.index: slice | Array = ids
        if self.count:
            first, last = int(ids[0]), int(ids[-1])
            step, uneven = divmod(last - first, self.count - 1) if self.count > 1 else (1, 0)
            if not uneven and (step == 1 or (ids[1:] - ids[:-1] == step).all()):
                self.index = slice(first, last + 1, step)

    def __bool__(self) -> bool:
        return self.count > 0

    def __or__(self, other: Lanes) -> Lanes:
        if not self or not other:
            return self or other
        return Lanes(np.sort(np.concatenate([self.ids, other.ids]), kind="stable"))

    def where(self, mask: Array) -> Lanes:
        chosen = np.count_nonzero(mask)
        if chosen == self.count:
            return self
        return Lanes(self.ids[mask]) if chosen else NO_LANES

    def forbid(self, broken: Array, reason: str | Callable[[int], str]) -> None:
        """Fault the first lane for which `broken` holds. A callable reason is given that lane's position."""
        if np.count_nonzero(broken):
            position = int(np.flatnonzero(broken)[0])
            raise Fault(int(self.ids[position]), reason if isinstance(reason, str) else reason(position))

    def fills(self, width: int) -> bool:
        """Whether these lanes are whole warps, or whole warpgroups."""
        return self._fills_warps if width == WARP else self._fills(width)

    @cached_property
    def _fills_warps(self) -> bool:
        return self._fills(WARP)

    def _fills(self, width: int) -> bool:
        if self.count % width:
            return False
        firsts, lasts = self.ids[::width], self.ids[width - 1 :: width]
        return not np.count_nonzero((firsts % width) | (lasts - firsts - (width - 1)))


NO_LANES = Lanes(np.empty(0, np.int64))


class Topology:
    """Numbers the threads of some consecutive clusters as lanes.

    Lanes run by warpgroup, then block, then thread. The producers of all blocks are then one slice of a register, and
    the consumers another. Blocks are numbered within the wave, cluster by cluster.
    """

    def __init__(self, geometry: Geometry, cluster_shape: tuple[int, ...], clusters: range) -> None:
        self.geometry, self.cluster_shape, self.clusters = geometry, cluster_shape, clusters
        self.cluster_size = math.prod(cluster_shape)
        self.blocks = len(clusters) * self.cluster_size
        threads = math.prod(geometry.block)
        span = min(WARPGROUP, round_up(threads, WARP))
        group, block, member = np.indices((-(-threads // span), self.blocks, span)).reshape(3, -1)
        self.block: Array = block
        self.thread: Array = group * span + member
        self.cluster, self.rank = np.divmod(block, self.cluster_size)
        self.exists: Array = self.thread < threads
        self.lanes = len(block)

    def special_register(self, name: str) -> Array | int:
        """The value in every lane of one of SPECIAL_REGISTERS."""
        family, _, axis = name.partition(".")
        return _VECTORS[family](self)["xyz".index(axis)] if axis else _SCALARS[family](self)

    def describe(self, lane: int) -> str:
        block, thread = (tuple(int(axis[lane]) for axis in _VECTORS[name](self)) for name in ("%ctaid", "%tid"))
        return f"block {block}, thread {thread}"


def _coordinates(linear: Array, shape: tuple[int, ...]) -> tuple[Array, ...]:
    return linear % shape[0], linear // shape[0] % shape[1], linear // (shape[0] * shape[1])


def _cluster_grid(t: Topology) -> tuple[int, ...]:
    return tuple(blocks // size for blocks, size in zip(t.geometry.grid, t.cluster_shape, strict=True))


def _block_coordinates(t: Topology) -> tuple[Array, ...]:
    axes = zip(_VECTORS["%clusterid"](t), t.cluster_shape, _VECTORS["%cluster_ctaid"](t), strict=True)
    return tuple(cluster * size + inside for cluster, size, inside in axes)


_VECTORS: dict[str, Callable[[Topology], tuple]] = {
    "%tid": lambda t: _coordinates(t.thread, t.geometry.block),
    "%ntid": lambda t: t.geometry.block,
    "%ctaid": _block_coordinates,
    "%nctaid": lambda t: t.geometry.grid,
    "%clusterid": lambda t: _coordinates(t.clusters.start + t.cluster, _cluster_grid(t)),
    "%nclusterid": _cluster_grid,
    "%cluster_ctaid": lambda t: _coordinates(t.rank, t.cluster_shape),
    "%cluster_nctaid": lambda t: t.cluster_shape,
}
_SCALARS: dict[str, Callable[[Topology], Array | int]] = {
    "%laneid": lambda t: t.thread % WARP,
    "%warpid": lambda t: t.thread // WARP,
    "%lanemask_eq": lambda t: 1 << t.thread % WARP,
    "%lanemask_lt": lambda t: (1 << t.thread % WARP) - 1,
    "%lanemask_le": lambda t: (2 << t.thread % WARP) - 1,
    "%lanemask_gt": lambda t: -(2 << t.thread % WARP),
    "%lanemask_ge": lambda t: -(1 << t.thread % WARP),
    "%cluster_ctarank": lambda t: t.rank,
    "%cluster_nctarank": lambda t: t.cluster_size,
    "%dynamic_smem_size": lambda t: t.geometry.shared_bytes,
    "WARP_SZ": lambda t: WARP,
}
SPECIAL_REGISTERS = {*_SCALARS, *(f"{family}.{axis}" for family in _VECTORS for axis in "xyz")}
