"""Floating-point arithmetic and conversions, against exact fractions and torch's own casts."""

import itertools
import math
import operator
from fractions import Fraction

import numpy as np
import pytest
import torch

TORCH = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
INTEGRAL = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}
SPECIALS = [0.0, -0.0, 1.0, -1.0, 2.5, 1e-40, -1e-40, 3e38, math.inf, -math.inf, math.nan]


def stored(values, kind):
    """Values as the bits of a format."""
    tensor = torch.as_tensor(np.array(values, np.float64)).to(TORCH[kind])
    return tensor.view(torch.uint8).numpy().view(f"u{tensor.element_size()}")


def value(bits, kind):
    return torch.from_numpy(bits.copy().view(np.uint8)).view(TORCH[kind]).double().numpy()


def rounded(exact, kind, mode):
    """A fraction rounded once into a format."""
    info = torch.finfo(TORCH[kind])
    step = Fraction(2) ** (math.frexp(max(abs(exact), info.tiny))[1] - 1) * Fraction(info.eps)
    if abs(exact) >= info.tiny and abs(exact) * Fraction(info.eps) < step:
        step /= 2  # frexp rounded its argument up to a power of two.
    result = INTEGRAL[mode](exact / step) * step
    if abs(result) <= info.max:
        return float(result)
    overflows = mode in ("rn", "rp" if exact > 0 else "rm")
    return math.copysign(math.inf if overflows else info.max, exact)


def scattered(seed, count=400, spread=12):
    generator = np.random.default_rng(seed)
    return generator.standard_normal(count) * 2.0 ** generator.integers(-spread, spread, count)


def special_pairs():
    return np.array(list(itertools.product(SPECIALS, repeat=2)), np.float32).T


def assert_same(actual, expected):
    """Equal, down to the sign of zero. Any NaN will do for another."""
    np.testing.assert_array_equal(actual, expected)
    zeros = np.asarray(expected) == 0
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(np.asarray(expected)[zeros]))


FORMULAS = {
    "add": (operator.add, 2),
    "sub": (operator.sub, 2),
    "mul": (operator.mul, 2),
    "div": (operator.truediv, 2),
    "fma": (lambda a, b, c: a * b + c, 3),
}


@pytest.mark.parametrize(
    ("name", "mode", "kind"),
    [
        *itertools.product(FORMULAS, INTEGRAL, ["f32"]),
        *itertools.product(FORMULAS, ["rn"], ["f64"]),
        *itertools.product(["add", "sub", "mul", "fma"], ["rn"], ["f16x2", "bf16x2"]),
        ("fma", "rn", "f16"),
        ("mul", "rn", "bf16"),
    ],
)
def test_arithmetic_rounds_once(apply, name, mode, kind):
    (formula, arity), element = FORMULAS[name], kind.removesuffix("x2")
    operands = [stored(scattered(seed), element) for seed in range(arity)]
    rows = zip(*(value(operand, element) for operand in operands), strict=True)
    expected = [rounded(formula(*map(Fraction, row)), element, mode) for row in rows]
    words = [operand.view(np.uint32) if kind.endswith("x2") else operand for operand in operands]
    result = apply(f"{name}.{mode}.{kind} d, {', '.join('abc'[:arity])}", words[0].dtype, *words)
    np.testing.assert_array_equal(value(result, element), expected)


def test_fma_is_not_rounded_through_float64(apply):
    # The product is 2^-24 - 2^-70, so in float64 the sum would fall on a tie, and then go up to the even neighbour.
    a, b, c = (np.float32([x]) for x in (2**-24 * (1 + 2**-23), 1 - 2**-23, 1 + 2**-23))
    assert apply("fma.rn.f32 d, a, b, c", np.float32, a, b, c) == c


def test_cancellation_gives_negative_zero_when_rounding_down(apply):
    x = np.float32([1.5])
    assert_same(apply("sub.rm.f32 d, a, b", np.float32, x, x), [-0.0])
    assert_same(apply("sub.rp.f32 d, a, b", np.float32, x, x), [0.0])


def flushed(x):
    return np.where(np.abs(x) < 2.0**-126, np.copysign(0, x), x)


def extremum(pick, keeps_nan):
    def one(a, b):
        numbers = [x for x in (a, b) if not math.isnan(x)]
        if len(numbers) < 1 + keeps_nan:
            return math.nan
        return pick(numbers, key=lambda x: (x, math.copysign(1, x)))

    return lambda a, b: np.array(list(map(one, a, b)))


