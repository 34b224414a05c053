"""Key-value caches in an ATen graph: static ones, which are written in place, and ones that grow by a token a call."""

from collections.abc import Set
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true
from torch.utils._pytree import tree_leaves

from fuser.compiling.aten import is_returned
from fuser.compiling.examples import SYMBOLS

aten = torch.ops.aten
_IN_PLACE = {aten.index_put.default: aten.index_put_.default, aten.index_copy.default: aten.index_copy_.default}


def update_in_place(graph: fx.Graph) -> None:
    """AOTAutograd turns a write to a key-value cache into two copies of all of it. Undo that where nothing can tell."""
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        cache, updated = copy.args[:2]
        if updated.target in _IN_PLACE and updated.args[0] is cache and _is_unobserved(cache, updated, copy):
            updated.target = _IN_PLACE[updated.target]
            copy.replace_all_uses_with(updated)
            graph.erase_node(copy)


def _is_unobserved(old: fx.Node, new: fx.Node, copy: fx.Node) -> bool:
    """Whether the old values are only read to be updated, and the new ones are not returned."""
    readers = {x for x in old.users if x.target is not aten.sym_size.int}
    is_its_own_source = old in tree_leaves(new.args[1:])
    return readers == {copy, new} and not is_its_own_source and not is_returned(new, besides=copy)


def growing_sizes(graph: fx.Graph) -> set[Any]:
    """The symbols for the lengths of inputs that are returned one longer. No plan for those would be used twice."""
    symbols: set[Any] = set()
    for cat in graph.find_nodes(op="call_function", target=aten.cat.default):
        old, axis = cat.args[0][0], cat.args[1] if len(cat.args) > 1 else 0
        if old.op == "placeholder" and old.meta["val"].ndim == cat.meta["val"].ndim and is_returned(cat):
            length = old.meta["val"].shape[axis]
            if statically_known_true(cat.meta["val"].shape[axis] == length + 1):
                symbols.update(free_symbols(length))
    return symbols


def depends_on(node: fx.Node, symbols: Set[Any]) -> bool:
    values = tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)]) if symbols else []
    return any(not symbols.isdisjoint(free_symbols(x)) for x in values if isinstance(x, (torch.Tensor, *SYMBOLS)))
