"""The decisions that make up a matmul's schedule."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fuser.schedulers.choice import AUTO, Schedule, sizes

Tile: TypeAlias = tuple[int, int, int]


@dataclass(frozen=True, repr=False)
class MatmulSchedule(Schedule):
    """Tiles are (m, n, k). Omitted fields are chosen by the scheduler."""

    cta_tile: tuple[int, int, int] = sizes(3)
    """What one block computes from one stage of shared memory."""
    warp_tile: tuple[int, int, int] = sizes(3)
    """One consumer's part of the CTA tile. A consumer is a warpgroup with `wgmma`, and a warp with `mma.sync`."""
    instruction_tile: tuple[int, int, int] = sizes(3)
    """What one tensor-core instruction computes: 64 rows for `wgmma`, 16 for `mma.sync`."""
    stages: int = AUTO
    """How many CTA tiles' worth of operands the ring in shared memory holds."""
    cluster: tuple[int, int] = sizes(2)
    """How many blocks, along M and along N, share their loads by multicast."""
    ping_pong: bool = AUTO
    """Whether two consumers take whole tiles in turn, so that one's epilogue runs under the other's mainloop."""
    split_k: int = AUTO
    """How many blocks of a cluster divide K between them. They add their sums in a fixed order."""
    swap: bool = AUTO
    """Whether the kernel computes the transposed product, so that the tiles' finely adjustable side covers M."""
    band: int = AUTO
    """The tile order: blocks walk down a band of this many clusters along M before they step along N."""
    async_loads: bool = AUTO
    """Whether operands go straight to shared memory, and not through registers."""
    double_buffer_reads: bool = AUTO
    """Whether `mma.sync` reads its next fragments from shared memory while it multiplies the present ones."""
    half_sm: bool = AUTO
    """Whether a block keeps to half of an SM, so that the next kernel can start and have L2 fetch its weights."""

    @property
    def split(self) -> tuple[int, int]:
        """How many consumers share one CTA tile, along M and along N."""
        return self.cta_tile[0] // self.warp_tile[0], self.cta_tile[1] // self.warp_tile[1]

    @property
    def k_groups(self) -> int:
        """How many consumers divide each stage's K between them."""
        return self.cta_tile[2] // self.warp_tile[2]

    @property
    def partial_sums(self) -> int:
        """How many sums there are for each result, before they are added up."""
        return self.split_k * self.k_groups

    @property
    def consumers(self) -> int:
        return 2 if self.ping_pong else self.split[0] * self.split[1] * self.k_groups

    @property
    def multicast_size(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def cluster_size(self) -> int:
        return self.multicast_size * self.split_k


def divisions(pins: MatmulSchedule, grids: Sequence[tuple[int, int]]) -> list[tuple[Tile, Tile]]:
    """A pinned CTA tile with its pinned warp tile, or else with the warp tile of each grid that divides it."""
    m, n, k = pins.cta_tile
    warps = [pins.warp_tile] if pins.warp_tile else [(m // i, n // j, k) for i, j in grids if m % i == n % j == 0]
    return [(pins.cta_tile, warp) for warp in warps]
