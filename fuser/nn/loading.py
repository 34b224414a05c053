"""`load_`: read and check the whole of a checkpoint, and only then change the model."""

import os
import warnings
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fuser.encoded import Encoded
from fuser.encoded_copies import format_in
from fuser.ir.dtypes import dtype_name
from fuser.ir.errors import ArgumentError, CheckpointError
from fuser.nn.checkpoint import Checkpoint
from fuser.nn.linear import QuantizedLinear, convert_, is_convertible
from fuser.nn.manifest import Manifest
from fuser.nn.parallel import is_sharded
from fuser.nn.producers import PRODUCERS, Source, check_settings, is_dispensable, read_tensor
from fuser.nn.slots import Slot, ties


class Assignment(NamedTuple):
    value: Tensor
    """On the CPU, and perhaps a view of the file."""
    slots: list[Slot]
    may_overwrite: bool
    """Whether the tensor that the slots hold now is theirs to overwrite."""


def load_(model: nn.Module, path: str | os.PathLike[str], producer: str | None = None) -> None:
    """Give the model a checkpoint's values, and its layers the checkpoint's formats. It keeps its dtypes and devices.

    `path` is a safetensors file, the index of several, or a folder. `producer` names the convention of a checkpoint
    that does not say. What is on the meta device comes to the CPU. After a `CheckpointError` the model is as it was.
    """
    if producer not in (None, *PRODUCERS):
        raise ArgumentError(f"`producer` must be one of {', '.join(map(repr, PRODUCERS))}, not {producer!r}")
    groups, checkpoint = ties(model), Checkpoint(path)
    manifest = Manifest.from_metadata(checkpoint.metadata)
    check_settings(checkpoint)
    assignments = []
    with torch.device("cpu"), torch.no_grad():
        for tie in tqdm(groups, desc="loading", unit="tensor", leave=False, delay=1):
            assignments += _assignments(tie, checkpoint, manifest, producer)
        _check_all_read(model, checkpoint)
    while assignments:
        _assign(assignments.pop(), manifest)
    if left := [name for name, buffer in model.named_buffers() if buffer.is_meta]:
        warnings.warn(f"checkpoints do not hold {_listed(left)}, so they are still on the meta device", stacklevel=2)


def _assignments(tie: list[Slot], checkpoint: Checkpoint, manifest: Manifest, producer: str | None) -> list[Assignment]:
    """Tied slots stay tied, unless the checkpoint gives them different values. It may leave out all but one."""
    like, absent, result = tie[0].tensor, [], list[Assignment]()
    if is_sharded(like) or nn.parameter.is_lazy(like):
        raise ArgumentError(f"`{tie[0].name}` is a {type(like).__name__}; load_ needs whole tensors of known shape")
    for slot in tie:
        if slot.name in manifest.activations and not is_convertible(slot.module):
            raise CheckpointError(f"the layer of `{slot.name}` must be a plain nn.Linear to quantize its activations")
        name = manifest.aliases.get(slot.name, slot.name)
        value = read_tensor(Source(checkpoint, name, tuple(like.shape), like.dtype, producer), manifest)
        if value is None:
            absent.append(slot)
        elif isinstance(value, Encoded) and format_in(value.format, like.dtype) is None:
            raise CheckpointError(f"`{name}` is in {value.format}, which cannot stand for {dtype_name(like.dtype)}")
        elif same := next((x for x in result if _are_same(x.value, value)), None):
            same.slots.append(slot)
        else:
            result.append(Assignment(value, [slot], may_overwrite=not result))
    if not result:
        raise CheckpointError(f"`{tie[0].name}` is missing from {checkpoint.path}")
    result[0].slots.extend(absent)
    return result


def _are_same(a: Tensor, b: Tensor) -> bool:
    if isinstance(a, Encoded) and isinstance(b, Encoded):
        is_alike = a.encoding == b.encoding and a.parts.keys() == b.parts.keys()
        return is_alike and all(map(_are_same, a.parts.values(), b.parts.values()))
    return type(a) is type(b) and a.dtype == b.dtype and (a.data_ptr() == b.data_ptr() or torch.equal(a, b))


def _check_all_read(model: nn.Module, checkpoint: Checkpoint) -> None:
    """A tensor that nothing read may change what the others mean."""
    unread = checkpoint.unread - {name for name, _ in model.named_buffers(remove_duplicate=False)}
    if unexpected := sorted(name for name in unread if not is_dispensable(checkpoint, name)):
        raise CheckpointError(f"the model has no place for {_listed(unexpected)} of {checkpoint.path}")


def _assign(assignment: Assignment, manifest: Manifest) -> None:
    value, slots, may_overwrite = assignment
    old = slots[0].tensor
    if may_overwrite and not (old.is_meta or isinstance(old, Encoded) or isinstance(value, Encoded)):
        with torch.inference_mode(old.is_inference()), torch.no_grad():
            old.copy_(value)
    else:
        new = value.to("cpu" if old.is_meta else old.device, old.dtype, copy=True)
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, old.requires_grad and not isinstance(new, Encoded))
        for slot in slots:
            setattr(slot.module, slot.attribute, new)
    for slot in slots:
        activations = manifest.activations.get(slot.name)
        is_quantized = isinstance(value, Encoded) or activations or isinstance(slot.module, QuantizedLinear)
        if slot.attribute == "weight" and is_quantized:
            convert_(slot.module, activations)


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
