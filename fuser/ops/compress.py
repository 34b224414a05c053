"""`compress_sm90`: what a call checks, allocates and launches. The kernel is `codegen/handwritten/compress.py`."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuser.arguments import Key, TensorKey, common_device, describe, reject_unusable
from fuser.codegen.binding import Launch
from fuser.codegen.compressor_binding import bind_compressor
from fuser.codegen.ptxas import Binary
from fuser.codegen.recipe import Entry, Recipe
from fuser.encoded import plain_tensor
from fuser.ir import compression
from fuser.ir.errors import ArgumentError, TraceError
from fuser.ir.node import Strided
from fuser.ir.sparsity import Sparse24
from fuser.jitted import MAX_PROGRAMS, jit
from fuser.runtime.cache import binary_for
from fuser.runtime.devices import default_target, has_kernels, simulated_target
from fuser.runtime.launcher import Launcher, packed_launch
from fuser.schedulers import Target
from fuser.schedulers.compressor import CHUNK, CompressorDesign
from fuser.tracing.tracer import tracing

MAX_EXTENT = 2**31 - 2**16
"""The kernel counts rows and columns in 32 bits, and its last tile may overhang."""
_NO_ROW = 2**31 - 1


def compress_sm90(a: Tensor, block_k: int, transposed: bool = False, check: bool = True) -> tuple[Tensor, Tensor]:
    """The values and metadata of a 2:4 sparse matrix, byte for byte as CUTLASS's Sm90 compressor writes them.

    `a` is [M, K], or [K, M] if `transposed`. A group with too many non-zeros is an error, for which the call waits on
    the GPU. With `check=False` it never waits, and such a group keeps its first non-zeros.
    """
    if torch.compiler.is_compiling():
        return torch.ops.fuser.compress_sm90(a, block_k, transposed, check)
    refuse_tracing("compress_sm90")
    return compress(plain_tensor("a", a), block_k, transposed, check)


def refuse_tracing(name: str) -> None:
    if tracing.get():
        raise TraceError(f"{name} does not fuse; call it outside, and pass its result as an argument")


def compress(
    a: Tensor, block_k: Any, transposed: bool = False, check: bool = True, prune: bool = False, name: str = "a"
) -> tuple[Tensor, Tensor]:
    """`name` is the caller's own for `a`."""
    try:
        key = describe((a,), [])
        compressor = _compressor(key, block_k, bool(transposed), bool(check), prune, name, simulated_target.get())
    except (TypeError, RuntimeError):
        reject_unusable(name, a)
        Sparse24(None, block_k, a.dtype)  # Refuses one that cannot be hashed.
        raise
    return compressor(a)


class _Kernel(NamedTuple):
    binary: Binary
    launch: Launch
    target: Target


