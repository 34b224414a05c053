"""Moves, logic, shifts and bit fields."""

from collections.abc import Callable

import numpy as np

from fuser.simulator.decoder import Decoder, Operation, elements, instruction
from fuser.simulator.formats import DTYPES, INTEGERS, Array, bits_type
from fuser.simulator.lanes import Lanes
from fuser.simulator.wave import Wave

LOGIC: dict[str, np.ufunc] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert}
REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


@instruction("mov")
def move(d: Decoder) -> Operation:
    kind = d.choice(*DTYPES)
    destination, source = d.expect(2)
    targets, parts = elements(destination), elements(source)
    if len(targets) == len(parts) == 1:
        write, read = d.writer(targets[0], kind), d.reader(parts[0], kind)
        return Operation(lambda wave, lanes: write(wave, lanes, read(wave, lanes)))

    whole = bits_type(kind)
    part = f"b{8 * DTYPES[kind].itemsize // max(len(targets), len(parts))}"
    source_type, target_type = (part, whole) if len(parts) > 1 else (whole, part)
    readers = [d.reader(name, source_type) for name in parts]
    writers = [d.writer(name, target_type) for name in targets]

    def repack(wave: Wave, lanes: Lanes) -> None:
        packed = np.empty((lanes.count, len(readers)), DTYPES[source_type])
        for position, read in enumerate(readers):
            packed[:, position] = read(wave, lanes)
        for write, values in zip(writers, packed.view(DTYPES[target_type]).T, strict=True):
            write(wave, lanes, values)

    return Operation(repack)


@instruction(*LOGIC)
def logic(d: Decoder) -> Operation:
    kind, function = d.choice("pred", "b16", "b32", "b64"), LOGIC[d.name]
    return d.compute(function, kind, *[kind] * function.nin)


@instruction("lop3")
def lookup_logic(d: Decoder) -> Operation:
    kind, table = d.choice("b32"), d.immediate(d.expect(5)[4])

    def look_up(a: Array, b: Array, c: Array, _: Array) -> Array:
        result = np.zeros_like(a)
        for row in range(8):
            if table >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return d.compute(look_up, kind, kind, kind, kind, kind)


@instruction("shl", "shr")
def shift(d: Decoder) -> Operation:
    kind = d.choice(*INTEGERS)
    function = np.left_shift if d.name == "shl" else np.right_shift
    if kind in ("b32", "u32", "b64", "u64", "s64"):  # NumPy, like PTX, shifts everything out past the width.
        return d.compute(function, kind, kind, "u32")
    return d.compute(lambda a, count: function(a, np.minimum(count, 32).astype(a.dtype)), kind, kind, "u32")


@instruction("shf")
def funnel_shift(d: Decoder) -> Operation:
    left, clamp, kind = d.choice("l", "r") == "l", d.choice("clamp", "wrap") == "clamp", d.choice("b32")

    def funnel(low: Array, high: Array, count: Array) -> Array:
        count = np.minimum(count, 32) if clamp else count & 31
        return _join(low, high) >> (32 - count if left else count)

    return d.compute(funnel, kind, kind, kind, "u32")


@instruction("prmt")
def permute(d: Decoder) -> Operation:
    def pick_bytes(low: Array, high: Array, selectors: Array) -> Array:
        source, result = _join(low, high), np.zeros(len(low), np.uint64)
        for position in range(4):
            selector = selectors >> 4 * position
            byte = source >> (selector & 7) * 8 & 0xFF
            result |= np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * position
        return result

    kind = d.choice("b32")
    return d.compute(pick_bytes, kind, kind, kind, kind)


@instruction("bfe")
def extract_field(d: Decoder) -> Operation:
    kind = d.choice("u32", "s32", "u64", "s64")

    def extract(a: Array, start: Array, length: Array) -> Array:
        start, length = (start & 0xFF).astype(a.dtype), (length & 0xFF).astype(a.dtype)
        spare = 8 * a.itemsize - np.minimum(length, 8 * a.itemsize)
        return a >> start << spare >> spare

    return d.compute(extract, kind, kind, "u32", "u32")


@instruction("bfi")
def insert_field(d: Decoder) -> Operation:
    kind = d.choice("b32", "b64")

    def insert(field: Array, base: Array, start: Array, length: Array) -> Array:
        mask = ~(~np.zeros_like(base) << (length & 0xFF)) << (start & 0xFF)
        return base & ~mask | field << (start & 0xFF) & mask

    return d.compute(insert, kind, kind, kind, "u32", "u32")


@instruction("bfind")
def find_top_bit(d: Decoder) -> Operation:
    kind, as_shift = d.choice("u32", "s32", "u64", "s64"), d.flag("shiftamt")

    def find(a: Array) -> Array:
        length = _bit_length(np.where(a < 0, ~a, a))
        return np.where(length == 0, -1, 8 * a.itemsize - length if as_shift else length - 1)

    return d.compute(find, "u32", kind)


@instruction("brev")
def reverse_bits(d: Decoder) -> Operation:
    kind = d.choice("b32", "b64")
    return d.compute(lambda a: REVERSED_BYTES[a.byteswap().view(np.uint8)].view(a.dtype), kind, kind)


COUNTS: dict[str, Callable[[Array], Array]] = {
    "popc": np.bitwise_count,
    "clz": lambda a: 8 * a.itemsize - _bit_length(a),
}


@instruction(*COUNTS)
def count_bits(d: Decoder) -> Operation:
    return d.compute(COUNTS[d.name], "u32", d.choice("b32", "b64"))


def _join(low: Array, high: Array) -> Array:
    return high.astype(np.uint64) << 32 | low


def _bit_length(a: Array) -> Array:
    for distance in (1, 2, 4, 8, 16, 32):
        a = a | a >> distance
    return np.bitwise_count(a).astype(np.int64)
