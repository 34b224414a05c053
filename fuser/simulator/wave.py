"""A wave: some whole clusters of a launch, which run together and share one register file."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np

from fuser.simulator.errors import Fault, SimulationError
from fuser.simulator.formats import Array
from fuser.simulator.lanes import Lanes, Topology
from fuser.simulator.memory import RANK_SHIFT, SHARED_START, ClusterSpace, GenericSpace, LocalSpace, SharedSpace, Space
from fuser.simulator.scheduler import Scheduler

if TYPE_CHECKING:
    from fuser.simulator.launch import Launch


class Unit:
    """The state that a family of instructions keeps in a wave. It is made on first use, and may watch these events."""

    def __init__(self, wave: Wave) -> None:
        self.wave = wave

    def unblock(self) -> bool:
        """No lane can run. Finish whatever work lanes are waiting for, and say whether there was any."""
        return False

    def threads_exited(self) -> None:
        """`Wave.live` has changed."""

    def blocks_exited(self, blocks: list[int]) -> None:
        """The last threads of these blocks have exited."""

    def finish(self) -> None:
        """Every thread has exited."""


SomeUnit = TypeVar("SomeUnit", bound=Unit)


class Wave:
    def __init__(self, launch: Launch, clusters: range) -> None:
        self.launch, self.program = launch, launch.program
        self.topology = Topology(launch.geometry, self.program.cluster_shape, clusters)
        self.live = self.topology.exists.copy()
        self.live_threads = np.bincount(self.topology.block[self.live])
        """For each block."""
        self.shared = SharedSpace(self.topology, launch.shared_bytes)
        self.spaces: dict[str, Space] = {
            "global": launch.memory,
            "param": launch.parameters,
            "local": LocalSpace(self.topology.lanes, self.program.local.size),
            "shared": self.shared,
            "shared::cluster": ClusterSpace(self.shared, self.topology, self.live_threads),
        }
        self.generic = GenericSpace(self.spaces)
        self.registers = self.program.registers.allocate(self.topology.lanes, self._value_of)
        self.scheduler = Scheduler(self, Lanes(np.flatnonzero(self.live)))
        self._units: dict[type[Unit], Unit] = {}

    def run(self) -> None:
        try:
            self.scheduler.run()
            while any(unit.unblock() for unit in list(self._units.values())) or self.scheduler.retry_polls():
                self.scheduler.run()
            if self.live.any():
                raise SimulationError(self._describe_deadlock())
            for unit in self._units.values():
                unit.finish()
        except Fault as fault:
            place = self._describe(fault.lane, self.scheduler.pc if fault.pc is None else fault.pc)
            raise SimulationError(f"{fault.reason}\n  {place}") from None
        finally:
            # The scheduler and the units refer back to the wave, which would keep its arrays until a collection.
            vars(self).clear()

    def unit(self, kind: type[SomeUnit]) -> SomeUnit:
        if kind not in self._units:
            self._units[kind] = kind(self)
        return cast(SomeUnit, self._units[kind])

    def space(self, name: str) -> Space | GenericSpace:
        return self.generic if name == "generic" else self.spaces[name]

    def exit(self, lanes: Lanes) -> None:
        self.live[lanes.index] = False
        leaving = np.bincount(self.topology.block[lanes.index], minlength=self.topology.blocks)
        self.live_threads -= leaving
        emptied = np.flatnonzero((leaving > 0) & (self.live_threads == 0)).tolist()
        for unit in list(self._units.values()):
            unit.threads_exited()
            if emptied:
                unit.blocks_exited(emptied)
        self.scheduler.recount()

    def _value_of(self, name: str) -> Array | int:
        """The value of a special register, or the address of `symbol+offset`."""
        symbol, _, displacement = name.partition("+")
        for segment, start in (
            (self.program.parameters, 0),
            (self.program.local, 0),
            (self.program.globals, self.launch.globals_address),
            (self.program.shared, SHARED_START + (self.topology.rank << RANK_SHIFT)),
        ):
            if symbol in segment.offsets:
                return start + segment.offsets[symbol] + int(displacement or "0", 0)
        return self.topology.special_register(name)

    def _describe(self, lane: int, pc: int) -> str:
        return f"{self.topology.describe(lane)}: {self.program.texts[pc]};"

    def _describe_deadlock(self) -> str:
        places = [
            f"{self._describe(int(lanes.ids[0]), pc)} ({lanes.count} waiting here)"
            for pc, lanes in self.scheduler.waiting().items()
        ]
        return "\n  ".join(["deadlock: every thread that has not exited is waiting", *places])
