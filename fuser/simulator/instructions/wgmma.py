"""`wgmma`, dense and sparse. A product reads shared memory and delivers its sums at the wait that retires it.

Until then its accumulator registers hold tickets: signalling NaNs that name the product and the register. Compilers
copy accumulators that are in flight with `mov`, and rely on ptxas to remove the copies. A ticket survives a `mov` and
is redeemed wherever it has gone, while arithmetic on it gives a NaN that stays.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from fuser.simulator.decoder import Decoder, Operation, do_nothing, instruction
from fuser.simulator.errors import Unsupported
from fuser.simulator.formats import Array
from fuser.simulator.instructions import fragments
from fuser.simulator.instructions.descriptors import SharedOperand
from fuser.simulator.instructions.fragments import ACCUMULATORS, OPERAND_BYTES
from fuser.simulator.instructions.mma import WORDS, read_words
from fuser.simulator.instructions.warp import everyone
from fuser.simulator.lanes import WARPGROUP, Lanes
from fuser.simulator.wave import Unit, Wave

SHAPES = [f"m64n{n}k{k}" for n in range(8, 257, 8) for k in (8, 16, 32, 64)]
DENSE_DEPTH_BYTES = 32
FIRST_TICKET, TICKET_BOOKS, TICKETS_PER_BOOK = 0x7F91_7D00, 4096, 128


class Accumulator(NamedTuple):
    rows: Array
    kind: str
    saturating: bool


@dataclass
class Chain:
    """Consecutive products of one group that add to the same accumulator."""

    group: int
    accumulator: Accumulator
    tickets: Array
    start: Array | None
    """The accumulator's words beforehand, unless the first product discards them. They may be tickets."""
    products: list[Callable[[], Array]]

    def evaluate(self) -> Array:
        _, kind, saturating = self.accumulator
        sums = None if self.start is None else fragments.accumulator_matrix(self.start, kind)
        for product in self.products:
            sums = fragments.round_sums(product() if sums is None else product() + sums, kind, saturating)
        assert sums is not None
        return fragments.accumulator_words(sums, kind)

    def redeem(self, registers: Array, words: Array) -> None:
        """Replace this chain's tickets among `registers`, which is [register, lane], by its results."""
        numbers = registers[:, 0] - self.tickets[0]
        holders = np.flatnonzero(numbers < len(self.tickets))
        holders = holders[registers[holders, -1] == registers[holders, 0]]
        registers[holders] = words[numbers[holders]]


@dataclass
class Queue:
    """What one warpgroup has in flight."""

    committed: int = 0
    books: int = 0
    chains: deque[Chain] = field(default_factory=deque)


class Products(Unit):
    def __init__(self, wave: Wave) -> None:
        super().__init__(wave)
        self._queues: defaultdict[int, Queue] = defaultdict(Queue)

    def issue(self, leader: int, accumulator: Accumulator, product: Callable[[], Array], adds: bool) -> None:
        queue, registers, rows = self._queues[leader], self._registers(leader), accumulator.rows
        last = queue.chains[-1] if queue.chains else None
        if adds and last and last.group == queue.committed and np.array_equal(registers[rows, 0], last.tickets):
            last.products.append(product)
            return
        first_ticket = FIRST_TICKET + queue.books % TICKET_BOOKS * TICKETS_PER_BOOK
        tickets = np.arange(first_ticket, first_ticket + len(rows), dtype=np.uint32)
        queue.chains.append(Chain(queue.committed, accumulator, tickets, registers[rows] if adds else None, [product]))
        queue.books += 1
        registers[rows] = tickets[:, None]

    def commit(self, lanes: Lanes) -> None:
        for leader in _leaders(lanes):
            self._queues[leader].committed += 1

    def retire(self, lanes: Lanes, allowed: int) -> None:
        for leader in _leaders(lanes):
            queue = self._queues[leader]
            while queue.chains and queue.chains[0].group < queue.committed - allowed:
                chain = queue.chains.popleft()
                words = chain.evaluate()
                chain.redeem(self._registers(leader), words)
                for later in queue.chains:
                    if later.start is not None:
                        chain.redeem(later.start, words)

    def _registers(self, leader: int) -> Array:
        return self.wave.registers[WORDS][:, leader : leader + WARPGROUP]


def _leaders(lanes: Lanes) -> list[int]:
    return lanes.ids[::WARPGROUP].tolist()


