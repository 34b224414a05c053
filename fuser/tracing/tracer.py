"""The mode that sees every torch call of a traced function and adds it to the fusion."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy
import torch
from torch.overrides import TorchFunctionMode, resolve_name

from fuser.ir import Fusion, Node, build
from fuser.ir.dtypes import HALF
from fuser.ir.errors import IRError, TraceError
from fuser.ir.node import Scalar
from fuser.schedulers.segment import unique_name
from fuser.tracing import elementwise_ops, ir_ops, layout_ops, matmul_ops  # noqa: F401  (They fill the table.)
from fuser.tracing.symbolic import Formula, Memory, Symbolic, SymbolicFloat
from fuser.tracing.table import RULES, Rule, functions_named

_METADATA = "shape dtype device ndim layout is_cuda is_cpu is_meta itemsize requires_grad dim ndimension size numel"
_METADATA += " nelement element_size is_floating_point is_complex is_contiguous result_type __len__"
_ANSWERED_BY_TORCH = {function for name in _METADATA.split() for function in functions_named(name)}
_NEEDS_A_VALUE = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "__array__"}

tracing: ContextVar[bool] = ContextVar("tracing", default=False)


class Tracer(TorchFunctionMode):
    """Records one function. `autocast_device` is the device type whose autocast state applies."""

    def __init__(self, name: str, device: torch.device, autocast_device: str) -> None:
        super().__init__()
        self.fusion = Fusion(name)
        self.formulas: list[Formula] = []
        """How to compute the scalar inputs that follow the call's own values."""
        self._device, self._autocast_device = device, autocast_device
        self._records_gradients = torch.is_grad_enabled()

    def tensor_argument(self, name: str, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Symbolic:
        tensor = Symbolic.wrap(self.fusion.add_input(name, shape, dtype), self._device, Memory(), strides)
        tensor.memory.argument = tensor
        return tensor

    def float_argument(self, name: str) -> SymbolicFloat:
        position = len(self.fusion.inputs)
        number = SymbolicFloat.of(lambda values: values[position], name)
        number.node = self.fusion.add_scalar(name)
        return number

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        token = tracing.set(True)
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            tracing.reset(token)

    def node_of(self, tensor: torch.Tensor, user: str) -> Node:
        if not isinstance(tensor, Symbolic):
            raise TraceError(
                f"{user} uses a tensor of shape {list(tensor.shape)} that {self.fusion.name} captured from outside; "
                "pass it as an argument"
            )
        if isinstance(tensor, SymbolicFloat):
            if not hasattr(tensor, "node"):
                name = unique_name(f"from_{tensor.title}", {x.op.label for x in self.fusion.inputs})
                tensor.node = self.fusion.add_scalar(name)
                self.formulas.append(tensor.formula)
        elif tensor.writes_seen != tensor.memory.writes:
            raise TraceError(f"{user} uses {tensor.node} after its memory was updated in place through another view")
        return tensor.node

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in _ANSWERED_BY_TORCH:
            return func(*args, **kwargs)
        if func is torch.Tensor.__setitem__:
            return self._assign(*args)
        name = getattr(func, "__name__", str(func))
        if func not in RULES:
            return self._without_rule(func, name, args, kwargs)
        rule, destination = RULES[func], kwargs.pop("out", None)
        if kwargs.pop("inplace", False) or rule.in_place:
            destination = args[0]
        result = self._build(rule, name, args, kwargs)
        if destination is not None:
            return self._overwrite(destination, result, name)
        first = next(iter([*args, *kwargs.values()]), None)
        if isinstance(result, tuple):
            return tuple(self._wrap(node, first, rule) for node in result)
        return self._wrap(result, first, rule)

    def _build(self, rule: Rule, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def unwrap(x: Any) -> Any:
            if isinstance(x, torch.Tensor):
                return self._autocast(self.node_of(x, name), rule)
            if isinstance(x, list | tuple):
                return tuple(map(unwrap, x)) if isinstance(x, tuple) else list(map(unwrap, x))
            return x.item() if isinstance(x, numpy.generic) else x

        for device in [kwargs.get("device"), *(args[1:2] if name == "to" else ())]:
            if isinstance(device, str | int | torch.device):
                self._require_own_device(torch.device(device), name)
        try:
            return rule.build(*map(unwrap, args), **{key: unwrap(x) for key, x in kwargs.items()})
        except (TypeError, AttributeError) as error:
            given = [*(type(x).__name__ for x in args), *(f"{key}=" for key in kwargs)]
            raise TraceError(f"{name} is not supported with the arguments ({', '.join(given)})") from error

    def _require_own_device(self, device: torch.device, name: str) -> None:
        own = self._device
        if own.type != "meta" and (device.type != own.type or device.index not in (None, own.index)):
            raise TraceError(f"{name} asks for {device}, but a fusion stays on its arguments' device, {own}")

    def _autocast(self, node: Node, rule: Rule) -> Node:
        if not rule.autocast or not torch.is_autocast_enabled(self._autocast_device) or isinstance(node.op, Scalar):
            return node
        if rule.autocast == "lower":
            dtype = torch.get_autocast_dtype(self._autocast_device)
        else:
            dtype = torch.float32 if self._autocast_device == "cuda" else node.dtype
        return build.cast(node, dtype) if node.dtype in (*HALF, torch.float32) and node.dtype != dtype else node

    def _wrap(self, node: Node, source: Any, rule: Rule) -> Symbolic:
        shared = rule.aliases and not isinstance(source, SymbolicFloat) and source.dtype == node.dtype
        if shared and node is source.node:
            return source
        if self._records_gradients and not torch.is_grad_enabled():
            node = build.detach(node)
        return Symbolic.wrap(node, self._device, source.memory if shared else Memory())

    def _overwrite(self, destination: Symbolic, value: Node, name: str) -> Symbolic:
        old, memory = self.node_of(destination, name), destination.memory
        if value is old:
            return destination
        if value.shape != old.shape or not torch.can_cast(value.dtype, old.dtype):
            raise IRError(f"{name} cannot write {value} into {old}: the shapes must be equal and the dtype must fit")
        if memory.argument is not None and memory.argument is not destination:
            raise TraceError(f"{name} writes to a view of an argument, {old}; pass that view as the argument instead")
        if memory.argument is not None or value.dtype != old.dtype:
            value = build.cast(value, old.dtype)
        if memory.argument is not None:
            self.fusion.add_update(next((x for x, new in self.fusion.updates.items() if new is old), old), value)
        memory.writes += 1
        destination.node, destination.writes_seen = value, memory.writes
        return destination

    def _assign(self, destination: Symbolic, key: Any, value: Any) -> None:
        if any(
            item is not Ellipsis and (not isinstance(item, slice) or item != slice(None))
            for item in (key if isinstance(key, tuple) else [key])
        ):
            raise TraceError(
                f"only the whole of {destination.node} can be assigned to, as in `x[:] = y`; use torch.where"
            )
        self.__torch_function__(torch.Tensor.copy_, (), (destination, value))

    def _without_rule(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Let a call through if it neither takes nor makes a tensor, as `torch.no_grad` does."""
        if name in _NEEDS_A_VALUE:
            subject = (
                f"the float `{args[0].title}`" if isinstance(args[0], SymbolicFloat) else self.node_of(args[0], name)
            )
            raise TraceError(
                f"{self.fusion.name} needs the value of {subject} in Python ({name}), as an `if`, `.item()` or "
                "`math` function does, but values are only known at run time; use torch.where or torch's functions"
            )
        flat = [item for x in (*args, *kwargs.values()) for item in (x if isinstance(x, list | tuple) else [x])]
        if not any(isinstance(x, torch.Tensor) for x in flat):
            result = func(*args, **kwargs)
            if not isinstance(result, torch.Tensor):
                return result
        label = (resolve_name(func) or name).removesuffix(".__get__")
        raise TraceError(f"{label} is not an op that fuser supports; call it outside {self.fusion.name}")
