"""The 2:4 compressor, beside a device copy and, where torchao is installed, beside CUTLASS's."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

import fuser
from benchmarks.harness import Goal, Report, Row, copies, replayed
from fuser.benchmarking.timing import race
from fuser.ir import compression
from fuser.ir.dtypes import FP8S, dtype_name
from fuser.ir.sparsity import CODE_DTYPES
from fuser.ops.compress import compress as compressed

LARGE = 8192, 8192
OTHER_SHAPES = (1024, 1024), (4096, 4096), (14336, 4096), (4099, 4100)


class Case(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, int] = LARGE
    transposed: bool = False
    prune: bool = False

    @property
    def format(self) -> fuser.Sparse24:
        return fuser.Sparse24(code_dtype=self.dtype)

    @property
    def label(self) -> str:
        return f"{dtype_name(self.dtype)}{', transposed' * self.transposed}{', pruning' * self.prune}"

    def matrix(self) -> Tensor:
        """[M, K], however it is stored. Unless it is to be pruned, it is sparse."""
        values = torch.randint(1, 100, self.shape, device="cuda", dtype=torch.uint8)
        if not self.prune:
            values *= compression.survivors(values, self.format)
        return values.to(self.dtype).T.contiguous().T if self.transposed else values.to(self.dtype)


def compress() -> Report:
    """Kernel time, with the middle `block_k` and no wait. Bandwidth counts the input, the values and the metadata."""
    orientations, usual = (False, True), (torch.float16, torch.float8_e4m3fn)
    large = [Case(dtype, LARGE, transposed) for dtype in CODE_DTYPES for transposed in orientations]
    others = [Case(dtype, prune=True) for dtype in (*usual, torch.int8)]
    others += [Case(dtype, shape, each) for shape in OTHER_SHAPES for dtype in usual for each in orientations]
    rows = [_measure(case) for case in tqdm(large + others, "compress", leave=False)]
    goals = [Goal(f"{row['work']}: share of copy bandwidth", row["of copy"], 0.85) for row in rows[: len(large)]]
    goals += [Goal(f"{row['work']}: over CUTLASS", row["ratio"], 10) for row in rows if row["ratio"]]
    return Report(rows, goals)


def _measure(case: Case) -> Row:
    matrix = case.matrix()
    a = matrix.T if case.transposed else matrix
    run = partial(compressed, block_k=None, transposed=case.transposed, check=False, prune=case.prune)
    results = run(a)
    if not all(map(_same_bytes, results, compression.compress(matrix, case.format, case.prune, case.transposed))):
        raise AssertionError(f"{case.label} {list(case.shape)}: the result differs from the reference in torch")

    moved = sum(x.nbytes for x in (a, *results))
    source = torch.ones(moved // 2, dtype=torch.uint8, device="cuda")  # A copy of it moves as many bytes.
    times = replayed({"fuser": (run, copies([a], moved)), "copy": (torch.clone, copies([source], moved))})
    peer = _cutlass(a, results[0]) if case.dtype in FP8S and case == Case(case.dtype) else None
    return {
        "work": case.label,
        "M": case.shape[0],
        "K": case.shape[1],
        "fuser us": times["fuser"],
        "TB/s": moved / times["fuser"] / 1e6,
        "of copy": times["copy"] / times["fuser"],
        "CUTLASS us": peer,
        "ratio": peer and peer / times["fuser"],
    }


def _cutlass(a: Tensor, values: Tensor) -> float | None:
    """Microseconds. torchao only has it for row-major FP8."""
    if not find_spec("torchao"):
        return None
    run = partial(import_module("torchao.ops").to_sparse_semi_structured_cutlass_sm9x_f8, a)
    if not _same_bytes(run()[0], values):
        raise AssertionError("CUTLASS's compressor gives other values")
    return race({"CUTLASS": run}, rounds=10, dirty=False)["CUTLASS"] * 1e6


def _same_bytes(a: Tensor, b: Tensor) -> bool:
    return torch.equal(compression.as_bits(a), compression.as_bits(b))
