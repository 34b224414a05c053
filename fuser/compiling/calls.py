"""A jitted function called on fake tensors. It becomes one op, `fuser::call`, which only fuser's backend looks into."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fuser.arguments import Key, in_memory, rebuild
from fuser.compiling.examples import example_of, key_of
from fuser.compiling.shapes import symbolic_shapes
from fuser.ir.layouts import eager_layouts
from fuser.ir.node import Strided
from fuser.jitted import MAX_PROGRAMS, Jitted
from fuser.runtime.gradients import Recompute
from fuser.tracing.symbolic import Symbolic
from fuser.tracing.traced import trace

_CALLS: dict[str, "_Call"] = {}
"""By the names that compiled graphs know them by."""


class _Call:
    """One kind of call, as a pure function from its tensors to its fusion's outputs and its updated arguments."""

    def __init__(self, jitted: Jitted, key: Key, keywords: Sequence[str], *settings: object) -> None:
        self._jitted, self._key, self._keywords = jitted, key, keywords
        self.traced = traced = trace(jitted.source, key, keywords)
        self.updated = [list(traced.tensors).index(traced.fusion.inputs.index(x)) for x in traced.fusion.updates]
        self._autocast = _autocast_dtype(traced.device)
        self._whole, self._returns_memories = jitted, False
        if callable(jitted.source):
            self._whole = type(jitted)(self._returning_memories(jitted.source), jitted.schedule, jitted.tune)
            trace(self._whole.source, key, keywords)
        # Inductor's disk cache goes by the graph's text, so the name must tell one fusion from another.
        self.name = f"{traced.fusion.name} {hashlib.sha256(repr(traced.fusion).encode()).hexdigest()[:8]} {len(_CALLS)}"
        _CALLS[self.name] = self

    def _returning_memories(self, source: Callable[..., Any]) -> Callable[..., list[Tensor]]:
        """An op's results cannot share memory, so it returns what they are views of, and the graph takes the views."""

        @functools.wraps(source)
        def whole(*args: Any, **kwargs: Any) -> list[Tensor]:
            given = {x.memory for x in in_memory((args, kwargs)) if type(x) is Symbolic}
            result = source(*args, **kwargs)
            new = {x.memory: x for x in in_memory(result) if type(x) is Symbolic and x.memory not in given}
            self._returns_memories = all(
                type(x) is Symbolic and not x.views for x in tree_leaves(result) if x is not None
            )
            return [Symbolic.of(memory, (), x.device, x.requires_grad) if x.views else x for memory, x in new.items()]

        return whole

    def _arguments(self, tensors: Sequence[Tensor], floats: Sequence[float]) -> tuple[list[Any], dict[str, Any]]:
        sources = iter(floats), iter(tensors)
        values = (next(sources[position in self.traced.tensors]) for position in itertools.count())
        items, positional = [rebuild(item, values) for item in self._key], len(self._key) - len(self._keywords)
        return items[:positional], dict(zip(self._keywords, items[positional:], strict=True))

    def run(self, tensors: Sequence[Tensor], floats: Sequence[float]) -> list[Tensor]:
        tensors = [x.clone() if i in self.updated else x for i, x in enumerate(tensors)]
        args, kwargs = self._arguments(tensors, floats)
        with self._autocasting():
            outputs = tree_leaves(self._whole(*args, **kwargs))
        return [*outputs, *(tensors[i] for i in self.updated)]

    def fake(self, tensors: Sequence[Tensor], floats: Sequence[float]) -> list[Tensor]:
        traced = self.traced
        layouts = eager_layouts(
            traced.fusion,
            {traced.fusion.inputs[i]: Strided(tuple(x.shape), x.strides) for i, x in traced.tensors.items()},
        )
        outputs = [(layouts[x], x.dtype) for x in traced.fusion.outputs]
        shapes = self._symbolic_shapes(tensors, floats, [layout for layout, _ in outputs])
        if shapes is None:
            for x in tensors:
                list(map(int, x.shape))  # Guards the graph on these sizes.
            fakes = [tensors[0].new_empty_strided(x.shape, x.strides, dtype=dtype) for x, dtype in outputs]
        else:
            fakes = [
                torch.empty_permuted(shape, x.order, dtype=dtype, device=traced.device)
                for shape, (x, dtype) in zip(shapes, outputs, strict=True)
            ]
        return [*fakes, *(torch.empty_like(tensors[i]) for i in self.updated)]

    def _symbolic_shapes(
        self, tensors: Sequence[Tensor], floats: Sequence[float], outputs: Sequence[Strided]
    ) -> list[torch.Size] | None:
        """The outputs' shapes in terms of the graph's symbols, if the function returns just those, with no gaps."""
        is_dynamic = any(isinstance(n, torch.SymInt) for x in tensors for n in x.shape)
        is_dense = all(x == Strided.dense(x.shape, x.order) for x in outputs)
        if not (is_dynamic and is_dense and self._returns_memories and callable(self._jitted.source)):
            return None
        with self._autocasting():
            shapes = symbolic_shapes(
                self._jitted.source, *self._arguments(list(map(torch.empty_like, tensors)), floats)
            )
        return shapes if [tuple(map(example_of, x)) for x in shapes] == [x.shape for x in outputs] else None

    def _autocasting(self) -> contextlib.AbstractContextManager[Any]:
        """A compiled graph runs with autocast off."""
        device = self.traced.device
        if self._autocast == _autocast_dtype(device):
            return contextlib.nullcontext()
        return torch.autocast(device.type, self._autocast, enabled=self._autocast is not None)


def record(jitted: Jitted, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a jitted function on fake tensors."""
    items = (*args, *kwargs.values())
    values = [y for x in tree_leaves(items) for y in ([x] if isinstance(x, float) else in_memory(x))]
    tensors = [x for x in values if isinstance(x, Tensor)]
    floats = [x for x in values if not isinstance(x, Tensor)]
    key, device = key_of(items, tensors[0].device), tensors[0].device
    call = _call(jitted, key, tuple(kwargs), _autocast_dtype(device), torch.is_grad_enabled())
    traced = call.traced

    def outputs_of(values: Sequence[Any]) -> Sequence[Tensor]:
        own = [x for x in values if isinstance(x, Tensor)]
        results = CALL(call.name, [x.detach() for x in own], floats)
        for position, new in zip(call.updated, results[len(traced.fusion.outputs) :], strict=True):
            own[position].detach().copy_(new)
        return results[: len(traced.fusion.outputs)]

    values += [formula(values) for formula in traced.formulas]
    return traced.pack(
        Recompute.apply(traced, outputs_of, *values) if any(traced.differentiable) else outputs_of(values), values
    )


def run(name: str, tensors: Sequence[Tensor], floats: Sequence[float]) -> list[Tensor]:
    return _CALLS[name].run(tensors, floats)


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


_call = functools.lru_cache(MAX_PROGRAMS)(_Call)

torch.library.define(
    "fuser::call", "(str name, Tensor[] tensors, float[] floats) -> Tensor[]", tags=torch.Tag.needs_exact_strides
)
torch.library.impl("fuser::call", "default", run)
torch.library.register_fake("fuser::call", lambda name, tensors, floats: _CALLS[name].fake(tensors, floats))
CALL = torch.ops.fuser.call.default
