import argparse
import json
import statistics
from pathlib import Path

import torch

from benchmarks import calibrate
from benchmarks.calibrate import layers, matmul, tiles
from benchmarks.calibrate.fitting import fit

MODELS = {"matmul": matmul, "layers": layers, "tiles": tiles}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.calibrate", description=calibrate.__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("action", choices=["measure", "fit"])
    parser.add_argument("files", type=Path, nargs="+", help="where measure writes its times, or fit reads them")
    parser.add_argument("--problems", type=int, default=128, help="how many to draw; default: 128")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    model = MODELS[options.model]
    if options.action == "measure":
        if not torch.cuda.is_available():
            parser.error("measuring needs a CUDA GPU")
        options.files[0].write_text(json.dumps(model.measure(options.problems, options.seed)))
        return
    samples = [model.sample_of(record) for path in options.files for record in json.loads(path.read_text())]
    for name, rates in {"present": model.RATES, "fitted": fit(samples, model.RATES, model.LOSS)}.items():
        regrets = [sample.regret(rates) for sample in samples]
        print(f"{name}: {statistics.geometric_mean(regrets):.3f}x the best time, and {max(regrets):.2f}x at worst")
        print(rates)


if __name__ == "__main__":
    main()
