"""Instructions that the lanes of a warp execute together, and the rules for who must be present."""

from collections.abc import Callable

import numpy as np

from fuser.simulator.decoder import Decoder, Operation, Quorum, Reader, do_nothing, instruction
from fuser.simulator.formats import Array
from fuser.simulator.lanes import WARP, Lanes
from fuser.simulator.wave import Wave


def everyone(width: int) -> Quorum:
    """The quorum of a matrix instruction: the whole warp or warpgroup, with no excuse for having exited."""

    def quorum(wave: Wave, lanes: Lanes) -> Array | None:
        if lanes.fills(width):
            return None
        groups = lanes.ids // width
        return np.bincount(groups)[groups] == width

    return quorum


def members(mask: Reader) -> Quorum:
    """The quorum of a `.sync` instruction: the lanes in its mask that have not exited."""

    def quorum(wave: Wave, lanes: Lanes) -> Array | None:
        if lanes.fills(WARP):
            return None
        missing = _warp_bits(wave.live, lanes) & ~_ballot(wave, lanes, True) & mask(wave, lanes)
        return missing == 0 if missing.any() else None

    return quorum


def _warp_bits(flags: Array, lanes: Lanes) -> Array:
    """For each of the lanes, the flags of its warp as a word."""
    return np.packbits(flags, bitorder="little").view(np.uint32)[lanes.ids // WARP]


def _ballot(wave: Wave, lanes: Lanes, votes: Array | bool) -> Array:
    flags = np.zeros(wave.topology.lanes, bool)
    flags[lanes.index] = votes
    return _warp_bits(flags, lanes)


def _collective(d: Decoder, results: Callable[[Wave, Lanes, Array], tuple[Array, ...]], *types: str) -> Operation:
    """An instruction `d|p, ..., membermask`. `results` is given the mask of the lanes that take part."""
    mask = d.reader(d.operands[-1], "b32")
    writers = [d.writer(name, kind) for name, kind in zip(d.operands[0].split("|"), types, strict=False)]

    def step(wave: Wave, lanes: Lanes) -> None:
        named = mask(wave, lanes)
        lanes.forbid(~named >> lanes.ids % WARP & 1, "the thread is not in its own member mask")
        present = named if lanes.fills(WARP) else named & _ballot(wave, lanes, True)
        for write, values in zip(writers, results(wave, lanes, present), strict=False):
            write(wave, lanes, values)

    return Operation(step, members(mask))


@instruction("bar.warp.sync")
def warp_barrier(d: Decoder) -> Operation:
    return Operation(do_nothing, members(d.reader(d.expect(1)[0], "b32")))


@instruction("activemask")
def active_mask(d: Decoder) -> Operation:
    write = d.writer(d.expect(1)[0], d.choice("b32"))
    return Operation(lambda wave, lanes: write(wave, lanes, _ballot(wave, lanes, True)))


@instruction("shfl.sync")
def shuffle(d: Decoder) -> Operation:
    mode, kind = d.choice("up", "down", "bfly", "idx"), d.choice("b32")
    _, value, *controls, _ = d.expect(5)
    read, (operand, control) = d.reader(value, kind), (d.reader(name, "s32") for name in controls)

    def results(wave: Wave, lanes: Lanes, present: Array) -> tuple[Array, ...]:
        lane, b, c = lanes.ids % WARP, operand(wave, lanes) & 31, control(wave, lanes)
        segment = c >> 8 & 31
        limit = lane & segment | c & 31 & ~segment
        if mode == "idx":
            source = lane & segment | b & ~segment
        else:
            source = {"up": np.subtract, "down": np.add, "bfly": np.bitwise_xor}[mode](lane, b)
        in_range = source >= limit if mode == "up" else source <= limit
        source = np.where(in_range, source, lane)
        offered = np.empty(wave.topology.lanes, np.uint32)
        offered[lanes.index] = read(wave, lanes)
        # What comes from a lane that takes no part is undefined, so it is poison.
        return np.where(present >> source & 1, offered[lanes.ids - lane + source], 0xFFFFFFFF), in_range

    return _collective(d, results, kind, "pred")


VOTES: dict[str, Callable[[Array, Array], Array]] = {
    "ballot": lambda ayes, present: ayes,
    "all": lambda ayes, present: ayes == present,
    "any": lambda ayes, present: ayes != 0,
    "uni": lambda ayes, present: (ayes == 0) | (ayes == present),
}


@instruction("vote.sync")
def vote(d: Decoder) -> Operation:
    outcome, kind = VOTES[d.choice(*VOTES)], d.choice("pred", "b32")
    votes = d.reader(d.expect(3)[1], "pred")

    def results(wave: Wave, lanes: Lanes, present: Array) -> tuple[Array, ...]:
        return (outcome(_ballot(wave, lanes, votes(wave, lanes)) & present, present),)

    return _collective(d, results, kind)


@instruction("elect.sync")
def elect(d: Decoder) -> Operation:
    def results(wave: Wave, lanes: Lanes, present: Array) -> tuple[Array, ...]:
        lowest = np.bitwise_count(~present & present - 1)
        return lowest, lanes.ids % WARP == lowest

    d.expect(2)
    return _collective(d, results, "b32", "pred")


REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@instruction("redux.sync")
def reduce(d: Decoder) -> Operation:
    function, kind = REDUCTIONS[d.choice(*REDUCTIONS)], d.choice("u32", "s32", "b32")
    read = d.reader(d.expect(3)[1], kind)

    def results(wave: Wave, lanes: Lanes, present: Array) -> tuple[Array, ...]:
        teams = lanes.ids // WARP << 32 | present
        order = np.argsort(teams, kind="stable")
        names, starts = np.unique(teams[order], return_index=True)
        return (function.reduceat(read(wave, lanes)[order], starts)[np.searchsorted(names, teams)],)

    return _collective(d, results, kind)
