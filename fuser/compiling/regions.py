"""Finds the runs of an ATen graph that fuser can compute, and replaces each with a call of a jitted function."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from fuser.compiling.aten import IGNORED_KEYWORDS, function_for, is_view
from fuser.compiling.caches import depends_on, growing_sizes
from fuser.compiling.examples import example_of, is_known, key_of
from fuser.ir.errors import FuserError
from fuser.ir.node import Strided
from fuser.jitted import MAX_PROGRAMS, Jitted
from fuser.runtime import cache
from fuser.tracing.traced import trace

MAX_OPS = 500
"""In one region, so that it stays well within the limit on a fusion's nodes."""


class _Value(NamedTuple):
    """A region's n-th value. Its inputs count first, and then the results of its ops."""

    number: int


class _Op(NamedTuple):
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    orders: tuple[tuple[int, ...] | None, ...]
    """For each result that has memory of its own, its axes from the outermost."""


class Region:
    """Some ops as a function. The layers of a model give equal regions, which so share their plans."""

    __name__ = "region"

    def __init__(self, nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> None:
        values = {node: _Value(number) for number, node in enumerate([*inputs, *nodes])}
        self._ops, self._outputs = [_op_of(node, values.__getitem__) for node in nodes], [values[x] for x in outputs]
        self._text = repr((self._ops, self._outputs))  # As text, 1 differs from 1.0 and from True.

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        values = list(inputs)

        def resolve(x: Any) -> Any:
            if isinstance(x, _Value):
                return values[x.number]
            return [resolve(item) for item in x] if isinstance(x, list | tuple) else x

        for function, args, kwargs, orders in self._ops:
            result = function(*resolve(args), **{name: resolve(x) for name, x in kwargs.items()})
            is_one = isinstance(result, Tensor)
            laid_out = list(map(_in_order, [result] if is_one else result, orders))
            values.append(laid_out[0] if is_one else laid_out)
        return tuple(resolve(self._outputs))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Region) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)


def fuse_regions(graph: fx.Graph) -> None:
    """The kernels for the present sizes are compiled together, so that they can be compiled in parallel."""
    calls = set()
    for nodes in list(_runs(graph)):
        values = [x.meta["val"] for x in _inputs(nodes)]
        if not all(map(is_view, nodes)) and any(isinstance(x, Tensor) for x in values):
            key = key_of(values, _device(nodes[0]))
            calls.add((_replace(graph, nodes), key))
    graph.lint()
    with _disable_current_modes(), torch.no_grad():
        cache.fill(recipe for jitted, key in calls for recipe in jitted.recipes(key))


def _runs(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    """In program order. An op of torch's only ends a run if it has to: otherwise it moves in front of it."""
    run: dict[fx.Node, None] = {}
    growing = growing_sizes(graph)
    for node in list(graph.nodes):
        if node.target is operator.getitem and node.all_input_nodes[0] in run:
            continue
        if depends_on(node, growing) or not _is_supported(node):
            if run and (_has_effects(node) or any(x in run for x in node.all_input_nodes)):
                yield list(run)
                run = {}
            elif run:
                next(iter(run)).prepend(node)
            continue
        if run and (len(run) >= MAX_OPS or _device(node) != _device(next(iter(run)))):
            yield list(run)
            run = {}
        items = [x for x in node.users if x.target is operator.getitem]
        for item in reversed(items):
            node.append(item)
        run |= dict.fromkeys([node, *items])


def _has_effects(node: fx.Node) -> bool:
    """Whether it must keep its place. Random ops keep their order anyway, and nothing else reads an updated cache."""
    is_op = isinstance(node.target, torch._ops.OpOverload)
    return node.target is torch.ops.aten.copy_.default or (not is_op and node.is_impure())


def _replace(graph: fx.Graph, nodes: Sequence[fx.Node]) -> Jitted:
    inside, inputs = set(nodes), _inputs(nodes)
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    with graph.inserting_before(nodes[0]):
        call = graph.call_function(jitted := _jitted(Region(nodes, inputs, outputs)), tuple(inputs))
        for number, node in enumerate(outputs):
            item = graph.call_function(operator.getitem, (call, number))
            node.replace_all_uses_with(item, lambda user: user not in inside, propagate_meta=True)
    for node in reversed(nodes):
        graph.erase_node(node)
    return jitted


@functools.lru_cache(MAX_PROGRAMS)
def _jitted(region: Region) -> Jitted:
    return Jitted(region)


def _is_supported(node: fx.Node) -> bool:
    """The tracer is asked, on the sizes of the present call."""
    if node.op != "call_function" or node.target is operator.getitem or function_for(node.target) is None:
        return False
    inputs, results = _inputs([node]), tree_leaves(node.meta.get("val"))
    values = [*(x.meta.get("val") for x in inputs), *results]
    if not results or not all(map(is_known, values)) or not all(isinstance(x, Tensor) for x in results):
        return False
    if any(x.device != _device(node) for x in values if isinstance(x, Tensor)):
        return False
    given, expected = (key_of(part, _device(node)) for part in (values[: len(inputs)], results))
    return _traces(Region([node], inputs, [node]), given, expected)


@functools.lru_cache(MAX_PROGRAMS)
def _traces(region: Region, given: Any, expected: Any) -> bool:
    """Whether a region gives results of the expected shapes and dtypes. One of those stands in for its device."""
    results: list[Tensor] = []
    try:
        trace(lambda _, *inputs: results.extend(tree_leaves(region(*inputs))), (expected[0], *given), ())
    except (FuserError, TypeError):
        return False
    return [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in expected]


def _op_of(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> _Op:
    function = function_for(node.target)
    assert function
    kwargs = {name: map_arg(x, value_of) for name, x in node.kwargs.items() if name not in IGNORED_KEYWORDS}
    orders = tuple(None if is_view(node) else _order(x) for x in tree_leaves(node.meta["val"]))
    return _Op(function, map_arg(node.args, value_of), kwargs, orders)


def _order(x: Tensor) -> tuple[int, ...] | None:
    example = example_of(x)
    layout = Strided(tuple(example.shape), example.stride())
    return tuple(layout.order) if x.ndim > 1 and layout.span == example.numel() else None


def _in_order(x: Tensor, order: tuple[int, ...] | None) -> Tensor:
    """Torch's own ops, and the views that it takes, rely on the strides that the graph was traced with."""
    if order is None or x.permute(order).is_contiguous():
        return x
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def _inputs(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    inside = set(nodes)
    return list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside))


def _device(node: fx.Node) -> torch.device:
    return tree_leaves(node.meta["val"])[0].device
