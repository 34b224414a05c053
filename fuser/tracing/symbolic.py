"""The stand-ins that a traced function computes with."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from fuser.ir import Node
from fuser.ir.errors import TraceError
from fuser.tracing.memory import Memory, Views, is_detached

Formula: TypeAlias = Callable[[Sequence[Any]], float]
"""Computes a float from a call's run-time values."""


class Symbolic(torch.Tensor):
    """A tensor with the shape, strides, dtype and device that torch would give it, whose value is in the fusion."""

    memory: Memory
    views: Views
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(memory: Memory, views: Views, device: torch.device, requires_grad: bool) -> Symbolic:
        layout = memory.layout_of(views)
        assert layout
        tensor = torch.Tensor._make_wrapper_subclass(
            Symbolic, layout.shape, layout.strides, dtype=memory.node.dtype, device=device, requires_grad=requires_grad
        )
        tensor.memory, tensor.views = memory, views
        memory.tensors.append(tensor)
        return tensor

    def write(self, value: Node, user: str, requires_grad: bool) -> None:
        memory = self.memory
        if requires_grad and is_detached(self.views):
            raise TraceError(f"{user} writes {value}, which needs a gradient, through a detached view")
        memory.write(self.views, value, user)
        if is_detached(self.views) or not torch.is_grad_enabled():
            memory.gradient_hidden |= any(x.requires_grad for x in memory.tensors)
        elif requires_grad:
            for tensor in memory.tensors:
                tensor.requires_grad = not is_detached(tensor.views)

    def is_same_view(self, other: object) -> bool:
        if type(other) is not Symbolic or other.memory is not self.memory:
            return False
        return [view.op for view in other.views] == [view.op for view in self.views]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise TraceError(f"{func} was called on a symbolic tensor, which has no data and is only valid while tracing")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<symbolic {self.memory.read(self.views, 'repr', False).type}>"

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
        return SymbolicFloat.from_formula(
            lambda values: function(*(formula(values) for formula in formulas)), self.title
        )

    return method


class SymbolicFloat(Symbolic):
    """A Python float argument, or a float computed from those. It is a 0-d tensor so that torch's parser takes it."""

    formula: Formula
    title: str
    scalar: Node | None = None
    """Its input of the fusion, once an op has needed one."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(x, float)` answers as it would untraced."""
        return float

    def __round__(self, digits: int | None = None) -> float:
        return float(self)  # The tracer refuses this, and explains why.

    @staticmethod
    def from_formula(formula: Formula, title: str) -> SymbolicFloat:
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
