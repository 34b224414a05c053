"""Comparisons and selection."""

from collections.abc import Callable

import numpy as np

from fuser.simulator.decoder import Decoder, Operation, Reader, instruction
from fuser.simulator.formats import DTYPES, FORMATS, INTEGERS, Array
from fuser.simulator.lanes import Lanes
from fuser.simulator.wave import Wave

COMPARISONS: dict[str, Callable[[Array, Array], Array]] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b) if a.dtype.kind == "f" else a != b,
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
COMBINATIONS = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


@instruction("setp")
def set_predicate(d: Decoder) -> Operation:
    combination = d.option(*COMBINATIONS)
    destinations = d.expect(4 if combination else 3)[0].split("|")
    holds = _comparison(d)
    writers = [d.writer(name, "pred") for name in destinations]
    if not combination and len(writers) == 1:
        write = writers[0]
        return Operation(lambda wave, lanes: write(wave, lanes, holds(wave, lanes)))
    combine = COMBINATIONS[combination or "and"]
    other = d.reader(d.operands[3] if combination else "1", "pred")

    def step(wave: Wave, lanes: Lanes) -> None:
        outcome, given = holds(wave, lanes), other(wave, lanes)
        for write, values in zip(writers, (combine(outcome, given), combine(~outcome, given)), strict=False):
            write(wave, lanes, values)

    return Operation(step)


@instruction("set")
def set_value(d: Decoder) -> Operation:
    kind = d.choice("u32", "s32", "f32")
    write, holds = d.writer(d.expect(3)[0], kind), _comparison(d)
    true = 1 if kind == "f32" else -1
    return Operation(lambda wave, lanes: write(wave, lanes, holds(wave, lanes) * true))


@instruction("selp")
def select(d: Decoder) -> Operation:
    kind = d.choice(*DTYPES)

    def pick(a: Array, b: Array, condition: Array) -> Array:
        return np.where(condition, a, b)

    return d.compute(pick, kind, kind, kind, "pred")


def _comparison(d: Decoder) -> Reader:
    compare, kind = COMPARISONS[d.choice(*COMPARISONS)], d.choice(*INTEGERS, "f16", "bf16", "f32", "f64")
    flush = kind in FORMATS and d.flag("ftz")

    def operand(name: str) -> Reader:
        read = d.reader(name, kind)
        if flush:
            return lambda wave, lanes: FORMATS[kind].flush(FORMATS[kind].decode(read(wave, lanes)))
        if kind in ("f16", "bf16"):
            return lambda wave, lanes: FORMATS[kind].decode(read(wave, lanes))
        return read

    a, b = operand(d.operands[1]), operand(d.operands[2])
    return lambda wave, lanes: compare(a(wave, lanes), b(wave, lanes))
