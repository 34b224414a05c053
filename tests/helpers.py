import contextvars
import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves, tree_map_only

import fuser
from fuser.encoded import Encoded

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

VECTORS = Path(__file__).parents[2] / "shared" / "vectors"
H100 = fuser.schedulers.TARGETS["h100"]
TINY_H100 = dataclasses.replace(H100, name="h100 with 4 SMs", sms=4)


layouts = st.sampled_from(["TT", "TN", "NT", "NN"])


def sizes(largest):
    """Sizes of every magnitude, mostly multiples of 8."""
    return st.builds(
        lambda power, unit: max(1, round(largest**power) // unit * unit), st.floats(0, 1), st.sampled_from([8, 8, 1])
    )


def vector_cases(file, device="cpu"):
    if not VECTORS.is_dir():
        pytest.skip(f"upstream's test vectors are not in {VECTORS}")
    tensors, cases = load_file(VECTORS / f"{file}.safetensors"), {}
    for key in sorted(tensors):  # A `_fixed` tensor follows the one that it replaces.
        case, name = key.split(".")
        cases.setdefault(case, {})[name.removesuffix("_fixed")] = tensors[key].to(device)
    return cases.values()


def sparse_vectors(name, transposed, device="cpu"):
    """Each input and `block_k` of the compressor, with the values and metadata that it must give."""
    for case in vector_cases(f"sparse24_{name}", device):
        a, values = (case["a"].T.contiguous(), case["values_t"]) if transposed else (case["a"], case["values"])
        yield from ((a, int(key[4:]), (values, case[key])) for key in case if key.startswith("e_bk"))


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def guarded(values):
    """The same values, in the middle of a buffer of NaN."""
    if not values.is_floating_point():
        return values
    padding = 256
    buffer = values.new_full((values.numel() + 2 * padding,), float("nan"))
    return buffer[padding:-padding].view(values.shape).copy_(values)


def randn(device, *shape, dtype=torch.float16):
    return guarded(torch.randn(shape, device=device).to(dtype))


def small_integers(device, *shape, dtype=torch.float16):
    """Products and sums of these are exact in fp32, so a matmul must match its reference bit for bit."""
    return guarded(torch.randint(-3, 4, shape, device=device).to(dtype))


def operands(device, layout, m, n, k, dtype=torch.float16, make=small_integers):
    """A [m, k] and a [k, n] matrix, stored as nvFuser's layout name says."""
    a = make(device, m, k, dtype=dtype) if layout[0] == "T" else make(device, k, m, dtype=dtype).T
    b = make(device, k, n, dtype=dtype) if layout[1] == "T" else make(device, n, k, dtype=dtype).T
    return a, b


def in_float64(args):
    return tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, args)


def check(function, *args, exact=False, kernels=None, schedule=None, **tolerances):
    """Compare the jitted function with itself: run in float64 for the values, and as it is for shapes and dtypes."""
    jitted = fuser.jit(function, schedule=schedule)
    if kernels is not None:
        assert [kernel.scheduler for kernel in jitted.plan(*args).kernels] == kernels
    results = jitted(*args)
    eager, precise = function(*args), function(*in_float64(args))
    for result, like, expected in zip(*map(tree_leaves, (results, eager, precise)), strict=True):
        if exact:
            tolerances = {"rtol": 0, "atol": 0}
        torch.testing.assert_close(result, expected.to(like.dtype), equal_nan=True, **tolerances)
    return results


def without_kernels(function, *args, **kwargs):
    """Call a function so that its fusions of CPU tensors go through torch, even inside the `device` fixture."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fuser.runtime.program.evaluate", fuser.ir.evaluate)
        return contextvars.Context().run(function, *args, **kwargs)


def in_torch(function, *args, **kwargs):
    """The function's fusion, evaluated through torch on the CPU."""
    args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
    return without_kernels(fuser.jit(function), *args, **kwargs)


def assert_same_bits(results, expected):
    """Signed zeros count, but in a float of 16 bits or more any NaN is as good as another."""

    def bits(x):
        if isinstance(x, fuser.QuantizedTensor | fuser.SparseTensor):
            return x.format, x.shape, x.dtype, bits(list(x.parts.values()))
        if not isinstance(x, torch.Tensor):
            return x and [bits(item) for item in x]
        x = x.masked_fill(x.isnan(), 7) if x.is_floating_point() and x.dtype.itemsize > 1 else x
        return (
            x.dtype,
            x.shape,
            x.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy(),
        )

    np.testing.assert_equal(bits(results), bits(expected))


def quantized(device, format, *shape, dtype=torch.bfloat16):
    """Random values whose sizes differ from group to group, so that a misplaced scale shows."""
    sizes = 2 ** torch.rand(*shape[:-1], -(-shape[-1] // 16)).mul(4).sub(2).repeat_interleave(16, -1)[..., : shape[-1]]
    return in_torch(fuser.quantize, (torch.randn(shape) * sizes * torch.rand(*shape[:-1], 1)).to(dtype), format).to(
        device
    )


def exact_values(x):
    """In float64, and not rounded to the logical dtype."""
    if not isinstance(x, Encoded):
        return x.double()
    if "scale" in x.parts:
        x = dataclasses.replace(x.encoding, dtype=torch.float32).wrap(x.parts)
    return in_torch(torch.clone, x).double().to(x.device)


def check_close(function, *args, kernels=None, schedule=None, roundings=2):
    """Each row and each column of the result is within a few roundings of the exact one."""
    jitted = fuser.jit(function, schedule=schedule)
    if kernels:
        assert [kernel.scheduler for kernel in jitted.plan(*args).kernels] == kernels
    result, expected = jitted(*args), function(*map(exact_values, args))
    assert result.shape == expected.shape
    limit = roundings * max(torch.finfo(result.dtype).eps, 2**-12)
    for axis in (-1, -2):
        size = expected.norm(dim=axis)
        assert ((result - expected).norm(dim=axis) <= limit * (size + size.mean())).all()
    return result
