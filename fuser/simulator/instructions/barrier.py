"""The numbered barriers of a block, and the barrier of a cluster."""

import numpy as np

from fuser.simulator.decoder import Decoder, Operation, instruction
from fuser.simulator.formats import Array
from fuser.simulator.instructions.mbarrier import Mbarriers
from fuser.simulator.instructions.warp import members
from fuser.simulator.lanes import WARP, Lanes
from fuser.simulator.wave import Unit, Wave

BARRIERS_PER_BLOCK = 16
WHOLE_BLOCK = 0


class BlockBarriers(Unit):
    """These count a warp as 32 threads, however many of its lanes are left."""

    def __init__(self, wave: Wave) -> None:
        super().__init__(wave)
        self._arrived, self._expected, self.generation = np.zeros((3, wave.topology.blocks * BARRIERS_PER_BLOCK), int)
        self._count_live_warps()

    def arrive(self, lanes: Lanes, numbers: Array, counts: Array) -> tuple[Array, Array]:
        """Returns each lane's barrier, and the generation of it that the lane has joined."""
        lanes.forbid(numbers >= BARRIERS_PER_BLOCK, f"barriers are numbered below {BARRIERS_PER_BLOCK}")
        lanes.forbid(counts % WARP, "a barrier's thread count must be a multiple of 32")
        barriers = self.wave.topology.block[lanes.index] * BARRIERS_PER_BLOCK + numbers
        self._expected[barriers] = np.where(self._arrived[barriers] > 0, self._expected[barriers], counts)
        lanes.forbid(self._expected[barriers] != counts, "threads disagree about the barrier's thread count")
        leaders = np.diff(lanes.ids // WARP, prepend=-1) != 0
        np.add.at(self._arrived, barriers[leaders], WARP)
        lanes.forbid(
            (counts != WHOLE_BLOCK) & (self._arrived[barriers] > counts),
            lambda i: f"more than the {counts[i]} threads that barrier {numbers[i]} counts arrive at it",
        )
        joined = self.generation[barriers]
        self._release()
        return barriers, joined

    def threads_exited(self) -> None:
        self._count_live_warps()
        self._release()

    def _count_live_warps(self) -> None:
        topology = self.wave.topology
        live_warps = topology.block[::WARP][self.wave.live.reshape(-1, WARP).any(axis=1)]
        self._whole_block = np.repeat(np.bincount(live_warps, minlength=topology.blocks) * WARP, BARRIERS_PER_BLOCK)

    def _release(self) -> None:
        needed = np.where(self._expected == WHOLE_BLOCK, self._whole_block, self._expected)
        complete = (self._arrived > 0) & (self._arrived >= needed)
        if complete.any():
            self._arrived[complete] = 0
            self.generation[complete] += 1
            self.wave.scheduler.notify()


@instruction("bar", "barrier")
def block_barrier(d: Decoder) -> Operation:
    d.ignore("cta", "aligned")
    waits = d.choice("sync", "arrive") == "sync"
    operands = d.expect(1, 2) if waits else d.expect(2)
    number, count = (d.reader(name, "u32") for name in [*operands, str(WHOLE_BLOCK)][:2])

    def step(wave: Wave, lanes: Lanes) -> None:
        unit = wave.unit(BlockBarriers)
        barriers, joined = unit.arrive(lanes, number(wave, lanes), count(wave, lanes))
        if waits:
            wave.scheduler.sleep(lanes, lambda: unit.generation[barriers] > joined)

    return Operation(step, members(d.reader("0xffffffff", "b32")), reschedules=waits)


class ClusterBarriers(Unit):
    def __init__(self, wave: Wave) -> None:
        super().__init__(wave)
        self._arrivals, self._waits = np.zeros((2, wave.topology.lanes), int)
        self._generation = np.zeros(len(wave.topology.clusters), int)

    def arrive(self, lanes: Lanes) -> None:
        repeated = self._arrivals[lanes.index] > self._waits[lanes.index]
        lanes.forbid(repeated, "the thread arrives at the cluster barrier twice without waiting")
        self._arrivals[lanes.index] += 1
        self._release()

    def wait(self, lanes: Lanes) -> None:
        self._waits[lanes.index] += 1
        clusters, needed = self.wave.topology.cluster[lanes.index], self._waits[lanes.ids]
        self.wave.scheduler.sleep(lanes, lambda: self._generation[clusters] >= needed)

    def threads_exited(self) -> None:
        self._release()

    def _release(self) -> None:
        """Threads that have exited count as having arrived."""
        cluster, size = self.wave.topology.cluster, len(self._generation)
        arrived = self._arrivals > self._generation[cluster]
        absent = np.bincount(cluster[self.wave.live & ~arrived], minlength=size)
        complete = (absent == 0) & (np.bincount(cluster[arrived], minlength=size) > 0)
        if complete.any():
            self._generation[complete] += 1
            self.wave.unit(Mbarriers).synchronized(arrived & complete[cluster])
            self.wave.scheduler.notify()


@instruction("barrier.cluster.arrive")
def cluster_arrive(d: Decoder) -> Operation:
    d.ignore("release", "relaxed", "aligned")
    return Operation(lambda wave, lanes: wave.unit(ClusterBarriers).arrive(lanes))


@instruction("barrier.cluster.wait")
def cluster_wait(d: Decoder) -> Operation:
    d.ignore("acquire", "aligned")
    return Operation(lambda wave, lanes: wave.unit(ClusterBarriers).wait(lanes), reschedules=True)
