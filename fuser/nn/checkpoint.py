"""A checkpoint on disk: its safetensors files, and what the configuration beside them says."""

import json
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from fuser.ir.dtypes import dtype_name
from fuser.ir.errors import CheckpointError


class Checkpoint:
    """`path` is a safetensors file, the index of several, or a folder. Tensors are views of the mapped files."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path = Path(path)
        self.folder = path if path.is_dir() else path.parent
        self.metadata: dict[str, str] = {}
        self._files: dict[str, Any] = {}
        for shard, promised in _shards(path).items():
            if promised and not shard.exists():
                raise CheckpointError(f"`{promised[0]}` should be in {shard}, which does not exist")
            file = _open(shard)
            names = dict.fromkeys(file.keys(), file)
            if absent := [name for name in promised if name not in names]:
                raise CheckpointError(f"the index puts `{absent[0]}` in {shard}, which does not hold it")
            if repeated := names.keys() & self._files.keys():
                raise CheckpointError(f"`{min(repeated)}` is in {shard} and in another file beside it")
            self._files |= names
            self.metadata |= file.metadata() or {}
        self.unread = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(
        self, name: str, dtypes: Collection[torch.dtype] = (), shapes: Collection[Sequence[int]] = ()
    ) -> torch.Tensor:
        """A tensor, which must have one of the dtypes and one of the shapes, where any are given."""
        if name not in self:
            raise CheckpointError(f"`{name}` is missing from {self.path}")
        try:
            tensor = self._files[name].get_tensor(name)
        except SafetensorError as error:
            raise CheckpointError(f"`{name}` cannot be read: {error}") from None
        if dtypes and tensor.dtype not in dtypes:
            wanted = " or ".join(map(dtype_name, dtypes))
            raise CheckpointError(f"`{name}` must be {wanted}, not {dtype_name(tensor.dtype)}")
        if shapes and tuple(tensor.shape) not in map(tuple, shapes):
            wanted = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
            raise CheckpointError(f"`{name}` must have shape {wanted}, not {list(tensor.shape)}")
        self.unread.discard(name)
        return tensor

    @cached_property
    def config(self) -> dict[str, Any]:
        """The model's `config.json`, if there is one."""
        return self._beside("config.json")

    @cached_property
    def quantization(self) -> dict[str, Any]:
        """The producer's settings, from wherever it keeps them. `quant_method` names it."""
        settings = self.config.get("quantization_config") or self.config.get("compression_config") or {}
        if not isinstance(settings, dict):
            raise CheckpointError(f"`quantization_config` in {self.folder / 'config.json'} must be a JSON object")
        if own := self._beside("quantize_config.json"):
            for key in ("quant_method", "checkpoint_format", "group_size"):
                if key in own and key in settings and own[key] != settings[key]:
                    raise CheckpointError(f"config.json and quantize_config.json in {self.folder} disagree on `{key}`")
            settings = {"quant_method": "gptq"} | settings | own
        if isinstance(producer := self._beside("hf_quant_config.json").get("producer"), dict):
            settings = {"quant_method": producer.get("name")} | settings
        return settings

    def _beside(self, name: str) -> dict[str, Any]:
        return _read_json(path) if (path := self.folder / name).exists() else {}


def parse_json(text: str | bytes, source: object) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except ValueError as error:
        raise CheckpointError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise CheckpointError(f"{source} must hold a JSON object")
    return parsed


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return parse_json(path.read_bytes(), path)
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from None


def _shards(path: Path) -> dict[Path, list[str]]:
    """Each file, with the tensors that an index promises in it."""
    if path.is_dir():
        indexes, files = sorted(path.glob("*.safetensors.index.json")), sorted(path.glob("*.safetensors"))
        if len(indexes) > 1:
            raise CheckpointError(f"{path} has several indexes; pass one of {', '.join(x.name for x in indexes)}")
        if not indexes and not files:
            raise CheckpointError(f"{path} holds no .safetensors file")
        return _shards(indexes[0]) if indexes else {file: [] for file in files}
    if path.suffix != ".json":
        return {path: []}
    places, shards = _read_json(path).get("weight_map"), dict[Path, list[str]]()
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise CheckpointError(f"{path} is not an index: it needs a `weight_map` from tensors to files")
    for name, file in places.items():
        shards.setdefault(path.parent / file, []).append(name)
    return shards


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        if name := _first_cut_off(path):
            raise CheckpointError(f"{path} is truncated: it ends before the end of `{name}`") from None
        raise CheckpointError(f"{path} cannot be read as a safetensors file: {error}") from None


def _first_cut_off(path: Path) -> str | None:
    """safetensors refuses a short file without saying which tensor is lost, but the header tells."""
    with suppress(OSError, CheckpointError, LookupError, TypeError, ValueError), path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if (room := path.stat().st_size - 8 - length) >= 0:
            header = parse_json(file.read(length), path)
            ends = {name: entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"}
            return min((end, name) for name, end in ends.items() if end > room)[1]
    return None
