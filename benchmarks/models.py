"""A random decoder of Llama 3.1 8B's shape, through fuser's backend and through torch.compile's own."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import fuser
from benchmarks.decoder import Decoder, Sizes, random_decoder, random_prompt
from benchmarks.harness import Goal, Report, Row, check, compiled_peers, least, replayed, seconds_printed
from fuser.arguments import in_memory
from fuser.benchmarking.timing import race
from fuser.ir.formats import QuantizedFormat

SIZES = Sizes()
CONTEXT, PROMPT = 512, 4096
TOLERANCE = 0.05
"""Against the same model run eagerly, which rounds to bf16 after every op."""

_FIRST_RESULT = f"""
import sys, time, torch
from benchmarks.decoder import Sizes, random_decoder, random_prompt
model, args = random_decoder({SIZES}), random_prompt({SIZES}, 1, {PROMPT})
torch.cuda.synchronize()
start = time.perf_counter()
with torch.no_grad():
    torch.compile(model, backend=sys.argv[1])(*args)
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def _fused(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, backend="fuser", dynamic=False, fullgraph=True)


def _quantized(weights: QuantizedFormat, activations: QuantizedFormat | None = None) -> Decoder:
    model = random_decoder(SIZES)
    fuser.nn.quantize_(model, weights, activations)
    return model


def _gigabytes(model: Decoder, caches: object) -> float:
    return sum(x.nbytes for x in in_memory((list(model.parameters()), caches))) / 1e9


def generate() -> Report:
    """One token for each sequence, under graph replay: NVFP4 weights beside bf16 under torch.compile."""
    packed, plain = _quantized(fuser.NVFP4()), random_decoder(SIZES)
    rows: list[Row] = []
    for batch in tqdm((1, 16), "generate", leave=False):
        tokens, positions = random_prompt(SIZES, batch, 1)
        caches = [[x.normal_() for x in pair] for pair in plain.caches(batch, CONTEXT)]
        args = tokens, positions + CONTEXT - 1, caches
        peers, ours = compiled_peers(plain), _fused(packed)
        check("NVFP4", ours(*args), packed(*args), TOLERANCE)
        times = replayed({name: (model, [args]) for name, model in (peers | {"fuser": ours}).items()})
        speeds = {"bf16": 1e6 * batch / min(map(times.__getitem__, peers)), "NVFP4": 1e6 * batch / times["fuser"]}
        rows.append(
            {"batch": batch}
            | {f"{name} tokens/s": speed for name, speed in speeds.items()}
            | {"bf16 GB": _gigabytes(plain, caches), "NVFP4 GB": _gigabytes(packed, caches)}
            | {"ratio": speeds["NVFP4"] / speeds["bf16"]}
        )
    memory = max(row["NVFP4 GB"] / row["bf16 GB"] for row in rows)
    return Report(rows, [Goal("tokens a second, worst case", least(rows), 2), Goal("memory", memory, 0.4, True)])


def prompt() -> Report:
    """A prompt of 4096 tokens, in bf16 and in FP8 with a scale for each row, beside bf16 under torch.compile."""
    plain, rowwise, args = random_decoder(SIZES), fuser.FP8((1, -1)), random_prompt(SIZES, 1, PROMPT)
    contenders = {"torch.compile": torch.compile(plain, dynamic=False)}
    # A rounding of an activation can move its FP8 code by a whole step.
    for name, model, tolerance in (("bf16", plain, TOLERANCE), ("FP8", _quantized(rowwise, rowwise), 4 * TOLERANCE)):
        contenders[name] = _fused(model)
        check(name, contenders[name](*args), model(*args), tolerance)
    rows = _raced({name: functools.partial(model, *args) for name, model in contenders.items()})
    return Report(rows, [Goal("bf16", rows[1]["ratio"], 1.05), Goal("FP8", rows[2]["ratio"], 1.5)])


@torch.enable_grad()
def train() -> Report:
    """The forward and backward passes of two layers on 4096 tokens, in bf16."""
    model, args = random_decoder(SIZES._replace(layers=2)), random_prompt(SIZES, 1, PROMPT)
    parameters = list(model.requires_grad_(False).blocks.requires_grad_().parameters())

    def loss() -> Tensor:
        return model.states(*args).float().square().mean()

    def gradients(function: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(function(), parameters)

    losses = {"torch.compile": torch.compile(loss, dynamic=False), "fuser": _fused(loss)}
    for result, expected in zip(gradients(losses["fuser"]), gradients(loss), strict=True):
        check("a gradient", result, expected, TOLERANCE)
    rows = _raced({name: functools.partial(gradients, function) for name, function in losses.items()})
    return Report(rows, [Goal("over torch.compile", rows[1]["ratio"], 1)])


def _raced(contenders: dict[str, Callable[[], object]]) -> list[Row]:
    times = race(contenders, rounds=9)
    return [{"model": name, "ms": 1e3 * time, "ratio": times["torch.compile"] / time} for name, time in times.items()]


def first() -> Report:
    """The time to the logits of a first prompt, in a new process with empty caches."""
    rows: list[Row] = []
    for backend in tqdm(("fuser", "inductor"), "first", leave=False):
        with tempfile.TemporaryDirectory() as folder:
            rows.append({"backend": backend, "s": seconds_printed(_FIRST_RESULT, backend, folder)[0]})
    return Report(rows, [Goal("over the default backend's", rows[0]["s"] / rows[1]["s"], 0.5, at_most=True)])
