"""Barriers in shared memory, and the asynchronous work that reports to them."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fuser.simulator.decoder import ORDERINGS, Decoder, Operation, Reader, instruction
from fuser.simulator.errors import Fault
from fuser.simulator.formats import Array
from fuser.simulator.lanes import Lanes, distinct
from fuser.simulator.memory import WINDOW_SHIFT, WINDOWS
from fuser.simulator.wave import Unit, Wave

COUNT_LIMIT = 1 << 20
"""Counts of arrivals and of bytes have 20 bits."""

SIGNATURE = 0x7FF7_BA22 << 32
"""A barrier's word in memory holds this plus its phase, so that a stray store over it is noticed."""


class Transfer(NamedTuple):
    """Work in flight. When it lands, it counts these bytes and arrivals on its barrier."""

    land: Callable[[], None]
    size: int
    arrivals: int
    lane: int
    pc: int


@dataclass
class Mbarrier:
    offset: int
    expected: int
    pending: int
    bytes_pending: int = 0
    phase: int = 0
    transfers: deque[Transfer] = field(default_factory=deque)


class Mbarriers(Unit):
    def __init__(self, wave: Wave) -> None:
        super().__init__(wave)
        self._words = wave.shared.data.view(np.int64)
        self._barriers: dict[int, Mbarrier] = {}
        self._phases_seen = np.zeros(len(self._words), np.int32)
        """For each barrier, how many phases some thread has seen complete."""
        self._remote_arrivals: dict[int, dict[int, tuple[int, int, int]]] = {}
        """By target block and sending lane, the barrier, phase and instruction of the latest remote arrival."""

    def initialize(self, lane: int, offset: int, count: int) -> None:
        if not 0 < count < COUNT_LIMIT:
            raise Fault(lane, f"an mbarrier cannot count {count} arrivals")
        self._barriers[offset] = Mbarrier(offset, count, count)
        self._words[offset // 8], self._phases_seen[offset // 8] = SIGNATURE, 0

    def invalidate(self, offsets: Array) -> None:
        self._words[offsets // 8] = -1

    def phases(self, lanes: Lanes, offsets: Array) -> Array:
        """The number of the current phase of each barrier, which must be one."""
        phases = self._words[offsets // 8] - SIGNATURE
        lanes.forbid(phases >> 32, "the mbarrier was never initialized, or has been overwritten")
        return phases

    def update(self, lane: int, offset: int, arrivals: int, size: int, pc: int | None = None) -> bool:
        """Count arrivals, and expect `size` more bytes. Returns whether that completed the phase."""
        barrier = self._barriers[offset]
        barrier.pending -= arrivals
        barrier.bytes_pending += size
        if barrier.pending < 0:
            raise Fault(lane, f"more than the mbarrier's {barrier.expected} arrivals come in one phase", pc)
        if abs(barrier.bytes_pending) >= COUNT_LIMIT:
            raise Fault(lane, f"an mbarrier cannot count {barrier.bytes_pending} bytes", pc)
        if barrier.pending or barrier.bytes_pending:
            return False
        barrier.phase += 1
        barrier.pending = barrier.expected
        self._words[offset // 8] = SIGNATURE + barrier.phase
        return True

    def arrive(self, lanes: Lanes, offsets: Array, arrivals: Array, sizes: Array) -> Array:
        """Returns the phase in which each lane arrived."""
        phases, completed = self.phases(lanes, offsets), False
        targets = offsets // self.wave.shared.pitch
        columns = lanes.ids, offsets, arrivals, sizes, targets, targets != self.wave.topology.block[lanes.index]
        for lane, offset, count, size, target, remote in zip(*(column.tolist() for column in columns), strict=True):
            if remote:
                arrival = offset, self._barriers[offset].phase, self.wave.scheduler.pc
                self._remote_arrivals.setdefault(target, {})[lane] = arrival
            completed |= self.update(lane, offset, count, size)
        if completed:
            self.wave.scheduler.notify()
        return phases

    def attach(self, offset: int, transfer: Transfer) -> None:
        self._barriers[offset].transfers.append(transfer)

    def has_completed(self, offsets: Array, parities: Array) -> Array:
        """Whether the latest phase of each parity is over."""
        words = offsets // 8
        phases = self._words[words] - SIGNATURE
        over = (phases ^ parities) & 1 == 1
        self._phases_seen[words[over]] = phases[over]
        return over

    def land(self, offsets: Array) -> bool:
        """Land transfers on these barriers, but no more than end their phases. Returns whether there were any."""
        landed = False
        for offset in distinct(offsets):
            transfers = self._barriers[offset].transfers
            while transfers:
                transfer, landed = transfers.popleft(), True
                transfer.land()
                if self.update(transfer.lane, offset, transfer.arrivals, -transfer.size, transfer.pc):
                    break
        return landed

    def synchronized(self, senders: Array) -> None:
        """A cluster barrier has ordered the remote arrivals of the flagged lanes before any block's exit."""
        for arrivals in self._remote_arrivals.values():
            for lane in [lane for lane in arrivals if senders[lane]]:
                del arrivals[lane]

    def unblock(self) -> bool:
        scheduler = self.wave.scheduler
        awaited = [sleeper.awaited[sleeper.asleep] for sleeper in scheduler.sleepers if sleeper.awaited is not None]
        if not awaited or not self.land(np.concatenate(awaited)):
            return False
        scheduler.notify()
        return True

    def blocks_exited(self, blocks: list[int]) -> None:
        # Blocks run in step here, so an arrival that could come too late on a GPU rarely does. Ask instead whether
        # anything made the block wait for it.
        for block in blocks:
            for lane, (offset, phase, pc) in self._remote_arrivals.pop(block, {}).items():
                if self._phases_seen[offset // 8] <= phase:
                    raise Fault(lane, "a block has exited without waiting for this remote arrival", pc)
        exited = set(blocks)
        for barrier in self._barriers.values():
            if barrier.transfers and barrier.offset // self.wave.shared.pitch in exited:
                for transfer in barrier.transfers:
                    if transfer.size:
                        raise Fault(transfer.lane, "a block has exited without waiting for this copy", transfer.pc)


def barrier_operand(d: Decoder, operand: str, space: str) -> Reader:
    """Reads the address of an mbarrier as an offset in shared memory."""
    address = d.address(operand, space)
    window = WINDOWS["shared"] << WINDOW_SHIFT if space == "generic" else 0
    name = "shared::cluster" if space == "generic" else space
    return lambda wave, lanes: wave.spaces[name].locate(lanes, address(wave, lanes) - window, 8, 8)


def _space(d: Decoder) -> str:
    d.ignore(*ORDERINGS)
    d.choice("b64")
    return d.space()


@instruction("mbarrier.init")
def initialize(d: Decoder) -> Operation:
    barrier, count = barrier_operand(d, d.expect(2)[0], _space(d)), d.reader(d.operands[1], "u32")

    def step(wave: Wave, lanes: Lanes) -> None:
        for each in zip(lanes.ids.tolist(), barrier(wave, lanes).tolist(), count(wave, lanes).tolist(), strict=True):
            wave.unit(Mbarriers).initialize(*each)

    return Operation(step)


@instruction("mbarrier.inval")
def invalidate(d: Decoder) -> Operation:
    barrier = barrier_operand(d, d.expect(1)[0], _space(d))
    return Operation(lambda wave, lanes: wave.unit(Mbarriers).invalidate(barrier(wave, lanes)))


@instruction("mbarrier.arrive", "mbarrier.expect_tx")
def arrive(d: Decoder) -> Operation:
    if d.name == "mbarrier.expect_tx":
        state, count, (target, size) = "_", "0", d.expect(2)
    elif d.flag("expect_tx"):
        count, (state, target, size) = "1", d.expect(3)
    else:
        size, (state, target, count) = "0", [*d.expect(2, 3), "1"][:3]
    barrier, write = barrier_operand(d, target, _space(d)), d.writer(state, "b64")
    arrivals, sizes = d.reader(count, "u32"), d.reader(size, "u32")

    def step(wave: Wave, lanes: Lanes) -> None:
        unit = wave.unit(Mbarriers)
        write(wave, lanes, unit.arrive(lanes, barrier(wave, lanes), arrivals(wave, lanes), sizes(wave, lanes)))

    return Operation(step)


@instruction("mbarrier.try_wait", "mbarrier.test_wait")
def wait(d: Decoder) -> Operation:
    destination, target, phase, *_ = d.expect(3, 4)
    parity = d.reader(phase, "s32" if d.flag("parity") else "s64")
    barrier, write = barrier_operand(d, target, _space(d)), d.writer(destination, "pred")
    suspends = d.name.endswith("try_wait")

    def step(wave: Wave, lanes: Lanes) -> None:
        unit, offsets, parities = wave.unit(Mbarriers), barrier(wave, lanes), parity(wave, lanes).copy()
        phases = unit.phases(lanes, offsets)
        if suspends:  # The manual leaves the time limit to the system. Here there is none.
            write(wave, lanes, np.ones(1, bool))
            wave.scheduler.sleep(lanes, lambda: unit.has_completed(offsets, parities), offsets)
        else:
            write(wave, lanes, unit.has_completed(offsets, parities))
            if wave.scheduler.poll(lanes, offsets, phases) and unit.land(offsets):
                wave.scheduler.notify()

    return Operation(step, reschedules=True)
