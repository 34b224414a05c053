"""Splits a fusion into segments, one for each kernel, in the order that they run.

It first fuses all that the graph allows. Wherever a scheduler refuses a segment it makes a cut, and tries again.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import networkx as nx

from fuser.ir import Fusion, Node
from fuser.ir.assembly import Assembly
from fuser.ir.errors import ScheduleError
from fuser.ir.layouts import frame_of
from fuser.ir.node import Strided, View
from fuser.schedulers.choice import Refusal
from fuser.schedulers.extraction import Extraction, Store
from fuser.schedulers.placement import Cuts, Placement, stored_parts
from fuser.schedulers.segment import Buffer, Segment, Window
from fuser.schedulers.stores import Updates, stores_of
from fuser.schedulers.windows import window_of

MAX_MERGED_TENSORS = 12
"""A pointwise kernel holds a tile of each of its tensors in registers, so merging stops at about this many."""


class Schedulers(NamedTuple):
    """What the segmenter asks."""

    takes_epilogue: Callable[[Node], bool]
    refuse: Callable[[Segment], Refusal | None]


@dataclass(frozen=True)
class Segmentation:
    segments: list[Segment]
    outputs: list[Window]


class Undecodable(Exception):
    """A matmul needs a quantized operand's values, not its parts. That takes another graph."""

    def __init__(self, operand: Node, reason: str) -> None:
        self.operand, self.reason = operand, reason


Answer: TypeAlias = Segment | Refusal


def split(
    fusion: Fusion, arguments: Mapping[Node, Buffer], layouts: Mapping[Node, Strided], schedulers: Schedulers
) -> Segmentation:
    """`arguments` has a buffer for each tensor input, and `layouts` the strides that outputs must have."""
    given = {**layouts, **{x: buffer.layout for x, buffer in arguments.items()}}
    cuts: dict[tuple[Node, Node | None], str] = {}
    updates, is_staged = Updates(fusion.updates, arguments), False
    while True:
        placement = Placement(fusion, updates.values, given, schedulers.takes_epilogue, cuts)
        attempt = _Attempt(fusion, arguments, placement, schedulers)
        stores, copies = updates.staged(attempt.buffers) if is_staged else (updates.direct(attempt.buffers), [])
        answers = attempt.answers(stores)
        segments = [answer for answer in answers.values() if isinstance(answer, Segment)]
        unsettled: set[Node | None] = set()
        for kernel, answer in answers.items():
            if isinstance(answer, Refusal):
                # Cutting a kernel changes the blocks that its readers get, which may be all that was wrong with them.
                # No others wait, since a chain of them would take one attempt for each link.
                may_wait = answer.fold is None and (answer.is_decoding or kernel.unstrided())
                if not may_wait or unsettled.isdisjoint(node for node, _ in kernel.loads()):
                    cuts |= _cut(kernel, answer, placement, cuts)
                unsettled |= {store.provides for store in kernel.stores}
        if len(segments) == len(answers):
            if is_staged or updates.are_safe_in(segments):
                return Segmentation(segments + copies, [window_of(x, attempt.buffers) for x in fusion.outputs])
            is_staged = True


def _cut(kernel: Extraction, refusal: Refusal, placement: Placement, cuts: Cuts) -> Cuts:
    """The least that is left to give up: the reduction at fault, any other, or windows that are not strided."""
    if refusal.is_decoding:
        raise Undecodable(min(kernel.quantized_operands(), key=lambda x: x.numel), refusal.reason)
    # The placement also knows the reductions that made no fold, and those that the refusal came before.
    placed = placement.reductions.get(kernel.anchor, []) if kernel.anchor else []
    suspects = [*kernel.reductions[refusal.fold :][: refusal.fold is not None], *reversed(placed)]
    options = [[(node, kernel.anchor)] for node in suspects] + [[(node, None) for node in kernel.unstrided()]]
    for option in options:
        if untried := [cut for cut in option if cut not in cuts]:
            return dict.fromkeys(untried, refusal.reason)
    raise ScheduleError(f"no kernel can compute {kernel.stores[0].value}: {refusal.reason}")


