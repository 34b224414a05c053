"""`quantize_`: which layers it takes, what it checks, and how it encodes one weight."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from tqdm.auto import tqdm

from fuser.encoded import Encoded
from fuser.encoded_grids import stacked, window
from fuser.ir.blocks import MAX_GROUP
from fuser.ir.dtypes import dtype_name
from fuser.ir.errors import ArgumentError, FuserError
from fuser.ir.formats import LOGICAL_DTYPES, QuantizedFormat
from fuser.ir.sparsity import Sparse24, values_format
from fuser.nn.linear import convert_, is_convertible
from fuser.nn.slots import ties
from fuser.quantized import quantize
from fuser.sparse import sparsify

BAND_ELEMENTS = 2**20
"""The CPU encodes about this many at a time, since torch's temporaries take tens of bytes for each."""

Filter = Callable[[nn.Module, str], bool]


def quantize_(
    model: nn.Module,
    weights: QuantizedFormat,
    activations: QuantizedFormat | None = None,
    filter_fn: Filter | None = None,
) -> None:
    """Encode the weights of the model's `nn.Linear` layers, in place and one at a time. `Sparse24` prunes them.

    With `activations`, each layer also quantizes its input. `filter_fn(layer, name)` chooses the layers. Without it,
    all are taken but those tied to another kind of module, such as an embedding, and `nn.MultiheadAttention`'s.
    """
    if not isinstance(weights, QuantizedFormat):
        raise ArgumentError(f"`weights` must be a format, such as fuser.NVFP4(), not {weights!r}")
    if not isinstance(activations, QuantizedFormat | None) or isinstance(activations, Sparse24):
        raise ArgumentError(f"`activations` must be a dense format, such as fuser.FP8(), or None, not {activations!r}")
    if not (groups := _chosen(model, filter_fn or _default_filter(model))):
        warnings.warn("quantize_ found no nn.Linear layer to quantize", stacklevel=2)
    for group in groups:
        for name, layer in group.items():
            try:
                _check(layer, weights, activations)
            except FuserError as error:
                raise ArgumentError(f"layer `{name}` cannot be quantized: {error}. `filter_fn` can skip it") from None
    for group in tqdm(groups, desc="quantizing", unit="layer", leave=False, delay=1):
        layers = list(group.values())
        weight = nn.Parameter(_encode_in_bands(layers[0].weight.detach(), weights), requires_grad=False)
        for layer in layers:
            layer.weight = weight
            convert_(layer, activations)


def _default_filter(model: nn.Module) -> Filter:
    tied = {x.module for tie in ties(model) if not all(isinstance(y.module, nn.Linear) for y in tie) for x in tie}
    return lambda layer, name: layer not in tied and not isinstance(layer, NonDynamicallyQuantizableLinear)


def _chosen(model: nn.Module, filter_fn: Filter) -> list[dict[str, nn.Linear]]:
    """The layers by name, grouped by the weight that they share."""
    groups: dict[int, dict[str, nn.Linear]] = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and filter_fn(module, name):
            groups.setdefault(id(module._parameters.get("weight")), {})[name] = module
    return list(groups.values())


def _check(layer: nn.Linear, weights: QuantizedFormat, activations: QuantizedFormat | None) -> None:
    weight = layer._parameters.get("weight")
    if isinstance(weight, Encoded):
        raise ArgumentError(f"its weight is already in {weight.format}")
    if weight is None:
        raise ArgumentError("its weight is computed, as by a parametrization")
    if type(weight) is not nn.Parameter:
        raise ArgumentError(f"its weight is a {type(weight).__name__}, not a plain parameter")
    if weight.dtype not in LOGICAL_DTYPES:
        raise ArgumentError(f"its weight is {dtype_name(weight.dtype)}, not float16, bfloat16 or float32")
    if activations is not None and not is_convertible(layer):
        raise ArgumentError(f"this {type(layer).__name__} has code of its own, which would not quantize `activations`")
    if isinstance(weights, Sparse24):
        (weights if weights.values else replace(weights, code_dtype=weight.dtype)).check_shape(weight.shape)


def _encode(weight: Tensor, format: QuantizedFormat) -> Encoded:
    if not isinstance(format, Sparse24):
        return quantize(weight, format)
    return sparsify(quantize(weight, format.values) if format.values else weight, prune=True, block_k=format.block_k)


def _encode_in_bands(weight: Tensor, format: QuantizedFormat) -> Encoded:
    """The same bytes as `_encode`, in less of the CPU's memory."""
    if weight.device.type != "cpu" or weight.numel() <= BAND_ELEMENTS:
        return _encode(weight, format)
    bands = weight.split(max(1, BAND_ELEMENTS // weight.shape[1] // MAX_GROUP) * MAX_GROUP)
    if (values := values_format(format)) is None or "tensor_scale" not in values.options:
        return stacked([_encode(band, format) for band in bands])
    # With one more row, which holds the largest magnitude of all, each band finds the scale of the whole weight.
    peak = torch.stack(weight.aminmax()).abs().max().expand(1, weight.shape[1])
    if peak.isnan().any():
        return _encode(weight, format)
    return stacked([window(_encode(torch.cat([band, peak]), format), 0, 0, len(band)) for band in bands])
