"""What `run` accepts: geometry, parameters, tensor maps and ranges of memory."""

import struct

import pytest
import torch

from fuser.codegen.boundary import Geometry, TensorMap
from fuser.simulator import SimulationError, run
from tests.simulator.harness import TMA_LOAD, Map, initialize, source, wait

ONE_WARP = Geometry((1, 1, 1), (32, 1, 1), 2048)
VALID_MAP = TensorMap(1024, 2, (64, 8), (128,), (64, 8), 128)
NULL = struct.pack("Q", 0)
X = torch.zeros(8, 64, dtype=torch.int16)
EMPTY_KERNEL = source("", {"x": X, "rows": Map(X, (8, 64))}, cluster=2)
TWO_BLOCKS = ONE_WARP._replace(grid=(2, 1, 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": (3, 1, 1)}, "divide into clusters"),
        ({"grid": (2, 65536, 1)}, "grid must be within"),
        ({"grid": (0, 1, 1)}, "grid must be within"),
        ({"block": (64, 32, 1)}, "1024 threads"),
        ({"shared_bytes": 228 * 1024}, "shared memory"),
    ],
)
def test_invalid_geometry(change, message):
    run(EMPTY_KERNEL, TWO_BLOCKS, [NULL, VALID_MAP], [])
    with pytest.raises(SimulationError, match=message):
        run(EMPTY_KERNEL, TWO_BLOCKS._replace(**change), [NULL, VALID_MAP], [])


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ([NULL], "takes 2 parameters, not 1"),
        ([NULL[:4], VALID_MAP], "takes 8 bytes, not 4"),
        ([NULL, VALID_MAP._replace(address=1032)], "address"),
        ([NULL, VALID_MAP._replace(shape=(0, 8))], "sizes must be"),
        ([NULL, VALID_MAP._replace(strides=(136,))], "strides must be"),
        ([NULL, VALID_MAP._replace(strides=(2**40,))], "strides must be"),
        ([NULL, VALID_MAP._replace(strides=())], "a stride for each"),
        ([NULL, VALID_MAP._replace(box=(64, 257))], "from 1 to 256"),
        ([NULL, VALID_MAP._replace(box=(12, 8))], "multiple of 16 bytes"),
        ([NULL, VALID_MAP._replace(swizzle=64)], "fit in the swizzle span"),
    ],
)
def test_invalid_parameters(parameters, message):
    with pytest.raises(SimulationError, match=message):
        run(EMPTY_KERNEL, TWO_BLOCKS, parameters, [])


def test_ptx_with_no_entry():
    with pytest.raises(SimulationError, match="must have one"):
        run(".version 8.7", ONE_WARP, [], [])


def test_ranges_may_overlap_repeat_and_be_empty():
    out = torch.zeros(32, dtype=torch.int32)
    start, ptx = out.data_ptr(), source("st.global.b32 [out_row], tid;", {"out": out})
    pieces = [range(start + 70, start + 128), range(0), range(start, start + 70), range(start + 8, start + 16)]
    run(ptx, ONE_WARP, [struct.pack("Q", start)], pieces * 2)
    assert out.tolist() == list(range(32))
    with pytest.raises(SimulationError, match=r"thread \(17, 0, 0\)"):
        run(ptx, ONE_WARP, [struct.pack("Q", start)], [range(start, start + 70), range(start + 71, start + 128)])


def test_only_the_elements_that_tma_touches_need_be_in_range():
    body = f"""{initialize(("base+1024", 1))} @%p0 mbarrier.arrive.expect_tx.shared::cta.b64 _, [base+1024], 128;
        @%p0 {TMA_LOAD.format(2)} [base], [rows, {{0, 0}}], [base+1024]; {wait("base+1024", 0)}"""
    ptx = source(body, {"rows": Map(X, (4, 16))})
    boundless = TensorMap(X.data_ptr(), 2, (64, 2**30), (128,), (16, 4), 0)
    rows = [range(X.data_ptr() + 128 * row, X.data_ptr() + 128 * row + 32) for row in range(4)]
    run(ptx, ONE_WARP, [boundless], rows)
    with pytest.raises(SimulationError, match="out-of-range"):
        run(ptx, ONE_WARP, [boundless], rows[:2] + rows[3:])
