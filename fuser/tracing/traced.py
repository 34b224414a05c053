"""A function's fusion for one kind of call, with the way back from the fusion's results to the function's."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fuser.arguments import Key, TensorKey, assemble, common_device, rebuild
from fuser.ir import Fusion
from fuser.ir.errors import ArgumentError, TraceError
from fuser.ir.node import Scalar
from fuser.tracing.symbolic import Formula, Symbolic, SymbolicFloat
from fuser.tracing.tracer import Tracer

Packer = Callable[[Sequence[torch.Tensor], Sequence[Any]], Any]
"""Builds what the function returns from the fusion's outputs and the call's run-time values."""


@dataclass(frozen=True)
class Traced:
    fusion: Fusion
    tensors: dict[int, TensorKey]
    """What is known of each tensor input, by position."""
    device: torch.device
    formulas: Sequence[Formula]
    pack: Packer


def argument_names(source: Callable[..., Any] | Fusion, count: int, keywords: Sequence[str]) -> list[str]:
    """The names of `count` arguments, of which the last were passed by `keywords`."""
    if isinstance(source, Fusion):
        declared, rest = [x.op.label for x in source.inputs], "args"
    else:
        try:
            parameters = list(inspect.signature(source).parameters.values())
        except ValueError:  # Torch's built-in functions have no signature.
            parameters = []
        declared = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    positional = count - len(keywords)
    return [*declared[:positional], *(f"{rest}[{i}]" for i in range(positional - len(declared))), *keywords]


def trace(source: Callable[..., Any] | Fusion, key: Key, keywords: Sequence[str]) -> Traced:
    names = argument_names(source, len(key), keywords)
    found: dict[str, TensorKey | None] = {}
    for name, item in zip(names, key, strict=True):
        rebuild(item, name, found.__setitem__)
    title = source.name if isinstance(source, Fusion) else getattr(source, "__name__", type(source).__name__)
    device = common_device({name: tensor for name, tensor in found.items() if tensor})
    if device is None:
        raise ArgumentError(f"{title} needs at least one tensor argument, to know which device it runs on")
    tensors = {position: tensor for position, tensor in enumerate(found.values()) if tensor}
    if isinstance(source, Fusion):
        _check_against(source, found)
        single = len(source.outputs) == 1
        return Traced(source, tensors, device, (), lambda outputs, _: outputs[0] if single else tuple(outputs))

    tracer = Tracer(title, device, "cuda" if device.type == "meta" else device.type)
    stand_ins: list[Symbolic] = []

    def stand_in(name: str, tensor: TensorKey | None) -> Symbolic:
        stand_ins.append(tracer.tensor_argument(name, *tensor[1:4]) if tensor else tracer.float_argument(name))
        return stand_ins[-1]

    values = [rebuild(item, name, stand_in) for name, item in zip(names, key, strict=True)]
    positional = len(values) - len(keywords)
    result = tracer.run(source, values[:positional], dict(zip(keywords, values[positional:], strict=True)))
    pack = _packer(result, tracer, {id(x): position for position, x in enumerate(stand_ins)})
    tracer.fusion.verify()
    return Traced(tracer.fusion, tensors, device, tracer.formulas, pack)


def _packer(result: Any, tracer: Tracer, positions: dict[int, int]) -> Packer:
    if id(result) in positions:
        position = positions[id(result)]
        return lambda _, values: values[position]
    if isinstance(result, SymbolicFloat):
        formula = result.formula
        return lambda _, values: formula(values)
    if isinstance(result, torch.Tensor):
        index = len(tracer.fusion.outputs)
        tracer.fusion.add_output(tracer.node_of(result, "the return statement"))
        return lambda outputs, _: outputs[index]
    if isinstance(result, dict | list | tuple):
        kind, labels = type(result), list(result) if isinstance(result, dict) else []
        packers = [_packer(x, tracer, positions) for x in (result.values() if isinstance(result, dict) else result)]
        return lambda outputs, values: assemble(kind, labels, [pack(outputs, values) for pack in packers])
    if result is None or isinstance(result, int | float | str | torch.dtype | torch.device):
        return lambda outputs, values: result
    raise TraceError(
        f"{tracer.fusion.name} returns a {type(result).__name__}; it may return tensors, numbers and strings, "
        "and lists, tuples or dicts of those"
    )


def _check_against(fusion: Fusion, found: dict[str, TensorKey | None]) -> None:
    """A fusion that was built by hand has its shapes and dtypes already."""
    fusion.verify()
    expected = [x.op.label for x in fusion.inputs]
    if list(found) != expected:
        raise ArgumentError(f"{fusion.name} takes the tensors and floats {expected}, in order, but got {list(found)}")
    for node, tensor in zip(fusion.inputs, found.values(), strict=True):
        wanted = None if isinstance(node.op, Scalar) else (node.shape, node.dtype)
        if wanted != (tensor and (tensor.shape, tensor.dtype)):
            given = f"{tensor.dtype} {list(tensor.shape)}" if tensor else "a float"
            raise ArgumentError(f"`{node.op.label}` must be {node.type if wanted else 'a float'}, not {given}")