class Multiply:
    """A decoded `wgmma.mma_async`: `d, a, b, [metadata, selector,] scale-d, [scale-a, scale-b, [trans-a,] trans-b]`."""

    def __init__(self, d: Decoder) -> None:
        sparse, saturating = d.flag("sp"), d.flag("satfinite")
        d.ignore("sync", "aligned")
        _, n, k = map(int, re.findall(r"\d+", d.choice(*SHAPES)))
        kind, a_kind, b_kind = d.choice(*ACCUMULATORS), d.choice(*OPERAND_BYTES), d.choice(*OPERAND_BYTES)
        a_in_registers = any(operand.startswith("{") for operand in d.operands[1:])
        signs = 0 if kind == "s32" else 2
        transposes = 2 - a_in_registers if OPERAND_BYTES[a_kind] == 2 else 0
        destination, a, b, *rest = d.expect(4 + 2 * sparse + signs + transposes)

        self._accumulator = Accumulator(d.rows(destination), kind, saturating)
        depth_bytes = k * OPERAND_BYTES[b_kind]
        registers = n // 4 if kind == "f16" else n // 2
        if depth_bytes != DENSE_DEPTH_BYTES * (1 + sparse) or len(self._accumulator.rows) != registers:
            raise Unsupported("its shape does not suit its types and registers")
        self._metadata = d.reader(rest.pop(0), "b32") if sparse else None
        self._selector = d.immediate(rest.pop(0)) if sparse else 0
        self._adds = d.reader(rest.pop(0), "pred")
        immediates = [d.immediate(text) for text in rest]
        self._negates = immediates[:signs].count(-1) == 1
        a_transposed, b_transposed = map(bool, [0, 0, *immediates[signs:]][-2:])
        self._a = SharedOperand(a_kind, 64, DENSE_DEPTH_BYTES, a_transposed)
        self._b = SharedOperand(b_kind, n, depth_bytes, b_transposed)
        self._a_rows = d.rows(a) if a_in_registers else None
        self._a_descriptor = d.reader("0" if a_in_registers else a, "b64")
        self._b_descriptor = d.reader(b, "b64")

    def __call__(self, wave: Wave, lanes: Lanes) -> None:
        uniform = [_per_warpgroup(lanes, read(wave, lanes)) for read in (self._a_descriptor, self._b_descriptor)]
        adds = _per_warpgroup(lanes, self._adds(wave, lanes))
        shared, unit = wave.shared, wave.unit(Products)
        held = None if self._a_rows is None else fragments.a_matrix(read_words(wave, lanes, self._a_rows), self._a.kind)
        columns = None
        if self._metadata:
            columns = fragments.sparse_columns(self._metadata(wave, lanes), self._a.kind, self._selector)

        for i, (leader, a_descriptor, b_descriptor) in enumerate(zip(_leaders(lanes), *uniform, strict=True)):
            block, warps = int(wave.topology.block[leader]), slice(4 * i, 4 * i + 4)
            a = self._a.locate(shared, block, leader, a_descriptor) if held is None else held[warps]
            b = self._b.locate(shared, block, leader, b_descriptor)
            product = partial(self._product, wave, a, b, None if columns is None else columns[warps])
            unit.issue(leader, self._accumulator, product, bool(adds[i]))

    def _product(self, wave: Wave, a: Array, b_offsets: Array, columns: Array | None) -> Array:
        """[warp, row, column]. `a` is offsets in shared memory, or the matrix itself if it came from registers."""
        if self._a_rows is None:
            a = self._a.read(wave.shared, a)
        a, b = -a if self._negates else a, self._b.read(wave.shared, b_offsets).T
        if columns is not None:
            return fragments.sparse_product(a.reshape(4, 16, -1), columns, b)
        return (a.reshape(64, -1) @ b).reshape(4, 16, -1)


def _per_warpgroup(lanes: Lanes, values: Array) -> list[int]:
    groups = values.reshape(-1, WARPGROUP)
    lanes.forbid(groups != groups[:, :1], "the threads of a warpgroup disagree about a descriptor or scale-d")
    return groups[:, 0].tolist()


@instruction("wgmma.mma_async")
def multiply(d: Decoder) -> Operation:
    return Operation(Multiply(d), everyone(WARPGROUP))


@instruction("wgmma.fence.sync.aligned")
def fence(d: Decoder) -> Operation:
    return Operation(do_nothing, everyone(WARPGROUP))


@instruction("wgmma.commit_group.sync.aligned")
def commit(d: Decoder) -> Operation:
    return Operation(lambda wave, lanes: wave.unit(Products).commit(lanes), everyone(WARPGROUP))


@instruction("wgmma.wait_group.sync.aligned")
def wait(d: Decoder) -> Operation:
    allowed = d.immediate(d.expect(1)[0])

    def step(wave: Wave, lanes: Lanes) -> None:
        wave.scheduler.postpone(lanes, partial(wave.unit(Products).retire, lanes, allowed))

    return Operation(step, everyone(WARPGROUP), reschedules=True)
