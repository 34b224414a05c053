"""`torch.compile(model, backend="fuser")`: runs of ops that fuser knows become fusions. The rest stay with torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

from fuser.compiling.aten import DECOMPOSITIONS, is_returned
from fuser.compiling.caches import update_in_place
from fuser.compiling.regions import fuse_regions


def compile_graph(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """For a forward graph or a backward one."""
    _merge_repeats(module.graph)
    update_in_place(module.graph)
    fuse_regions(module.graph)
    module.recompile()
    return make_boxed_func(module.forward)


def _merge_repeats(graph: fx.Graph) -> None:
    """Such as each layer's attention mask. Torch's own pass also merges draws of `exponential_` and its like."""
    firsts: dict[str, fx.Node] = {}
    for node in list(graph.nodes):
        op = node.target
        if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
            continue
        if op._schema.is_mutable:
            firsts.clear()
        elif torch.Tag.nondeterministic_seeded not in op.tags and not is_returned(node):
            first = firsts.setdefault(repr((op, node.args, node.kwargs)), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


backend = aot_autograd(
    fw_compiler=compile_graph,
    decompositions=DECOMPOSITIONS,
    partition_fn=config.patch(cse=False)(min_cut_rematerialization_partition),
    keep_inference_input_mutations=True,
)
