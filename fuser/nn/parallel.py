"""A quantized layer whose weight is a DTensor. Each rank multiplies its own shard, and DTensor does the rest.

DTensor is slow to import, so that waits until there is one.
"""

from typing import Any

import torch
from torch import Tensor

from fuser.encoded import Encoded
from fuser.encoded_grids import cut_unit
from fuser.ir.errors import ArgumentError
from fuser.ir.formats import QuantizedFormat
from fuser.ir.node import Strided
from fuser.nn.functional import linear


def is_sharded(x: Tensor) -> bool:
    return hasattr(x, "device_mesh")


def local(x: Tensor) -> Tensor:
    """This rank's share of a tensor, out of autograd's sight."""
    return getattr(x, "_local_tensor", x)


def check_shard(whole: Encoded, sharded: Any) -> None:
    """Raise if the weight was cut at a place where it had to be decoded."""
    if isinstance(local(sharded), Encoded):
        return
    for ranks, placement in zip(sharded.device_mesh.shape, sharded.placements, strict=True):
        if placement.is_shard():
            lines, unit = ("rows", "columns")[placement.dim], cut_unit(whole, placement.dim)
            rule = f"each must get a multiple of {unit}" if unit else "they are stored in the order of GPTQ's `g_idx`"
            raise ArgumentError(
                f"the {whole.shape[placement.dim]} {lines} of a weight in {whole.format} "
                f"cannot be shared among {ranks} ranks: {rule}"
            )


def sharded_linear(input: Any, weight: Any, bias: Any, activations: QuantizedFormat | None) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh, features = weight.device_mesh, Shard(input.ndim - 1)
    # For each placement of the weight: those of the input, of the input's gradient, and of the output.
    roles = {
        Shard(0): (Replicate(), Partial(), features),
        Shard(1): (features, features, Partial()),
        Replicate(): (Replicate(), Replicate(), Replicate()),
    }
    wanted, gradients, outputs = zip(*(roles[placement] for placement in weight.placements), strict=True)
    own = input.redistribute(mesh, wanted).to_local(grad_placements=gradients)
    adds_later = bias is not None and Partial() in outputs  # Or the sum would hold it once for each rank.
    own_weight = local(weight) if isinstance(local(weight), Encoded) else weight.to_local()
    product = linear(own, own_weight, None if bias is None or adds_later else bias.to_local(), activations)
    shape = torch.Size((*input.shape[:-1], weight.shape[0]))
    output = DTensor.from_local(product, mesh, outputs, shape=shape, stride=Strided.dense(shape).strides)
    return output + bias.to(output.dtype) if adds_later else output
