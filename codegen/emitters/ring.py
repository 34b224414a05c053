"""The ring of stages in shared memory, and its two ways of being filled: by TMA, or by the threads' own copies."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fuser.codegen import vocabulary as v
from fuser.codegen.builder import Builder, Value
from fuser.schedulers.matmul.footprint import Footprint
from fuser.schedulers.matmul.hopper import BARRIER_BYTES, HopperFootprint


class Ring:
    """A thread's position in the ring."""

    def __init__(self, k: Builder, footprint: Footprint, smem: Value) -> None:
        self._k, self._schedule, self._smem = k, footprint.schedule, smem
        self._stages = k.constant("STAGES", footprint.schedule.stages)
        self._stage_bytes = k.constant("STAGE_BYTES", footprint.stage_bytes)
        self.stage, self._phase = k.unpack(["stage", "phase"], (v.u32(0), v.u32(0)))

    @property
    def slot(self) -> Value:
        """The address of the present stage."""
        return self._smem + self.stage * self._stage_bytes

    def advance(self) -> None:
        self._k.assign([self.stage, self._phase], v.next_stage(self.stage, self._phase, self._stages))


class CopyRing(Ring):
    """All threads copy each stage as one group, `stages - 1` ahead of the one they read. Past K they copy zeros."""

    def __init__(self, k: Builder, footprint: Footprint, smem: Value, copy: Callable[[Value, Value], None]) -> None:
        super().__init__(k, footprint, smem)
        self._copy, self._ahead = copy, footprint.schedule.stages - 1
        with k.loop("k_tile", v.u32(0), self._ahead) as k_tile:
            copy(smem + k_tile * self._stage_bytes, k_tile)
            v.commit_copies()
        self._free = k.let("free", smem + self._ahead * footprint.stage_bytes)

    def wait(self) -> None:
        """Afterwards the present stage has landed for every thread, and all have finished with the one before."""
        v.await_copies(self._ahead - 1)
        v.block_sync()

    def refill(self, k_tile: Value) -> None:
        """While `k_tile` is being read, start filling the stage before it."""
        self._copy(self._free, k_tile + self._ahead)
        v.commit_copies()
        self._k.assign(self._free, self.slot)


class BarrierRing(Ring):
    """Each stage has two mbarriers: `full` completes when its bytes have landed, `empty` when all have read them."""

    def __init__(self, k: Builder, footprint: HopperFootprint, smem: Value) -> None:
        super().__init__(k, footprint, smem)
        self._full = k.let("full", smem + footprint.barriers_offset)
        self._empty = k.let("empty", self._full + BARRIER_BYTES * footprint.schedule.stages)

    def initialise(self) -> None:
        """One thread runs this, and the cluster must synchronise before anyone uses the ring."""
        # A multicast overwrites the stage in several blocks, so the producer hears from every block's readers.
        readers = 4 * self._schedule.consumers // (1 + self._schedule.ping_pong) * self._schedule.multicast_size
        v.barriers_init(self._full, self._stages, 1)
        v.barriers_init(self._empty, self._stages, readers)
        v.fence_barrier_init()

    @contextmanager
    def produce(self, expected: Value) -> Iterator[tuple[Value, Value]]:
        """Claim the next stage for `expected` bytes. Yields its address, and the barrier that they must report to."""
        self._await_empty()
        landed = self._k.let("landed", self._full + BARRIER_BYTES * self.stage)
        v.barrier_expect(landed, expected)
        yield self._k.let("slot", self.slot), landed
        self.advance()

    def outlive_readers(self) -> None:
        """Keep the block alive until other blocks have made their last arrival at its barriers."""
        with self._k.loop("drained", v.u32(0), self._stages):
            self._await_empty()
            self.advance()

    @contextmanager
    def consume(self) -> Iterator[tuple[Value, Value]]:
        """Wait for the next stage. Yields its address, and its number for `release`."""
        self.wait()
        yield self.slot, self.stage
        self.advance()

    def wait(self) -> None:
        v.barrier_wait(self._full + BARRIER_BYTES * self.stage, self._phase)

    def release(self, stage: Value) -> None:
        v.barrier_arrive(self._empty + BARRIER_BYTES * stage, self._schedule.multicast_size)

    def skip(self, count: Value) -> None:
        """Pass over the stages that another consumer takes."""
        self._k.assign([self.stage, self._phase], v.skip_stages(self.stage, self._phase, self._stages, count))

    def _await_empty(self) -> None:
        # A fresh barrier counts the phase before its first as complete, so the first lap does not wait.
        v.barrier_wait(self._empty + BARRIER_BYTES * self.stage, self._phase ^ 1)
