"""`cp.async`: each thread's copy poisons its destination when issued, and lands when that thread waits for it."""

from functools import partial
from typing import NamedTuple

import numpy as np

from fuser.simulator.decoder import Decoder, Operation, instruction
from fuser.simulator.errors import Unsupported
from fuser.simulator.formats import Array
from fuser.simulator.instructions.mbarrier import Mbarriers, Transfer, barrier_operand
from fuser.simulator.lanes import Lanes, distinct
from fuser.simulator.registers import POISON
from fuser.simulator.wave import Unit, Wave


class Batch(NamedTuple):
    """The copies of one executed instruction. Each array has an element for each lane."""

    serial: int
    ids: Array
    groups: Array
    offsets: Array
    data: Array
    in_flight: Array


class AsyncCopies(Unit):
    def __init__(self, wave: Wave) -> None:
        super().__init__(wave)
        self.committed = np.zeros(wave.topology.lanes, int)
        self.issued = 0
        self._batches: list[Batch] = []

    def issue(self, lanes: Lanes, offsets: Array, data: Array) -> None:
        self.wave.shared.write(offsets, np.full_like(data[:1], POISON))
        in_flight = np.ones(lanes.count, bool)
        self._batches.append(Batch(self.issued, lanes.ids, self.committed[lanes.ids], offsets, data, in_flight))
        self.issued += 1

    def land(self, ids: Array, groups_below: Array | float, serials_below: int) -> None:
        """Land the copies of these lanes that are early enough on both counts."""
        due = np.zeros(self.wave.topology.lanes)
        due[ids] = groups_below
        for batch in self._batches:
            if batch.serial >= serials_below:
                break
            landing = batch.in_flight & (batch.groups < due[batch.ids])
            if landing.any():
                self.wave.shared.write(batch.offsets[landing], batch.data[landing])
                batch.in_flight[landing] = False
        self._batches = [batch for batch in self._batches if batch.in_flight.any()]


@instruction("cp.async")
def copy(d: Decoder) -> Operation:
    sizes = (4, 8, 16) if d.choice("ca", "cg") == "ca" else (16,)
    d.ignore("L2::64B", "L2::128B", "L2::256B")
    hinted = d.flag("L2::cache_hint")
    operands = d.expect(3 + hinted, 4 + hinted)
    size = d.immediate(operands[2])
    if (d.space(), d.space()) != ("shared", "global") or size not in sizes:
        raise Unsupported(f"it copies one of {sizes} bytes from global to shared memory")
    destination, source = d.address(operands[0], "shared"), d.address(operands[1], "global")
    limit = operands[len(operands) - hinted - 1]
    place = d.register(limit.lstrip("!"))
    limit_is_flag = place is not None and place[0].kind == "b"
    read_limit = d.reader(limit, "pred" if limit_is_flag else "u32")

    def step(wave: Wave, lanes: Lanes) -> None:
        given = read_limit(wave, lanes)
        lengths = np.where(given, 0, size) if limit_is_flag else given.astype(np.int64)
        lanes.forbid(lengths > size, "the source size exceeds the copy size")
        data, reading = np.zeros((lanes.count, size), np.uint8), lengths > 0
        if reading.any():
            memory = wave.launch.memory
            starts = memory.locate(lanes.where(reading), source(wave, lanes)[reading], lengths[reading], size)
            # An aligned chunk lies within one page, so its bytes past the source size can be fetched and dropped.
            data[reading] = memory.read(starts, size)
            data *= np.arange(size) < lengths[:, None]
        wave.unit(AsyncCopies).issue(lanes, wave.shared.locate(lanes, destination(wave, lanes), size, size), data)

    return Operation(step)


@instruction("cp.async.commit_group")
def commit(d: Decoder) -> Operation:
    def step(wave: Wave, lanes: Lanes) -> None:
        wave.unit(AsyncCopies).committed[lanes.index] += 1

    return Operation(step)


@instruction("cp.async.wait_group", "cp.async.wait_all")
def wait(d: Decoder) -> Operation:
    commits = d.name.endswith("all")
    allowed = 0 if commits else d.immediate(d.expect(1)[0])

    def step(wave: Wave, lanes: Lanes) -> None:
        unit = wave.unit(AsyncCopies)
        unit.committed[lanes.index] += commits
        wave.scheduler.postpone(lanes, partial(unit.land, lanes.ids, unit.committed[lanes.ids] - allowed, unit.issued))

    return Operation(step, reschedules=True)


@instruction("cp.async.mbarrier.arrive")
def arrive_when_landed(d: Decoder) -> Operation:
    counted_already = d.flag("noinc")
    d.choice("b64")
    barrier = barrier_operand(d, d.expect(1)[0], d.space())

    def step(wave: Wave, lanes: Lanes) -> None:
        copies, barriers, offsets = wave.unit(AsyncCopies), wave.unit(Mbarriers), barrier(wave, lanes)
        barriers.phases(lanes, offsets)
        for offset in distinct(offsets):
            ids = lanes.ids[offsets == offset]
            if not counted_already:
                barriers.update(int(ids[0]), offset, -len(ids), 0)
            land = partial(copies.land, ids, np.inf, copies.issued)
            barriers.attach(offset, Transfer(land, 0, len(ids), int(ids[0]), wave.scheduler.pc))

    return Operation(step)
