"""Decides which lanes run next. Lanes at the same instruction run together, whatever their warp or block.

The order is chosen to expose mistakes. Lanes that a barrier wakes run before the lanes that woke them, and
asynchronous work finishes only when nothing else can move.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fuser.simulator.formats import Array
from fuser.simulator.lanes import NO_LANES, Lanes

if TYPE_CHECKING:
    from fuser.simulator.wave import Wave

FRUITLESS_POLLS = 1000
"""How often lanes may read the same thing again, with every other lane stuck, before it counts as a deadlock."""


@dataclass
class Sleeper:
    """Lanes that reached a wait together. They wake one by one as `may_wake` comes true for them."""

    pc: int
    lanes: Lanes
    may_wake: Callable[[], Array]
    asleep: Array
    awaited: Array | None
    """The offset of each lane's mbarrier, if that is what they wait for."""


class Scheduler:
    def __init__(self, wave: Wave, lanes: Lanes) -> None:
        self._wave, self._program = wave, wave.program
        self.pc = 0
        """The instruction being executed."""
        self.sleepers: list[Sleeper] = []
        self._ready: dict[int, Lanes] = {0: lanes}
        self._woken: dict[int, Lanes] = {}
        self._preempted: list[dict[int, Lanes]] = []
        self._gathering: dict[int, Lanes] = {}
        self._postponed: list[tuple[int, Lanes, Callable[[], None]]] = []
        self._polling: dict[int, Lanes] = {}
        self._last_seen: dict[tuple[int, int], bytes] = {}
        self._fruitless_polls = 0

    def run(self) -> None:
        """Run until every lane has exited or waits for something else to happen."""
        while True:
            if self._woken:
                self._preempted.append(self._ready)
                self._ready, self._woken = self._woken, {}
            if self._ready:
                pc = min(self._ready, key=self._program.priorities.__getitem__)
                self._execute(pc, self._ready.pop(pc))
            elif self._preempted:
                self._ready = self._preempted.pop()
            elif self._postponed:
                postponed, self._postponed = self._postponed, []
                for self.pc, lanes, finish in postponed:
                    finish()
                    self.proceed(lanes)
            else:
                return

    def jump(self, pc: int, lanes: Lanes) -> None:
        _merge(self._ready, pc, lanes)

    def proceed(self, lanes: Lanes) -> None:
        self.jump(self.pc + 1, lanes)

    def postpone(self, lanes: Lanes, finish: Callable[[], None]) -> None:
        """Hold these lanes until no others can run, then call `finish` and let them proceed."""
        self._postponed.append((self.pc, lanes, finish))

    def sleep(self, lanes: Lanes, may_wake: Callable[[], Array], awaited: Array | None = None) -> None:
        """Let each lane proceed once its element of `may_wake()` is true. That is asked now, and at each `notify`."""
        awake = may_wake()
        passing = lanes.where(awake)
        self.proceed(passing)
        if passing is not lanes:
            self.sleepers.append(Sleeper(self.pc, lanes, may_wake, ~awake, awaited))

    def notify(self) -> None:
        """Wake the sleepers whose wait is over."""
        for sleeper in self.sleepers:
            waking = sleeper.may_wake() & sleeper.asleep
            _merge(self._woken, sleeper.pc + 1, sleeper.lanes.where(waking))
            sleeper.asleep ^= waking
        self.sleepers = [sleeper for sleeper in self.sleepers if np.count_nonzero(sleeper.asleep)]

    def poll(self, lanes: Lanes, *seen: Array) -> bool:
        """Let lanes proceed from a read that may be part of a spin loop, and return whether it looks like one.

        Lanes that saw the same as last time are held until `retry_polls`.
        """
        key, observation = (self.pc, int(lanes.ids[0])), b"".join(array.tobytes() for array in seen)
        if self._last_seen.get(key) == observation:
            _merge(self._polling, self.pc, lanes)
            return True
        self._last_seen[key], self._fruitless_polls = observation, 0
        self.proceed(lanes)
        return False

    def retry_polls(self) -> bool:
        """Release the lanes that `poll` holds, and return whether running them is worth a try."""
        self._fruitless_polls += 1
        if not self._polling or self._fruitless_polls > FRUITLESS_POLLS:
            return False
        while self._polling:
            pc, lanes = self._polling.popitem()
            self.jump(pc + 1, lanes)
        return True

    def recount(self) -> None:
        """Retry the collective instructions, since some of the lanes that they lacked may have exited."""
        while self._gathering:
            self.jump(*self._gathering.popitem())

    def waiting(self) -> dict[int, Lanes]:
        """The lanes that cannot run, by instruction."""
        waiting: dict[int, Lanes] = {}
        for sleeper in self.sleepers:
            _merge(waiting, sleeper.pc, sleeper.lanes.where(sleeper.asleep))
        for pc, lanes in (*self._gathering.items(), *self._polling.items()):
            _merge(waiting, pc, lanes)
        return waiting

    def _execute(self, pc: int, lanes: Lanes) -> None:
        """Run these lanes until they branch, wait, wake others or might meet others."""
        wave, operations, joins, ready = self._wave, self._program.operations, self._program.joins, self._ready
        while True:
            self.pc, operation, active = pc, operations[pc], lanes
            if operation.guard:
                enabled = operation.guard(wave, lanes)
                active = lanes.where(enabled)
                if active and active is not lanes and (operation.reschedules or operation.quorum):
                    self.proceed(lanes.where(~enabled))
                    lanes = active
            if active.count:
                if operation.quorum and operation.quorum(wave, active) is not None:
                    lanes = active = self._gather(active)
                    if not lanes:
                        return
                operation.step(wave, active)
                if operation.reschedules:
                    return
            pc += 1
            if self._woken or (ready and (pc in joins or pc in ready)):
                self.jump(pc, lanes)
                return

    def _gather(self, arrivals: Lanes) -> Lanes:
        """Add lanes to those waiting at a collective instruction, and take out the groups that are complete."""
        lanes = self._gathering.pop(self.pc, NO_LANES) | arrivals
        quorum = self._program.operations[self.pc].quorum
        complete = quorum(self._wave, lanes) if quorum else None
        if complete is None:
            return lanes
        _merge(self._gathering, self.pc, lanes.where(~complete))
        return lanes.where(complete)


def _merge(places: dict[int, Lanes], pc: int, lanes: Lanes) -> None:
    if lanes:
        places[pc] = places.get(pc, NO_LANES) | lanes
