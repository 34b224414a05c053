"""One tensor that the model wants, and the checkpoint to find it in."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fuser.encoded import Encoded, Encoding
from fuser.encoded_grids import from_grids
from fuser.ir.errors import CheckpointError
from fuser.ir.formats import QuantizedFormat
from fuser.ir.node import Shape
from fuser.nn.checkpoint import Checkpoint, parse_json
from fuser.quantized import QuantizedTensor


@dataclass(frozen=True)
class Source:
    """`name`, `shape` and `dtype` are the model's. Methods take names within the same layer."""

    checkpoint: Checkpoint
    name: str
    shape: Shape
    dtype: torch.dtype
    producer: str | None

    def beside(self, attribute: str) -> str:
        layer, dot, _ = self.name.rpartition(".")
        return layer + dot + attribute

    def has(self, *attributes: str) -> bool:
        """Whether the checkpoint has any of these."""
        return any(self.beside(attribute) in self.checkpoint for attribute in attributes)

    def read(self, attribute: str, dtypes: Collection[torch.dtype] = (), *shapes: Sequence[int]) -> Tensor:
        return self.checkpoint.read(self.beside(attribute), dtypes, shapes)

    def fault(self, attribute: str, text: str) -> CheckpointError:
        return CheckpointError(f"`{self.beside(attribute)}` {text}")

    def convention(self, attribute: str, candidates: Collection[str], stated: str | None) -> str:
        """Which of several producers, whose tensors look alike, wrote this one. `stated` is the checkpoint's word."""
        if stated and self.producer not in (None, stated):
            raise self.fault(attribute, f"follows {stated!r}, the checkpoint says, but `producer` is {self.producer!r}")
        if (chosen := stated or self.producer) is None or chosen not in candidates:
            options = " or ".join(f"producer={name!r}" for name in candidates)
            raise self.fault(attribute, f"can be read in more than one way, and nothing says which; pass {options}")
        return chosen

    def is_from_comfyui(self, format: str) -> bool:
        """Whether the layer has ComfyUI's mark, which must then name this format."""
        if not self.has("comfy_quant"):
            return False
        text = self.read("comfy_quant", [torch.uint8]).numpy().tobytes()
        if (named := parse_json(text, f"`{self.beside('comfy_quant')}`").get("format")) != format:
            raise self.fault("comfy_quant", f"names the format {named!r}, but the layer's tensors are {format!r}")
        return True

    def encoded(self, format: QuantizedFormat, **grids: Tensor) -> Encoded:
        return from_grids(Encoding(QuantizedTensor, format, self.shape, self.dtype), grids)
