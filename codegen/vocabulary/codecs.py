"""Device code for the functions of `ir/codecs.py`, and the division that quantizers use."""

from fuser.codegen.formats import F32, I32
from fuser.codegen.vocabulary.functions import absolute, fmin, maximum, minimum, where
from fuser.codegen.vocabulary.staging import primitive
from fuser.codegen.vocabulary.tile import Tile, instruction

_WHOLE_NUMBERS = 2.0**23
"""Adding this to a small number rounds it to an integer, which the low bits of the sum then hold."""


@primitive
def quotient(x: Tile, scale: Tile) -> Tile:
    """IEEE division, with most of the work done once for each scale, and with no slow path for zeros.

    One correction of x times the correctly rounded reciprocal gives the correctly rounded quotient (Brisebarre, Muller
    and Raina). Both operands are first brought to where the reciprocal and the remainder are normal numbers.
    """
    size = absolute(scale)
    factor = where(size < 2.0**-40, 2.0**64, where(size > 2.0**40, 2.0**-64, Tile.constant(F32, 1)))
    x, scale = x * factor, scale * factor
    inverse = 1 / scale
    estimate = instruction("mul.rn.f32", x, inverse)
    excess = instruction("fma.rn.f32", estimate, scale, -x)
    corrected = instruction("fma.rn.f32", excess, -inverse, estimate)
    return where(corrected == corrected, corrected, estimate)  # Infinities and zero scales leave nothing to correct.


@primitive
def round_to_int(x: Tile) -> Tile:
    return instruction("cvt.rni.s32.f32", x, format=I32)


@primitive
def biased_exponent(x: Tile) -> Tile:
    return x.as_bits_of(I32) >> 23 & 255


@primitive
def power_of_two(exponent: Tile) -> Tile:
    """The lowest is subnormal."""
    return maximum(exponent << 23, 1 << 22).as_bits_of(F32)


@primitive
def from_e2m1(code: Tile) -> Tile:
    """With its fields moved to those of an fp32, the value is short by the difference of the two biases."""
    return ((code & 8) << 28 | (code & 7) << 22).as_bits_of(F32) * 2.0**126


@primitive
def to_e2m1(x: Tile) -> Tile:
    """The grid has three stretches of even steps. Each adds the steps taken along it, and the addition rounds them."""
    code = Tile.constant(F32, _WHOLE_NUMBERS)
    for stretch, steps in enumerate((4, 2, 1)):
        code = instruction("fma.rn.f32", instruction("fma.rn.sat.f32", absolute(x), 0.5, -stretch), steps, code)
    return (code.as_bits_of(I32) | _sign(x)) & 15


@primitive
def to_e2m1_stochastic(x: Tile, random: Tile) -> Tile:
    """As integers, the code lies above the fraction, which the random bits may carry into it."""
    size = fmin(absolute(x), 6)
    bits = size.as_bits_of(I32)
    fixed = where(size < 1, bits & (1 << 23) - 1 | 1 << 23, bits - (126 << 23))
    width = maximum(minimum(149 - (bits >> 23), 24), 22)
    return where(absolute(x) > 0.25, fixed + (random & (1 << width) - 1) >> width, 0) | _sign(x)


def _sign(x: Tile) -> Tile:
    return x.as_bits_of(I32) >> 28 & 8


@primitive
def nibble(byte: Tile, index: Tile) -> Tile:
    return byte >> (index & 1) * 4 & 15


@primitive
def as_nibble(code: Tile, index: Tile) -> Tile:
    return code << (index & 1) * 4
