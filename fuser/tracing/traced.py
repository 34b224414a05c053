"""A function's fusion for one kind of call, with the way back from the fusion's results to the function's."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fuser.arguments import Key, TensorKey, assemble, common_device, rebuild, run_time_values
from fuser.encoded import Encoded
from fuser.ir import Fusion
from fuser.ir.errors import ArgumentError, TraceError
from fuser.ir.layouts import require_writable
from fuser.ir.node import Scalar, Strided
from fuser.tracing.memory import Memory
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
    differentiable: Sequence[bool]
    """For each output, whether it requires a gradient."""

    def __post_init__(self) -> None:
        for position, tensor in self.tensors.items():
            if (node := self.fusion.inputs[position]) in self.fusion.updates:
                require_writable(node.op.label, Strided(node.shape, tensor.strides))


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
    described = [pair for item, name in zip(key, names, strict=True) for pair in run_time_values(item, name)]
    found = dict(described)
    title = source.name if isinstance(source, Fusion) else getattr(source, "__name__", type(source).__name__)
    device = common_device({name: tensor for name, tensor in found.items() if tensor})
    if device is None:
        raise ArgumentError(f"{title} needs at least one tensor argument, to know which device it runs on")
    tensors = {position: tensor for position, tensor in enumerate(found.values()) if tensor}
    if isinstance(source, Fusion):
        _check_against(source, found)
        single = len(source.outputs) == 1
        records = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values())
        if records and source.updates:
            raise ArgumentError(f"{title} updates its inputs, which cannot be differentiated; use torch.no_grad()")
        differentiable = [records and x.dtype.is_floating_point for x in source.outputs]
        return Traced(
            source, tensors, device, (), lambda outputs, _: outputs[0] if single else tuple(outputs), differentiable
        )

    tracer = Tracer(title, device, "cuda" if device.type == "meta" else device.type)

    def stand_in(name: str, tensor: TensorKey | None) -> Symbolic:
        if tensor is None:
            return tracer.float_argument(name)
        return tracer.tensor_argument(
            name, Strided(tuple(tensor.shape), tensor.strides), tensor.dtype, tensor.requires_grad
        )

    stand_ins = (stand_in(name, tensor) for name, tensor in described)
    values = [rebuild(item, stand_ins) for item in key]
    positional = len(values) - len(keywords)
    result = tracer.run(source, values[:positional], dict(zip(keywords, values[positional:], strict=True)))
    outputs: dict[Memory, int] = {}
    pack = _packer(result, tracer, outputs)
    tracer.fusion.verify()
    differentiable = [any(tensor.requires_grad for tensor in memory.tensors) for memory in outputs]
    return Traced(tracer.fusion, tensors, device, tracer.formulas, pack, differentiable)


def _tensor_packer(tensor: Symbolic, tracer: Tracer, outputs: dict[Memory, int]) -> Packer:
    """A fusion returns whole memories. Torch itself then takes the views, so it knows what they share."""
    memory, views, fusion = tensor.memory, tensor.views, tracer.fusion
    if memory.argument:
        position = fusion.inputs.index(memory.argument)
    else:
        if memory not in outputs:
            outputs[memory] = len(outputs)
            fusion.add_output(memory.node)
        position = outputs[memory]
    is_argument = memory.argument is not None

    def pack(results: Sequence[torch.Tensor], values: Sequence[Any]) -> torch.Tensor:
        result = (values if is_argument else results)[position]
        for view in views:
            result = view.op.evaluate(view, [result], result.device)
        return result

    return pack if views or is_argument else lambda results, _: results[position]


def _packer(result: Any, tracer: Tracer, outputs: dict[Memory, int]) -> Packer:
    if isinstance(result, SymbolicFloat):
        formula = result.formula
        return lambda _, values: formula(values)
    if isinstance(result, Encoded):
        encoding, parts = result.encoding, {name: _packer(x, tracer, outputs) for name, x in result.parts.items()}
        return lambda outputs, values: encoding.wrap({name: pack(outputs, values) for name, pack in parts.items()})
    if isinstance(result, torch.Tensor):
        # An argument is returned as itself, so whatever autograd knows of it still holds.
        with torch.set_grad_enabled(not (isinstance(result, Symbolic) and result.memory.argument)):
            tracer.node_of(result, "the return statement")
        assert isinstance(result, Symbolic)
        return _tensor_packer(result, tracer, outputs)
    if isinstance(result, dict | list | tuple):
        kind, labels = type(result), list(result) if isinstance(result, dict) else []
        packers = [_packer(x, tracer, outputs) for x in (result.values() if isinstance(result, dict) else result)]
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
