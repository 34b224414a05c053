"""FP8 checkpoints. Every producer's scale multiplies, whatever its name."""

import torch

from fuser.encoded import Encoded
from fuser.ir.blocks import WHOLE, block_counts
from fuser.ir.dtypes import FP8S, dtype_name
from fuser.ir.errors import IRError
from fuser.ir.formats import FP8, LOGICAL_DTYPES
from fuser.nn.producers.source import Source


def deepseek(source: Source) -> Encoded:
    codes = source.read("weight", FP8S, source.shape)
    try:
        format = FP8(source.checkpoint.quantization.get("weight_block_size") or (128, 128), codes.dtype)
    except IRError as error:
        raise source.fault("weight", f"has a `weight_block_size` that fuser cannot use: {error}") from None
    dtypes = (*LOGICAL_DTYPES, torch.float8_e8m0fnu)
    scale = source.read("weight_scale_inv", dtypes, block_counts(source.shape, format.block))
    return source.encoded(format, codes=codes, scale=scale.float())


def per_row_or_tensor(source: Source) -> Encoded:
    """ComfyUI, ModelOpt and compressed-tensors agree on these, and often mix them with NVFP4 layers."""
    codes, rows = source.read("weight", FP8S, source.shape), source.shape[0]
    source.is_from_comfyui(dtype_name(codes.dtype))
    scale = source.read("weight_scale", LOGICAL_DTYPES, (), (1,), (rows,), (rows, 1)).float().view(-1, 1)
    return source.encoded(FP8((1 if len(scale) > 1 else WHOLE, WHOLE), codes.dtype), codes=codes, scale=scale)