class Compressor:
    """One kind of call."""

    def __init__(
        self, key: Key, block_k: Any, transposed: bool, check: bool, prune: bool, name: str, simulated: Target | None
    ) -> None:
        a = TensorKey(*key[0])
        common_device({name: a})
        format, shape = Sparse24(None, block_k, a.dtype), tuple(a.shape[::-1] if transposed else a.shape)
        format.check_shape(shape)
        if max(shape) > MAX_EXTENT:
            raise ArgumentError(f"`{name}` has shape {list(a.shape)}, but a side can be at most {MAX_EXTENT}")
        self._name, self._device, self._checks = name, a.device, check
        self._empties = [
            functools.partial(torch.empty_strided, size, Strided.dense(size).strides, dtype=dtype, device=a.device)
            for size, dtype in [
                (format.values_shape(shape, transposed), a.dtype),
                (format.metadata_shape(shape), torch.uint8),
            ]
        ]
        self._clean_reports: list[Tensor] = []

        # Elements that are apart along a line are copied together first.
        self._copies = a.strides[1] != 1 and a.shape[1] > 1
        layout = Strided.dense(a.shape) if self._copies else Strided(a.shape, a.strides)
        pitch, length = layout.strides[0] * (a.shape[0] > 1), a.shape[1]
        access = math.gcd(CHUNK, a.misalignment * (not self._copies), pitch * format.itemsize, length * format.itemsize)
        self.design = CompressorDesign.choose(format, transposed, prune, access, length)

        self._has_work, self._launcher = a.device.type != "meta" and 0 not in shape, None
        if self._has_work and has_kernels(a.device, simulated):
            target = default_target(a.device)
            launch = bind_compressor(self.design, layout, check, target)
            binary = binary_for(Recipe(self.design, Entry.of(launch), target))
            self._launcher = Launcher(_Kernel(binary, launch, target), a.device)

    def __call__(self, a: Tensor) -> tuple[Tensor, Tensor]:
        design = self.design
        if self._has_work and not self._launcher:
            if self._checks:
                self._require_sparse(a, 0, None)
            return compression.compress(self._as_matrix(a), design.format, design.prunes, design.transposed)
        values, metadata = self._empties[0](), self._empties[1]()
        if self._launcher:
            self._run(self._launcher, a, values, metadata)
        return values, metadata

    def _run(self, launcher: Launcher, a: Tensor, values: Tensor, metadata: Tensor) -> None:
        if self._checks and a.is_cuda and torch.cuda.is_current_stream_capturing():
            raise ArgumentError(
                "the check waits for the GPU, which a CUDA graph cannot; pass check=False or prune=True"
            )
        source = _row_major(compression.as_bits(a)) if self._copies else a
        stream = torch._C._cuda_getCurrentRawStream(self._device.index) if a.is_cuda else 0
        launch = launcher, stream, source.data_ptr(), values.data_ptr(), metadata.data_ptr()
        if not self._checks:
            packed_launch(*launch)()
            return
        # A kernel only writes its report to complain, so a clean one serves again and no kernel has to reset it.
        try:
            report = self._clean_reports.pop()
        except IndexError:
            report = torch.full((), _NO_ROW, dtype=torch.int32, device=self._device)
        packed_launch(*launch, report.data_ptr())()
        if (row := int(report)) != _NO_ROW:
            self._require_sparse(a, row, row + self.design.thread_tile[0])
        self._clean_reports.append(report)

    def _as_matrix(self, a: Tensor) -> Tensor:
        return a.detach().T if self.design.transposed else a.detach()

    def _require_sparse(self, a: Tensor, start: int, stop: int | None) -> None:
        """Raise for the first crowded group in these rows of the matrix."""
        format = self.design.format
        if place := compression.first_crowded(self._as_matrix(a)[start:stop], format):
            row, column = self.design.oriented((start + place[0], place[1]))
            axis = "rows" if self.design.transposed else "columns"
            raise ArgumentError(
                f"`{self._name}` is not {format.group // 2}:{format.group} sparse: the group of {format.group} {axis} "
                f"at row {row}, column {column} has too many non-zeros; fuser.sparsify(w, prune=True) keeps the largest"
            )


_compressor = functools.lru_cache(MAX_PROGRAMS, typed=True)(Compressor)


@jit
def _row_major(a: Tensor) -> Tensor:
    return a.contiguous()


def _shapes_only(a: Tensor, block_k: int, transposed: bool, check: bool) -> tuple[Tensor, Tensor]:
    format, shape = Sparse24(None, block_k, a.dtype), tuple(a.shape[::-1] if transposed else a.shape)
    format.check_shape(shape)
    return a.new_empty(format.values_shape(shape, transposed)), a.new_empty(
        format.metadata_shape(shape), dtype=torch.uint8
    )


# For `torch.compile`. Unlike `torch.library.custom_op`, this does not import Dynamo.
_library = torch.library.Library("fuser", "FRAGMENT")
_library.define("compress_sm90(Tensor a, int block_k, bool transposed, bool check) -> (Tensor, Tensor)")
_library.impl("compress_sm90", compress, "CompositeExplicitAutograd")
_library.impl("compress_sm90", _shapes_only, "Meta")
