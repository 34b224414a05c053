"""NVFP4 and MXFP4 checkpoints."""

import torch
from torch import Tensor

from fuser.encoded import Encoded, Encoding
from fuser.encoded_grids import to_grids
from fuser.ir.assembly import Tiling
from fuser.ir.blocks import block_counts
from fuser.ir.formats import LOGICAL_DTYPES, MXFP4, NVFP4, rounded_up
from fuser.ir.node import Shape
from fuser.nn.producers.source import Source
from fuser.quantized import QuantizedTensor

CODE_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
LOOKALIKES = ("comfyui", "modelopt", "modelopt-swizzled")
"""Their files can agree in every name, dtype and shape, and differ in nibble order and in tiling."""


def comfyui_or_modelopt(source: Source) -> Encoded:
    producer = source.convention("weight", LOOKALIKES, _stated(source))
    codes, tensor_scale = _codes(source, "weight"), _tensor_scale(source, "weight_scale_2")
    is_tiled = producer != "modelopt"
    scale = _block_scales(source, "weight_scale", _tiled_shape(source) if is_tiled else _grid_shape(source))
    return _nvfp4(source, codes if producer == "comfyui" else _swapped(codes), scale, tensor_scale, is_tiled)


def _stated(source: Source) -> str | None:
    """ModelOpt's export of a diffusion model may tile its scales and write ComfyUI's header, and does not record it."""
    checkpoint = source.checkpoint
    if source.is_from_comfyui("nvfp4"):
        return "comfyui"
    if {"_class_name", "_quantization_metadata"} & {*checkpoint.config, *checkpoint.metadata}:
        return None
    return "modelopt" if checkpoint.quantization.get("quant_method") == "modelopt" else None


def compressed_tensors(source: Source) -> Encoded:
    codes = _codes(source, "weight_packed")
    if source.read("weight_scale").dtype == torch.uint8 and not source.has("weight_global_scale"):
        scale = source.read("weight_scale", [torch.uint8], block_counts(source.shape, (1, MXFP4.group)))
        return source.encoded(MXFP4(), codes=codes, scale=scale)
    if (divisor := _tensor_scale(source, "weight_global_scale")) == 0:
        raise source.fault("weight_global_scale", "divides the block scales, so it cannot be 0")
    scale = _block_scales(source, "weight_scale", _grid_shape(source))
    return _nvfp4(source, _swapped(codes), scale, 1 / divisor, is_tiled=False)


def torchao(source: Source) -> Encoded:
    """Tiled scales have a shape of their own, which no grid of scales can have."""
    rows, pitch = _tiled_shape(source)
    scale = _block_scales(source, "_weight_scale", _grid_shape(source), swizzled := (rows // 4, 4 * pitch))
    name = "_weight_per_tensor_scale"
    tensor_scale = _tensor_scale(source, name) if source.has(name) else torch.ones((), dtype=torch.float32)
    return _nvfp4(source, _swapped(_codes(source, "_weight_qdata")), scale, tensor_scale, scale.shape == swizzled)


def gpt_oss(source: Source, separator: str) -> Encoded:
    """transformers, whose separator is `_`, keeps each expert's matrix transposed in the model but not in the file."""
    checkpoint, stem, group = source.checkpoint, source.name + separator, MXFP4.group
    *experts, rows, columns = source.shape
    shapes = {(*experts, rows, columns): False}
    if experts and separator == "_":
        shapes[*experts, columns, rows] = True
    by_blocks = {(*shape[:-1], -(-shape[-1] // group), group // 2): shape for shape in shapes}
    blocks = checkpoint.read(f"{stem}blocks", [torch.uint8], by_blocks)
    shape = by_blocks[blocks.shape]
    codes, scale = blocks.flatten(-2), checkpoint.read(f"{stem}scales", [torch.uint8], [blocks.shape[:-1]])
    parts = {"codes": codes[..., : -(-shape[-1] // 2)], "scale": scale}
    return Encoding(QuantizedTensor, MXFP4(), shape, source.dtype, shapes[shape]).wrap(parts)


def _nvfp4(source: Source, codes: Tensor, scale: Tensor, tensor_scale: Tensor, is_tiled: bool) -> Encoded:
    """Tiled scales go by way of a grid too, which clears whatever their padding holds."""
    grids = {"codes": codes, "scale": scale, "tensor_scale": tensor_scale}
    if is_tiled:
        parts = grids | {"scale": scale.view(_tiled_shape(source))}
        grids = to_grids(Encoding(QuantizedTensor, NVFP4(), source.shape, source.dtype).wrap(parts))
    return source.encoded(NVFP4(), **grids)


def _codes(source: Source, attribute: str) -> Tensor:
    return source.read(attribute, CODE_DTYPES, *NVFP4().specs(source.shape).codes.shapes).view(torch.uint8)


def _block_scales(source: Source, attribute: str, *shapes: Shape) -> Tensor:
    return source.read(attribute, [torch.float8_e4m3fn, torch.uint8], *shapes).view(torch.float8_e4m3fn)


def _tensor_scale(source: Source, attribute: str) -> Tensor:
    scale = source.read(attribute, LOGICAL_DTYPES, (), (1,)).float().view(())
    if not scale.isfinite():
        raise source.fault(attribute, f"must be finite, not {scale.item()}")
    return scale


def _swapped(codes: Tensor) -> Tensor:
    """fuser's NVFP4, like ComfyUI's, has the even column in the high nibble."""
    return codes << 4 | codes >> 4


def _grid_shape(source: Source) -> Shape:
    return block_counts(source.shape, (1, NVFP4.group))


def _tiled_shape(source: Source) -> Shape:
    return rounded_up(_grid_shape(source), Tiling.tile)
