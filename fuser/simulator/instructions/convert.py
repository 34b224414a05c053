"""`cvt` between every pair of integer and floating-point types."""

import numpy as np

from fuser.simulator.decoder import Decoder, Operation, instruction
from fuser.simulator.errors import Unsupported
from fuser.simulator.formats import DTYPES, INTEGERS, ROUNDINGS, Array, sum_to_odd
from fuser.simulator.instructions.floating import Function, format_of, rectify, saturate

INTEGER_ROUNDINGS = {f"{name}i": ROUNDINGS[name] for name in ("rn", "rz", "rm", "rp")}


@instruction("cvt")
def convert(d: Decoder) -> Operation:
    target, source = d.choice(*DTYPES), d.choice(*DTYPES)
    if target in INTEGERS and source in INTEGERS:
        return d.compute(_clamp_to(target, source) if d.flag("sat") else lambda a: a, target, source)

    flush = d.flag("ftz")
    widen = _from_integer(target) if source in INTEGERS else _from_float(d, source, flush)
    narrow = _to_integer(d, target, source) if target in INTEGERS else _to_float(d, target, flush)
    if not target.endswith("x2"):
        return d.compute(lambda a: narrow(widen(a)), target, source)
    if source.endswith("x2"):
        halves = format_of(source).storage
        return d.compute(
            lambda pair: narrow(widen(np.ascontiguousarray(pair).view(halves))).view(DTYPES[target]), target, source
        )

    def pack(high: Array, low: Array) -> Array:
        both = np.empty(2 * len(low), low.dtype)
        both[::2], both[1::2] = low, high
        return narrow(widen(both)).view(DTYPES[target])

    return d.compute(pack, target, source, source)


@instruction("cvt.pack.sat")
def pack_integers(d: Decoder) -> Operation:
    kind = d.choice("u8", "s8", "u16", "s16")
    d.choice("s32")
    clamp, bits = _clamp_to(kind, "s32"), 8 * DTYPES[kind].itemsize

    def pack(high: Array, low: Array, rest: Array | int = 0) -> Array:
        return rest << 2 * bits | (clamp(high) & (1 << bits) - 1) << bits | clamp(low) & (1 << bits) - 1

    return d.compute(pack, "s32", *["s32"] * (3 if d.flag("b32") else 2))


def _clamp_to(target: str, source: str) -> Function:
    limits = np.iinfo(DTYPES[target]), np.iinfo(DTYPES[source])
    low, high = max(limit.min for limit in limits), min(limit.max for limit in limits)
    return lambda a: np.clip(a, low, high)


def _from_integer(target: str) -> Function:
    def widen(a: Array) -> Array:
        if a.itemsize < 8 or target == "f64":
            return a.astype(np.float64)
        return sum_to_odd((a >> 32) * 2.0**32, (a & 0xFFFFFFFF).astype(np.float64))

    return widen


def _from_float(d: Decoder, source: str, flush: bool) -> Function:
    form, integral = format_of(source), d.option(*INTEGER_ROUNDINGS)

    def widen(a: Array) -> Array:
        values = form.decode(a)
        if flush and source == "f32":
            values = form.flush(values)
        return INTEGER_ROUNDINGS[integral](values) if integral else values

    return widen


def _to_integer(d: Decoder, target: str, source: str) -> Function:
    d.ignore("sat")  # Conversion from a float always saturates.
    dtype = DTYPES[target]
    limits = np.iinfo(dtype)
    # NaN gives 0, unless either type has 64 bits: then it gives only the top bit.
    from_nan = np.array(1 << limits.bits - 1 if source == "f64" or limits.bits == 64 else 0).astype(dtype)

    def narrow(values: Array) -> Array:
        integers = np.maximum(values, limits.min).astype(dtype)
        integers[values >= limits.max] = limits.max
        integers[np.isnan(values)] = from_nan
        return integers

    return narrow


def _to_float(d: Decoder, target: str, flush: bool) -> Function:
    form, rounding = format_of(target), d.option(*ROUNDINGS) or "rn"
    unit_range, relu, finite = d.flag("sat"), d.flag("relu"), d.flag("satfinite")
    if target == "f64" and rounding != "rn":
        raise Unsupported("conversion to f64 is only rounded to nearest")
    if form.storage is np.uint8 and not finite:
        raise Unsupported("conversion to an 8-bit float needs .satfinite")

    def narrow(values: Array) -> Array:
        if unit_range:
            values = saturate(values)
        if relu:
            values = rectify(values)
        if finite:
            values = np.minimum(np.maximum(values, -form.largest), form.largest)
        stored = form.encode(values, rounding)
        return form.flush(stored) if flush and target == "f32" else stored

    return narrow
