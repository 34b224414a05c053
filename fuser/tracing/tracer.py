"""The mode that sees every torch call of a traced function and adds it to the fusion."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy
import torch
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._pytree import tree_map_only

from fuser.arguments import assemble
from fuser.encoded import Encoded
from fuser.ir import Fusion, Node, build
from fuser.ir.arithmetic import Cast, Copy, Detach
from fuser.ir.dtypes import HALF
from fuser.ir.errors import IRError, TraceError
from fuser.ir.layouts import eager_layout, frame_of
from fuser.ir.node import Strided
from fuser.ir.quantization import Dequantize
from fuser.schedulers.segment import unique_name
from fuser.tracing import assembly_ops, ir_ops, matmul_ops, norm_ops  # noqa: F401  (They fill the table.)
from fuser.tracing.memory import Memory, views_from
from fuser.tracing.symbolic import Formula, Symbolic, SymbolicFloat
from fuser.tracing.table import RULES, Rule, functions_named

_METADATA = "shape dtype device ndim layout is_cuda is_cpu is_meta itemsize requires_grad dim ndimension size stride"
_METADATA += " numel nelement element_size is_floating_point is_complex is_contiguous result_type __len__"
ANSWERED_BY_TORCH = {function for name in _METADATA.split() for function in functions_named(name)}
_NEEDS_A_VALUE = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "__array__"}
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}

tracing: ContextVar[bool] = ContextVar("tracing", default=False)


class Tracer(TorchFunctionMode):
    """Records one function. `autocast_device` is the device type whose autocast state applies."""

    def __init__(self, name: str, device: torch.device, autocast_device: str) -> None:
        super().__init__()
        self.fusion = Fusion(name)
        self.formulas: list[Formula] = []
        """How to compute the scalar inputs that follow the call's own values."""
        self._device, self._autocast_device = device, autocast_device
        self._layouts: dict[Node, Strided] = {}
        self._decodings: dict[tuple[object, ...], Symbolic] = {}

    def tensor_argument(self, name: str, layout: Strided, dtype: torch.dtype, requires_grad: bool) -> Symbolic:
        node = self.fusion.add_input(name, layout.shape, dtype)
        return Symbolic.of(Memory(node, layout, argument=node), (), self._device, requires_grad)

    def float_argument(self, name: str) -> SymbolicFloat:
        position = len(self.fusion.inputs)
        number = SymbolicFloat.from_formula(lambda values: values[position], name)
        number.scalar = self.fusion.add_scalar(name)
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
            if tensor.scalar is None:
                name = unique_name(f"from_{tensor.title}", {x.op.label for x in self.fusion.inputs})
                tensor.scalar = self.fusion.add_scalar(name)
                self.formulas.append(tensor.formula)
            return tensor.scalar
        if tensor.grad_fn is not None:
            raise TraceError(f"{user} uses a result of {tensor.grad_fn.name()}; a fusion cannot hold a custom backward")
        return tensor.memory.read(tensor.views, user, differentiably=tensor.requires_grad and torch.is_grad_enabled())

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in ANSWERED_BY_TORCH:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", str(func))
        args, kwargs = tree_map_only(Encoded, lambda x: self._decoded(x, name), (args, kwargs))
        if func is torch.Tensor.__setitem__:
            part = self.__torch_function__(torch.Tensor.__getitem__, types, args[:2])
            if part.is_same_view(args[2]):  # As at the end of `x[:n] += y`, which has written already.
                return None
            return self.__torch_function__(torch.Tensor.copy_, types, (part, args[2]))
        if func not in RULES:
            return self._without_rule(func, name, args, kwargs)
        if func is torch.Tensor.contiguous and args[0].is_contiguous(**kwargs):
            return args[0]
        if name == "ravel":  # Unlike `flatten`, it copies whatever is not row-major.
            args, kwargs = [self.__torch_function__(torch.Tensor.contiguous, types, [*args, *kwargs.values()])], {}
        rule, destination = RULES[func], kwargs.pop("out", None)
        if kwargs.pop("inplace", False) or rule.in_place:
            destination = args[0]
        sources: dict[Node, Symbolic] = {}
        result = self._build(rule, name, args, kwargs, sources)

        def deliver(node: Node | None, place: Symbolic | None) -> Symbolic | None:
            if node is None:
                return None
            return self._wrap(node, sources) if place is None else self._overwrite(place, node, name, sources)

        if isinstance(result, tuple):
            if destination and [x.dtype for x in destination] != [x.dtype for x in result]:
                raise IRError(f"{name} needs the tensors of `out` to have the dtypes of its results, {result}")
            return assemble(type(result), (), list(map(deliver, result, destination or [None] * len(result))))
        return deliver(result, destination)

    def _decoded(self, tensor: Encoded, user: str) -> Symbolic:
        """What ops see of an encoded tensor. They all share one node, until its parts are overwritten."""
        parts = {name: self.node_of(part, user) for name, part in tensor.parts.items()}
        key = tensor.encoding, *parts.values()
        if key not in self._decodings:
            node, views = views_from(tensor.encoding.decode(parts), ())
            self._decodings[key] = Symbolic.of(Memory(node, Strided.dense(node.shape)), views, self._device, False)
        return self._decodings[key]

    def _build(
        self, rule: Rule, name: str, args: Sequence[Any], kwargs: dict[str, Any], sources: dict[Node, Symbolic]
    ) -> Any:
        """Apply a rule, and note in `sources` which tensor each of its operands came from."""
        autocast = self._autocast_dtype(rule, args)

        def unwrap(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return tuple(map(unwrap, x)) if isinstance(x, tuple) else list(map(unwrap, x))
            if not isinstance(x, torch.Tensor):
                return x.item() if isinstance(x, numpy.generic) else x
            node = self.node_of(x, name)
            if isinstance(x, Symbolic) and not isinstance(x, SymbolicFloat):
                sources.setdefault(node, x)
                self._layouts[node] = Strided(node.shape, x.stride())
            return (
                build.cast(node, autocast) if autocast and node.dtype in {*HALF, torch.float32} - {autocast} else node
            )

        for device in [kwargs.get("device"), *(args[1:2] if name == "to" else ())]:
            if isinstance(device, str | int | torch.device):
                self._require_own_device(torch.device(device), name)
        if kwargs.get("requires_grad") is False:
            del kwargs["requires_grad"]
        try:
            return rule.build(*map(unwrap, args), **{_NUMPY_KEYWORDS.get(k, k): unwrap(x) for k, x in kwargs.items()})
        except (TypeError, AttributeError) as error:
            given = [*(type(x).__name__ for x in args), *(f"{key}=" for key in kwargs)]
            raise TraceError(f"{name} is not supported with the arguments ({', '.join(given)})") from error

    def _require_own_device(self, device: torch.device, name: str) -> None:
        own = self._device
        if own.type != "meta" and (device.type != own.type or device.index not in (None, own.index)):
            raise TraceError(f"{name} asks for {device}, but a fusion stays on its arguments' device, {own}")

    def _autocast_dtype(self, rule: Rule, args: Sequence[Any]) -> torch.dtype | None:
        device = self._autocast_device
        return rule.autocast(device, args) if rule.autocast and torch.is_autocast_enabled(device) else None

    def _wrap(self, node: Node, sources: dict[Node, Symbolic]) -> Symbolic:
        """The tensor that torch would return: one of the sources, a view of one, or one with memory of its own."""
        if isinstance(node.op, Cast) and node.inputs[0] in sources and node.dtype == node.inputs[0].dtype:
            node = node.inputs[0]
            sources[node].memory.round()
        if node in sources:
            return sources[node]
        requires_grad = self._has_gradient(node, sources)
        if requires_grad and not torch.is_grad_enabled():
            node, requires_grad = build.detach(node), False
        source, views = views_from(node, sources)
        if source in sources and sources[source].memory.layout_of((*sources[source].views, *views)):
            return Symbolic.of(sources[source].memory, (*sources[source].views, *views), self._device, requires_grad)
        if source in sources:  # A reshape that strides cannot express copies its input first.
            copy = build.copy(source, contiguous=True)
            return Symbolic.of(Memory(copy, Strided.dense(copy.shape)), views, self._device, requires_grad)
        return Symbolic.of(Memory(node, self._layout_of(node)), (), self._device, requires_grad)

    def _has_gradient(self, node: Node, sources: dict[Node, Symbolic]) -> bool:
        """Whether a gradient could flow from `node` to a source that requires one."""
        if node in sources:
            return sources[node].requires_grad
        flows = node.dtype.is_floating_point and not isinstance(node.op, Detach)
        return flows and any(self._has_gradient(x, sources) for x in node.inputs)

    def _layout_of(self, node: Node) -> Strided:
        if node not in self._layouts:
            self._layouts[node] = eager_layout(node, list(map(self._layout_of, node.inputs)))
        return self._layouts[node]

    def _overwrite(self, destination: Symbolic, value: Node, name: str, sources: dict[Node, Symbolic]) -> Symbolic:
        old, memory = self.node_of(destination, name), destination.memory
        if isinstance(op := memory.node.op, Dequantize):
            raise TraceError(f"{name} cannot update a tensor in {op.format} in place; use {op.format.writer}")
        if value.shape != old.shape or not torch.can_cast(value.dtype, old.dtype):
            raise IRError(f"{name} cannot write {value} into {old}: the shapes must be equal and the dtype must fit")
        if value is old:
            return destination
        requires_grad = torch.is_grad_enabled() and self._has_gradient(value, sources)
        if memory.argument and torch.is_grad_enabled() and (requires_grad or destination.requires_grad):
            raise TraceError(
                f"{name} updates {memory.argument} in place, which cannot be differentiated; use torch.no_grad()"
            )
        if not torch.is_grad_enabled():
            value = build.detach(value)
        if memory.argument or value.dtype != old.dtype:
            value = build.cast(value, old.dtype)
        destination.write(value, name, requires_grad)
        # A write leaves strides as they were, and later results take theirs from them.
        kept = Strided.dense(memory.node.shape, memory.layout.order)
        if frame_of(self._layout_of(memory.node)) != frame_of(kept):
            memory.node = Node(Copy(False, kept.strides), memory.node)
        if memory.argument:
            self.fusion.add_update(memory.argument, memory.node)
        return destination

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
