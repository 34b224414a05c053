"""The perplexity of a Hugging Face language model through fuser's backend, in bfloat16 and in each of its formats.

It needs transformers. The default text is the language reference that Python's own `help` shows.
"""

import argparse
import copy
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tabulate import tabulate
from transformers import AutoModelForCausalLM, AutoTokenizer

import fuser
from fuser import FP8, MXFP4, NVFP4, Int8, Sparse24, UInt4

RECIPES = [
    (None, None),
    (Int8(), None),
    (Int8(), Int8()),
    (FP8((128, 128)), None),
    (FP8((128, 128)), FP8()),
    (FP8((1, -1)), FP8((1, -1))),
    (NVFP4(), None),
    (UInt4(32), None),
    (UInt4(128), None),
    (MXFP4(), None),
    (Sparse24(), None),
]
"""The formats of weights and of activations."""


@torch.no_grad()
def perplexity(model: torch.nn.Module, windows: torch.Tensor) -> float:
    losses = [model(window, labels=window, use_cache=False).loss for window in windows.split(1)]
    return torch.stack(losses).mean().exp().item()


def megabytes(model: torch.nn.Module) -> float:
    parts = [part for x in model.parameters() for part in getattr(x, "parts", {"plain": x}).values()]
    return sum(part.nbytes for part in parts) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to score")
    parser.add_argument("--windows", type=int, default=8, help="how many separate stretches of the text to score")
    parser.add_argument("--context", type=int, default=512, help="the tokens in each")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    text = args.text.read_text("utf-8") if args.text else "\n".join(topics[name] for name in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    if args.windows < 1 or args.context < 2 or len(tokens) < args.windows * args.context:
        parser.error(f"the text's {len(tokens)} tokens do not make {args.windows} windows of {args.context}")
    windows = tokens.unfold(0, args.context, len(tokens) // args.windows)[: args.windows].to(args.device)
    original = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(args.device)

    rows = [("bfloat16, not compiled", "bfloat16", megabytes(original), perplexity(original, windows))]
    for weights, activations in RECIPES:
        model = copy.deepcopy(original)
        if weights:
            fuser.nn.quantize_(model, weights, activations)
        torch.compiler.reset()  # Dynamo gives up on a function after a few compilations.
        model.compile(backend="fuser")
        names = (str(format or "bfloat16") for format in (weights, activations))
        rows.append((*names, megabytes(model), perplexity(model, windows)))
    print(tabulate(rows, ["Weights", "Activations", "MB", "Perplexity"], "github", floatfmt=("", "", ".0f", ".2f")))


if __name__ == "__main__":
    main()
