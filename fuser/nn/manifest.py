"""What fuser's own files say in their metadata. docs/models.md defines it, and every version must stay readable."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any, Self

import torch

from fuser.encoded import Encoding, checked_shape
from fuser.ir.dtypes import dtype_name
from fuser.ir.errors import CheckpointError, FuserError
from fuser.ir.formats import QuantizedFormat
from fuser.ir.sparsity import CODE_DTYPES, EVERY_FORMAT, Sparse24
from fuser.quantized import QuantizedTensor
from fuser.sparse import SparseTensor

VERSION = 1
VERSION_KEY, MANIFEST_KEY = "fuser_format_version", "fuser_manifest"

_DTYPES = {dtype_name(dtype): dtype for dtype in CODE_DTYPES}


@dataclass
class Manifest:
    """Everything is keyed on a tensor's name in `state_dict`."""

    encodings: dict[str, Encoding] = field(default_factory=dict)
    activations: dict[str, QuantizedFormat] = field(default_factory=dict)
    """What the layer with this weight quantizes its input to."""
    aliases: dict[str, str] = field(default_factory=dict)
    """The name that a tied tensor is stored under."""
    reordered: list[str] = field(default_factory=list)
    """The encoded tensors that have a `column_order`."""

    def to_metadata(self) -> dict[str, str]:
        return {"format": "pt", VERSION_KEY: str(VERSION), MANIFEST_KEY: json.dumps(vars(self), default=_to_json)}

    @classmethod
    def from_metadata(cls, metadata: dict[str, str]) -> Self:
        """Another producer's file has an empty one."""
        if (version := metadata.get(VERSION_KEY)) is None:
            return cls()
        if version != str(VERSION):
            raise CheckpointError(
                f"the file has format version {version}, but this release reads up to version {VERSION}; upgrade fuser"
            )
        manifest = cls()
        with _parsing(MANIFEST_KEY):
            sections = json.loads(metadata[MANIFEST_KEY])
            parsers: dict[str, Callable[[Any], Any]] = {"encodings": _encoding, "activations": _format, "aliases": str}
            for section, parse in parsers.items():
                for name, entry in sections[section].items():
                    with _parsing(name):
                        getattr(manifest, section)[name] = parse(entry)
            manifest.reordered = list(sections["reordered"])
        return manifest


def _to_json(x: torch.dtype | Encoding | QuantizedFormat) -> Any:
    if isinstance(x, torch.dtype):
        return dtype_name(x)
    if isinstance(x, Encoding):
        return {"format": x.format, "shape": x.shape, "dtype": x.dtype, "transposed": x.transposed}
    return {"name": type(x).__name__} | {option.name: getattr(x, option.name) for option in fields(x) if option.init}


def _format(entry: dict[str, Any]) -> QuantizedFormat:
    def parsed(x: Any) -> Any:
        return _format(x) if isinstance(x, dict) else _DTYPES[x] if isinstance(x, str) else x

    return EVERY_FORMAT[entry["name"]](**{option: parsed(x) for option, x in entry.items() if option != "name"})


def _encoding(entry: dict[str, Any]) -> Encoding:
    format = _format(entry["format"])
    kind = SparseTensor if isinstance(format, Sparse24) else QuantizedTensor
    return Encoding(kind, format, checked_shape(entry["shape"]), _DTYPES[entry["dtype"]], bool(entry["transposed"]))


@contextmanager
def _parsing(name: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except (FuserError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"the file's metadata for `{name}` is damaged: {error!r}") from None
