"""`fuser.quantize` and `fuser.QuantizedTensor`. Both work inside a fusion and outside one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch

from fuser import encoded_ops
from fuser.encoded import Encoded, Encoding, checked_shape, plain_parts, require_writable
from fuser.ir.errors import ArgumentError
from fuser.ir.formats import FORMATS, MXFP4, NVFP4, Grouped, Parts, QuantizedFormat, UInt4
from fuser.ir.quantization import check_parts
from fuser.jitted import Jitted
from fuser.tracing.ir_ops import quantized_parts


class QuantizedTensor(encoded_ops.Dispatched):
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
        parts = _usable(format, codes, scale, zero, tensor_scale)
        if shape is None:
            per_byte = 2 if isinstance(format, Grouped) else 1
            shape = (*codes.shape[:-1], *(extent * per_byte for extent in codes.shape[-1:]))
        shape = checked_shape(shape)
        dtype = dtype or (scale.dtype if isinstance(format, UInt4) else torch.bfloat16)
        check_parts(format, parts, shape, dtype)
        if isinstance(format, NVFP4) and scale.numel() and scale.stride()[-2:] != (scale.shape[-1], 1):
            raise ArgumentError(
                f"`scale` of {format} is tiled, so its last two axes must be contiguous, not {scale.stride()} apart"
            )
        return cast(QuantizedTensor, Encoding(cls, format, shape, dtype).wrap(parts.present()))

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


def _usable(
    format: QuantizedFormat, codes: torch.Tensor, scale: torch.Tensor, *others: torch.Tensor | None
) -> Parts[torch.Tensor]:
    """The parts, viewed in our dtypes where checkpoints store the same bytes in others."""
    parts = plain_parts({"codes": codes, "scale": scale} | Parts(codes, scale, *others).present())
    if codes.dtype == torch.float4_e2m1fn_x2 and isinstance(format, MXFP4 | NVFP4):
        parts["codes"] = parts["codes"].view(torch.uint8)
    if scale.dtype == torch.uint8 and isinstance(format, NVFP4):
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
    if out is not None:
        require_writable(out)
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

torch.serialization.add_safe_globals([QuantizedTensor, Encoding, *FORMATS.values()])
