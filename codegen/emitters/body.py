"""The one walk that turns a segment's arithmetic into tile operations, for every kind of kernel."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from fuser.codegen import vocabulary
from fuser.codegen.builder import Builder, Value, call
from fuser.codegen.formats import FORMATS
from fuser.ir import Fusion, Node
from fuser.ir.arithmetic import Cast, Elementwise
from fuser.ir.dtypes import compute_dtype
from fuser.ir.node import Constant
from fuser.schedulers.folds import Fold, fold_nodes

_LONGEST_EXPRESSION = 60

_SPELLINGS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge")},
    "div": operator.truediv,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "abs": vocabulary.absolute,
    "clamp_min": vocabulary.maximum,  # These two differ from `maximum` and `minimum` only in their gradients.
    "clamp_max": vocabulary.minimum,
    "pow": vocabulary.power,
    "round": vocabulary.round_even,
}
"""The functions that a kernel does not call by their IR names."""


@dataclass(frozen=True)
class Body:
    """A function from one tile for each of `inputs` to one for each result. It gets None for an absent input."""

    k: Builder
    function: Value
    inputs: Sequence[str]
    has_folds: bool = False
    """Whether it reduces, and so also needs to know the place of the tiles."""

    @classmethod
    def of(
        cls, k: Builder, name: str, body: Fusion, dtypes: Sequence[torch.dtype], teams: Sequence[Value] = ()
    ) -> Self:
        """A segment's arithmetic, with results in `dtypes`. `teams` has one for each of its reductions."""
        return cls(k, _define(k, name, body, dtypes, teams), [x.op.label for x in body.inputs], bool(teams))

    def __call__(self, inputs: Mapping[str, Value], results: Sequence[str], place: Any = None) -> list[Value]:
        arguments = [*map(inputs.get, self.inputs), *[place] * self.has_folds]
        return self.k.unpack(results, call(self.function, *arguments), as_tuple=len(results) > 1)


def combiner(k: Builder, fold: Node) -> Value:
    assert isinstance(fold.op, Fold)
    return k.imported(fold.op.function)


def _define(k: Builder, name: str, body: Fusion, dtypes: Sequence[torch.dtype], teams: Sequence[Value]) -> Value:
    graph, team_of = body.graph(), dict(zip(fold_nodes(body), teams, strict=True))
    names = [*(x.op.label for x in body.inputs), *["place"] * bool(teams)]
    with k.function(name, names, decorator="primitive") as (function, parameters):
        held = {x: (value, x.dtype) for x, value in zip(body.inputs, parameters, strict=False)}

        def read(node: Node, dtype: torch.dtype) -> Value:
            value, own = held[node]
            return value if own == dtype else vocabulary.CONVERSIONS[FORMATS[dtype]](value)

        for node in body.nodes():
            match node.op:
                case Constant(number):
                    dtype = compute_dtype(node.dtype)
                    value = vocabulary.CONVERSIONS[FORMATS[dtype]](number)
                case Cast(dtype):
                    value = read(node.inputs[0], dtype)
                case Elementwise(spelling) as op:
                    apply = _SPELLINGS.get(spelling) or getattr(vocabulary, spelling)
                    value, dtype = apply(*map(read, node.inputs, op.operand_dtypes())), compute_dtype(node.dtype)
                case Fold():
                    dtype, place = node.dtype, parameters[-1]
                    value = vocabulary.fold(combiner(k, node), read(node.inputs[0], dtype), team_of[node], place)
                case _:
                    continue
            readers = sum(x.inputs.count(node) for x in graph[node]) + body.outputs.count(node)
            if node.inputs and (readers > 1 or node in team_of or len(str(value)) > _LONGEST_EXPRESSION):
                value = k.let(node.op.label if node in team_of else "value", value)
            held[node] = value, dtype
        results = list(map(read, body.outputs, dtypes))
        k.give(results if len(results) > 1 else results[0])
    return function
