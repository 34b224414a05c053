"""Integer instructions, against Python's unbounded integers."""

import itertools
import operator
import random

import numpy as np
import pytest

KINDS = ["u16", "s16", "u32", "s32", "u64", "s64"]


def dtype_of(kind):
    return np.dtype(f"{'i' if kind[0] == 's' else 'u'}{int(kind[1:]) // 8}")


def wrap(values, kind):
    return np.array([value % 2 ** int(kind[1:]) for value in values], dtype_of("u" + kind[1:])).view(dtype_of(kind))


def samples(*kinds):
    """Every combination of a few edge cases, then random values of every magnitude. `n` is a small count."""
    generator = random.Random(0)

    def edges(kind):
        return [0, 1, 16, 31, 32, 64] if kind == "n" else [0, 1, -1, 2 ** (int(kind[1:]) - 1), -7]

    def draw(kind):
        if kind == "n":
            return generator.randrange(70)
        return generator.getrandbits(generator.randint(1, int(kind[1:]))) * generator.choice((1, -1))

    rows = [*itertools.product(*map(edges, kinds)), *([draw(kind) for kind in kinds] for _ in range(300))]
    return [
        wrap(column, "u32" if kind == "n" else kind)
        for column, kind in zip(zip(*rows, strict=True), kinds, strict=True)
    ]


def check(apply, text, result, operands, formula):
    expected = wrap([int(formula(*row)) for row in zip(*(column.tolist() for column in operands), strict=True)], result)
    np.testing.assert_array_equal(apply(text, dtype_of(result), *operands), expected)


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "formula"),
    [("add", operator.add), ("sub", operator.sub), ("mul.lo", operator.mul), ("min", min), ("max", max)],
)
def test_arithmetic_wraps(apply, name, formula, kind):
    check(apply, f"{name}.{kind} d, a, b", kind, samples(kind, kind), formula)


@pytest.mark.parametrize("kind", KINDS)
def test_high_half_of_product(apply, kind):
    check(apply, f"mad.hi.{kind} d, a, b, c", kind, samples(*[kind] * 3), lambda a, b, c: (a * b >> int(kind[1:])) + c)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("name", "formula"), [("div", quotient), ("rem", lambda a, b: a - b * quotient(a, b))])
def test_division_rounds_toward_zero(apply, name, formula, kind):
    a, b = samples(kind, kind)
    defined = (b != 0) & ((a != np.iinfo(a.dtype).min) | (b + 1 != 0))
    check(apply, f"{name}.{kind} d, a, b", kind, [a[defined], b[defined]], formula)


@pytest.mark.parametrize("kind", KINDS)
def test_shifts_clamp_their_count(apply, kind):
    check(apply, f"shr.{kind} d, a, b", kind, samples(kind, "n"), operator.rshift)
    check(apply, f"shl.b{kind[1:]} d, a, b", kind, samples(kind, "n"), operator.lshift)


def permute(a, b, selectors):
    source = (b << 32 | a).to_bytes(8, "little")
    nibbles = [selectors >> 4 * i & 15 for i in range(4)]
    return int.from_bytes(bytes(source[n] if n < 8 else 255 * (source[n - 8] > 127) for n in nibbles), "little")


def signed_field(a, start, length):
    field = (a >> start) % 2**length
    return field - 2**length if length and field >> length - 1 else field


def insert(field, base, start, length):
    return base & ~((2**length - 1) << start) | field % 2**length << start


def byte_dot(a, b, c):
    return c + sum(((a >> i & 255 ^ 128) - 128) * (b >> i & 255) for i in (0, 8, 16, 24))


def clamp(value, low, high):
    return max(low, min(high, value))


