"""The one walk that turns a segment's arithmetic into tile operations, for every kind of kernel."""

import operator
from collections.abc import Callable

import torch

from fuser.codegen import vocabulary
from fuser.codegen.builder import Builder, Value
from fuser.codegen.formats import FORMATS
from fuser.ir import Fusion, Node
from fuser.ir.arithmetic import Cast, Elementwise
from fuser.ir.dtypes import compute_dtype
from fuser.ir.node import Constant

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


def emit_body(k: Builder, name: str, body: Fusion, result_dtypes: list[torch.dtype]) -> Value:
    """Define a function from one tile for each of the body's inputs to one for each result, ready to store."""
    graph = body.graph()
    with k.function(name, [x.op.label for x in body.inputs], decorator="primitive") as (function, parameters):
        held = {x: (value, x.dtype) for x, value in zip(body.inputs, parameters, strict=True)}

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
                case _:
                    continue
            readers = sum(x.inputs.count(node) for x in graph[node]) + body.outputs.count(node)
            if node.inputs and (readers > 1 or len(str(value)) > _LONGEST_EXPRESSION):
                value = k.let("value", value)
            held[node] = value, dtype
        results = list(map(read, body.outputs, result_dtypes))
        k.give(results if len(results) > 1 else results[0])
    return function
