"""What Dynamo sees of a jitted function: one call that it puts in its graph unread."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from fuser.compiling.examples import SYMBOLS
from fuser.ir.formats import QuantizedFormat
from fuser.ir.sparsity import EVERY_FORMAT
from fuser.jitted import JITTED, Jitted

_FORMAT = "a fuser format"


def call_in_graph(jitted: Jitted, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _call(jitted.token, _spelled(args), _spelled(kwargs))


@torch.compiler.allow_in_graph
def _call(token: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return JITTED[token](*_read(args), **_read(kwargs))


def _spelled(x: Any) -> Any:
    """A graph cannot hold a format, but it can hold its name and fields, and Dynamo then guards those."""
    if isinstance(x, QuantizedFormat):
        fields: tuple[str, ...] = x.__match_args__
        return _FORMAT, type(x).__name__, tuple(_spelled(getattr(x, name)) for name in fields)
    if isinstance(x, dict):
        return {name: _spelled(item) for name, item in x.items()}
    return type(x)(map(_spelled, x)) if type(x) in (list, tuple) else x


def _read(x: Any) -> Any:
    """A fusion specialises on its ints, and a compiled graph on its floats."""
    if isinstance(x, dict):
        return {name: _read(item) for name, item in x.items()}
    if isinstance(x, tuple) and len(x) == 3 and isinstance(x[0], str) and x[0] == _FORMAT:
        return EVERY_FORMAT[x[1]](*_read(x[2]))
    if isinstance(x, list | tuple) and not hasattr(x, "_fields"):
        return (list if isinstance(x, list) else tuple)(map(_read, x))
    return guard_scalar(x) if isinstance(x, SYMBOLS) else x
