"""The places where a model keeps its tensors."""

from collections import defaultdict
from typing import NamedTuple

from torch import Tensor, nn

from fuser.ir.errors import ArgumentError


class Slot(NamedTuple):
    """It holds no tensor itself, so one that is replaced is freed at once."""

    name: str
    """As in `state_dict`."""
    module: nn.Module

    @property
    def attribute(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def tensor(self) -> Tensor:
        return getattr(self.module, self.attribute)


def slots(model: nn.Module) -> list[Slot]:
    """Of the parameters and the persistent buffers, under each of their names."""
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"`model` must be a torch.nn.Module, not {type(model).__name__}")
    return [
        Slot(f"{path}.{attribute}".removeprefix("."), module)
        for path, module in model.named_modules(remove_duplicate=False)
        for attribute, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and attribute not in module._non_persistent_buffers_set
    ]


def ties(model: nn.Module) -> list[list[Slot]]:
    """The model's slots, grouped by the tensor that they hold."""
    groups = defaultdict(list)
    for slot in slots(model):
        groups[id(slot.tensor)].append(slot)
    return list(groups.values())
