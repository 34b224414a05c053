"""`fuser.sparsify` and `fuser.SparseTensor`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch

from fuser import encoded_ops
from fuser.encoded import Encoded, Encoding, checked_shape, plain_parts
from fuser.ir import compression
from fuser.ir.errors import ArgumentError
from fuser.ir.formats import Parts, Scaled
from fuser.ir.quantization import check_parts
from fuser.ir.sparsity import Sparse24
from fuser.ops.compress import compress, refuse_tracing


class SparseTensor(encoded_ops.Dispatched):
    """The output of `fuser.ops.compress_sm90`, acting as a matrix of `shape`, which defaults to all that it holds.

    The parts are used as they are, except that `transposed` values are copied into rows. If the values are the codes of
    an 8-bit format, give that as `quantized`, with its `scale`. They stand for `dtype`, by default bfloat16.
    """

    def __new__(
        cls,
        values: torch.Tensor,
        metadata: torch.Tensor,
        block_k: int,
        shape: Sequence[int] | None = None,
        *,
        transposed: bool = False,
        quantized: Scaled | None = None,
        scale: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> SparseTensor:
        given = plain_parts({"values": values, "metadata": metadata} | ({} if scale is None else {"scale": scale}))
        values = given.pop("values")
        if values.ndim != 2:
            raise ArgumentError(f"`values` must be a matrix, but has shape {list(values.shape)}")
        format = Sparse24(quantized, block_k, values.dtype)
        rows, kept = values.shape[::-1] if transposed else values.shape
        size = checked_shape((rows, 2 * kept) if shape is None else shape)
        format.check_shape(size)
        if values.shape != (wanted := format.values_shape(size, transposed)):
            raise ArgumentError(f"`values` for {list(size)} must have shape {list(wanted)}, not {list(values.shape)}")
        if transposed:
            values = compression.padded(values.T[: size[0]], format.values_shape(size))
        parts, dtype = Parts(values, **given), dtype or (torch.bfloat16 if quantized else values.dtype)
        check_parts(format, parts, size, dtype)
        if not metadata.is_contiguous():
            raise ArgumentError(f"`metadata` is tiled, so it must be contiguous, but has strides {metadata.stride()}")
        return cast(SparseTensor, Encoding(cls, format, size, dtype).wrap(parts.present()))

    @property
    def format(self) -> Sparse24:
        return cast(Sparse24, self.encoding.format)

    @property
    def block_k(self) -> int:
        return self.format.tile_columns

    @property
    def metadata(self) -> torch.Tensor:
        return self.parts["metadata"]

    @property
    def scale(self) -> torch.Tensor | None:
        return self.parts.get("scale")

    def to_dense(self) -> torch.Tensor:  # type: ignore[override]
        """The matrix with its zeros, as a plain tensor of this shape and dtype."""
        return encoded_ops.dequantize(self)


def sparsify(w: torch.Tensor, prune: bool = False, *, block_k: int | None = None) -> SparseTensor:
    """A matrix, plain or in an 8-bit format, with at most two non-zeros in each four columns (one in two for fp32).

    With `prune`, the largest magnitudes are kept. Without it, any more non-zeros are an error.
    """
    if not isinstance(w, torch.Tensor):
        raise ArgumentError(f"sparsify takes a tensor, not {type(w).__name__}")
    refuse_tracing("sparsify")
    codes, quantized, scale = _unwrapped(w) if isinstance(w, Encoded) else (w.detach(), None, None)
    format = Sparse24(quantized, block_k, codes.dtype)
    format.check_shape(w.shape)
    if prune and quantized and 0 < quantized.block[1] < format.group:  # Codes of different scales cannot be ranked.
        kept = compression.survivors(encoded_ops.dequantize(w), format)
        codes = (compression.as_bits(codes) * kept).view(codes.dtype)
    values, metadata = compress(codes, format.block_k, check=not prune, prune=prune, name="w")
    parts = Parts(values, scale, metadata=metadata).present()
    return cast(SparseTensor, Encoding(SparseTensor, format, tuple(w.shape), w.dtype).wrap(parts))


def _unwrapped(w: Encoded) -> tuple[torch.Tensor, Scaled, torch.Tensor]:
    """The codes, format and scales of a quantized matrix, as it is viewed."""
    format = w.encoding.format
    if not isinstance(format, Scaled):
        raise ArgumentError(f"sparsify takes a plain weight, or one in FP8 or Int8, not one in {format}")
    codes, scale = w.codes, w.parts["scale"]
    if w.encoding.transposed and w.ndim == 2:
        return codes.t(), replace(format, block=(format.block[1], format.block[0])), scale.t()
    return codes, format, scale


torch.serialization.add_safe_globals([SparseTensor, Sparse24])