CASES = [
    ("mul.wide.s32 d, a, b", "s64", "s32 s32", operator.mul),
    ("mul.wide.u16 d, a, b", "u32", "u16 u16", operator.mul),
    ("mad.wide.u32 d, a, b, c", "u64", "u32 u32 u64", lambda a, b, c: a * b + c),
    ("mad.lo.s32 d, a, -3, b", "s32", "s32 s32", lambda a, b: b - 3 * a),
    ("add.sat.s32 d, a, b", "s32", "s32 s32", lambda a, b: clamp(a + b, -(2**31), 2**31 - 1)),
    ("abs.s32 d, a", "s32", "s32", abs),
    ("neg.s64 d, a", "s64", "s64", operator.neg),
    ("dp4a.s32.u32 d, a, b, c", "s32", "u32 u32 s32", byte_dot),
    ("and.b64 d, a, b; xor.b64 d, d, c; not.b64 d, d", "u64", "u64 u64 u64", lambda a, b, c: ~(a & b ^ c)),
    ("or.b16 d, a, 0x0F0F", "u16", "u16", lambda a: a | 0x0F0F),
    ("lop3.b32 d, a, b, c, 0xCA", "u32", "u32 u32 u32", lambda a, b, c: a & b | ~a & c),
    ("shf.l.wrap.b32 d, a, b, c", "u32", "u32 u32 n", lambda a, b, n: (b << 32 | a) << n % 32 >> 32),
    ("shf.r.clamp.b32 d, a, b, c", "u32", "u32 u32 n", lambda a, b, n: (b << 32 | a) >> min(n, 32)),
    ("prmt.b32 d, a, b, c", "u32", "u32 u32 u32", permute),
    ("bfe.u32 d, a, b, c", "u32", "u32 n n", lambda a, start, length: (a >> start) % 2**length),
    ("bfe.s32 d, a, b, c", "s32", "s32 n n", signed_field),
    ("bfe.s64 d, a, b, c", "s64", "s64 n n", signed_field),
    ("bfi.b32 d, a, b, c, e", "u32", "u32 u32 n n", insert),
    ("bfi.b64 d, a, b, c, e", "u64", "u64 u64 n n", insert),
    ("clz.b32 d, a", "u32", "u32", lambda a: 32 - a.bit_length()),
    ("clz.b64 d, a", "u32", "u64", lambda a: 64 - a.bit_length()),
    ("popc.b64 d, a", "u32", "u64", int.bit_count),
    ("brev.b32 d, a", "u32", "u32", lambda a: int(f"{a:032b}"[::-1], 2)),
    ("bfind.s32 d, a", "u32", "s32", lambda a: max(a, ~a).bit_length() - 1),
    ("bfind.shiftamt.u32 d, a", "u32", "u32", lambda a: 32 - a.bit_length() if a else -1),
    ("mov.b64 d, {a, b}", "u64", "u32 u32", lambda a, b: b << 32 | a),
    ("mov.b32 {_, d}, a", "u16", "u32", lambda a: a >> 16),
    ("mov.b64 {%h0, %h1, %h2, %h3}, a; mov.b32 d, {%h2, %h0}", "u32", "u64", lambda a: a >> 32 & 0xFFFF | a << 16),
    ("cvt.s64.s32 d, a", "s64", "s32", int),
    ("cvt.u64.u16 d, a", "u64", "u16", int),
    ("cvt.u32.u64 d, a", "u32", "u64", int),
    ("cvt.s32.s8 d, a", "s32", "u32", lambda a: (a + 128) % 256 - 128),
    ("cvt.sat.s8.s32 d, a", "s32", "s32", lambda a: clamp(a, -128, 127)),
    ("cvt.sat.u32.s64 d, a", "u32", "s64", lambda a: clamp(a, 0, 2**32 - 1)),
    (
        "cvt.pack.sat.s8.s32.b32 d, a, b, c",
        "u32",
        "s32 s32 u32",
        lambda a, b, c: c << 16 | clamp(a, -128, 127) % 256 << 8 | clamp(b, -128, 127) % 256,
    ),
    ("setp.lt.s32 %p1, a, b; selp.b32 d, a, 5, %p1", "s32", "s32 s32", lambda a, b: a if a < b else 5),
    ("setp.hs.u64 %p1, a, b; selp.b32 d, 1, 0, %p1", "u32", "u64 u64", operator.ge),
    ("set.le.u32.s32 d, a, b", "s32", "s32 s32", lambda a, b: -(a <= b)),
    (
        "setp.lt.s32 %p1, c, 0; setp.gt.and.s32 %p2|%p3, a, b, !%p1; selp.b32 d, 1, 0, %p2; @%p3 add.u32 d, d, 2",
        "u32",
        "s32 s32 s32",
        lambda a, b, c: 0 if c < 0 else 1 if a > b else 2,
    ),
    (
        "setp.lt.s32 %p1, a, 0; setp.ne.s32 %p2, b, 0; xor.pred %p1, %p1, %p2; selp.b32 d, 1, 0, %p1",
        "u32",
        "s32 s32",
        lambda a, b: (a < 0) != (b != 0),
    ),
]


@pytest.mark.parametrize(
    ("text", "formula"),
    [
        ("add.cc.u32 %r1, %r1, %r3; addc.cc.u32 %r2, %r2, %r4; addc.u32 %r5, 0, 0", lambda a, b: a + b >> 32),
        ("sub.cc.u32 %r1, %r1, %r3; subc.cc.u32 %r2, %r2, %r4; subc.u32 %r5, 0, 0", lambda a, b: a - b >> 32),
        (
            "mad.lo.cc.u32 %r2, %r1, %r2, %r3; mov.b64 {_, %r6}, a; madc.hi.u32 %r5, %r1, %r6, %r4",
            lambda a, b: (a % 2**32) * (a >> 32) + b,
        ),
    ],
    ids=["add", "sub", "mad"],
)
def test_carry_chains(apply, text, formula):
    text = f"mov.b64 {{%r1, %r2}}, a; mov.b64 {{%r3, %r4}}, b; {text}; mov.b64 d, {{%r2, %r5}}"
    check(apply, text, "u64", samples("u64", "u64"), formula)


@pytest.mark.parametrize(("text", "result", "kinds", "formula"), CASES, ids=[case[0][:30] for case in CASES])
def test_instruction(apply, text, result, kinds, formula):
    check(apply, text, result, samples(*kinds.split()), formula)