class _Attempt:
    """The kernels of one placement."""

    def __init__(
        self, fusion: Fusion, arguments: Mapping[Node, Buffer], placement: Placement, schedulers: Schedulers
    ) -> None:
        self._name, self._placement, self._refuse = fusion.name, placement, schedulers.refuse
        results, stored = {x.base for x in fusion.outputs}, [x for x in placement.nodes if x in placement.stored]
        self.buffers = dict(arguments)
        self.buffers |= {x: Buffer("out" if x in results else "temp", x.dtype, placement.layouts[x]) for x in stored}
        self._stores = [store for x in stored if x.numel for store in stores_of(x, placement.stored[x], self.buffers)]

    def answers(self, updates: Sequence[Store]) -> dict[Extraction, Answer]:
        """Each kernel in order, with its segment or the reason that it has none. Neighbours merge where they can."""
        answers: dict[Extraction, Answer] = {}
        for kernel in self._ordered([*self._stores, *updates]):
            last = next(reversed(answers), None)
            if last and _is_worth_merging(last, kernel):
                merged = self._kernel([*last.stores, *kernel.stores], last.anchor or kernel.anchor)
                if isinstance(answer := self._ask(merged), Segment) and not _races_on_a_number(merged, answer):
                    del answers[last]
                    answers[merged] = answer
                    continue
            answers[kernel] = self._ask(kernel)
        return answers

    def _kernel(self, stores: Sequence[Store], anchor: Node | None) -> Extraction:
        return Extraction(self._placement, self.buffers, stores, anchor)

    def _ask(self, kernel: Extraction) -> Answer:
        segment = kernel.segment(self._name)
        return segment if isinstance(segment, Refusal) else self._refuse(segment) or segment

    def _ordered(self, stores: Sequence[Store]) -> list[Extraction]:
        """A kernel for each anchor and for each other store, with producers before their readers."""
        groups: dict[object, list[Store]] = {}
        for store in stores:
            groups.setdefault(self._placement.writer_of(store.value, store.provides) or id(store), []).append(store)
        kernels = [self._kernel(own, key if isinstance(key, Node) else None) for key, own in groups.items()]

        graph = nx.DiGraph()  # Its nodes are kernels, and the values that pass between them.
        graph.add_nodes_from(kernels)
        graph.add_edges_from((kernel, x.provides) for kernel in kernels for x in kernel.stores if x.provides)
        graph.add_edges_from((x, kernel) for kernel in kernels for x, _ in kernel.loads())

        def earliest(x: Extraction | Node) -> int:
            return -1 if isinstance(x, Node) else (x.anchor or x.stores[0].value).serial

        return [x for x in nx.lexicographical_topological_sort(graph, key=earliest) if isinstance(x, Extraction)]


def _races_on_a_number(kernel: Extraction, segment: Segment) -> bool:
    """Whether one thread would overwrite a number that all of them read."""
    numbers = {store.window.buffer for store in kernel.stores if store.value.numel == 1 < kernel.size}
    return any(window.buffer in numbers for window in segment.reads.values())


def _is_computed(node: Node) -> bool:
    return not isinstance(node.op, View | Assembly)


def _is_worth_merging(first: Extraction, second: Extraction) -> bool:
    """Pointwise work joins its like, or a reduction that walks the same tensors. A single number joins anything."""
    loads, later_loads, written = set(first.loads()), set(second.loads()), {x.provides for x in first.stores}
    # The merged kernel recomputes what the second would have loaded.
    shared = [(node, elsewhere) for node, elsewhere in later_loads if node in written]
    if first.is_scalar != second.is_scalar:
        is_recomputable = first.is_scalar and not (
            second.matmul and written & {part.base for x in second.matmul.inputs for part in stored_parts(x)}
        )
        return first.takes_more and second.takes_more and all(is_recomputable and _is_computed(x) for x, _ in shared)
    if first.matmul or second.matmul or (first.anchor and second.anchor) or first.size != second.size:
        return False
    if len(loads | later_loads) + len(first.stores) >= MAX_MERGED_TENSORS:
        return False
    if any(elsewhere or first.anchor or not _is_computed(node) for node, elsewhere in shared):
        return False
    if first.anchor or second.anchor:
        return bool(shared) or any(not elsewhere and x.numel == first.size for x, elsewhere in loads & later_loads)
    layouts = [frame_of(max(x.stores, key=lambda store: store.value.numel).window.layout) for x in (first, second)]
    return layouts[0].shape == layouts[1].shape and layouts[0].order == layouts[1].order
