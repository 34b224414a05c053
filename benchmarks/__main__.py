"""Runs families of benchmarks, prints a table for each, and writes the tables and their JSON to a folder."""

import argparse
import dataclasses
import json
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import (
    compression,
    eight_bits,
    four_bits,
    fusions,
    matmuls,
    models,
    overheads,
    quantizers,
    rows,
    sparse_matmuls,
)

FAMILIES = {
    family.__name__: family
    for family in (
        *(matmuls.sweep, matmuls.square, matmuls.shapes, matmuls.odd, matmuls.ampere, matmuls.other, matmuls.replay),
        *(fusions.fusions, quantizers.quantize, rows.rows),
        *(four_bits.decoding, four_bits.prefill, four_bits.cliffs, eight_bits.w8a8, eight_bits.fp8),
        *(compression.compress, sparse_matmuls.sparse),
        *(models.generate, models.prompt, models.train, models.first),
        *(overheads.host, overheads.startup, overheads.planning),
    )
}


def main() -> None:
    summaries = "\n".join(f"  {name:10}{family.__doc__}" for name, family in FAMILIES.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"families:\n{summaries}",
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("families", nargs="*", metavar="family", help="default: all of them")
    parser.add_argument("--output", type=Path, default=Path("results"), help="default: results")
    options = parser.parse_args()
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"unknown family {unknown.pop()!r}; choose from {', '.join(FAMILIES)}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a CUDA GPU")

    options.output.mkdir(parents=True, exist_ok=True)
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "numba-cuda": version("numba-cuda")}
    for name in options.families or FAMILIES:
        with torch.no_grad():
            report = FAMILIES[name]()
        text = f"## {name}, on {machine['gpu']}\n\n{FAMILIES[name].__doc__}\n\n{report}\n"
        print(text, flush=True)
        (options.output / f"{name}.md").write_text(text)
        (options.output / f"{name}.json").write_text(json.dumps(machine | dataclasses.asdict(report), indent=1))


if __name__ == "__main__":
    main()
