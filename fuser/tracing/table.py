"""The table from torch's functions to builders of IR nodes. The `*_ops` modules fill it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

_NAMESPACES = (torch, torch.Tensor, torch.nn.functional, torch.special, torch.linalg)

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    build: Callable[..., Any]
    """Takes torch's arguments, with nodes in place of tensors."""
    in_place: bool = False
    aliases: bool = False
    """Whether torch's result may share memory with the first argument."""
    autocast: str | None = None
    """Under autocast, operands are cast to the autocast dtype ("lower") or, on CUDA, to float32 ("float32")."""


RULES: dict[Any, Rule] = {}


def lowers(names: str, aliases: bool = False, autocast: str | None = None) -> Callable[[F], F]:
    """Register a builder for every torch function, method and property of these names, and their in-place forms."""

    def register(build: F) -> F:
        for name in names.split():
            in_place_name = f"__i{name[2:]}" if name.startswith("__") else f"{name}_"
            for function in functions_named(name):
                RULES[function] = Rule(build, name.endswith("_") and not name.endswith("__"), aliases, autocast)
            for function in () if aliases else functions_named(in_place_name):
                RULES[function] = Rule(build, in_place=True)
        return build

    return register


def functions_named(name: str) -> list[Any]:
    """The objects by which a `TorchFunctionMode` sees calls of this name. A property shows as its getter."""
    found = [getattr(namespace, name) for namespace in _NAMESPACES if hasattr(namespace, name)]
    return [x if callable(x) else x.__get__ for x in found if callable(x) or hasattr(x, "__get__")]
