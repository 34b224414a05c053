"""fuser beside its peers, on a GPU: `python -m benchmarks [family ...]`."""
