"""Device code for the functions of `ir/codecs.py`, and the division that quantizers use."""

from functools import reduce

from fuser.codegen.formats import F32, I32, U32
from fuser.codegen.vocabulary.functions import absolute, fmin, maximum, minimum, where
from fuser.codegen.vocabulary.staging import primitive
from fuser.codegen.vocabulary.tile import WORD, Tile, each, instruction, ptx

_WHOLE_NUMBERS = 2.0**23
"""Adding this to a small number rounds it to an integer, which the low bits of the sum then hold."""


@primitive
def quotient(x: Tile, scale: Tile) -> Tile:
    """IEEE division, with most of the work done once for each scale, and with no slow path for zeros.

    One correction of x times the correctly rounded reciprocal gives the correctly rounded quotient (Brisebarre, Muller
    and Raina).
    """
    x, scale, inverse = _in_range(x, scale)
    estimate = instruction("mul.rn.f32", x, inverse)
    excess = instruction("fma.rn.f32", estimate, scale, -x)
    corrected = instruction("fma.rn.f32", excess, -inverse, estimate)
    return where(corrected == corrected, corrected, estimate)  # Infinities and zero scales leave nothing to correct.


def _in_range(x: Tile, scale: Tile, unit: float = 1) -> tuple[Tile, Tile, Tile]:
    """x and `unit` times the scale, moved to where reciprocals and remainders are normal; and that reciprocal."""
    size = absolute(scale)
    factor = where(size < 2.0**-40, 2.0**64, where(size > 2.0**40, 2.0**-64, Tile.constant(F32, 1)))
    scale = scale * factor * unit
    rough = instruction("rcp.approx.ftz.f32", scale)  # With one Newton step, this is how ptxas rounds a reciprocal.
    refined = instruction("fma.rn.f32", rough, instruction("fma.rn.f32", rough, -scale, 1), rough)
    return x * factor, scale, where(refined == refined, refined, rough)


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
    return _e2m1(instruction("mul.rn.sat.f32", absolute(x), 1 / 8), x)


@primitive
def scaled_to_e2m1(x: Tile, scale: Tile) -> Tile:
    """`quotient` and then `to_e2m1`. Saturating instructions take care of infinities for nothing."""
    size, scale, inverse = _in_range(absolute(x), scale, unit=8)
    estimate = instruction("mul.rn.sat.f32", size, inverse)
    excess = instruction("fma.rn.f32", estimate, scale, -size)
    return _e2m1(instruction("fma.rn.sat.f32", excess, -inverse, estimate), x)


def _e2m1(eighth: Tile, sign: Tile) -> Tile:
    """From an eighth of a magnitude of up to 8. The code is the least of three lines, each rounded by its own addition.

    The last only has to cross 6.5 just after 5, and to stay below 7.5.
    """
    slopes = (16, 0), (8, 2), (8 * 0.29999998, 5)
    code = reduce(fmin, (instruction("fma.rn.f32", eighth, slope, _WHOLE_NUMBERS + start) for slope, start in slopes))
    return _with_sign(code.as_bits_of(I32), sign)


@primitive
def to_e2m1_stochastic(x: Tile, random: Tile) -> Tile:
    """As integers, the code lies above the fraction, which the random bits may carry into it."""
    size = fmin(absolute(x), 6)
    bits = size.as_bits_of(I32)
    fixed = where(size < 1, bits & (1 << 23) - 1 | 1 << 23, bits - (126 << 23))
    width = maximum(minimum(149 - (bits >> 23), 24), 22)
    return _with_sign(where(absolute(x) > 0.25, fixed + (random & (1 << width) - 1) >> width, 0), x)


def _with_sign(code: Tile, x: Tile) -> Tile:
    """The low three bits of the code, under the sign of x. The compiler would take two instructions to choose them."""
    top = (x.as_bits_of(U32) >> 28).as_bits_of(I32)
    text = "lop3.b32 {out}, {0}, {1}, 7, 0xE4;"
    return each(lambda low, high: ptx(text, low, high, returns=[WORD], pure=True)[0], code, top)


@primitive
def nibble(byte: Tile, index: Tile) -> Tile:
    return byte >> (index & 1) * 4 & 15


@primitive
def as_nibble(code: Tile, index: Tile) -> Tile:
    return code << (index & 1) * 4
