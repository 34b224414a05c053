"""Evaluation of a fusion through torch: the CPU path, the backward pass and the reference for kernels."""

from collections import Counter
from collections.abc import Sequence

import torch

from fuser.ir.fusion import Fusion
from fuser.ir.node import Node


def evaluate(fusion: Fusion, arguments: Sequence[torch.Tensor | float]) -> list[torch.Tensor]:
    """Compute the outputs and apply the updates, given one tensor or float for each input."""
    device = next((x.device for x in arguments if isinstance(x, torch.Tensor)), torch.device("cpu"))
    values: dict[Node, torch.Tensor] = {
        node: x if isinstance(x, torch.Tensor) else torch.full((), x, dtype=torch.float64, device=device)
        for node, x in zip(fusion.inputs, arguments, strict=True)
    }
    nodes, stored = fusion.nodes(), fusion.stored()
    readers = Counter([*fusion.results, *fusion.updates, *(x for node in nodes for x in node.inputs)])
    # Autocast's effect is already written into the graph.
    with torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False):
        for node in nodes:
            if node not in values:
                value = node.op.evaluate(node, [values[x] for x in node.inputs], device)
                values[node] = value.to(node.dtype) if node in stored else value
            for operand in node.inputs:
                readers[operand] -= 1
                if not readers[operand]:
                    del values[operand]
    # Any result may share memory with an input that is about to be overwritten.
    results = {x: values[x].clone() if fusion.updates else values[x] for x in fusion.results}
    with torch.no_grad():
        for destination, update in fusion.updates.items():
            values[destination].copy_(results[update])
    return [results[x] for x in fusion.outputs]
