"""The ring of stages in shared memory between a producer and its consumers."""

from collections.abc import Iterator
from contextlib import contextmanager

from fuser.codegen import vocabulary as v
from fuser.codegen.builder import Builder, Value
from fuser.schedulers.matmul.resources import BARRIER_BYTES, Footprint


class Ring:
    """Each stage has two mbarriers: `full` completes when its bytes have landed, `empty` when all have read them."""

    def __init__(self, k: Builder, footprint: Footprint, smem: Value) -> None:
        self._k, self._footprint, self._smem = k, footprint, smem
        self._stages = k.constant("STAGES", footprint.schedule.stages)
        self._stage_bytes = k.constant("STAGE_BYTES", footprint.stage_bytes)
        self._full = k.let("full", smem + footprint.barriers_offset)
        self._empty = k.let("empty", self._full + BARRIER_BYTES * footprint.schedule.stages)
        self._stage, self._phase = k.unpack(["stage", "phase"], (v.u32(0), v.u32(0)))

    def initialise(self) -> None:
        """One thread runs this, and the cluster must synchronise before anyone uses the ring."""
        schedule = self._footprint.schedule
        # A multicast overwrites the stage in several blocks, so the producer hears from every block's readers.
        readers = 4 * schedule.split[0] * schedule.split[1] * schedule.cluster_size
        v.barriers_init(self._full, self._stages, 1)
        v.barriers_init(self._empty, self._stages, readers)
        v.fence_barrier_init()

    @contextmanager
    def produce(self) -> Iterator[tuple[Value, Value]]:
        """Claim the next stage. Yields its address and the barrier that the copies into it must report to."""
        self._await_empty()
        landed = self._k.let("landed", self._full + BARRIER_BYTES * self._stage)
        v.barrier_expect(landed, sum(tile.bytes for tile in self._footprint.operands))
        yield self._k.let("slot", self._address()), landed
        self._advance()

    def outlive_readers(self) -> None:
        """Keep the block alive until other blocks have made their last arrival at its barriers."""
        with self._k.loop("drained", v.u32(0), self._stages):
            self._await_empty()
            self._advance()

    @contextmanager
    def consume(self) -> Iterator[tuple[Value, Value]]:
        """Wait for the next stage. Yields its address, and its number for `release`."""
        v.barrier_wait(self._full + BARRIER_BYTES * self._stage, self._phase)
        yield self._address(), self._stage
        self._advance()

    def release(self, stage: Value) -> None:
        v.barrier_arrive(self._empty + BARRIER_BYTES * stage, self._footprint.schedule.cluster_size)

    def skip(self, count: Value) -> None:
        """Pass over the stages that another consumer takes."""
        self._k.assign([self._stage, self._phase], v.skip_stages(self._stage, self._phase, self._stages, count))

    def _address(self) -> Value:
        return self._smem + self._stage * self._stage_bytes

    def _await_empty(self) -> None:
        # A fresh barrier counts the phase before its first as complete, so the first lap does not wait.
        v.barrier_wait(self._empty + BARRIER_BYTES * self._stage, self._phase ^ 1)

    def _advance(self) -> None:
        self._k.assign([self._stage, self._phase], v.next_stage(self._stage, self._phase, self._stages))
