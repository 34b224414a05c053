"""The decisions that make up a matmul's schedule."""

from dataclasses import dataclass

from fuser.schedulers.choice import AUTO, Schedule, sizes


@dataclass(frozen=True, repr=False)
class MatmulSchedule(Schedule):
    """Tiles are (m, n, k). Omitted fields are chosen by the scheduler."""

    cta_tile: tuple[int, int, int] = sizes(3)
    """What one block computes from one stage of shared memory."""
    warp_tile: tuple[int, int, int] = sizes(3)
    """One consumer's part of the CTA tile. On Hopper a consumer is a warpgroup."""
    instruction_tile: tuple[int, int, int] = sizes(3)
    """What one tensor-core instruction computes."""
    stages: int = AUTO
    """How many CTA tiles' worth of operands the ring in shared memory holds."""
    cluster: tuple[int, int] = sizes(2)
    """How many blocks, along M and along N, share their loads by multicast."""
    ping_pong: bool = AUTO
    """Whether two consumers take whole tiles in turn, so that one's epilogue runs under the other's mainloop."""
    band: int = AUTO
    """The tile order: blocks walk down a band of this many clusters along M before they step along N."""

    @property
    def split(self) -> tuple[int, int]:
        """How many consumers share one CTA tile, along M and along N."""
        return self.cta_tile[0] // self.warp_tile[0], self.cta_tile[1] // self.warp_tile[1]

    @property
    def consumers(self) -> int:
        return 2 if self.ping_pong else self.split[0] * self.split[1]

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def accumulator_registers(self) -> int:
        return self.warp_tile[0] * self.warp_tile[1] // 128
