"""Streams, graphs, threads, memory, gradients and timing."""

import contextvars
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import fuser
from fuser.benchmarking import sweeping
from tests.helpers import needs_gpu, operands, randn, small_integers


def scaled(a, b, scale):
    return (a @ b) * scale


@needs_gpu
@pytest.mark.parametrize("warm", [False, True])
def test_graph_capture_on_another_stream(device, warm):
    jitted, (a, b) = fuser.jit(scaled), operands(device, "TN", 64, 64, 67)
    if warm:
        jitted(a, b, 0.5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = jitted(a, b, 0.5)
    jitted(a, b, 4.0)
    a.copy_(small_integers(device, 64, 67))
    graph.replay()
    assert torch.equal(result, scaled(a, b, 0.5))


@needs_gpu
def test_a_call_is_ordered_on_the_current_stream_and_does_not_wait(device):
    jitted, (a, b) = fuser.jit(scaled), operands(device, "TN", 64, 64, 64)
    expected = scaled(-a, b, 2.0)
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        jitted(a.neg(), b, 2.0)
        torch.cuda.synchronize()
        torch.cuda._sleep(1_000_000_000)
        result = jitted(a.neg(), b, 2.0)
    assert not stream.query()
    stream.synchronize()
    assert torch.equal(result, expected)


@needs_gpu
def test_back_to_back_kernels_see_each_others_results(device):
    """Each kernel may start before the one ahead of it ends."""
    step = fuser.jit(lambda x, shift: (x @ shift) + 1)
    shift = torch.eye(1024, device=device).half().roll(1, 1)
    x = start = small_integers(device, 1024, 1024)
    for _ in range(300):
        x = step(x, shift)
    assert torch.equal(x, start.roll(300, 1) + 300)


def test_threads(device):
    jitted = fuser.jit(scaled)
    jobs = [(*operands(device, "TN", 64 + 8 * (i % 3), 64, 64), float(i)) for i in range(12)]
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(contextvars.copy_context().run, jitted, *job) for job in jobs]
    for job, future in zip(jobs, futures, strict=True):
        assert torch.equal(future.result(), scaled(*job))


def test_calls_keep_no_tensor_alive(device):
    jitted, (a, b) = fuser.jit(scaled), operands(device, "TT", 64, 64, 64)
    references = [weakref.ref(x) for x in (a, b, jitted(a, b, 1.0))]
    del a, b
    assert [reference() for reference in references] == [None] * 3


@needs_gpu
def test_intermediates_are_freed_as_soon_as_they_are_read(device):
    def chain(x, w):
        for _ in range(8):
            x = (x @ w).relu()
        return x

    x, w = operands(device, "TN", 2048, 512, 512)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fuser.jit(chain)(x, w)
    assert torch.cuda.max_memory_allocated() - before == 2 * x.nbytes


def test_parameters_under_no_grad(device):
    layer, x = torch.nn.Linear(64, 64, device=device, dtype=torch.float16), randn(device, 8, 64)
    with torch.no_grad():
        result = fuser.jit(F.linear)(x, layer.weight, layer.bias)
    assert not result.requires_grad
    torch.testing.assert_close(result, layer(x), atol=2e-3, rtol=2e-3)


def test_gradients(device):
    def block(x, w, bias, scale):
        with torch.no_grad():
            frozen = bias * 2
        y = F.gelu(x @ w.T * scale + bias) + frozen + x.detach()
        return y, y > 0

    args = [randn(device, *shape).requires_grad_() for shape in ((16, 32), (32, 32), (32,))]
    precise = [x.detach().double().requires_grad_() for x in args]
    weights = randn(device, 16, 32)
    found = torch.autograd.grad(fuser.jit(block)(*args, 0.25)[0], args, weights)
    expected = torch.autograd.grad(block(*precise, 0.25)[0], precise, weights.double())
    torch.testing.assert_close(found, tuple(x.half() for x in expected), atol=1e-2, rtol=1e-2)


def test_second_gradients_of_a_tensor_passed_twice(device):
    x = small_integers(device, 8, dtype=torch.float32).requires_grad_()
    (first,) = torch.autograd.grad(fuser.jit(lambda a, b: a * a * b)(x, x).sum(), x, create_graph=True)
    assert torch.equal(first, 3 * x * x)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], 6 * x)


def test_tangents_are_not_dropped(device):
    x = randn(device, 8)
    with forward_ad.dual_level(), pytest.raises(fuser.ArgumentError, match="`x` has a tangent"):
        fuser.jit(lambda x: x * 2)(forward_ad.make_dual(x, x))


def test_autocast(device):
    args = (small_integers(device, *shape, dtype=torch.float32) for shape in ((16, 32), (24, 32), (24,)))
    with torch.autocast(device.type, dtype=torch.bfloat16):
        x, w, bias = args
        torch.testing.assert_close(fuser.jit(F.linear)(x, w, bias), F.linear(x, w, bias), rtol=0, atol=0)


@needs_gpu
def test_benchmark_counts_the_work_and_keeps_its_arguments(device):
    a, b, total = *operands(device, "TN", 256, 128, 64), small_integers(device, 256, 128)
    before = total.clone()
    result = fuser.benchmark(lambda a, b, total: total.add_(a @ b), a, b, total)
    assert (result.flops, result.bytes) == (2 * 256 * 128 * 64, a.nbytes + b.nbytes + 2 * total.nbytes)
    assert result.floor_seconds < result.seconds
    assert "eager PyTorch" in str(result)
    assert torch.equal(total, before)


@needs_gpu
def test_tuning_remembers_its_winner(device, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sweeping, "TUNED_CANDIDATES", 3)
    monkeypatch.setattr(sweeping, "race", lambda contenders, *_: {x: -i for i, x in enumerate(contenders)})
    a, b = operands(device, "TN", 512, 512, 512)
    third = fuser.jit(scaled).plan(a, b, 1.0).kernels[0].candidates[2].schedule
    assert torch.equal(fuser.jit(scaled, tune=True)(a, b, 1.0), (a.double() @ b.double()).half())
    monkeypatch.setattr(sweeping, "race", None)
    assert fuser.jit(scaled, tune=True).plan(a, b, 1.0).kernels[0].schedule == third


@needs_gpu
def test_a_sweep_times_the_schedules_that_it_is_given(device):
    kernel = fuser.jit(scaled).plan(*operands(device, "TN", 2048, 2048, 2048), 1.0).kernels[0]
    result = fuser.sweep(kernel, [fuser.MatmulSchedule(cta_tile=tile) for tile in ((64, 8, 64), (128, 256, 64))])
    assert result.best.schedule.cta_tile == (128, 256, 64)


def test_a_sweep_prints_and_plots(tmp_path):
    schedules = [fuser.MatmulSchedule(cta_tile=(128, n, 64), stages=4) for n in (64, 128)]
    result = fuser.Sweep("example", (sweeping.Trial(schedules[0], 9.0, 12.5), sweeping.Trial(schedules[1], 10.0, 11.0)))
    assert [line.split()[0] for line in str(result).splitlines()[3:]] == ["11.0", "12.5"]
    result.plot(tmp_path / "sweep.png")
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
