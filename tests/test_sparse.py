"""`sparsify`, `SparseTensor` and `compress_sm90` on CPU and meta tensors, which go through torch."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser import FP8, NVFP4, ArgumentError, Int8, IRError, Sparse24, SparseTensor, TraceError
from fuser.ops import compress_sm90
from tests.helpers import assert_same_bits, meta, sparse_vectors


def pruned(format=None):
    w = torch.randn(6, 160).half()
    return fuser.sparsify(fuser.quantize(w, format) if format else w, prune=True)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", ["f32", "f16", "bf16", "e4m3", "e5m2", "i8", "u8"])
def test_cutlasss_vectors_there_and_back(name, transposed):
    for a, block_k, expected in sparse_vectors(name, transposed):
        assert_same_bits(compress_sm90(a, block_k, transposed), expected)
        matrix = a.T if transposed else a
        s = SparseTensor(*expected, block_k, matrix.shape, transposed=transposed)
        assert (s.shape, s.dtype, s.block_k, s.scale) == (matrix.shape, a.dtype, block_k, None)
        torch.testing.assert_close(s.to_dense().float(), matrix.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "row", "kept"),
    [
        (torch.half, [1, -3, 2, 0.5, 2, -2, 2, 2], [0, -3, 2, 0, 2, -2, 0, 0]),
        (torch.half, [torch.inf, 1, torch.inf, torch.nan], [torch.inf, 0, 0, torch.nan]),
        (torch.float32, [1, -2, 3, 3], [0, -2, 3, 0]),
        (torch.int8, [127, 127, 126, -128], [127, 0, 0, -128]),
        (torch.uint8, [127, 255, 1, 128], [0, 255, 0, 128]),
    ],
)
def test_pruning_keeps_the_largest_magnitudes(dtype, row, kept):
    s, expected = fuser.sparsify(torch.tensor([row], dtype=dtype), prune=True), torch.tensor([kept], dtype=dtype)
    assert_same_bits((s.to_dense(), s), (expected, fuser.sparsify(expected)))


@pytest.mark.parametrize("format", [FP8(), FP8((128, 128)), FP8((-1, -1)), Int8(), Int8((-1, 1))], ids=repr)
def test_quantized_weights_keep_their_scales(format):
    q = fuser.quantize(torch.randn(12, 160).bfloat16(), format)
    for w in (q, q.T):
        s = fuser.sparsify(w, prune=True)
        assert (s.shape, s.dtype, s.scale.data_ptr()) == (w.shape, w.dtype, q.scale.data_ptr())
        dense, groups = s.to_dense(), w.dequantize().unflatten(1, (-1, 4))
        assert torch.equal(dense, groups.flatten(1) * (dense != 0))
        assert torch.equal(dense.view_as(groups).abs().topk(2).values, groups.abs().topk(2).values)
    s = fuser.sparsify(q, prune=True)
    assert s.format == Sparse24(format, block_k=128)
    assert_same_bits(SparseTensor(s.codes, s.metadata, 128, quantized=format, scale=s.scale), s)


@pytest.mark.parametrize("format", [None, FP8()], ids=repr)
def test_what_keeps_it_sparse(format):
    def saved_and_loaded(s):
        torch.save(s, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    functions = [torch.clone, torch.detach, copy.deepcopy, saved_and_loaded, lambda s: pickle.loads(pickle.dumps(s))]
    functions += [lambda s: s.to("cpu", copy=True), lambda s: torch.nn.Parameter(s, requires_grad=False)]
    s = pruned(format)
    for function in functions:
        assert_same_bits((function(s), function(s.T).T), (s, s))
    assert_same_bits(pruned(format).copy_(s), s)
    assert torch.equal(s.T.to_dense(), s.to_dense().T)
    assert s.to("meta").metadata.is_meta
    assert repr(s) == f"SparseTensor({s.format} for torch.float16 [6, 160], on cpu)"


def test_as_an_operand():
    x, s = torch.randn(3, 160).half(), pruned()
    for function in (F.linear, lambda x, w: (x @ w.T).relu(), lambda x, w: w[:3] + x):
        for run in (function, fuser.jit(function)):
            torch.testing.assert_close(run(x, s), function(x, s.to_dense()))
    wide = fuser.sparsify(torch.randn(6, 160), prune=True)
    with torch.autocast("cpu"):
        torch.testing.assert_close(F.linear(x, wide), F.linear(x, wide.to_dense()))


def test_planning_with_meta_tensors():
    s = fuser.sparsify(meta(100, 4096))
    assert (s.codes.shape, s.metadata.shape, s.block_k) == ((100, 2048), (128, 512), 64)
    assert fuser.jit(lambda x, w: F.linear(x, w)).plan(meta(8, 4096), s).kernels


A = torch.zeros(6, 160).half()
VALUES, METADATA = compress_sm90(A, 64)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: compress_sm90([1.0], 64), ArgumentError, "`a` must be a plain tensor, not list"),
        (lambda: compress_sm90(pruned(), 64), ArgumentError, "`a` must be a plain tensor, not SparseTensor"),
        (lambda: compress_sm90(A.to_sparse(), 64), ArgumentError, "`a` must be a dense tensor"),
        (lambda: compress_sm90(A._neg_view(), 64), ArgumentError, "lazily negated"),
        (lambda: compress_sm90(A.double(), 64), IRError, "holds float16, .*, not float64"),
        (lambda: compress_sm90(A, 256), IRError, "`block_k` for float16 must be 32, 64 or 128, not 256"),
        (lambda: compress_sm90(A, 64.0), IRError, "not 64.0"),
        (lambda: compress_sm90(A, [64]), IRError, r"not \[64\]"),
        (lambda: compress_sm90(A, 64, transposed=True), IRError, r"K a multiple of 4, not \[160, 6\]"),
        (lambda: compress_sm90(A[0], 64), IRError, r"needs a matrix"),
        (lambda: compress_sm90(meta(2**31, 4), 64), ArgumentError, "a side can be at most"),
        (lambda: compress_sm90(A.float() + 1, 64), ArgumentError, "not 1:2 sparse: .* row 0, column 0"),
        (lambda: fuser.jit(compress_sm90)(A, 64), TraceError, "compress_sm90 does not fuse"),
        (lambda: fuser.jit(fuser.sparsify)(A), TraceError, "sparsify does not fuse"),
        (lambda: fuser.sparsify(None), ArgumentError, "takes a tensor, not NoneType"),
        (lambda: pruned(NVFP4()), ArgumentError, r"FP8 or Int8, not one in NVFP4\(\)"),
        (lambda: Sparse24(NVFP4()), IRError, r"FP8 or Int8, not NVFP4\(\)"),
        (lambda: fuser.quantize(A, Sparse24()), IRError, "use fuser.sparsify"),
        (lambda: pruned().mul_(2), ArgumentError, r"SparseTensor in place; use copy_\(fuser.sparsify"),
        (lambda: SparseTensor(VALUES, None, 64), ArgumentError, "`metadata` must be a plain tensor"),
        (lambda: SparseTensor(VALUES[0], METADATA, 64), ArgumentError, "`values` must be a matrix"),
        (lambda: SparseTensor(VALUES, METADATA, 64, (6, 128)), ArgumentError, r"`values` .* must have shape \[6, 64\]"),
        (lambda: SparseTensor(VALUES, METADATA, 128), IRError, r"`metadata` .* must have shape \[64, 32\]"),
        (lambda: SparseTensor(VALUES, METADATA.int(), 64), IRError, "`metadata` .* must be uint8"),
        (lambda: SparseTensor(VALUES, METADATA.T.contiguous().T, 64), ArgumentError, "must be contiguous"),
        (lambda: SparseTensor(VALUES, METADATA, 64, dtype=torch.bfloat16), IRError, "float32, not bfloat16"),
        (lambda: SparseTensor(VALUES, METADATA, 64, scale=A), IRError, "has no `scale`"),
        (lambda: SparseTensor(VALUES, METADATA, 64, quantized=Int8()), IRError, "are int8, not float16"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_cached_kernel_imports_neither_numba_nor_dynamo():
    with fuser.simulate():
        compress_sm90(A, 64)
    script = """
import sys, torch, fuser
fuser.sparsify(torch.empty(6, 160, device="meta"))
with fuser.simulate():
    fuser.ops.compress_sm90(torch.zeros(9, 320).half(), 64)
assert not {"numba", "torch._dynamo"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
