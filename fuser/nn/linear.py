"""The layer that an `nn.Linear` becomes when its weight is encoded."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from fuser.encoded import Encoded
from fuser.encoded_copies import format_in
from fuser.ir.dtypes import dtype_name
from fuser.ir.errors import ArgumentError
from fuser.ir.formats import QuantizedFormat
from fuser.nn.functional import linear
from fuser.nn.parallel import check_shard, is_sharded, local, sharded_linear


class QuantizedLinear(nn.Linear):
    """An `nn.Linear` whose weight is quantized or sparse. `quantize_` and `load_` make them, in place."""

    activations: QuantizedFormat | None = None
    """The format that the input is quantized to on each call."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        return (sharded_linear if is_sharded(weight) else linear)(input, weight, self.bias, self.activations)

    def extra_repr(self) -> str:
        weights = getattr(local(self.weight), "format", None)
        return f"{super().extra_repr()}, weights={weights}, activations={self.activations}"

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """`parallelize_module` hands over the sharded weight through this."""
        if param is not None and is_sharded(param) and isinstance(whole := self._parameters.get(name), Encoded):
            check_shard(whole, param)
        super().register_parameter(name, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Refuses a cast that would decode the weight."""
        if isinstance(weight := local(self.weight), Encoded):
            dtype = fn(torch.empty(0, dtype=weight.dtype, device=weight.device)).dtype
            if format_in(weight.format, dtype) is None:
                raise ArgumentError(f"a layer in {weight.format} cannot be cast to {dtype_name(dtype)}")
        return super()._apply(fn, recurse)


def is_convertible(module: nn.Module) -> bool:
    """Whether becoming a `QuantizedLinear` takes nothing from the module. Any other only has its weight replaced."""
    return type(module) in (nn.Linear, QuantizedLinear) and "forward" not in vars(module)


def convert_(module: nn.Module, activations: QuantizedFormat | None) -> None:
    """The module stays the same object, so its hooks and every reference to it still hold."""
    if is_convertible(module):
        module.__class__ = QuantizedLinear
        module.activations = activations  # type: ignore[assignment]
