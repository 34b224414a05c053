"""Slices of an encoded matrix stay encoded where they fall between its groups, and are right everywhere."""

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser import FP8, NVFP4, Int8, Sparse24, UInt4
from fuser.encoded import Encoded
from tests.helpers import assert_same_bits
from tests.nn.models import RECIPES, encode

FORMATS = [*(weights for weights, _ in RECIPES.values()), Sparse24(Int8((-1, 1))), Sparse24(FP8())]


@pytest.mark.parametrize("format", FORMATS, ids=repr)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_slices(format, mode):
    w = encode(torch.randn(300, 396).bfloat16(), format)
    values = w.double()
    kept = [lambda x: x[128:], lambda x: x[:256, 128:384], lambda x: x.T[256:], lambda x: x.narrow(-1, 0, 128)]
    kept += [lambda x: x[:256, :256].chunk(2, 1)[1], lambda x: F.pad(x[:128], (0, 0, 0, 128)), lambda x: x[-172:999]]
    others = [lambda x: x[3:77], lambda x: x[:, 5:], lambda x: x[:, :70], lambda x: x[::2], lambda x: x[5:5]]
    others += [lambda x: x.chunk(7, 1)[6], lambda x: F.pad(x, (0, 3)), lambda x: F.pad(x, (0, 0, 1, 0), value=2)]
    with mode():
        for cut in kept + others:
            assert cut in others or isinstance(cut(w), Encoded)
            assert torch.equal(cut(w).double(), cut(values))


@pytest.mark.parametrize("format", [FP8(), UInt4(32), Sparse24()], ids=repr)
def test_a_slice_has_the_bytes_that_encoding_it_would_give(format):
    w = torch.randn(70, 300).half()
    assert_same_bits(encode(w, format)[3:68, 128:], encode(w[3:68, 128:], format))


@pytest.mark.parametrize(
    ("format", "stays"), [(UInt4(128), False), (UInt4(64), False), (UInt4(32), True), (NVFP4(), True)]
)
def test_halves_of_a_width_that_groups_do_not_divide(format, stays):
    w = encode(torch.randn(4, 1728), format)
    halves = w.chunk(2, 1)
    assert [isinstance(half, Encoded) for half in halves] == [stays, stays]
    assert torch.equal(torch.cat(halves, 1), w.dequantize())


def test_a_write_to_a_slice_is_refused_rather_than_lost():
    w = encode(torch.randn(8, 32), Int8())
    for write in (lambda: w[:4].copy_(w[4:]), lambda: fuser.quantize(torch.randn(4, 32), Int8(), out=w.chunk(2)[0])):
        with pytest.raises(fuser.ArgumentError, match="slice of a QuantizedTensor is a copy"):
            write()
    assert torch.equal(w[:4].clone().copy_(w[4:]), w[4:])
