"""`torch.compile(model, backend="fuser")`: runs of ops that fuser knows become fusions. The rest stay with torch."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

from fuser.compiling.aten import DECOMPOSITIONS
from fuser.compiling.caches import update_in_place
from fuser.compiling.regions import fuse_regions


def _compile(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """For a forward graph or a backward one."""
    update_in_place(module.graph)
    fuse_regions(module.graph)
    module.recompile()
    return make_boxed_func(module.forward)


backend = aot_autograd(
    fw_compiler=_compile,
    decompositions=DECOMPOSITIONS,
    partition_fn=min_cut_rematerialization_partition,
    keep_inference_input_mutations=True,
)
