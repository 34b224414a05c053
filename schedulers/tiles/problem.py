"""Chooses the two axes that tiles span, and says what a segment's reductions ask of the tiles."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from fuser.ir import Node
from fuser.ir.blocks import WHOLE
from fuser.ir.node import Input, Strided
from fuser.schedulers.access import TileProgram
from fuser.schedulers.choice import Refusal
from fuser.schedulers.folds import downstream_of_folds, fold_nodes, outputs_by_stage
from fuser.schedulers.segment import Buffer, Segment, Window, unique_name


@dataclass(frozen=True)
class Problem:
    """A segment of shape (*batch, rows, columns)."""

    segment: Segment
    streams: bool
    """Whether results can be accumulated tile by tile. Otherwise threads hold each reduced block all at once."""

    @cached_property
    def program(self) -> TileProgram:
        return TileProgram.of(self.segment)

    @cached_property
    def reduced(self) -> list[int]:
        """The axes that some reduction spans, counted from the end."""
        rank = len(self.segment.shape)
        return [axis for axis in range(-rank, 0) if any(fold.block[axis] == WHOLE for fold in self.segment.folds)]

    @property
    def axis(self) -> int | None:
        """The tiles' longest reduced axis, 0 or 1. Clusters lie along it, and a streaming kernel loops over it."""
        axes = [axis for axis in reversed(self.reduced) if axis >= -2]
        return max(axes, key=self.segment.shape.__getitem__) + 2 if axes else None


def analyse(segment: Segment) -> Problem | Refusal:
    groups, streams = segment.coalesced_axes(), _can_stream(segment)

    def is_reduced(group: list[int]) -> bool:
        return any(fold.block[group[-1]] == WHOLE for fold in segment.folds)

    def must_be_tiled(group: list[int]) -> bool:
        axis = group[-1]
        sizes = [*(fold.block[axis] for fold in segment.folds), *(window.block(axis) for window in segment.windows)]
        return max(sizes) > 1 or (is_reduced(group) and not streams)

    def merit(group: list[int]) -> tuple[bool, bool, bool, int]:
        """The tile's other axis is the one that a transposed input is contiguous along, or else the longest."""
        reads = (window for window in segment.reads.values() if not window.blocks)
        transposes = any(w.strides[group[-1]] == 1 and w.strides[columns[-1]] > 1 for w in reads)
        first_reduced = is_reduced(group) and not is_reduced(columns)
        return group in forced, first_reduced, transposes, math.prod(segment.shape[axis] for axis in group)

    forced = list(filter(must_be_tiled, groups))
    if len(forced) > 2:
        return Refusal(f"its blocks and reduced axes are {len(forced)} separate runs in memory, and a tile spans two")
    if tiled := next((window for window in segment.windows if window.pitch), None):
        # Its own rows and columns are the tiles', even where it has only one of either.
        rows, columns = (next((x for x in groups if tiled.strides[x[-1]] == n), []) for n in (tiled.pitch, 1))
        if any(group not in (rows, columns) for group in forced):
            return Refusal(f"it works in blocks across the matrices of `{tiled.buffer.name}`, which is tiled")
    else:
        columns = forced[1] if len(forced) == 2 else groups[-1] if groups else []
        rows = max((group for group in groups if group is not columns), key=merit, default=[])
    segment = segment.regrouped([*(group for group in groups if group not in (rows, columns)), rows, columns])
    return Refusal(fault) if (fault := segment.block_fault()) else Problem(segment, streams)


def _can_stream(segment: Segment) -> bool:
    """Whether all reductions span the same whole axes, and nothing needs their results at every index again."""
    blocks = {fold.block for fold in segment.folds}
    if len(blocks) != 1 or WHOLE not in (block := blocks.pop()):
        return False
    body, later = segment.body, downstream_of_folds(segment.body)
    results = [window for window, value in zip(segment.writes.values(), body.outputs, strict=True) if value in later]
    spreads = any(window.strides[axis] for window in results for axis, size in enumerate(block) if size == WHOLE)
    return not spreads and not any(node.inputs[0] in later for node in fold_nodes(body))


def in_two_stages(segment: Segment, counts: dict[int, int], spans: tuple[int, ...]) -> tuple[Segment, Segment]:
    """A segment whose blocks each leave a partial result, and one that combines those.

    Along each reduced axis there are `counts` of them, and the n-th is left by the block that starts at n `spans`.
    """
    body, rank = segment.body, len(segment.shape)
    shape = tuple(counts.get(axis - rank, extent) for axis, extent in enumerate(segment.shape))
    # The reduced axes lie together in memory, on the side that keeps the columns contiguous.
    order = sorted(range(rank), key=lambda axis: (axis - rank in counts) == (-1 in counts))
    layout = Strided.dense(shape, order)
    blocks = tuple(spans[axis] if axis in counts and axis >= -2 else 1 for axis in range(-rank, 0))

    early, late = (
        {name: body.outputs[i] for i, name in enumerate(segment.writes) if i in part} for part in outputs_by_stage(body)
    )
    writes, reads, substitutes = dict(segment.writes), dict(segment.reads), {}
    for node in fold_nodes(body):
        name, buffer = (
            unique_name("partial", {*reads, *writes, *segment.numbers}),
            Buffer("partial", node.dtype, layout),
        )
        early[name], writes[name] = node, Window(buffer, replace(layout, shape=segment.shape), blocks)
        reads[name], substitutes[node] = Window(buffer, layout), Node(node.op, Node(Input(name, (), node.dtype)))

    def resized(windows: dict[str, Window]) -> dict[str, Window]:
        return {name: replace(w, layout=replace(w.layout, shape=shape)) for name, w in windows.items()}

    reason = f"partial: {math.prod(counts.values())} blocks share each result, and the next kernel combines theirs"
    first = replace(segment, writes=writes, reasons=(reason,)).restricted(early)
    second = replace(segment, shape=shape, reads=resized(reads), writes=resized(writes)).restricted(late, substitutes)
    return first, second.squeezed()
