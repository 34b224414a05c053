"""`torch.compile(model, backend="fuser")`: runs of ops that fuser knows become fusions. The rest stay with torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._pytree import tree_leaves

from fuser.compiling.aten import DECOMPOSITIONS
from fuser.compiling.regions import fuse_regions

aten = torch.ops.aten
_IN_PLACE = {aten.index_put.default: aten.index_put_.default, aten.index_copy.default: aten.index_copy_.default}


def _compile(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """For a forward graph or a backward one."""
    _update_in_place(module.graph)
    fuse_regions(module.graph)
    module.recompile()
    return make_boxed_func(module.forward)


def _update_in_place(graph: fx.Graph) -> None:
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
    return readers == {copy, new} and not is_its_own_source and not any(map(_returns, new.users.keys() - {copy}))


def _returns(user: fx.Node) -> bool:
    """Whether a value leaves the graph through this user of it, as itself or as a view."""
    may_alias = not isinstance(user.target, torch._ops.OpOverload) or user.target.is_view
    return user.op == "output" or (may_alias and any(map(_returns, user.users)))


backend = aot_autograd(
    fw_compiler=_compile,
    decompositions=DECOMPOSITIONS,
    partition_fn=min_cut_rematerialization_partition,
    keep_inference_input_mutations=True,
)
