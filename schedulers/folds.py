"""Reductions in a segment's body, and how a body divides at them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import networkx as nx
import torch

from fuser.ir import Fusion, Node
from fuser.ir.blocks import WHOLE, reduction_label
from fuser.ir.dtypes import compute_dtype
from fuser.ir.node import Input, Op, Shape


@dataclass(frozen=True)
class Fold(Op):
    """Every index gets the result for its own block of the iteration space."""

    name = "fold"
    function: str = field(repr=False)
    block: tuple[int, ...]

    @property
    def label(self) -> str:
        return reduction_label(self.function)

    def infer(self, *inputs: Node) -> tuple[Shape, torch.dtype]:
        return (), compute_dtype(inputs[0].dtype)

    def joins(self, shape: Shape, outer: int, inner: int) -> bool:
        """Whether two axes of the space can be walked as one."""
        if WHOLE in (self.block[outer], self.block[inner]):
            return self.block[outer] == self.block[inner]
        return self.block[outer] == 1 and shape[inner] % self.block[inner] == 0


def fold_nodes(body: Fusion) -> list[Node]:
    return sorted((node for node in body.graph() if isinstance(node.op, Fold)), key=lambda node: node.serial)


def downstream_of_folds(body: Fusion) -> set[Node]:
    """The folds, and all that is computed from them."""
    return {node for layer in nx.bfs_layers(body.graph(), fold_nodes(body)) for node in layer}


def outputs_by_stage(body: Fusion) -> tuple[list[int], list[int]]:
    """The positions of the outputs that need no fold's result, and of those that do."""
    later = downstream_of_folds(body)
    early = [i for i, value in enumerate(body.outputs) if value not in later]
    return early, [i for i in range(len(body.outputs)) if i not in early]


def excerpt(body: Fusion, outputs: Sequence[Node], substitutes: Mapping[Node, Node] | None = None) -> Fusion:
    """The part of a body that computes `outputs`, with some nodes replaced. It has only the inputs that it reads."""
    part = Fusion(body.name)
    part.inputs, part.outputs = body.inputs, list(outputs)
    part = part.rebuilt(lambda node, _: (substitutes or {}).get(node))
    part.inputs = []
    part.inputs = [node for node in part.nodes() if isinstance(node.op, Input)]
    return part
