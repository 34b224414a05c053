from functools import partial

import numpy as np
import pytest
import torch

from tests.simulator import harness


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def launch():
    """Runs a correct kernel: on the GPU if there is one, which is what validates the simulator."""
    return partial(harness.launch, on_gpu=torch.cuda.is_available())


@pytest.fixture
def simulate():
    """Runs a broken kernel, which a GPU might hang on or get away with."""
    return partial(harness.launch, on_gpu=False, check=False)


@pytest.fixture
def apply(launch):
    """Runs PTX that sets `d` from `a`, `b`, `c` and `e` on each element of some NumPy arrays."""

    def apply(text, result_dtype, *operands):
        count = len(operands[0])
        blocks = -(-count // 128)
        arrays = dict(zip("abce", operands, strict=False), d=np.zeros(count, result_dtype))
        bits = {name: 8 * array.itemsize for name, array in arrays.items()}
        tensors = {
            f"{name}s": torch.from_numpy(np.resize(array, blocks * 128).view(f"i{array.itemsize}"))
            for name, array in arrays.items()
        }
        loads = "".join(f".reg .b{n} {name}; ld.global.b{n} {name}, [{name}s_row];" for name, n in bits.items())
        launch(f"{loads} {text}; st.global.b{bits['d']} [ds_row], d;", threads=128, blocks=blocks, **tensors)
        return tensors["ds"].numpy().view(result_dtype)[:count]

    return apply
