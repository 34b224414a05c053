"""An encoded tensor in one of fuser's own files."""

import torch

from fuser.encoded import Encoded
from fuser.encoded_grids import with_usual_strides
from fuser.ir.errors import CheckpointError, IRError
from fuser.ir.formats import Parts
from fuser.ir.quantization import check_parts, part_names
from fuser.nn.manifest import Manifest
from fuser.nn.producers.source import Source


def read(source: Source, manifest: Manifest) -> Encoded:
    checkpoint, name, encoding = source.checkpoint, source.name, manifest.encodings[source.name]
    shape = encoding.shape
    try:
        parts = {part: checkpoint.read(f"{name}.{part}") for part in part_names(encoding.format, shape)}
        check_parts(encoding.format, Parts(**parts), shape, encoding.dtype)
    except IRError as error:
        raise CheckpointError(f"`{name}` does not agree with the file's metadata: {error}") from None
    if name in manifest.reordered:
        key = f"{name}.column_order"
        order = parts["column_order"] = checkpoint.read(key, [torch.int64], [shape[-1:]])
        if not torch.equal(order.sort().values, torch.arange(len(order))):
            raise CheckpointError(f"`{key}` must name each column once")
    tensor = encoding.wrap(with_usual_strides(encoding.format, parts))
    if tensor.shape != source.shape:
        raise CheckpointError(f"`{name}` must have shape {list(source.shape)}, not {list(tensor.shape)}")
    return tensor
