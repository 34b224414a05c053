"""Matrix instructions. Fragment layouts are written out here as index formulas, one element at a time.

Operands are small integers, so every sum is exact whatever the order or width of the hardware's additions.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.simulator.harness import copy_shared, load_row, registers, store_row, swizzled

DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "tf32": torch.float32,
    "f32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "s8": torch.int8,
    "u8": torch.uint8,
    "s32": torch.int32,
}


def matrix(rows, columns, kind):
    low, high = {"s8": (-128, 128), "u8": (0, 256)}.get(kind, (-3, 4))
    return torch.randint(low, high, (rows, columns)).double()


def fragment(values, kind, threads, place):
    """What each thread holds. `place(quad, member, i)` is where a warp finds element i, within its 16 rows."""
    thread, i = torch.arange(threads)[:, None], torch.arange(values.numel() // threads)
    row, column = place(thread % 32 // 4, thread % 4, i)
    return values[row + thread // 32 * 16, column].to(DTYPES[kind])


def a_fragment(a, kind):
    n = 4 // DTYPES[kind].itemsize
    return fragment(a, kind, 2 * len(a), lambda q, t, i: (q + 8 * (i // n % 2), n * t + i % n + 4 * n * (i // (2 * n))))


def b_fragment(b, kind):
    n = 4 // DTYPES[kind].itemsize
    return fragment(b, kind, 32, lambda q, t, i: (n * t + i % n + 4 * n * (i // n), q))


def c_fragment(c, kind):
    return fragment(c, kind, 2 * len(c), lambda q, t, i: (q + 8 * (i // 2 % 2), 2 * t + i % 2 + 8 * (i // 4)))


def words_in(tensor):
    return tensor[0].nbytes // 4


@pytest.mark.parametrize(("count", "trans"), list(itertools.product([1, 2, 4], ["", ".trans"])))
def test_ldmatrix_and_stmatrix(launch, count, trans):
    # Lanes point at the rows in reverse, so that the addresses matter.
    shape = f"sync.aligned.m8n8.x{count}{trans}.shared.b16"
    body = f"""
        {copy_shared("x", 128 * count, 32, to_shared=True)}
        not.b32 %r1, lane; and.b32 %r1, %r1, {8 * count - 1}; mad.lo.u32 %r1, %r1, 16, base;
        ldmatrix.{shape} {registers(4, count)}, [%r1];
        {store_row("held", 4, count)}
        bar.sync 0;
        and.b32 %r1, lane, {8 * count - 1}; mad.lo.u32 %r1, %r1, 16, base;
        stmatrix.{shape} [%r1], {registers(4, count)};
        bar.sync 0;
        {copy_shared("out", 128 * count, 32, to_shared=False)}
    """
    x = torch.arange(64 * count, dtype=torch.int16).view(-1, 8)
    held, out = torch.zeros(32, count, 2, dtype=torch.int16), torch.zeros_like(x)
    launch(body, shared=512, x=x, held=held, out=out)
    matrices = x.flip(0).view(count, 8, 8)
    for lane, register in itertools.product(range(32), range(count)):
        loaded = matrices[register].T if trans else matrices[register]
        assert torch.equal(held[lane, register], loaded[lane // 4, 2 * (lane % 4) :][:2])
    assert torch.equal(out, x.flip(0))


@pytest.mark.parametrize(
    ("k", "kind", "a_kind", "b_kind"),
    [
        (16, "f32", "f16", "f16"),
        (8, "f32", "f16", "f16"),
        (16, "f16", "f16", "f16"),
        (16, "f32", "bf16", "bf16"),
        (8, "f32", "tf32", "tf32"),
        (4, "f32", "tf32", "tf32"),
        (32, "s32", "s8", "u8"),
        (16, "s32", "s8", "s8"),
        (32, "f32", "e4m3", "e5m2"),
    ],
)
def test_mma(launch, k, kind, a_kind, b_kind):
    a, b, c = matrix(16, k, a_kind), matrix(k, 8, b_kind), matrix(16, 8, kind)
    held = {"a": a_fragment(a, a_kind), "b": b_fragment(b, b_kind), "c": c_fragment(c, kind)}
    vectors = {name: (first, words_in(held[name])) for name, first in zip(held, (4, 8, 12), strict=True)}
    operands = ", ".join(registers(*vectors[name]) for name in "cabc")
    body = f"""
        {"".join(load_row(name, *vector) for name, vector in vectors.items())}
        mma.sync.aligned.m16n8k{k}.row.col.{kind}.{a_kind}.{b_kind}.{kind} {operands};
        {store_row("c", *vectors["c"])}
    """
    launch(body, **held)
    assert torch.equal(held["c"], c_fragment(a @ b + c, kind))


class Staged:
    """An operand [M or N, K] in shared memory, as TMA would leave it: in panels that are one swizzle span wide."""

    def __init__(self, values, kind, span, transposed, offset):
        data = (values.T if transposed else values).to(DTYPES[kind]).contiguous().view(torch.uint8)
        self.pitch, self.span, self.transposed, self.offset = span or 16, span, transposed, offset
        self.panel = len(data) * self.pitch
        panels = F.pad(data, (0, -data.shape[1] % self.pitch)).split(self.pitch, dim=1)
        image = swizzled(torch.cat(panels), span)
        self.image = F.pad(image, (0, -len(image) % 1024))

    def descriptor(self, register, k_bytes):
        """PTX that describes the part of the operand from this far along K."""
        if self.transposed:
            start = k_bytes // 2 * self.pitch
        else:
            start = k_bytes // self.pitch * self.panel + k_bytes % self.pitch
        leading, stride = self.panel, 8 * self.pitch
        if self.transposed and not self.span:
            leading, stride = stride, leading
        fields = leading // 16 << 16 | stride // 16 << 32 | [0, 128, 64, 32].index(self.span) << 62
        return f"""add.u32 %r1, base, {self.offset + start}; bfe.u32 %r1, %r1, 4, 14;
            cvt.u64.u32 {register}, %r1; or.b64 {register}, {register}, {fields:#x};"""


def sparsify(kind, k, skip_first_column, empty):
    """A random sparse [64, k] matrix, its stored elements, and the metadata nibble of each group.

    The share `empty` of the groups hold zeros under nibble 0, as the compressor's empty groups and padding do.
    """
    size, kept = (2, 1) if kind == "tf32" else (4, 2)
    order = torch.rand(64, k // size, size)
    order[:, 0, 0] += skip_first_column
    positions = order.argsort()[..., :kept].sort().values
    filled = torch.rand(64, k // size) >= empty
    stored = matrix(64, k // 2, kind) * filled.repeat_interleave(kept, dim=1)
    dense = torch.zeros(64, k // size, size).double().scatter(2, positions, stored.view(64, -1, kept))
    nibbles = 4 + 10 * positions[..., 0] if kind == "tf32" else positions[..., 0] + 4 * positions[..., 1]
    return dense.view(64, k), stored, nibbles * filled


def metadata_words(nibbles, kind, selector):
    """[thread, step]. A thread that the selector passes over holds a valid word that describes some other matrix."""
    words = torch.full((128, 2), 0x44444444)
    for thread, step in itertools.product(range(128), range(2)):
        row, member, groups = thread // 32 * 16 + thread % 32 // 4, thread % 4, nibbles.chunk(2, dim=1)[step]
        if DTYPES[kind].itemsize == 1:
            held = groups[row + 8 * (member % 2)].chunk(2)[member // 2]
        elif member // 2 == selector:
            held = groups[[row, row + 8]].chunk(2, dim=1)[member % 2].flatten()
        else:
            continue
        words[thread, step] = (held << 4 * torch.arange(8)).sum()
    return words.int()


def check_wgmma(
    launch,
    types,
    n=24,
    span=128,
    transposed=(0, 0),
    from_registers=False,
    selector=None,
    sign=1,
    adds=1,
    unread=None,
    empty=0,
):
    """Two products along K. A selector makes them sparse, and `unread` then fills a row of B that A never selects."""
    (kind, a_kind, b_kind), sparse = types.split("."), selector is not None
    size = DTYPES[a_kind].itemsize
    k = (64 if sparse else 32) // size
    a, stored, nibbles = (
        sparsify(a_kind, 2 * k, unread is not None, empty) if sparse else (*[matrix(64, 2 * k, a_kind)] * 2, None)
    )
    b, c = matrix(n, 2 * k, b_kind), matrix(64, n, kind)
    expected = c_fragment(sign * a @ b.T + adds * c, kind)
    if unread is not None:
        b[:, 0] = unread
    staged_a = Staged(stored, a_kind, span, transposed[0], 0)
    staged_b = Staged(b, b_kind, span, transposed[1], len(staged_a.image))
    image, held_c = torch.cat([staged_a.image, staged_b.image]), c_fragment(c, kind)
    accumulator = (20, words_in(held_c))
    immediates = [] if kind == "s32" else [1, sign, *(transposed[from_registers:] if size == 2 else ())]

    setup, products = "", ""
    for step in range(2):
        setup += staged_a.descriptor(f"%rd{step}", 32 * step) + staged_b.descriptor(f"%rd{2 + step}", k * size * step)
        operands = [
            registers(*accumulator),
            registers(4 + 4 * step, 4) if from_registers else f"%rd{step}",
            f"%rd{2 + step}",
            *([f"%r{12 + step}", selector] if sparse else []),
            adds if step == 0 else 1,
            *immediates,
        ]
        products += f"wgmma.mma_async{'.sp' * sparse}.sync.aligned.m64n{n}k{k}.{types} {', '.join(map(str, operands))};"
    body = f"""
        {copy_shared("image", len(image), 128, to_shared=True)}
        fence.proxy.async; bar.sync 0;
        {load_row("a", 4, 8)} {load_row("e", 12, 2)} {load_row("c", *accumulator) if adds else ""} {setup}
        wgmma.fence.sync.aligned; {products} wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
        {store_row("c", *accumulator)}
    """
    metadata = metadata_words(nibbles, a_kind, selector) if sparse else torch.zeros(128, 2, dtype=torch.int32)
    launch(body, threads=128, shared=len(image), image=image, a=a_fragment(stored, a_kind), e=metadata, c=held_c)
    assert torch.equal(held_c, expected)


@pytest.mark.parametrize("transposed", [(0, 0), (0, 1), (1, 0), (1, 1)], ids=str)
@pytest.mark.parametrize("span", [0, 32, 64, 128])
def test_wgmma_layouts(launch, span, transposed):
    check_wgmma(launch, "f32.f16.f16", n=88, span=span, transposed=transposed)


TYPES = ["f32.bf16.bf16", "f16.f16.f16", "f32.tf32.tf32", "f32.e4m3.e5m2", "s32.s8.u8"]


@pytest.mark.parametrize("from_registers", [False, True])
@pytest.mark.parametrize("types", TYPES)
def test_wgmma_types(launch, types, from_registers):
    check_wgmma(launch, types, from_registers=from_registers)


@pytest.mark.parametrize("n", [8, 256])
def test_wgmma_can_negate_and_start_afresh(launch, n):
    check_wgmma(launch, "f32.f16.f16", n=n, sign=-1, adds=0)


@pytest.mark.parametrize("from_registers", [False, True])
@pytest.mark.parametrize("types", TYPES)
def test_sparse_wgmma_types(launch, types, from_registers):
    check_wgmma(launch, types, from_registers=from_registers, selector=0)


@pytest.mark.parametrize(
    ("span", "transposed", "selector"), [(64, (0, 0), 1), (0, (0, 0), 0), (128, (1, 1), 0), (128, (0, 1), 0)], ids=str
)
def test_sparse_wgmma_layouts(launch, span, transposed, selector):
    check_wgmma(launch, "f32.f16.f16", span=span, transposed=transposed, selector=selector)


@pytest.mark.parametrize("types", ["f32.f16.f16", "f32.tf32.tf32", "f32.e4m3.e4m3", "f32.e5m2.e5m2", "s32.s8.s8"])
def test_sparse_wgmma_takes_nibble_0_for_an_empty_group(launch, types):
    """The PTX manual leaves that nibble undefined, so only a GPU can say."""
    check_wgmma(launch, types, selector=0, empty=0.3)


def test_sparse_wgmma_never_reads_what_a_skips(launch):
    check_wgmma(launch, "f32.f16.f16", selector=0, unread=torch.nan)
