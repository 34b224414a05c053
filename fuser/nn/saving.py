"""`save`: a model as one safetensors file."""

import os
import tempfile
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from fuser.encoded import Encoded, is_reordered
from fuser.ir.errors import ArgumentError, CheckpointError
from fuser.nn.linear import QuantizedLinear
from fuser.nn.manifest import Manifest
from fuser.nn.slots import Slot, slots, ties


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the model's parameters, persistent buffers and formats. Only a whole file replaces one at `path`."""
    known = {slot.name for slot in slots(model)}
    if extra := [name for name in model.state_dict() if name not in known]:
        raise ArgumentError(f"`{extra[0]}` of the model's state cannot be saved: it is not a parameter or a buffer")
    manifest, tensors = Manifest(), dict[str, Tensor]()
    for first, *others in ties(model):
        tensors |= _stored(first, manifest)
        manifest.aliases |= {slot.name: first.name for slot in others}
        for name, layer in (first, *others):
            if isinstance(layer, QuantizedLinear) and layer.activations and first.tensor is layer.weight:
                manifest.activations[name] = layer.activations
    _write(_apart(tensors), manifest.to_metadata(), Path(path))


def _stored(slot: Slot, manifest: Manifest) -> dict[str, Tensor]:
    """The plain tensors that stand for this one in the file."""
    tensor = slot.tensor
    if tensor.is_meta:
        raise ArgumentError(f"`{slot.name}` cannot be saved: it is on the meta device")
    if isinstance(tensor, Encoded):
        manifest.encodings[slot.name] = tensor.encoding
        if is_reordered(tensor):
            manifest.reordered.append(slot.name)
        return {f"{slot.name}.{name}": part for name, part in tensor.parts.items()}
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        raise ArgumentError(f"`{slot.name}` cannot be saved: it is a {type(tensor).__name__}, not a plain dense tensor")
    return {slot.name: tensor.detach()}


def _apart(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors wants each tensor contiguous and alone in its storage. Only those that are not get copied."""
    seen, result = set(), {}
    for name, x in tensors.items():
        storage = x.untyped_storage()
        is_alone = storage.data_ptr() not in seen and storage.nbytes() == x.nbytes and x.is_contiguous()
        result[name] = x if is_alone else torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x)
        seen.add(storage.data_ptr())
    return result


def _write(tensors: dict[str, Tensor], metadata: dict[str, str], path: Path) -> None:
    try:
        with tempfile.TemporaryDirectory(prefix=".fuser-", dir=path.parent) as folder:
            aside = Path(folder) / "file"
            aside.touch()
            mode = (path if path.is_file() else aside).stat().st_mode  # safetensors would make the file private.
            save_file(tensors, aside, metadata)
            with aside.open("rb") as file:
                os.fsync(file.fileno())
            aside.chmod(mode)
            aside.replace(path)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} cannot be written: {error}") from None
