"""The stand-ins that a traced function computes with."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from fuser.ir import Node
from fuser.ir.errors import TraceError

Formula: TypeAlias = Callable[[Sequence[Any]], float]
"""Computes a float from a call's run-time values."""


@dataclass(eq=False)
class Memory:
    """What a tensor and its views share. Each write through one of them outdates the others."""

    writes: int = 0
    argument: Symbolic | None = None


class Symbolic(torch.Tensor):
    """A tensor with a shape, a dtype and a device, whose value is a node of the fusion."""

    node: Node
    memory: Memory
    writes_seen: int
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def wrap(node: Node, device: torch.device, memory: Memory, strides: Sequence[int] | None = None) -> Symbolic:
        tensor = torch.Tensor._make_wrapper_subclass(Symbolic, node.shape, strides, dtype=node.dtype, device=device)
        tensor.node, tensor.memory, tensor.writes_seen = node, memory, memory.writes
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise TraceError(f"{func} was called on a symbolic tensor, which has no data and is only valid while tracing")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<symbolic {self.node.type}>"

    def __format__(self, spec: str) -> str:
        return repr(self)


def _on_host(name: str, reflected: bool = False) -> Callable[..., Any]:
    """Arithmetic between Python floats stays on the host, in double precision, exactly as it would run untraced."""
    function = getattr(operator, name)

    def method(self: SymbolicFloat, *others: Any) -> Any:
        if not all(isinstance(x, int | float | SymbolicFloat) for x in others):
            return getattr(torch.Tensor, f"__{'r' * reflected}{name}__")(self, *others)
        operands = (*others, self) if reflected else (self, *others)
        formulas = [x.formula if isinstance(x, SymbolicFloat) else lambda _, x=x: x for x in operands]
        return SymbolicFloat.of(lambda values: function(*(formula(values) for formula in formulas)), self.title)

    return method


class SymbolicFloat(Symbolic):
    """A Python float argument, or a float computed from those. It is a 0-d tensor so that torch's parser takes it."""

    formula: Formula
    title: str

    @staticmethod
    def of(formula: Formula, title: str) -> SymbolicFloat:
        number = torch.Tensor._make_wrapper_subclass(SymbolicFloat, (), dtype=torch.float64)
        number.formula, number.title = formula, title
        return number

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<symbolic float {self.title}>"


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(SymbolicFloat, f"__{_name}__", _on_host(_name))
    setattr(SymbolicFloat, f"__i{_name}__", _on_host(_name))
    setattr(SymbolicFloat, f"__r{_name}__", _on_host(_name, reflected=True))
for _name in ("neg", "pos", "abs"):
    setattr(SymbolicFloat, f"__{_name}__", _on_host(_name))
