"""Reductions: within a thread, then by shuffles within a warp, then through shared memory. The order is fixed."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from llvmlite import ir

from fuser.codegen.formats import I32, I64, U32, Format
from fuser.codegen.vocabulary.convert import convert
from fuser.codegen.vocabulary.functions import where
from fuser.codegen.vocabulary.layout import SCALAR, Layout, in_blocks
from fuser.codegen.vocabulary.memory import Pair, tile_of, words_of
from fuser.codegen.vocabulary.staging import Primitive, primitive
from fuser.codegen.vocabulary.threads import (
    block_sync,
    block_threads,
    butterfly,
    cluster_sync,
    shared_base,
    thread_index,
)
from fuser.codegen.vocabulary.tile import WORD, Tile, ptx
from fuser.ir.blocks import identity
from fuser.schedulers.choice import next_power_of_two
from fuser.schedulers.teams import WARP, Team

Place: TypeAlias = tuple[Layout, Pair, Pair]
"""A thread's layout and origin, and the extents of the space."""


@primitive
def fold(function: Primitive, tile: Tile, team: Team, place: Place) -> Tile:
    """Combine each block's elements. Every thread that holds a part of a block gets its result."""
    return fold_team(function, fold_own(function, tile, team, place), team)


@primitive
def neutral(function: Primitive, format: Format, team: Team, layout: Layout) -> Tile:
    """What `fold_own` would give for no elements."""
    layout = in_blocks(layout, team.block)
    return Tile(format, layout, Tile.constant(format, identity(function.name, format.dtype)).elements(layout))


@primitive
def fold_own(function: Primitive, tile: Tile, team: Team, place: Place) -> Tile:
    """Combine the thread's own elements of each block, leaving out those beyond the extents."""
    layout, origin, extents = place
    left = [convert(I32 if n.format == U32 else I64, n - start) for start, n in zip(origin, extents, strict=True)]
    result, nothing = in_blocks(layout, team.block), identity(function.name, tile.format.dtype)
    blocks: list[dict[tuple[int, ...], list[Tile]]] = [{} for _ in result.positions]
    for position, index, element in zip(
        layout.positions, layout.indices_in(result), tile.elements(layout), strict=True
    ):
        first = tuple(offset // mask * mask if mask else 0 for offset, mask in zip(position, team.masks, strict=True))
        blocks[index].setdefault(first, []).append(Tile(tile.format, SCALAR, [element]))

    def masked(first: Sequence[int], elements: Sequence[Tile]) -> Tile:
        total = _pairwise(function, elements)
        for offset, room, mask in zip(first, left, team.masks, strict=True):
            total = where(room > offset, total, nothing) if mask else total
        return total

    totals = [_pairwise(function, [masked(*part) for part in block.items()]) for block in blocks]
    return Tile(tile.format, result, [total.scalar for total in totals])


@primitive
def fold_team(function: Primitive, tile: Tile, team: Team) -> Tile:
    """Combine what the threads of a team hold. All of the block's threads must call this, and the cluster's."""
    (down, across), thread = team.lanes, thread_index()
    distances = [1 << i for i in range(across.bit_length() - 1)] + [
        team.across << i for i in range(down.bit_length() - 1)
    ]
    tile = _in_warp(function, tile, distances)
    rank = thread // team.across % down * across + thread % across
    words = len(_words(tile))
    own = shared_base() + team.scratch + thread * (4 * words)

    if team.warps != (1, 1):
        (high, wide), row_step = team.warps, max(team.across, WARP)
        first = own - (thread // row_step % high * row_step + thread // WARP % wide * WARP) * (4 * words)
        _post(own, tile)
        block_sync()
        tile = _gather(
            function,
            tile,
            high * wide,
            rank,
            distances,
            lambda n: _fetch("shared", first + (n // wide * row_step + n % wide * WARP) * (4 * words), tile),
        )
        own += block_threads() * (4 * words)
    if team.cluster > 1:
        _post(own, tile)
        cluster_sync()
        remote = "mapa.shared::cluster.u32 {out}, {0}, {1};"
        tile = _gather(
            function,
            tile,
            team.cluster,
            rank,
            distances,
            lambda n: _fetch("shared::cluster", Tile.from_ptx(remote, own, n), tile),
        )
    return tile


def _pairwise(function: Primitive, tiles: Sequence[Tile]) -> Tile:
    half = len(tiles) // 2
    return function(_pairwise(function, tiles[:half]), _pairwise(function, tiles[half:])) if half else tiles[0]


def _in_warp(function: Primitive, tile: Tile, distances: Sequence[int]) -> Tile:
    for distance in distances:
        tile = function(tile, _like(tile, [butterfly(word, distance) for word in _words(tile)]))
    return tile


def _gather(
    function: Primitive, like: Tile, count: int, rank: Tile, distances: Sequence[int], fetch: Callable[[Tile], Tile]
) -> Tile:
    """Combine `count` posted tiles. The team's lanes, each with its `rank`, share the fetching and then shuffle."""
    lanes = 1 if count <= 4 else min(next_power_of_two(count), 1 << len(distances))
    parts = []
    for first in range(0, count, lanes):
        n = rank % lanes + first
        if first + lanes <= count:
            parts.append(fetch(n))
        else:
            parts.append(where(n < count, fetch(where(n < count, n, 0)), identity(function.name, like.format.dtype)))
    return _in_warp(function, _pairwise(function, parts), distances[: lanes.bit_length() - 1])


def _words(tile: Tile) -> list[ir.Value]:
    return words_of(tile, tile.layout, min(32, tile.format.bits))


def _like(tile: Tile, words: Sequence[ir.Value]) -> Tile:
    return tile_of(tile.format, tile.layout, words, min(32, tile.format.bits))


def _vectors(count: int) -> tuple[int, str]:
    vector = next(n for n in (4, 2, 1) if count % n == 0)
    return vector, f".v{vector}.b32" if vector > 1 else ".b32"


def _post(address: Tile, tile: Tile) -> None:
    words = _words(tile)
    vector, suffix = _vectors(len(words))
    for i in range(0, len(words), vector):
        ptx(f"st.shared{suffix} [{{0}}+{{1}}], {{{{{{2}}}}}};", address, 4 * i, words[i : i + vector])


def _fetch(space: str, address: Tile, like: Tile) -> Tile:
    count = len(_words(like))
    vector, suffix = _vectors(count)
    text = f"ld.{space}{suffix} {{{{{{out}}}}}}, [{{0}}+{{1}}];"
    return _like(like, [x for i in range(0, count, vector) for x in ptx(text, address, 4 * i, returns=[WORD] * vector)])
