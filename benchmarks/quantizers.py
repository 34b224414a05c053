"""Quantizers, beside a device copy and beside torch.compile given each format in plain PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import fuser
from benchmarks.harness import Goal, Report, Row, compiled_peers, copies, evaluated, in_parallel, replayed
from fuser.arguments import in_memory
from fuser.ir.formats import QuantizedFormat

SHAPE = 8192, 7168
TENSOR_SCALE = 2.0**-9


def torch_fp8(x: Tensor, block: tuple[int, int] = (1, 128)) -> tuple[Tensor, Tensor]:
    """Its scales are left row-major, which is easier than what fuser writes."""
    height, width = (extent if size < 0 else size for size, extent in zip(block, x.shape, strict=True))
    blocks = x.float().view(-1, height, x.shape[1] // width, width)
    peak = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-8)
    return (blocks * (448 / peak)).to(torch.float8_e4m3fn).view(x.shape), peak / 448


def torch_int8(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    scale = x.float().abs().amax(axes, keepdim=True) / 127
    return (x / scale).round().to(torch.int8), scale


def pack_by_slices(codes: Tensor) -> Tensor:
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)


def pack_by_sums(codes: Tensor) -> Tensor:
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=codes.device)
    return (codes.unflatten(-1, (-1, 8)) << shifts).sum(-1, dtype=torch.int32)


def torch_e2m1(y: Tensor) -> Tensor:
    size = y.abs()
    return torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4).clamp(max=7).round().int() | (y < 0) * 8


def torch_uint4(x: Tensor, pack: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
    groups = x.float().unflatten(-1, (-1, 128))
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    step = (high - low).clamp(min=1e-5) / 15
    zero = -(low / step).round()
    return pack(((groups / step).round() + zero).clamp(0, 15).int()), step.to(x.dtype), zero.to(x.dtype)


def torch_mxfp4(x: Tensor, pack: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
    groups = x.float().unflatten(-1, (-1, 32))
    exponent = ((groups.abs().amax(-1, keepdim=True).view(torch.int32) >> 23) - 2).clamp(min=0)
    return pack(torch_e2m1(groups * (254 - exponent << 23).view(torch.float32)).int()), exponent.to(torch.uint8)


def torch_nvfp4(x: Tensor, pack: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
    """Its scales are left row-major and its nibbles low first, which is easier than what fuser writes."""
    groups = x.float().unflatten(-1, (-1, 16))
    scale = (groups.abs().amax(-1, keepdim=True) / 6 / TENSOR_SCALE).clamp(max=448).to(torch.float8_e4m3fn)
    return pack(torch_e2m1(groups / (scale.float() * TENSOR_SCALE)).int()), scale


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, then: Callable[[Tensor], Any]) -> Any:
    hidden = x + residual
    return then(F.rms_norm(hidden, weight.shape, weight, 1e-6)), hidden


class Case(NamedTuple):
    label: str
    function: Callable[..., Any]
    peers: Sequence[Callable[..., Any]]
    """Formulations for torch.compile."""
    of_copy: float | None
    over_peer: float | None = None
    source: QuantizedFormat | None = None
    """The format of the argument, if the work is to dequantize it."""

    def arguments(self) -> list[Tensor]:
        shapes = [SHAPE, SHAPE, SHAPE[1:]] if self.label.startswith("add") else [SHAPE]
        args = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]
        return [fuser.quantize(args[0], self.source)] if self.source else args


def _cases() -> list[Case]:
    def to(format: QuantizedFormat, **options: Any) -> Callable[[Tensor], Any]:
        return lambda x: fuser.quantize(x, format, **options)

    def packing(function: Callable[..., Any]) -> list[Callable[..., Any]]:
        return [partial(function, pack=pack) for pack in (pack_by_slices, pack_by_sums)]

    scaled: list[tuple[QuantizedFormat, Callable[..., Any]]] = [
        *((fuser.FP8(block), partial(torch_fp8, block=block)) for block in ((1, 128), (128, 128), (1, -1), (-1, -1))),
        (fuser.Int8((1, -1)), partial(torch_int8, axes=(1,))),
        (fuser.Int8((-1, -1)), partial(torch_int8, axes=(0, 1))),
    ]
    packed = fuser.UInt4(), fuser.MXFP4(), fuser.NVFP4()
    return [
        *(Case(f"to {x}", to(x), [peer], 0.6 if x.options else 0.95) for x, peer in scaled),
        Case("to UInt4(group=128)", to(packed[0]), packing(torch_uint4), 0.85, 2),
        Case("to MXFP4(group=32)", to(packed[1]), packing(torch_mxfp4), 0.85, 2),
        Case("to NVFP4(), scale given", to(packed[2], tensor_scale=TENSOR_SCALE), packing(torch_nvfp4), 0.85, 2),
        Case("to NVFP4()", to(packed[2]), [], None),
        Case(
            "add + RMSNorm + FP8 groups",
            partial(add_norm, then=to(fuser.FP8())),
            [partial(add_norm, then=torch_fp8)],
            0.92,
        ),
        *(Case(f"from {x}", fuser.QuantizedTensor.dequantize, [], 0.95, source=x) for x, _ in scaled),
        *(Case(f"from {x}", fuser.QuantizedTensor.dequantize, [], 0.85, source=x) for x in packed),
    ]


def quantize() -> Report:
    """8192 x 7168 in bf16. Bandwidth counts each argument and result once."""
    cases, rows, goals = _cases(), [], []
    in_parallel(_compile, range(len(cases)), "compiling")
    for case in tqdm(cases, "quantize", leave=False):
        rows.append(row := _measure(case))
        goals += [Goal(f"{case.label}: share of copy bandwidth", row["of copy"], case.of_copy)] if case.of_copy else []
        goals += [Goal(f"{case.label}: over torch.compile", row["ratio"], case.over_peer)] if case.over_peer else []
    return Report(rows, goals)


def _compile(index: int) -> None:
    case = _cases()[index]
    with torch.no_grad():
        for contender in _contenders(case).values():
            contender(*case.arguments())


def _contenders(case: Case) -> dict[str, Callable[..., Any]]:
    peers = {f"{mode} {i}": peer for i, x in enumerate(case.peers) for mode, peer in compiled_peers(x).items()}
    return {"fuser": fuser.jit(case.function), **peers}


def _measure(case: Case) -> Row:
    args, jitted = case.arguments(), fuser.jit(case.function)
    results = in_memory(jitted(*args))
    expected = evaluated(case.function, *args)
    for result, reference in zip(results, expected, strict=True):
        if (wrong := (result.float() != reference.float()).float().mean().item()) > 0.01 * (len(args) > 1):
            raise AssertionError(f"{case.label}: {wrong:.2%} of a result differs from the IR's evaluation in torch")

    moved = sum(x.nbytes for x in (*in_memory(args), *results))
    sets, source = copies(args, moved), torch.randn(SHAPE, dtype=torch.bfloat16, device="cuda")
    contenders = {name: (run, sets) for name, run in _contenders(case).items()}
    times = replayed(contenders | {"copy": (torch.clone, copies([source], 2 * source.nbytes))})
    rate, peer = moved / times["fuser"], min((times[name] for name in contenders if name != "fuser"), default=None)
    return {
        "work": case.label,
        "kernels": len(jitted.plan(*args).kernels),
        "fuser us": times["fuser"],
        "TB/s": rate / 1e6,
        "of copy": rate / (2 * source.nbytes / times["copy"]),
        "torch.compile us": peer,
        "ratio": peer and peer / times["fuser"],
    }
