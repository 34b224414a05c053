"""Loads, stores, atomics, fences, and conversions between address spaces."""

from collections.abc import Callable

import numpy as np

from fuser.simulator.decoder import ORDERINGS, Decoder, Operation, do_nothing, elements, instruction
from fuser.simulator.errors import Unsupported
from fuser.simulator.formats import DTYPES, FORMATS, INTEGERS, Array, bits_type
from fuser.simulator.instructions.floating import FLOATS, format_of
from fuser.simulator.instructions.warp import REDUCTIONS
from fuser.simulator.lanes import Lanes, distinct
from fuser.simulator.memory import RANK_SHIFT, WINDOW_SHIFT, WINDOWS
from fuser.simulator.wave import Wave

CACHE_HINTS = (
    *("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "volatile", "L1::no_allocate"),
    *("L2::cache_hint", "L2::64B", "L2::128B", "L2::256B"),
    *(f"{level}::evict_{policy}" for level in ("L1", "L2") for policy in ("normal", "unchanged", "first", "last")),
)


def _vector(d: Decoder, operand: str) -> tuple[list[str], str]:
    """The registers that a load or store moves, and their type."""
    d.ignore(*CACHE_HINTS, *ORDERINGS)
    names, kind = elements(operand), d.choice(*INTEGERS, "f32", "f64")
    if len(names) != int((d.option("v2", "v4") or "v1")[1]) or len(names) * DTYPES[kind].itemsize > 16:
        raise Unsupported("its vector has the wrong length")
    return names, kind


@instruction("ld", "ldu")
def load(d: Decoder) -> Operation:
    space, (destination, source, *_) = d.space(), d.expect(2, 3)
    may_spin = d.option("volatile", "relaxed", "acquire") is not None
    names, kind = _vector(d, destination)
    kind = kind if kind in INTEGERS else bits_type(kind)
    address, writers = d.address(source, space), [d.writer(name, kind) for name in names]
    dtype = DTYPES[kind]

    def step(wave: Wave, lanes: Lanes) -> None:
        addresses = address(wave, lanes)
        values = wave.space(space).load(lanes, addresses, len(names) * dtype.itemsize).view(dtype)
        for position, write in enumerate(writers):
            write(wave, lanes, values[:, position])
        if may_spin:
            wave.scheduler.poll(lanes, addresses, values)

    return Operation(step, reschedules=may_spin)


@instruction("st")
def store(d: Decoder) -> Operation:
    space, (destination, source, *_) = d.space(), d.expect(2, 3)
    names, kind = _vector(d, source)
    address, readers = d.address(destination, space), [d.reader(name, kind) for name in names]

    def step(wave: Wave, lanes: Lanes) -> None:
        values = np.empty((lanes.count, len(names)), DTYPES[kind])
        for position, read in enumerate(readers):
            values[:, position] = read(wave, lanes)
        wave.space(space).store(lanes, address(wave, lanes), values)

    return Operation(step)


def _compare_and_swap(old: Array, expected: Array, new: Array) -> Array:
    return np.where(old == expected, new, old)


UPDATES: dict[str, Callable[..., Array]] = {
    **REDUCTIONS,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": _compare_and_swap,
}


@instruction("atom", "red")
def atomic(d: Decoder) -> Operation:
    space, name, kind = d.space(), d.choice(*UPDATES), d.choice(*INTEGERS, *FLOATS)
    d.ignore("noftz", *ORDERINGS)
    may_spin = d.name == "atom"
    destination, target, *sources = d.operands if d.name == "atom" else ["_", *d.operands]
    if len(sources) != 1 + (name == "cas") + d.flag("L2::cache_hint") or (kind in FLOATS and name != "add"):
        raise Unsupported("its operands do not suit its operation")
    update = UPDATES[name] if kind in INTEGERS else _atomic_float_sum(kind, space)
    address, write, dtype = d.address(target, space), d.writer(destination, kind), DTYPES[kind]
    readers = [d.reader(source, kind) for source in sources[: 1 + (name == "cas")]]

    def step(wave: Wave, lanes: Lanes) -> None:
        addresses, operands = address(wave, lanes), [read(wave, lanes) for read in readers]
        old = wave.space(space).load(lanes, addresses, dtype.itemsize).view(dtype)[:, 0]
        # Clusters use equal addresses for different shared memory, so add the cluster's number in spare bits.
        private = space.startswith("shared") | (addresses >> WINDOW_SHIFT == WINDOWS["shared"])
        cells = addresses + private * (wave.topology.cluster[lanes.index] << 32)
        _, first, cell = np.unique(cells, return_index=True, return_inverse=True)
        contents = old[first]
        for turn in _turns(cell):
            old[turn] = contents[cell[turn]]
            contents[cell[turn]] = update(old[turn], *[operand[turn] for operand in operands])
        wave.space(space).store(lanes, addresses, contents[cell, None])
        write(wave, lanes, old)
        if may_spin:
            wave.scheduler.poll(lanes, addresses, old)

    return Operation(step, reschedules=may_spin)


def _turns(cell: Array) -> list[Array]:
    """Positions in batches, such that lanes that update the same cell come one to a batch, in order."""
    by_cell = np.argsort(cell, kind="stable")
    turn = np.arange(len(cell)) - np.searchsorted(cell[by_cell], cell[by_cell])
    return np.split(by_cell[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1])


def _atomic_float_sum(kind: str, space: str) -> Callable[[Array, Array], Array]:
    if kind == "f32" and not space.startswith("shared"):  # The adder in L2 flushes subnormals.
        flush = FORMATS[kind].flush
        return lambda a, b: flush(flush(a) + flush(b))
    form = format_of(kind)
    return lambda a, b: form.encode(form.decode(a.view(form.storage)) + form.decode(b.view(form.storage))).view(a.dtype)


@instruction("fence", "membar")
def fence(d: Decoder) -> Operation:
    d.ignore("sc", "gl", "mbarrier_init", "sync_restrict::shared::cta", *ORDERINGS)
    return Operation(do_nothing)


@instruction("fence.proxy.async")
def async_proxy_fence(d: Decoder) -> Operation:
    def step(wave: Wave, lanes: Lanes) -> None:
        wave.shared.unfenced.reshape(wave.topology.blocks, -1)[distinct(wave.topology.block[lanes.index])] = False

    return Operation(do_nothing if d.space() == "global" else step)


def _window(d: Decoder) -> int:
    space = d.space().removesuffix("::cluster")
    if space not in WINDOWS:
        raise Unsupported("it needs a state space")
    return WINDOWS[space]


@instruction("cvta", "cvta.to")
def convert_address(d: Decoder) -> Operation:
    start, kind = np.uint64(_window(d) << WINDOW_SHIFT), d.choice("u64")
    return d.compute((lambda a: a - start) if d.name == "cvta.to" else (lambda a: a + start), kind, kind)


@instruction("isspacep")
def is_in_space(d: Decoder) -> Operation:
    window = _window(d)
    return d.compute(lambda a: a >> WINDOW_SHIFT == window, "pred", "u64")


@instruction("mapa")
def map_to_block(d: Decoder) -> Operation:
    d.ignore("shared::cluster")
    kind = d.choice("u32", "u64")
    rank_bits = DTYPES[kind].type(0xFF << RANK_SHIFT)
    return d.compute(lambda address, rank: address & ~rank_bits | rank << RANK_SHIFT, kind, kind, "u32")
