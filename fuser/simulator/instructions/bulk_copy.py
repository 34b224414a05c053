"""`cp.async.bulk`, with or without a tensor map.

A load poisons its destination when it is issued, and lands when a thread can get no further without it. A store
reads shared memory at the wait that requires it, and writes global memory at a full wait or when the kernel ends.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from fuser.simulator.decoder import Decoder, Operation, Reader, instruction
from fuser.simulator.errors import Fault, Unsupported
from fuser.simulator.formats import Array
from fuser.simulator.instructions.mbarrier import Mbarriers, Transfer, barrier_operand
from fuser.simulator.lanes import Lanes
from fuser.simulator.memory import CHUNK, RANK_SHIFT, WINDOW_SHIFT, WINDOWS, SharedSpace
from fuser.simulator.registers import POISON
from fuser.simulator.tensor_maps import Box, footprint, shared_chunks
from fuser.simulator.wave import Unit, Wave

TENSOR_OPERAND = re.compile(r"\[([^,]+),\{(.*)\}\]")
TENSOR_ALIGNMENT = 128
POISONED_CHUNK = np.full((1, CHUNK), POISON, np.uint8)


class Run:
    """Consecutive bytes of global memory, with the interface of a Box."""

    def __init__(self, data: Array) -> None:
        self._chunks = data.reshape(-1, CHUNK)

    def read(self) -> Array:
        return self._chunks

    def write(self, chunks: Array) -> None:
        self._chunks[...] = chunks


class Copy(NamedTuple):
    """The two ends of one lane's copy."""

    lane: int
    region: Box | Run
    chunks: Array
    """Offsets in shared memory."""


Planner: TypeAlias = Callable[[Wave, Lanes, Array], list[Copy]]
"""Checks and lays out each lane's copy, given its address in shared memory."""


def _tensor_planner(d: Decoder, operand: str, space: str, is_store: bool) -> Planner:
    rank, match = int(d.choice("1d", "2d", "3d", "4d", "5d")[0]), TENSOR_OPERAND.fullmatch(operand)
    d.ignore("tile")
    if not match or len(match[2].split(",")) != rank:
        raise Unsupported(f"it needs a tensor map and {rank} coordinates")
    pointer = d.address(f"[{match[1]}]", "generic")
    coordinates = [d.reader(name, "s32") for name in match[2].split(",")]

    def plan(wave: Wave, lanes: Lanes, addresses: Array) -> list[Copy]:
        places = (pointer(wave, lanes) - (WINDOWS["param"] << WINDOW_SHIFT)).tolist()
        lanes.forbid(
            np.array([place not in wave.launch.tensor_maps for place in places]),
            "the operand is not the generic address of a tensor map parameter",
        )
        tensors = [wave.launch.tensor_maps[place] for place in places]
        corners = np.array([read(wave, lanes) for read in coordinates]).T
        if is_store:
            lanes.forbid(corners.min(axis=1) < 0, "a TMA store cannot start at a negative coordinate")
        sizes = np.array([footprint(tensor) for tensor in tensors])
        offsets = wave.spaces[space].locate(lanes, addresses, sizes, TENSOR_ALIGNMENT)
        each = zip(lanes.ids.tolist(), tensors, corners.tolist(), offsets.tolist(), strict=True)
        return [
            Copy(lane, Box(tensor, corner, wave.launch.memory, lane), shared_chunks(tensor, offset))
            for lane, tensor, corner, offset in each
        ]

    return plan


def _run_planner(d: Decoder, operand: str, space: str, size_operand: str) -> Planner:
    pointer, size = d.address(operand, "global"), d.reader(size_operand, "u32")

    def plan(wave: Wave, lanes: Lanes, addresses: Array) -> list[Copy]:
        memory, sizes = wave.launch.memory, size(wave, lanes).astype(np.int64)
        lanes.forbid(sizes % CHUNK, "the size of a bulk copy must be a multiple of 16")
        starts = memory.locate(lanes, pointer(wave, lanes), sizes, CHUNK)
        offsets = wave.spaces[space].locate(lanes, addresses, sizes, CHUNK)
        return [
            Copy(lane, Run(memory.data[start : start + length]), np.arange(offset, offset + length, CHUNK))
            for lane, start, offset, length in zip(lanes.ids.tolist(), starts, offsets, sizes, strict=True)
        ]

    return plan


@instruction("cp.async.bulk", "cp.async.bulk.tensor")
def bulk_copy(d: Decoder) -> Operation:
    to_space, from_space = d.space(), d.space()
    is_store, has_map = to_space == "global", d.name.endswith("tensor")
    if is_store == (from_space == "global") or "generic" in (to_space, from_space):
        raise Unsupported("only copies between global and shared memory are known")
    d.choice("bulk_group" if is_store else "mbarrier::complete_tx::bytes")
    multicast = not is_store and d.flag("multicast::cluster")
    destination, source, *rest = d.expect(2 + (not has_map) + (not is_store) + multicast + d.flag("L2::cache_hint"))
    far, near, space = (destination, source, from_space) if is_store else (source, destination, to_space)
    plan = _tensor_planner(d, far, space, is_store) if has_map else _run_planner(d, far, space, rest.pop(0))
    address = d.address(near, space)
    if is_store:
        return Operation(lambda wave, lanes: wave.unit(BulkStores).issue(plan(wave, lanes, address(wave, lanes))))
    barrier, mask = barrier_operand(d, rest[0], space), d.reader(rest[1], "b16") if multicast else None
    return Operation(partial(_load, plan, address, barrier, mask))


