"""GPUs as data: what a schedule must fit, and the rates that cost models use."""

from __future__ import annotations

from dataclasses import dataclass

from fuser.ir.errors import ScheduleError

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Target:
    name: str
    capability: tuple[int, int]
    sms: int
    shared_bytes: int
    """The most shared memory that one block may use."""
    l2_bytes: int
    bandwidth: float
    """The memory's peak, in bytes a second."""
    clock: float
    """The SM clock in hertz that the vendor's tensor-core figure assumes."""
    flops_per_clock: int
    """Dense 16-bit tensor-core operations of one SM, with fp32 sums."""

    def __post_init__(self) -> None:
        if self.capability < (8, 0):
            raise ScheduleError(f"fuser needs sm_80 or newer, but {self.name} is {self.arch}")

    @property
    def is_hopper(self) -> bool:
        """Whether the GPU has `wgmma`, which neither earlier nor later ones do."""
        return self.capability == (9, 0)

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel may start before the one ahead of it has finished (programmatic dependent launch)."""
        return self.capability >= (9, 0)

    @property
    def threads_per_sm(self) -> int:
        return 2048 if self.capability in ((8, 0), (9, 0), (10, 0)) else 1536

    @property
    def largest_cluster(self) -> int:
        """8 blocks are portable. Only a whole H100 or H200 is known to have a group of 16 SMs."""
        return 1 if self.capability < (9, 0) else 16 if self.is_hopper and self.sms >= 132 else 8

    @property
    def converts_fp8(self) -> bool:
        """Whether the GPU has instructions that convert to and from FP8."""
        return self.capability >= (8, 9)

    @property
    def arch(self) -> str:
        return f"sm_{self.capability[0]}{self.capability[1]}{'a' * self.is_hopper}"

    @property
    def peak_flops(self) -> float:
        return self.sms * self.flops_per_clock * self.clock


TARGETS = {
    target.name: target
    for target in (
        Target("a100", (8, 0), 108, 163 * KIB, 40 * MIB, 2.04e12, 1.41e9, 2048),
        Target("a10", (8, 6), 72, 99 * KIB, 6 * MIB, 0.6e12, 1.695e9, 1024),
        Target("l40s", (8, 9), 142, 99 * KIB, 96 * MIB, 0.864e12, 2.52e9, 1024),
        Target("h100", (9, 0), 132, 227 * KIB, 50 * MIB, 3.35e12, 1.83e9, 4096),
        Target("h200", (9, 0), 132, 227 * KIB, 60 * MIB, 4.8e12, 1.83e9, 4096),
    )
}


def find_target(target: str | Target) -> Target:
    if isinstance(target, Target):
        return target
    if str(target).lower() not in TARGETS:
        raise ScheduleError(f"unknown target {target!r}; pass a fuser.Target or one of {', '.join(TARGETS)}")
    return TARGETS[target.lower()]
