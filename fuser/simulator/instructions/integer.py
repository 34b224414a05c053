"""Integer arithmetic. Opcodes that floats share are passed on to `floating` when their type is not an integer."""

from collections.abc import Callable

import numpy as np

from fuser.simulator.decoder import Decoder, Operation, instruction
from fuser.simulator.formats import DTYPES, INTEGERS, Array, bits_type
from fuser.simulator.instructions import floating
from fuser.simulator.lanes import Lanes
from fuser.simulator.syntax import CARRY
from fuser.simulator.wave import Wave


def _remainder(a: Array, b: Array) -> Array:
    return np.where(b == 0, ~b, np.fmod(a, b))


def _divide(a: Array, b: Array) -> Array:
    """Rounds toward zero. Division by zero is unspecified, and gives all ones here."""
    return np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)


def _high_product(a: Array, b: Array) -> Array:
    wide = object if a.itemsize == 8 else f"{a.dtype.kind}8"
    return (a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype)


def _wide_product(a: Array, b: Array) -> Array:
    return np.multiply(a, b, dtype=f"{a.dtype.kind}{2 * a.itemsize}")


ARITHMETIC: dict[str, tuple[Callable[..., Array], int]] = {
    "add": (np.add, 2),
    "sub": (np.subtract, 2),
    "div": (_divide, 2),
    "rem": (_remainder, 2),
    "min": (np.minimum, 2),
    "max": (np.maximum, 2),
    "abs": (np.abs, 1),
    "neg": (np.negative, 1),
}
PRODUCTS: dict[str, Callable[..., Array]] = {"lo": np.multiply, "hi": _high_product, "wide": _wide_product}


@instruction(*ARITHMETIC)
def arithmetic(d: Decoder) -> Operation:
    if d.name in ("add", "sub") and "cc" in d.modifiers:
        return with_carry(d)
    kind = d.option(*INTEGERS)
    if not kind:
        return floating.arithmetic(d)
    function, arity = ARITHMETIC[d.name]
    if d.name in ("add", "sub") and kind == "s32" and d.flag("sat"):
        return d.compute(lambda a, b: function(a, b, dtype=np.int64).clip(-(2**31), 2**31 - 1), kind, kind, kind)
    return d.compute(function, kind, *[kind] * arity)


@instruction("mul", "mad")
def multiply(d: Decoder) -> Operation:
    if d.name == "mad" and "cc" in d.modifiers:
        return with_carry(d)
    kind = d.option(*INTEGERS)
    if not kind:
        return floating.arithmetic(d)
    part = d.choice(*PRODUCTS)
    product = PRODUCTS[part]
    result = f"{kind[0]}{16 * DTYPES[kind].itemsize}" if part == "wide" else kind
    if d.name == "mul":
        return d.compute(product, result, kind, kind)
    return d.compute(lambda a, b, c: product(a, b) + c, result, kind, kind, result)


@instruction("addc", "subc", "madc")
def with_carry(d: Decoder) -> Operation:
    """The steps of wider arithmetic. A name that ends in `c` takes the carry or borrow in, and `.cc` passes it on."""
    kind, subtracts = d.choice("u32", "s32", "u64", "s64"), d.name.startswith("sub")
    product = PRODUCTS[d.choice("lo", "hi")] if d.name.startswith("mad") else lambda a: a
    destination, *factors, last = d.expect(4 if d.name.startswith("mad") else 3)
    readers, read_last = [d.reader(name, kind) for name in factors], d.reader(last, bits_type(kind))
    carry_in = d.reader(CARRY if d.name.endswith("c") else "0", "pred")
    write, carry_out = d.writer(destination, bits_type(kind)), d.writer(CARRY if d.flag("cc") else "_", "pred")

    def step(wave: Wave, lanes: Lanes) -> None:
        b, carry = read_last(wave, lanes), carry_in(wave, lanes)
        a = product(*[read(wave, lanes) for read in readers]).view(b.dtype)
        result = a - b - carry if subtracts else a + b + carry
        carry_out(wave, lanes, (result > a if subtracts else result < a) | carry & (result == a))
        write(wave, lanes, result)

    return Operation(step)


@instruction("dp4a")
def dot_product(d: Decoder) -> Operation:
    a_bytes, b_bytes = (np.int8 if d.choice("s32", "u32") == "s32" else np.uint8 for _ in range(2))

    def dot(a: Array, b: Array, c: Array) -> Array:
        return np.multiply(a[:, None].view(a_bytes), b[:, None].view(b_bytes), dtype=np.int64).sum(axis=1) + c

    return d.compute(dot, "b32", "b32", "b32", "b32")
