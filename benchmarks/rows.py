"""Pointwise chains, norms and sums, beside torch.compile."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves
from tqdm import tqdm

import fuser
from benchmarks.harness import (
    Goal,
    Report,
    Row,
    check,
    compiled_peers,
    copies,
    geometric_mean,
    in_parallel,
    least,
    replayed,
)


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias)


def silu_mul(x: Tensor, y: Tensor) -> Tensor:
    return F.silu(x) * y


def modulate(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.tanh(x * (1 + weight) + bias) + y


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def add_rms_norm(x: Tensor, y: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    hidden = x + y
    return rms_norm(hidden, weight), hidden


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def column_sum(x: Tensor) -> Tensor:
    return x.sum(0)


def column_dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(0)


KINDS: list[list[Callable[..., Any]]] = [
    [bias_gelu, silu_mul, modulate],
    [rms_norm, add_rms_norm, layer_norm, softmax],
    [column_sum, column_dot],
]


class Case(NamedTuple):
    function: Callable[..., Any]
    rows: int
    columns: int
    dtype: torch.dtype

    def arguments(self, device: str = "cuda") -> list[Tensor]:
        """Parameters named `x` and `y` are matrices, and the others are rows."""
        make, code = torch.empty if device == "meta" else torch.randn, self.function.__code__
        shapes = [(self.rows, self.columns)[name not in "xy" :] for name in code.co_varnames[: code.co_argcount]]
        return [make(shape, dtype=self.dtype, device=device) for shape in shapes]


def draw_case(generator: random.Random, index: int) -> Case:
    """Rows and columns are uniform in their logarithms. Most widths are multiples of 64, and a tenth are arbitrary."""
    unit = generator.choices([64, 8, 1], [7, 2, 1])[0]
    rows, columns = round(2 ** generator.uniform(0, 15)), round(2 ** generator.uniform(8, 14)) // unit * unit
    dtype = generator.choices([torch.bfloat16, torch.float16, torch.float32], [3, 1, 1])[0]
    return Case(generator.choice(KINDS[index % 3]), rows, min(columns, 2**28 // rows // unit * unit), dtype)


def rows() -> Report:
    """30 shapes drawn afresh, and a softmax over a vocabulary. The peer is the faster of torch.compile's two modes."""
    generator = random.Random()
    cases = [*(draw_case(generator, index) for index in range(30)), Case(softmax, 64, 128256, torch.float32)]
    in_parallel(_compile, cases, "compiling")
    *drawn, vocabulary = (_measure(case) for case in tqdm(cases, "rows", leave=False))
    goals = [
        Goal("drawn shapes: geometric mean over torch.compile", geometric_mean(drawn), 1.15),
        Goal("drawn shapes: worst case", least(drawn), 0.9),
        Goal("fp32 softmax, 64 x 128256, over torch.compile", vocabulary["ratio"], 2.0),
    ]
    return Report([*sorted(drawn, key=lambda row: row["rows"]), vocabulary], goals)


def _compile(case: Case) -> None:
    with torch.no_grad():
        fuser.jit(case.function)(*case.arguments())
        for contender in compiled_peers(case.function).values():
            contender(*case.arguments())


def _measure(case: Case) -> Row:
    args, peers = case.arguments(), compiled_peers(case.function)
    contenders: dict[str, Callable[..., Any]] = {"fuser": fuser.jit(case.function), **peers}
    results = tree_leaves(contenders["fuser"](*args))
    for result, expected in zip(results, tree_leaves(case.function(*(x.double() for x in args))), strict=True):
        check(f"fuser on {case}", result, expected, 4 * torch.finfo(case.dtype).eps + 1e-6)
    sets = copies(args, moved := sum(x.nbytes for x in (*args, *results)))
    times = replayed({name: (contender, sets) for name, contender in contenders.items()})
    peer = min(times[name] for name in peers)
    return {
        "work": case.function.__name__,
        "rows": case.rows,
        "columns": case.columns,
        "dtype": str(case.dtype).removeprefix("torch."),
        "torch.compile us": peer,
        "fuser us": times["fuser"],
        "TB/s": moved / times["fuser"] / 1e6,
        "ratio": peer / times["fuser"],
    }