@pytest.mark.parametrize(
    ("text", "formula"),
    [
        ("min.f32 d, a, b", extremum(min, False)),
        ("max.f32 d, a, b", extremum(max, False)),
        ("min.NaN.f32 d, a, b", extremum(min, True)),
        ("max.NaN.f32 d, a, b", extremum(max, True)),
        ("mul.ftz.f32 d, a, b", lambda a, b: flushed(flushed(a) * flushed(b))),
        ("add.sat.f32 d, a, b", lambda a, b: np.clip(np.nan_to_num(a + b, nan=0), 0, 1) + 0),
        ("div.rn.f32 d, a, b", np.divide),
        ("sqrt.rn.f32 d, a", lambda a, b: np.sqrt(a)),
        ("rcp.rn.f32 d, a", lambda a, b: 1 / a),
        ("abs.f32 d, a; neg.f32 d, d", lambda a, b: -np.abs(a)),
        ("copysign.f32 d, a, b", lambda a, b: np.copysign(b, a)),
        ("add.f32 d, a, 0f3FC00000; mul.f32 d, d, 0.25", lambda a, b: (a + 1.5) * 0.25),
        ("cvt.rni.f32.f32 d, a", lambda a, b: np.rint(a)),
        ("cvt.rmi.f32.f32 d, a", lambda a, b: np.floor(a)),
        ("cvt.sat.f32.f32 d, a", lambda a, b: np.clip(np.nan_to_num(a, nan=0), 0, 1) + 0),
    ],
)
def test_special_values(apply, text, formula):
    a, b = special_pairs()
    with np.errstate(all="ignore"):
        assert_same(apply(text, np.float32, a, b), formula(a, b))


@pytest.mark.parametrize("kind", ["f16", "bf16"])
def test_packed_maximum_of_magnitudes(apply, kind):
    a, b = (stored([*column, 0], kind) for column in special_pairs())
    result = apply(f"abs.{kind}x2 d, a; max.{kind}x2 d, d, b", np.uint32, a.view(np.uint32), b.view(np.uint32))
    assert_same(value(result, kind), extremum(max, False)(np.abs(value(a, kind)), value(b, kind)))


@pytest.mark.parametrize("unordered", [False, True])
@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_comparisons_with_nan(apply, name, unordered):
    a, b = special_pairs()
    expected = np.where(np.isnan(a) | np.isnan(b), unordered, getattr(operator, name)(a, b))
    result = apply(f"setp.{name}{'u' * unordered}.f32 %p1, a, b; selp.b32 d, 1, 0, %p1", np.uint32, a, b)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("test", "formula"),
    [
        ("testp.finite.f32 %p1, a", np.isfinite),
        ("testp.infinite.f32 %p1, a", np.isinf),
        ("testp.subnormal.f32 %p1, a", lambda a: (a != 0) & (flushed(a) == 0)),
        ("setp.nan.f32 %p1, a, a", np.isnan),
        ("setp.eq.ftz.f32 %p1, a, 0f00000000", lambda a: flushed(a) == 0),
        ("cvt.rn.bf16.f32 %h0, a; mov.b16 %h1, 0x3F80; setp.gt.bf16 %p1, %h0, %h1", lambda a: a > 1),
    ],
)
def test_classification(apply, test, formula):
    a = np.float32(SPECIALS)
    np.testing.assert_array_equal(apply(f"{test}; selp.b32 d, 1, 0, %p1", np.uint32, a), formula(a))


