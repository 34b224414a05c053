"""Finds a model's tensor in a checkpoint, whoever wrote it, and converts it to one of fuser's formats.

Codes and scales are only moved, never rounded. docs/models.md lists the conventions.
"""

from torch import Tensor

from fuser.ir.dtypes import FLOATS, FP8S, INTEGERS
from fuser.ir.errors import CheckpointError
from fuser.nn.checkpoint import Checkpoint
from fuser.nn.manifest import VERSION_KEY, Manifest
from fuser.nn.producers import fp4, fp8, int4, own
from fuser.nn.producers.source import Source

PRODUCERS = (*fp4.LOOKALIKES, *int4.GPTQ_VERSIONS, "awq", "compressed-tensors", "deepseek", "mxfp4", "torchao")

_DISPENSABLE = (
    *("input_scale", "input_global_scale", "_weight_act_per_tensor_scale"),  # For quantizing activations.
    *("k_scale", "v_scale", "kv_scale"),  # For quantizing the KV cache.
    "inv_freq",  # Older files hold what models now compute.
)


def read_tensor(source: Source, manifest: Manifest) -> Tensor | None:
    """None if the checkpoint has no trace of it."""
    checkpoint, name = source.checkpoint, source.name
    if name in manifest.encodings:
        return own.read(source, manifest)
    if (
        VERSION_KEY not in checkpoint.metadata
        and len(source.shape) >= 2
        and (encoded := _read_encoded(source)) is not None
    ):
        return encoded
    if name not in checkpoint:
        return None
    castable = next((family for family in (FLOATS, INTEGERS) if source.dtype in family), [source.dtype])
    return checkpoint.read(name, castable, [source.shape])


def _read_encoded(source: Source) -> Tensor | None:
    for separator in "._":
        if any(f"{source.name}{separator}{part}" in source.checkpoint for part in ("blocks", "scales")):
            return fp4.gpt_oss(source, separator)
    if source.name != source.beside("weight") or len(source.shape) != 2:
        return None
    if source.has("qweight", "qzeros"):
        return int4.awq_or_gptq(source)
    if source.has("weight_packed", "weight_global_scale", "weight_shape"):
        return _compressed_tensors(source)
    if source.has("_weight_qdata", "_weight_scale"):
        return fp4.torchao(source)
    stored = source.read("weight").dtype if source.has("weight") else None
    if source.has("weight_scale_2") or stored in fp4.CODE_DTYPES:
        return fp4.comfyui_or_modelopt(source) if stored != source.dtype else None
    if stored in FP8S and stored != source.dtype:
        return fp8.per_row_or_tensor(source) if source.has("weight_scale") else fp8.deepseek(source)
    return None


def _compressed_tensors(source: Source) -> Tensor:
    is_fp4 = source.read("weight_packed").dtype in fp4.CODE_DTYPES
    return fp4.compressed_tensors(source) if is_fp4 else int4.compressed_tensors(source)


def check_settings(checkpoint: Checkpoint) -> None:
    """Refuse a checkpoint whose tensors look usual but need more than a product to be used."""
    if VERSION_KEY not in checkpoint.metadata and checkpoint.quantization.get("transform_config"):
        raise CheckpointError(f"{checkpoint.path} has a `transform_config`, but fuser does not rotate activations")


def is_dispensable(checkpoint: Checkpoint, name: str) -> bool:
    """Whether a model computes the right thing without this tensor. GPTQ gives layers with no bias one of zeros."""
    attribute = name.rpartition(".")[2]
    return attribute in _DISPENSABLE or (attribute == "bias" and not checkpoint.read(name).any())
