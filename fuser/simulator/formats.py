"""PTX's types as NumPy dtypes, and exact rounding into its floating-point formats."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

INTEGERS = tuple(f"{kind}{bits}" for kind in "bsu" for bits in (8, 16, 32, 64))

DTYPES: dict[str, np.dtype] = {
    **{name: np.dtype(f"{'i' if name[0] == 's' else 'u'}{int(name[1:]) // 8}") for name in INTEGERS},
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), np.dtype(np.uint16)),
    **dict.fromkeys(("f16x2", "bf16x2", "tf32"), np.dtype(np.uint32)),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "pred": np.dtype(np.bool_),
}
"""How a register of each type is read. Only f32 and f64 are read as floats; the narrower formats are read as bits."""

ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}


def bits_type(name: str) -> str:
    """The untyped type of the same width."""
    return name if name == "pred" else f"b{8 * DTYPES[name].itemsize}"


@dataclass(frozen=True)
class FloatFormat:
    name: str
    exponent_bits: int
    mantissa_bits: int
    largest: float
    storage: type[np.generic]

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (2 - 2 ** (self.exponent_bits - 1))

    @cached_property
    def _values(self) -> Array:
        """The value of every code of a format of 8 or 16 bits."""
        codes = np.arange(1 << (self.exponent_bits + self.mantissa_bits))
        exponent, fraction = codes >> self.mantissa_bits, codes % (1 << self.mantissa_bits) / (1 << self.mantissa_bits)
        magnitude = np.ldexp((fraction + (exponent > 0)) * self.smallest_normal, np.maximum(exponent - 1, 0))
        special = magnitude > self.largest
        magnitude[special] = np.where(fraction[special] == 0, np.inf, np.nan)
        return np.concatenate([magnitude, -magnitude])

    def decode(self, stored: Array) -> Array:
        """The float64 values of a register's contents."""
        if self.name == "tf32":
            return (stored & np.uint32(0xFFFFE000)).view(np.float32).astype(np.float64)
        return stored.astype(np.float64) if stored.dtype.kind == "f" else self._values.take(stored)

    def encode(self, values: Array, rounding: str = "rn") -> Array:
        """Round float64 values once, and return what a register holds."""
        if self.name == "f64":
            return values
        if rounding != "rn" or self.name not in ("f32", "f16"):
            values = self._round(values, rounding)
        if self.name in ("f32", "tf32"):
            return values.astype(np.float32).view(self.storage)
        sign_bit = 1 << (self.exponent_bits + self.mantissa_bits)
        codes: Array
        if self.name == "f16":
            codes = values.astype(np.float16).view(np.uint16)
        elif self.name == "bf16":
            codes = values.astype(np.float32).view(np.uint32) >> 16
        else:
            codes = np.searchsorted(self._values[:sign_bit], np.abs(values)) + np.signbit(values) * sign_bit
        codes[np.isnan(values)] = sign_bit - 1  # The hardware's one NaN has every bit but the sign set.
        return codes.astype(self.storage, copy=False)

    def flush(self, values: Array) -> Array:
        """Replace subnormals by zeros of the same sign."""
        return np.where(np.abs(values) < self.smallest_normal, values * 0, values)

    def _round(self, values: Array, rounding: str) -> Array:
        exponent = np.frexp(np.maximum(np.abs(values), self.smallest_normal))[1] - (self.mantissa_bits + 1)
        rounded = np.ldexp(ROUNDINGS[rounding](np.ldexp(values, -exponent)), exponent)
        if rounding in ("rn", "rna"):
            return rounded  # Whatever exceeds `largest` becomes infinite when it is narrowed.
        low = -np.inf if rounding == "rm" else -self.largest
        high = np.inf if rounding == "rp" else self.largest
        return np.where(np.isinf(values), values, np.clip(rounded, low, high))


FORMATS = {
    each.name: each
    for each in (
        FloatFormat("f64", 11, 52, float(np.finfo(np.float64).max), np.float64),
        FloatFormat("f32", 8, 23, float(np.finfo(np.float32).max), np.float32),
        FloatFormat("tf32", 8, 10, (2 - 2**-10) * 2.0**127, np.uint32),
        FloatFormat("bf16", 8, 7, (2 - 2**-7) * 2.0**127, np.uint16),
        FloatFormat("f16", 5, 10, 65504.0, np.uint16),
        FloatFormat("e5m2", 5, 2, 57344.0, np.uint8),
        FloatFormat("e4m3", 4, 3, 448.0, np.uint8),
    )
}


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Knuth's error-free sum: the rounded sum, and what rounding lost."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def sum_to_odd(a: Array, b: Array) -> Array:
    """a + b in float64 with the last bit set if it is inexact, so that rounding it again is like rounding once."""
    total, error = two_sum(a, b)
    nudge = (np.abs(error) > 0) & (total.view(np.int64) & 1 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total) if nudge.any() else total
