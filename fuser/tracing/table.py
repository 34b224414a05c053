"""The table from torch's functions to builders of IR nodes. The `*_ops` modules fill it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch

_NAMESPACES = (torch, torch.Tensor, torch.nn.functional, torch.special, torch.linalg)

F = TypeVar("F", bound=Callable[..., Any])


Autocast: TypeAlias = Callable[[str, Sequence[Any]], torch.dtype | None]
"""From a device type and an op's arguments to the dtype that autocast gives its operands, if it casts them."""


def to_lower(device: str, args: Sequence[Any]) -> torch.dtype | None:
    return torch.get_autocast_dtype(device)


def to_lower_on_cuda(device: str, args: Sequence[Any]) -> torch.dtype | None:
    return to_lower(device, args) if device == "cuda" else None


def to_float32_on_cuda(device: str, args: Sequence[Any]) -> torch.dtype | None:
    return torch.float32 if device == "cuda" else None


@dataclass(frozen=True)
class Rule:
    build: Callable[..., Any]
    """Takes torch's arguments, with nodes in place of tensors."""
    in_place: bool = False
    autocast: Autocast | None = None


RULES: dict[Any, Rule] = {}


def lowers(names: str, in_place: bool = True, autocast: Autocast | None = None) -> Callable[[F], F]:
    """Register a builder for every torch function, method and property of these names, and their in-place forms.

    A view's in-place form changes a tensor's shape and not its values, so views leave it out.
    """

    def register(build: F) -> F:
        for name in names.split():
            in_place_name = f"__i{name[2:]}" if name.startswith("__") else f"{name}_"
            for function in functions_named(name):
                RULES[function] = Rule(build, name.endswith("_") and not name.endswith("__"), autocast)
            for function in functions_named(in_place_name) if in_place else ():
                RULES[function] = Rule(build, in_place=True)
        return build

    return register


def functions_named(name: str) -> list[Any]:
    """The objects by which a `TorchFunctionMode` sees calls of this name. A property shows as its getter."""
    found = [getattr(namespace, name) for namespace in _NAMESPACES if hasattr(namespace, name)]
    return [x if callable(x) else x.__get__ for x in found if callable(x) or hasattr(x, "__get__")]
