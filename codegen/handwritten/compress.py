"""The 2:4 compressor.

A thread sorts its words into planes, one for each position in a group, so that the same element of every plane belongs
to the same group. Choosing is then bitwise logic between planes, on up to four groups at once. The two orientations
only differ in how far apart a group's elements are.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import combinations
from typing import NamedTuple

import torch

from fuser.codegen.formats import I16, U8, U32
from fuser.codegen.vocabulary import (
    Layout,
    block_index,
    block_sync,
    divide,
    divide_by_inverse,
    i64,
    load,
    minimum,
    overlap_launches,
    prefetch,
    primitive,
    shared_base,
    store,
    strips,
    thread_index,
    where,
)
from fuser.codegen.vocabulary.memory import Pair, words_of
from fuser.codegen.vocabulary.packed import (
    as_masks,
    blend,
    exceeds,
    in_each,
    interleave,
    is_nonzero,
    majority,
    packed,
    scalars,
    unsigned_magnitudes,
    unzip,
)
from fuser.codegen.vocabulary.scattered import copy_out, lower_to, post_bytes
from fuser.codegen.vocabulary.tile import Tile
from fuser.schedulers.compressor import CHUNK, CompressorDesign
from fuser.schedulers.target import Target


class Choice(NamedTuple):
    values: Tile
    nibbles: Tile
    """One in each element."""
    crowded: Tile
    """Masks of the groups that hold more than they keep."""


def two_of_four(planes: Sequence[Tile], held: Sequence[Tile], size: int, step: int) -> Choice:
    """The first two that are held. One by itself is paired with position 3, or with position 0 if it is at 3."""
    (a0, a1, a2, a3), (h0, h1, h2, h3) = planes, held
    second_is_1, second_is_2 = h0 & h1, (h0 | h1) & h2  # The earlier one prevails.
    first = blend(h0, a0, blend(h1, a1, h2 & a2))
    second = blend(second_is_1, a1, blend(second_is_2, a2, h3 & a3))

    ones = in_each(1, size)
    alone = blend(h0, 0xC * ones, blend(h1, 0xD * ones, blend(h2, 0xE * ones, h3 & 0xC * ones)))
    nibbles = blend(second_is_1, 0x4 * ones, alone ^ (second_is_2 & 0x4 * ones))
    return Choice(interleave(first, second, step), nibbles, second_is_1 & h2 | majority(h0, h1, h2) & h3)


def one_of_two(planes: Sequence[Tile], held: Sequence[Tile]) -> Choice:
    (a0, a1), (h0, h1) = planes, held
    return Choice(blend(h0, a0, h1 & a1), blend(h1 & ~h0, 0xE, 0x4), h0 & h1)


def held_masks(planes: Sequence[Tile], dtype: torch.dtype, prunes: bool) -> list[Tile]:
    """Which elements are not zero, and are not pruned. Less its sign, a float is ordered as an integer is."""
    size, counts_top = dtype.itemsize, not dtype.is_floating_point
    flags = [is_nonzero(plane, size, counts_top) for plane in planes]
    if prunes:
        sizes = [unsigned_magnitudes(plane, size) if dtype == torch.int8 else plane for plane in planes]
        wins: list[list[Tile]] = [[] for _ in planes]
        for early, late in combinations(range(len(planes)), 2):
            wins[late].append(exceeds(sizes[late], sizes[early], size, counts_top))
            wins[early].append(~wins[late][-1])
        flags = [flag & (majority(*own) if len(own) > 1 else own[0]) for flag, own in zip(flags, wins, strict=True)]
    return [as_masks(flag, size) for flag in flags]


def kernel_for(design: CompressorDesign, target: Target) -> Callable[..., None]:
    format, transposed, overlaps = design.format, design.transposed, target.overlaps_launches
    size, group, row_bytes = format.itemsize, format.group, format.row_bytes
    (threads_down, threads_across), repeats, run = design.threads, design.repeats, design.run
    step = CHUNK if transposed else size
    """The bytes between neighbours in a group, among a thread's words."""

    unit = {1: U8, 2: I16, 4: U32}[design.unit_bytes]
    vector, units = design.access_bytes // unit.bytes, CHUNK // unit.bytes
    loaded = strips(design.threads, units, (repeats, 1))
    kept_lines, kept_words = (repeats // 2, 4) if transposed else (repeats, 2)
    kept = strips(design.threads, kept_words, (kept_lines, 1))

    (tiles, bands), band_pitch = design.staging.shape[:2], design.staging.strides[1]
    staged_chunks = tiles * bands * row_bytes
    assert staged_chunks <= math.prod(design.threads)

    def every(columns: int) -> list[tuple[int, int]]:
        """The rows and columns of a thread's elements, in its words' order, at multiples of this many columns."""
        places = map(design.oriented, Layout(tuple(range(repeats)), tuple(range(run))).positions)
        return [(row, column) for row, column in places if column % columns == 0]

    @primitive
    def choose(tile: Tile) -> tuple[Tile, Tile, Tile]:
        words = packed(words_of(tile, loaded))
        halves = unzip(words, 2 * step) if group == 4 else [words]
        planes = [plane for half in halves for plane in unzip(half, step)]
        held = held_masks(planes, format.stored_dtype, design.prunes)
        values, nibbles, crowded = two_of_four(planes, held, size, step) if group == 4 else one_of_two(planes, held)
        return Tile(U32, kept, values.registers), nibbles, reduce(operator.or_, scalars(crowded)) != 0

    @primitive
    def post(nibbles: Tile, within: Pair, origin: Pair, extents: Pair) -> None:
        """`within` is the thread's origin in its block."""
        if group == 2:  # Padding reads as empty groups, but its nibble is 0 even where theirs is not.
            rows, columns = (extent - minimum(start, extent) for start, extent in zip(origin, extents, strict=True))
            each = zip(scalars(nibbles), every(group), strict=True)
            nibbles = packed([where((rows > i) & (columns > k), nibble, 0).scalar for nibble, (i, k) in each])
        even, odd = unzip(nibbles, step)
        offsets = [design.staged_at(*place) for place in every(2 * group)]
        post_bytes(shared_base() + design.staged_at(*within), odd * 16 + even, size, offsets)

    @primitive
    def oriented(line: Tile, place: Tile) -> Pair:
        return design.oriented((line, place))

    def compress_sm90(
        a: Tile,
        pitch: Tile,
        lines: Tile,
        length: Tile,
        values: Tile,
        value_lines: Tile,
        value_words: Tile,
        metadata: Tile,
        all_bands: Tile,
        all_tiles: Tile,
        report: Tile,
        blocks_across: Tile,
        inverse: Tile,
        wave: Tile,
    ) -> None:
        """`pitch` and `length` count units. Unless `report` is null, a thread with a crowded group puts its first row
        there, and the least prevails.
        """
        i, j = divide(thread_index(), threads_across)
        down, across = divide_by_inverse(block_index(), blocks_across, inverse)
        strip, chunk = down * threads_down + i, across * threads_across + j
        source, start = (a, pitch, 1), (strip * repeats, chunk * units)
        if overlaps:
            if block_index() < wave:  # These may start under the previous kernel, and can warm L2 until that ends.
                prefetch(unit, source, loaded, start, (lines, length))
            overlap_launches()

        chosen, nibbles, is_crowded = choose(load(unit, vector, source, loaded, start, (lines, length)))
        destination, place = (values, i64(value_words), 1), (strip * kept_lines, chunk * kept_words)
        store(chosen, kept_words, destination, kept, place, (value_lines, value_words))
        origin = oriented(strip * repeats, chunk * run)
        post(nibbles, oriented(i * repeats, j * run), origin, oriented(lines, length))
        if is_crowded & (report != 0):
            lower_to(report, origin[0])

        block_sync()
        if thread_index() < staged_chunks:  # A band has as many chunks as one of its rows has bytes.
            own, part = divide(thread_index(), row_bytes)
            own_tile, own_band = divide(own, bands)
            block_row, block_column = oriented(down, across)
            tile, band = block_column * tiles + own_tile, block_row * bands + own_band
            if (tile < all_tiles) & (band < all_bands):
                to = metadata + ((i64(tile) * i64(all_bands) + i64(band)) * row_bytes + i64(part)) * CHUNK
                copy_out(to, shared_base() + own * band_pitch + part * CHUNK)

    return compress_sm90
