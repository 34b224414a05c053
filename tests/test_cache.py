"""The disk cache, through new processes as users meet it."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fuser
from tests.helpers import meta, small_integers

SCRIPT = """
import contextlib, sys, torch, fuser
device = "cuda" if torch.cuda.is_available() else "cpu"
functions = {"relu": lambda a, b: (a @ b).relu(), "neg": lambda a, b: -(a @ b)}
a, b = torch.randint(-3, 4, (2, 64, 64), device=device).half()
with fuser.simulate():
    for name in sys.argv[1:]:
        assert torch.equal(fuser.jit(functions[name])(a, b), functions[name](a, b))
print(*(module for module in ("numba", "torch._dynamo") if module in sys.modules))
"""


def start(folder, *names):
    environment = os.environ | {"FUSER_CACHE_DIR": str(folder)}
    command = [sys.executable, "-c", SCRIPT, *names]
    return subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True)


def imports_of(process):
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 0
    return output.split()


def test_racing_writers_then_hits_then_damage(tmp_path):
    folder = tmp_path / "cache"
    imported = [imports_of(process) for process in [start(folder, "relu", "neg") for _ in range(4)]]
    assert ["numba"] in imported
    first, second = folder.iterdir()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700

    assert imports_of(start(folder, "neg", "relu")) == []

    whole = first.read_bytes()
    first.write_bytes(whole[: len(whole) // 2])
    second.write_bytes(whole)
    assert imports_of(start(folder, "relu", "neg")) == ["numba"]
    assert imports_of(start(folder, "relu", "neg")) == []


def test_closures_over_different_values_do_not_share_results(device):
    def factory(width):
        return fuser.jit(lambda x: x[:, :width] * width)

    x = small_integers(device, 4, 256)
    for width in (128, 256):
        assert torch.equal(factory(width)(x), x[:, :width] * width)


def test_an_unwritable_cache_does_not_stop_a_run(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(UserWarning, match="cannot write to its cache"):
        assert ".entry" in fuser.jit(torch.relu).plan(meta(8)).kernels[0].ptx


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_many_kernels_are_compiled_in_other_processes(device, tmp_path, monkeypatch):
    def sums(*tensors):
        return [x + 1 for x in tensors]

    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("fuser.runtime.cache.ThreadPoolExecutor", lambda _: pytest.fail("it compiled in this process"))
    args = [
        small_integers(device, 8 + i, dtype=x) for i, x in enumerate((torch.half, torch.float, torch.int, torch.long))
    ]
    torch.testing.assert_close(fuser.jit(sums)(*args), sums(*args))
    assert len(list(tmp_path.iterdir())) == len(args)
