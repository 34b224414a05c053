"""Orders instructions so that diverged lanes meet again when the earliest ones always run first."""

import heapq
from collections.abc import Sequence


def priorities(successors: Sequence[Sequence[int]]) -> list[int]:
    """Rank each node of a control-flow graph: a join after both its arms, and a loop's exits after its body.

    Position in the text will not do, because compilers move cold blocks to the end.
    """
    forward, back_edges = _split_edges(successors)
    predecessors: list[list[int]] = [[] for _ in successors]
    for node, targets in enumerate(forward):
        for target in targets:
            predecessors[target].append(node)
    depths = _loop_depths(predecessors, back_edges)

    ranks = [0] * len(successors)
    unranked_predecessors = [len(nodes) for nodes in predecessors]
    available, rank = [(0, 0)], 0
    while available:
        _, node = heapq.heappop(available)
        ranks[node] = rank
        rank += 1
        for target in forward[node]:
            unranked_predecessors[target] -= 1
            if not unranked_predecessors[target]:
                heapq.heappush(available, (-depths[target], target))
    return ranks


def _split_edges(successors: Sequence[Sequence[int]]) -> tuple[list[list[int]], dict[int, list[int]]]:
    """A depth-first search's forward edges by source, and its back edges by loop header."""
    forward: list[list[int]] = [[] for _ in successors]
    back_edges: dict[int, list[int]] = {}
    seen, on_path, path = {0}, {0}, [(0, iter(successors[0]))]
    while path:
        node, targets = path[-1]
        target = next(targets, None)
        if target is None:
            on_path.remove(node)
            path.pop()
        elif target in on_path:
            back_edges.setdefault(target, []).append(node)
        else:
            forward[node].append(target)
            if target not in seen:
                seen.add(target)
                on_path.add(target)
                path.append((target, iter(successors[target])))
    return forward, back_edges


def _loop_depths(predecessors: list[list[int]], back_edges: dict[int, list[int]]) -> list[int]:
    depths = [0] * len(predecessors)
    for header, latches in back_edges.items():
        body, frontier = {header}, list(latches)
        while frontier:
            node = frontier.pop()
            if node not in body:
                body.add(node)
                frontier += predecessors[node]
        for node in body:
            depths[node] += 1
    return depths
