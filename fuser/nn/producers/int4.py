"""Checkpoints of 4-bit integers with a scale and a zero point for each group of columns."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fuser.encoded import Encoded
from fuser.ir.blocks import MAX_GROUP, WHOLE
from fuser.ir.formats import LOGICAL_DTYPES, UInt4
from fuser.nn.producers.source import Source
from fuser.schedulers.choice import ceil_div

GPTQ_VERSIONS = ("gptq", "gptq_v2")
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
"""Which nibble of a word holds each of its eight columns."""
_GROUPS = [2**power for power in range(3, MAX_GROUP.bit_length())]


def awq_or_gptq(source: Source) -> Encoded:
    """AWQ packs its codes along the rows of the weight and GPTQ along the columns, so the shape tells them apart."""
    settings, (rows, columns) = source.checkpoint.quantization, source.shape
    if (bits := settings.get("bits", 4)) != 4:
        raise source.fault("qweight", f"has {bits} bits, but fuser reads AWQ and GPTQ of 4")
    named = source.producer or settings.get("quant_method")
    is_awq = named == "awq" if named in ("awq", *GPTQ_VERSIONS) else source.read("qweight").shape[:1] == (columns,)
    scale = _scales(source, "scales", transposed=True)
    zero_words = source.read("qzeros", [torch.int32], (scale.shape[1], ceil_div(rows, 8)))
    if is_awq:
        if (layout := str(settings.get("version", settings.get("format", "gemm"))).lower()) != "gemm":
            raise source.fault("qweight", f"is in AWQ's {layout!r} layout, but fuser reads 'gemm'")
        words = source.read("qweight", [torch.int32], (columns, ceil_div(rows, 8)))
        codes, zero = (_nibbles(x).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T for x in (words, zero_words))
    else:
        codes, zero = (
            _nibbles(source.read("qweight", [torch.int32], (ceil_div(columns, 8), rows)).T),
            _nibbles(zero_words).T,
        )
        if _gptq_version(source) == "gptq":  # It stores one less than each zero point, so 0 wraps round to 15.
            zero = (zero + 1) & 15
    return _uint4(source, codes, scale, zero, "g_idx")


def _gptq_version(source: Source) -> str:
    """A configuration of GPTQ that names no version is older than the second."""
    settings, stated = source.checkpoint.quantization, None
    if settings.get("quant_method") == "gptq":
        stated = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
        if stated not in GPTQ_VERSIONS:
            raise source.fault("qweight", f"is in GPTQ's {stated!r} layout, but fuser reads 'gptq' and 'gptq_v2'")
    return source.convention("qzeros", GPTQ_VERSIONS, stated)


def compressed_tensors(source: Source) -> Encoded:
    """A nibble is the signed value plus 8, in zero points too."""
    rows, columns = source.shape
    if source.has("weight_shape") and (shape := source.read("weight_shape").tolist()) != [rows, columns]:
        raise source.fault("weight_shape", f"is {shape}, but the model's weight has shape {[rows, columns]}")
    codes = _nibbles(source.read("weight_packed", [torch.int32], (rows, ceil_div(columns, 8))))
    scale = _scales(source, "weight_scale", transposed=False)
    schemes = _schemes(source)
    if source.has("weight_zero_point") or (schemes and all(x.get("symmetric") is False for x in schemes)):
        zero = _nibbles(source.read("weight_zero_point", [torch.int32], (ceil_div(rows, 8), scale.shape[1])).T).T
    else:
        zero = torch.full_like(scale, 8)
    return _uint4(source, codes, scale, zero, "weight_g_idx")


def _schemes(source: Source) -> list[dict[str, object]]:
    """compressed-tensors' settings for weights, of which each serves some of the layers."""
    groups = source.checkpoint.quantization.get("config_groups") or {}
    return [group["weights"] for group in groups.values() if isinstance(group, dict) and group.get("weights")]


def _scales(source: Source, attribute: str, transposed: bool) -> Tensor:
    """As [rows, groups]."""
    scale, rows = source.read(attribute, LOGICAL_DTYPES), source.shape[0]
    if scale.ndim != 2 or scale.shape[transposed] != rows or not scale.numel():
        wanted = f"[groups, {rows}]" if transposed else f"[{rows}, groups]"
        raise source.fault(attribute, f"must have shape {wanted}, not {list(scale.shape)}")
    return scale.T if transposed else scale


def _uint4(source: Source, codes: Tensor, scale: Tensor, zero: Tensor, index_name: str) -> Encoded:
    """Columns are sorted by their group. A group wider than the format's has its scale and zero point repeated."""
    rows, columns = source.shape
    groups, order = _group_of_each_column(source, index_name, scale.shape[1]).sort(stable=True)
    widest = max(int(groups.bincount().max()), _GROUPS[0])
    fits = [
        size for size in _GROUPS if size < 2 * widest and groups.equal(groups[torch.arange(columns) // size * size])
    ]
    if not fits:
        raise source.fault(index_name if source.has(index_name) else "weight", "must have groups of a multiple of 8")
    kept, codes, parts = groups[:: fits[-1]], codes[:rows, :columns], {}
    if not order.equal(torch.arange(columns)):
        codes, parts["column_order"] = codes.index_select(1, order), order
    low, high = F.pad(codes, (0, columns % 2)).unflatten(1, (-1, 2)).unbind(2)
    parts |= {"codes": low | high << 4, "scale": scale[:, kept], "zero": zero[:rows, kept].to(scale.dtype)}
    return source.encoded(UInt4(fits[-1]), **parts)


def _group_of_each_column(source: Source, index_name: str, count: int) -> Tensor:
    columns = source.shape[1]
    if source.has(index_name):
        groups = source.read(index_name, [torch.int32, torch.int64], (columns,)).long()
        if not ((groups >= 0) & (groups < count)).all():
            raise source.fault(index_name, f"must name groups from 0 to {count - 1}")
        return groups
    settings = source.checkpoint.quantization
    if settings.get("desc_act") and count > 1:
        raise source.fault(index_name, "is missing, but the configuration has `desc_act`")
    stated = [x.get("group_size") for x in (settings, *_schemes(source))]
    sizes = {columns if size == WHOLE else size for size in stated if isinstance(size, int) and size}
    if count == 1:
        return torch.zeros(columns, dtype=torch.int64)
    candidates = sizes or {size for size in _GROUPS if size * count == columns}
    if len(fits := [size for size in candidates if ceil_div(columns, size) == count]) != 1:
        wanted = f"the configuration's `group_size` of {sorted(sizes)}" if sizes else "a `group_size` in config.json"
        raise source.fault("weight", f"has {count} groups of scales for {columns} columns, which needs {wanted} to fit")
    return torch.arange(columns) // fits[0]


def _nibbles(words: Tensor) -> Tensor:
    """Each row's nibbles, lowest first, a byte for each."""
    pairs = words.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).view(len(words), -1)
