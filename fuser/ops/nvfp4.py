"""`nvfp4_linear`: a linear layer on NVFP4 tensors as comfy-kitchen stores them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fuser.ir.assembly import Tiling
from fuser.ir.dtypes import HALF
from fuser.ir.formats import NVFP4
from fuser.jitted import jit
from fuser.ops.checks import check_tensor
from fuser.quantized import QuantizedTensor
from fuser.schedulers.choice import ceil_div, round_up


def nvfp4_linear(
    input: Tensor, packed_weight: Tensor, block_scales: Tensor, tensor_scale: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`input @ weight.T + bias`, for an `input` of [..., K], in its dtype.

    `packed_weight` is uint8 [N, K / 2], with the even k in the high nibble. `block_scales` is e4m3, or its bytes, in
    tiles of 128 by 4. `tensor_scale` is one fp32 number, which multiplies and is read on the device.
    """
    if getattr(block_scales, "dtype", None) == torch.uint8:
        block_scales = block_scales.view(torch.float8_e4m3fn)
    return planned(input, packed_weight, block_scales, tensor_scale, bias)


def _definition(
    input: Tensor, packed_weight: Tensor, block_scales: Tensor, tensor_scale: Tensor, bias: Tensor | None
) -> Tensor:
    depth = check_tensor("input", input, HALF, [(..., "K")]).shape[-1]
    groups = ceil_div(depth, NVFP4.group)
    widths = dict.fromkeys([ceil_div(depth, 2), groups * NVFP4.group // 2])
    channels = len(check_tensor("packed_weight", packed_weight, [torch.uint8], [("N", width) for width in widths]))
    tiled = tuple(map(round_up, (channels, groups), Tiling.tile))
    check_tensor("block_scales", block_scales, [torch.float8_e4m3fn, torch.uint8], [tiled])
    check_tensor("tensor_scale", tensor_scale, [torch.float32], [(), (1,)])
    weight = QuantizedTensor(
        NVFP4(), packed_weight, block_scales, (channels, depth), input.dtype, tensor_scale=tensor_scale
    )
    return F.linear(input, weight, bias if bias is None else check_tensor("bias", bias, [input.dtype], [(channels,)]))


_definition.__name__ = "nvfp4_linear"  # For kernels and error messages.
planned = jit(_definition)