@pytest.mark.parametrize(
    ("text", "formula", "tolerance"),
    [
        ("ex2.approx.ftz.f32 d, a", np.exp2, 1e-6),
        ("lg2.approx.f32 d, a", np.log2, 1e-6),
        ("sin.approx.f32 d, a", np.sin, 2e-6),
        ("cos.approx.f32 d, a", np.cos, 2e-6),
        ("tanh.approx.f32 d, a", np.tanh, 1e-3),
        ("rsqrt.approx.f32 d, a", lambda a: a**-0.5, 1e-6),
        ("rcp.approx.ftz.f32 d, a", lambda a: 1 / a, 1e-6),
        ("sqrt.approx.f32 d, a", np.sqrt, 1e-6),
        ("div.approx.f32 d, 3.0, a", lambda a: 3 / a, 1e-6),
        ("div.full.f32 d, 3.0, a", lambda a: 3 / a, 1e-6),
    ],
)
def test_approximations(apply, text, formula, tolerance):
    a = np.linspace(0.05, 3, 100, dtype=np.float32)
    np.testing.assert_allclose(apply(text, np.float32, a), formula(a.astype(float)), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("mode", INTEGRAL)
@pytest.mark.parametrize(("target", "source"), [("f16", "f32"), ("bf16", "f32"), ("f32", "f64"), ("f16", "f64")])
def test_narrowing(apply, target, source, mode):
    ties = (np.arange(1, 41) * 2 + 1) * torch.finfo(TORCH[target]).eps / 2 + 1
    a = stored([*scattered(0, spread=30), *ties, *-ties, 65519, 65520, 3.4e38, -3.4e38, 1e-40], source)
    result = apply(f"cvt.{mode}.{target}.{source} d, a", stored([0], target).dtype, a)
    np.testing.assert_array_equal(value(result, target), [rounded(Fraction(x), target, mode) for x in value(a, source)])


@pytest.mark.parametrize("kind", ["f16", "bf16"])
def test_widening_every_code(apply, kind):
    codes = np.arange(2**16, dtype=np.uint16)
    assert_same(apply(f"cvt.f32.{kind} d, a", np.float32, codes), value(codes, kind))


@pytest.mark.parametrize(
    ("modifiers", "kind"),
    [
        *itertools.product(["", ".relu", ".satfinite"], ["f16", "bf16"]),
        *itertools.product([".satfinite"], ["e4m3", "e5m2"]),
    ],
)
def test_packing_puts_the_first_operand_high(apply, modifiers, kind):
    high = np.float32([*scattered(0, spread=18), *np.arange(0, 40, 0.25), *SPECIALS])
    low = high[::-1].copy()
    largest = torch.finfo(TORCH[kind]).max if modifiers == ".satfinite" else math.inf
    expected = np.stack([low, high], axis=1).ravel().clip(0 if modifiers == ".relu" else -largest, largest)
    result = apply(f"cvt.rn{modifiers}.{kind}x2.f32 d, a, b", f"u{2 * TORCH[kind].itemsize}", high, low)
    np.testing.assert_array_equal(value(result, kind), value(stored(expected, kind), kind))


def test_nan_converts_to_all_ones_without_the_sign(apply):
    nan = np.float32([-math.nan])
    assert apply("cvt.rn.satfinite.e4m3x2.f32 d, a, a", np.uint16, nan) == 0x7F7F
    assert apply("cvt.rn.bf16x2.f32 d, a, a", np.uint32, nan) == 0x7FFF7FFF


@pytest.mark.parametrize("kind", ["e4m3", "e5m2"])
def test_unpacking_every_fp8_code(apply, kind):
    codes = np.arange(256, dtype=np.uint8)
    result = apply(f"cvt.rn.f16x2.{kind}x2 d, a", np.uint32, codes.view(np.uint16))
    assert_same(value(result, "f16"), value(codes, kind))


def test_tf32_rounds_ties_away_from_zero(apply):
    a = np.float32([1 + 2**-11, -1 - 2**-11, 1 + 2**-12])
    result = apply("cvt.rna.tf32.f32 d, a; and.b32 d, d, 0xFFFFE000", np.float32, a)
    np.testing.assert_array_equal(result, [1 + 2**-10, -1 - 2**-10, 1])


@pytest.mark.parametrize("mode", INTEGRAL)
@pytest.mark.parametrize(("kind", "dtype"), [("s16", "i2"), ("s32", "i4"), ("u32", "u4"), ("s64", "i8"), ("u64", "u8")])
def test_conversion_to_integers_saturates(apply, kind, dtype, mode):
    a = np.float32([*scattered(0, spread=70), *np.arange(-4, 4, 0.5), 2**31, 2**32, 2**63, -(2**63), 2**64])
    limits = np.iinfo(dtype)
    expected = [max(limits.min, min(limits.max, INTEGRAL[mode](x))) for x in a.tolist()]
    assert apply(f"cvt.{mode}i.{kind}.f32 d, a", dtype, a).tolist() == expected


def test_nan_converts_to_zero_or_the_top_bit(apply):
    nan = np.float32([math.nan])
    assert apply("cvt.rzi.s32.f32 d, a", np.int32, nan) == 0
    assert apply("cvt.rzi.s64.f32 d, a", np.int64, nan) == -(2**63)


@pytest.mark.parametrize("mode", INTEGRAL)
@pytest.mark.parametrize(("kind", "dtype"), [("s32", "i4"), ("s64", "i8"), ("u64", "u8")])
def test_conversion_from_integers_rounds_once(apply, kind, dtype, mode):
    just_past_a_tie = 2**62 + 2**38 + 1
    a = np.append(np.random.default_rng(0).integers(-(2**63), 2**63, 200), just_past_a_tie).astype(dtype)
    expected = [rounded(Fraction(x), "f32", mode) for x in a.tolist()]
    np.testing.assert_array_equal(apply(f"cvt.{mode}.f32.{kind} d, a", np.float32, a), expected)
