"""Concrete stand-ins for a graph's fake values, with the sizes of the call that is being compiled."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from fuser.arguments import Key, TensorKey, describe
from fuser.encoded import Encoded

SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool


def is_known(x: object) -> bool:
    """Whether it is a plain tensor or a number, and has no size that depends on data."""
    if isinstance(x, Tensor):
        return x.layout == torch.strided and not x.is_nested and all(map(is_known, (*x.shape, *x.stride())))
    return x.node.hint is not None if isinstance(x, SYMBOLS) else isinstance(x, int | float)


def example_of(x: Any) -> Any:
    """A meta tensor, or a number. Taking it puts no guard on the graph."""
    if isinstance(x, Encoded):
        return x.encoding.wrap({name: example_of(part) for name, part in x.parts.items()})
    if isinstance(x, Tensor):
        with _disable_current_modes():
            shape, strides = (tuple(map(example_of, sizes)) for sizes in (x.shape, x.stride()))
            return torch.empty_strided(shape, strides, dtype=x.dtype, device="meta", requires_grad=x.requires_grad)
    return x.node.hint if isinstance(x, SYMBOLS) else x


def key_of(items: Sequence[Any], device: torch.device) -> Key:
    """As `describe` would give for real tensors on `device`."""

    def moved(item: Key) -> Key:
        if item[0] is Tensor:
            return TensorKey(*item)._replace(device=device)
        return (*item[:2], tuple(map(moved, item[2]))) if len(item) == 3 else item

    return tuple(map(moved, describe(tree_map(example_of, list(items)), [])))
