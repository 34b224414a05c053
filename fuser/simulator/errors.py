"""What the simulator raises."""

from fuser.ir.errors import LaunchError


class SimulationError(LaunchError):
    """A launch is invalid, or its kernel broke a rule of PTX."""


class Unsupported(Exception):
    """An instruction cannot be decoded. It becomes a fault when a thread reaches it."""


class Fault(Exception):
    """One lane broke a rule. The wave turns this into a SimulationError that names block, thread and instruction."""

    def __init__(self, lane: int, reason: str, pc: int | None = None) -> None:
        """`pc` blames an instruction other than the one being executed."""
        super().__init__(reason)
        self.lane, self.reason, self.pc = lane, reason, pc
