import os
import tempfile

import pytest
import torch
from hypothesis import settings

import fuser

settings.register_profile("fuser", deadline=None, derandomize=True, database=None)
settings.load_profile("fuser")


def pytest_configure(config):
    """Tests never touch the user's cache. Parallel workers inherit the folder, and share it."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="fuser-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["FUSER_CACHE_DIR"] = folder.name
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def device(monkeypatch):
    """Where kernel tests run: the GPU if there is one, and otherwise the simulator.

    Results start out as NaN, or as nonsense for integers, so an element that no kernel writes is noticed. The torch
    evaluation is out of reach, so no test can pass by way of it.
    """
    allocate = torch.empty_strided

    def poisoned(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        if type(tensor) is torch.Tensor:  # The fake ones of `torch.compile` hold nothing.
            tensor.detach().fill_(float("nan") if tensor.is_floating_point() else 101)
        return tensor

    monkeypatch.setattr(torch, "empty_strided", poisoned)
    monkeypatch.setattr(
        "fuser.runtime.program.evaluate", lambda *_: pytest.fail("the call was evaluated through torch")
    )
    if torch.cuda.is_available():
        yield torch.device("cuda", torch.cuda.current_device())
    else:
        with fuser.simulate(target="h100"):
            yield torch.device("cpu")


@pytest.fixture
def allow_tf32():
    """A function that turns torch's tf32 setting on until the test ends."""
    yield lambda: torch.set_float32_matmul_precision("high")
    torch.set_float32_matmul_precision("highest")
