"""`fuser.quantize` and `fuser.QuantizedTensor`. Both work inside a fusion and outside one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch

from fuser import encoded_ops
from fuser.encoded import Encoded, Encoding
from fuser.ir.dtypes import FP8S
from fuser.ir.errors import ArgumentError
from fuser.ir.quantization import FP8, MXFP4, NVFP4, Grouped, Int8, Parts, QuantizedFormat, UInt4, check_parts
from fuser.jitted import Jitted
from fuser.tracing.ir_ops import quantized_parts


class QuantizedTensor(Encoded):
    """Codes and scales that act as a tensor of `shape` and `dtype`. The parts are used as they are, without a copy.

    `shape` defaults to all that the codes hold, and `dtype` to that of a UInt4 scale, or else to bfloat16.
    """

    def __new__(
        cls,
        format: QuantizedFormat,
        codes: torch.Tensor,
        scale: torch.Tensor,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        zero: torch.Tensor | None = None,
        tensor_scale: torch.Tensor | None = None,
    ) -> QuantizedTensor:
        parts = _usable(format, Parts(codes, scale, zero, tensor_scale))
        if shape is None:
            per_byte = 2 if isinstance(format, Grouped) else 1
            shape = (*codes.shape[:-1], *(extent * per_byte for extent in codes.shape[-1:]))
        if not isinstance(shape, Sequence) or not all(isinstance(extent, int) and extent >= 0 for extent in shape):
            raise ArgumentError(f"`shape` must be a sequence of sizes, not {shape!r}")
        dtype = dtype or (scale.dtype if isinstance(format, UInt4) else torch.bfloat16)
        check_parts(format, parts, tuple(shape), dtype)
        if isinstance(format, NVFP4) and scale.numel() and scale.stride()[-2:] != (scale.shape[-1], 1):
            raise ArgumentError(
                f"`scale` of {format} is tiled, so its last two axes must be contiguous, not {scale.stride()} apart"
            )
        return cast(QuantizedTensor, Encoding(cls, format, tuple(shape), dtype).wrap(parts.present()))

    @property
    def format(self) -> QuantizedFormat:
        return self.encoding.format

    @property
    def codes(self) -> torch.Tensor:
        return self.parts["codes"]

    @property
    def scale(self) -> torch.Tensor:
        return self.parts["scale"]

    @property
    def zero(self) -> torch.Tensor | None:
        return self.parts.get("zero")

    @property
    def tensor_scale(self) -> torch.Tensor | None:
        return self.parts.get("tensor_scale")

    def dequantize(self) -> torch.Tensor:
        """The values, as a plain tensor of this shape and dtype."""
        return encoded_ops.dequantize(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return encoded_ops.torch_function(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return encoded_ops.torch_dispatch(func, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], Encoding]:
        return list(self.parts), self.encoding

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, torch.Tensor], encoding: Encoding, size: Any, stride: Any) -> Encoded:
        return encoding.wrap(Parts(**parts).present())

    def __getstate__(self) -> dict[str, Any]:
        """Torch cannot unpickle a float8 tensor, except in `torch.load`, so those go as their bytes."""
        parts = {name: (x.view(torch.uint8) if x.dtype in FP8S else x, x.dtype) for name, x in self.parts.items()}
        return self.__dict__ | {"parts": parts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ |= state | {"parts": {name: x.view(dtype) for name, (x, dtype) in state["parts"].items()}}

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedTensor({self.encoding}, on {self.device})"


def _usable(format: QuantizedFormat, given: Parts[torch.Tensor]) -> Parts[torch.Tensor]:
    """The parts, out of autograd's reach, and viewed in our dtypes where checkpoints store the same bytes in others."""
    parts = {"codes": given.codes, "scale": given.scale} | given.present()
    for name, part in parts.items():
        if not isinstance(part, torch.Tensor) or isinstance(part, Encoded | float):
            raise ArgumentError(f"`{name}` must be a plain tensor, not {part.__class__.__name__}")
        if part.device != given.codes.device:
            raise ArgumentError(f"`codes` is on {given.codes.device}, but `{name}` is on {part.device}")
        parts[name] = part.detach() if part.requires_grad else part
    if given.codes.dtype == torch.float4_e2m1fn_x2 and isinstance(format, MXFP4 | NVFP4):
        parts["codes"] = parts["codes"].view(torch.uint8)
    if given.scale.dtype == torch.uint8 and isinstance(format, NVFP4):
        parts["scale"] = parts["scale"].view(torch.float8_e4m3fn)
    return Parts(**parts)


def quantize(
    x: torch.Tensor,
    format: QuantizedFormat,
    *,
    tensor_scale: torch.Tensor | float | None = None,
    random_bits: torch.Tensor | None = None,
    out: QuantizedTensor | None = None,
) -> QuantizedTensor:
    """`x` in a format, such as `fuser.FP8()`. Gradients do not flow through it.

    `tensor_scale` replaces the scale that would be found from the whole of `x`. `random_bits`, a 32-bit word for each
    element, makes FP4 rounding stochastic. `out`, of the same format, shape and dtype, has its parts overwritten.
    """
    if not isinstance(x, torch.Tensor):
        raise ArgumentError(f"quantize takes a tensor, not {type(x).__name__}")
    if out is not None and not isinstance(out, QuantizedTensor):
        raise ArgumentError(f"`out` must be a QuantizedTensor, not {type(out).__name__}")
    result = _fused(x, format, tensor_scale, random_bits, out)
    return result if out is None else out


def _quantize(
    x: torch.Tensor, format: QuantizedFormat, tensor_scale: Any, random_bits: Any, out: Encoded | None
) -> Encoded | None:
    parts = quantized_parts(x, format, tensor_scale, random_bits)
    result = Encoding(QuantizedTensor, format, tuple(x.shape), x.dtype).wrap(parts.present())
    if out is None:
        return result
    encoded_ops.overwrite(out, result)
    return None


_quantize.__name__ = "quantize"  # For kernels and error messages.
_fused = Jitted(_quantize)

torch.serialization.add_safe_globals([QuantizedTensor, Encoding, FP8, Int8, UInt4, MXFP4, NVFP4])