def _load(plan: Planner, address: Reader, barrier: Reader, mask: Reader | None, wave: Wave, lanes: Lanes) -> None:
    shared, unit, cluster_size = wave.shared, wave.unit(Mbarriers), wave.topology.cluster_size
    addresses, barriers = address(wave, lanes), barrier(wave, lanes)
    copies, ranks = plan(wave, lanes, addresses), addresses >> RANK_SHIFT
    if mask:
        masks = mask(wave, lanes).astype(np.int64)
        lanes.forbid((masks == 0) | (masks >> cluster_size != 0), f"the mask does not suit a cluster of {cluster_size}")
    else:
        masks = 1 << ranks
        lanes.forbid(barriers // shared.pitch % cluster_size != ranks, "the mbarrier is not in the destination's block")

    for rank in range(cluster_size):
        chosen = np.flatnonzero(masks >> rank & 1)
        if not len(chosen):
            continue
        senders = Lanes(lanes.ids[chosen])
        blocks = wave.topology.cluster[senders.index] * cluster_size + rank
        senders.forbid(wave.live_threads[blocks] == 0, f"the block of rank {rank} has exited")
        targets = blocks * shared.pitch + barriers[chosen] % shared.pitch
        unit.phases(senders, targets)
        for position, target in zip(chosen.tolist(), targets.tolist(), strict=True):
            lane, region, chunks = copies[position]
            chunks = chunks + (rank - ranks[position]) * shared.pitch
            shared.write(chunks, POISONED_CHUNK)
            land = partial(_land, shared, region, chunks)
            unit.attach(target, Transfer(land, len(chunks) * CHUNK, 0, lane, wave.scheduler.pc))


def _land(shared: SharedSpace, region: Box | Run, chunks: Array) -> None:
    shared.write(chunks, region.read())
    shared.unfenced[chunks // CHUNK] = False


@dataclass
class StoreQueue:
    """One thread's stores. Each is listed with the number of its group."""

    committed: int = 0
    unread: deque[tuple[int, Copy, int]] = field(default_factory=deque)
    """With the instruction that issued it."""
    unwritten: deque[tuple[int, Copy, Array]] = field(default_factory=deque)
    """With the bytes that it read."""


class BulkStores(Unit):
    def __init__(self, wave: Wave) -> None:
        super().__init__(wave)
        self._queues: defaultdict[int, StoreQueue] = defaultdict(StoreQueue)
        self._has_queue = np.zeros(wave.topology.lanes, bool)

    def issue(self, copies: list[Copy]) -> None:
        for copy in copies:
            self.wave.shared.require_fenced(copy.lane, copy.chunks)
            queue, self._has_queue[copy.lane] = self._queues[copy.lane], True
            queue.unread.append((queue.committed, copy, self.wave.scheduler.pc))

    def commit(self, lanes: Lanes) -> None:
        for queue in self._queues_of(lanes):
            queue.committed += 1

    def wait(self, lanes: Lanes, allowed: int, read_only: bool) -> None:
        for queue in self._queues_of(lanes):
            due = queue.committed - allowed
            while queue.unread and queue.unread[0][0] < due:
                group, copy, _ = queue.unread.popleft()
                queue.unwritten.append((group, copy, self.wave.shared.read(copy.chunks, CHUNK)))
            if not read_only:
                self._write(queue, due)

    def blocks_exited(self, blocks: list[int]) -> None:
        for lane, queue in self._queues.items():
            if queue.unread and self.wave.topology.block[lane] in blocks:
                raise Fault(lane, "the block has exited before this store has read its source", queue.unread[0][2])

    def finish(self) -> None:
        for queue in self._queues.values():
            self._write(queue, queue.committed)

    def _queues_of(self, lanes: Lanes) -> list[StoreQueue]:
        return [self._queues[lane] for lane in lanes.ids[self._has_queue[lanes.index]].tolist()]

    @staticmethod
    def _write(queue: StoreQueue, due: int) -> None:
        while queue.unwritten and queue.unwritten[0][0] < due:
            _, copy, data = queue.unwritten.popleft()
            copy.region.write(data)


@instruction("cp.async.bulk.commit_group")
def commit(d: Decoder) -> Operation:
    return Operation(lambda wave, lanes: wave.unit(BulkStores).commit(lanes))


@instruction("cp.async.bulk.wait_group")
def wait(d: Decoder) -> Operation:
    allowed, read_only = d.immediate(d.expect(1)[0]), d.flag("read")

    def step(wave: Wave, lanes: Lanes) -> None:
        wave.scheduler.postpone(lanes, partial(wave.unit(BulkStores).wait, lanes, allowed, read_only))

    return Operation(step, reschedules=True)
