"""The 2:4 compressor's kernel. The reference is CUTLASS's own output, and the same compression in torch."""

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser import FP8, ArgumentError, Int8, Sparse24, SparseTensor
from fuser.ir import compression
from fuser.ir.compression import as_bits
from fuser.ir.dtypes import dtype_name
from fuser.ops import compress_sm90
from fuser.ops.compress import compress
from tests.helpers import needs_gpu, small_integers, sparse_vectors, without_kernels

E4M3 = torch.float8_e4m3fn
orientations = pytest.mark.parametrize("transposed", [False, True], ids=["rows", "transposed"])
widths = pytest.mark.parametrize("dtype", [E4M3, torch.float16, torch.float32], ids=dtype_name)


def awkward(device, rows, columns, dtype):
    """Any bits at all, with many zeros of both signs and many ties. Groups hold any number of non-zeros."""
    bits = as_bits(torch.randint(256, (rows, columns * dtype.itemsize), dtype=torch.uint8).view(dtype))
    sign = torch.iinfo(bits.dtype).min
    masks = torch.tensor([0, sign, sign | 1, -1, -1], dtype=bits.dtype)
    return (bits & masks[torch.randint(len(masks), bits.shape)]).view(dtype).to(device)


def assert_same_bytes(results, expected):
    for result, reference in zip(results, expected, strict=True):
        assert (result.dtype, result.shape, result.is_contiguous()) == (reference.dtype, reference.shape, True)
        assert torch.equal(as_bits(result).cpu(), as_bits(reference).cpu())


def check(a, block_k=None, transposed=False, prune=False):
    matrix = (a.T if transposed else a).cpu()
    expected = compression.compress(matrix, Sparse24(None, block_k, a.dtype), prune, transposed)
    assert_same_bytes(compress(a, block_k, transposed, check=False, prune=prune), expected)


@orientations
@pytest.mark.parametrize("name", ["f32", "f16", "bf16", "e4m3", "e5m2", "i8", "u8"])
def test_cutlasss_vectors(device, name, transposed):
    for a, block_k, expected in sparse_vectors(name, transposed, device):
        assert_same_bytes(compress_sm90(a, block_k, transposed), expected)


@orientations
@widths
def test_unchecked_groups_keep_their_first_values_over_many_blocks(device, dtype, transposed):
    a = awkward(device, 528, 592, dtype)
    check(a.T.contiguous() if transposed else a, transposed=transposed)


@pytest.mark.parametrize("dtype", [E4M3, torch.int8, torch.uint8, torch.bfloat16, torch.float32], ids=dtype_name)
def test_pruning(device, dtype):
    check(awkward(device, 70, 592, dtype), prune=True)


def test_negative_zero_is_no_value(device):
    w = torch.tensor([[-0.0, -0.0, 3, 4, 0, 0, 0, 5, 1, 2, 3, 0]], dtype=torch.float16, device=device)
    assert fuser.sparsify(w[:, :8]).to_dense().tolist() == [[0, 0, 3, 4, 0, 0, 0, 5]]
    with pytest.raises(ArgumentError, match=r"`w` is not 2:4 sparse: .* row 0, column 8 .*prune=True"):
        fuser.sparsify(w)
    assert fuser.sparsify(w, prune=True).to_dense().tolist() == [[0, 0, 3, 4, 0, 0, 0, 5, 0, 2, 3, 0]]


@orientations
@widths
def test_the_first_crowded_group_is_named(device, dtype, transposed):
    matrix = torch.zeros(528, 592)
    matrix[302, 8:11] = matrix[301, 580:583] = matrix[301, 588:591] = matrix[500, :4] = 1
    a = (matrix.T.contiguous() if transposed else matrix).to(device, dtype)
    with pytest.raises(ArgumentError, match="row 580, column 301" if transposed else "row 301, column 580"):
        compress_sm90(a, 64, transposed)
    assert not as_bits(compress_sm90(torch.zeros_like(a), 64, transposed)[0]).any()


VIEWS = {
    "window": lambda x: x[8:72, 16:80],
    "misaligned": lambda x: x.flatten()[1:4097].view(64, 64),
    "odd pitch": lambda x: x.as_strided((64, 64), (66, 1)),
    "repeated row": lambda x: x[:1, :64].expand(64, 64),
    "column-major": lambda x: x[:64, :64].T,
    "every other": lambda x: x[:64, ::2],
}


@orientations
@pytest.mark.parametrize("view", VIEWS)
def test_views(device, view, transposed):
    check(VIEWS[view](awkward(device, 128, 128, E4M3)), transposed=transposed)


@orientations
@pytest.mark.parametrize("shape", [(0, 128), (8, 0)], ids=str)
def test_empty_matrices(device, shape, transposed):
    check(torch.zeros(shape, dtype=torch.float16, device=device), transposed=transposed)


def test_offsets_beyond_32_bits(device):
    a = torch.empty(2**32 + 64, dtype=torch.int8, device=device).as_strided((3, 64), (2**31, 1))
    check(a.copy_(awkward(device, 3, 64, torch.int8)))


def test_before_hopper():
    with fuser.simulate("a100"):
        check(awkward("cpu", 70, 64, torch.float16))


@pytest.mark.parametrize("format", [torch.float32, torch.bfloat16, torch.int8, FP8(), Int8()], ids=str)
def test_decoding(device, format):
    w = torch.randn(70, 264, device=device) * 20
    s = fuser.sparsify(w.to(format) if isinstance(format, torch.dtype) else fuser.quantize(w, format), prune=True)
    assert torch.equal(s.to_dense().cpu(), without_kernels(SparseTensor.to_dense, s.cpu()))


def test_as_a_weight(device):
    x, s = small_integers(device, 5, 48), fuser.sparsify(small_integers(device, 24, 48), prune=True)
    assert torch.equal(F.linear(x, s), F.linear(x, s.to_dense()))


@needs_gpu
def test_in_a_cuda_graph(device):
    a, graph = awkward(device, 70, 592, torch.float16), torch.cuda.CUDAGraph()
    compress_sm90(a, 64, check=False)
    with torch.cuda.graph(graph):
        results = compress_sm90(a, 64, check=False)
        with pytest.raises(ArgumentError, match="pass check=False"):
            compress_sm90(a, 64)
    a.copy_(awkward(device, 70, 592, torch.float16))
    graph.replay()
    assert_same_bytes(results, compress_sm90(a.cpu(), 64, check=False))
