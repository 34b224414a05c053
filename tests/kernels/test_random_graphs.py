"""Programs drawn from every kind of op: any of them has a plan, and its kernels agree with torch."""

import torch
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

import fuser
from fuser.arguments import in_memory
from tests.helpers import without_kernels
from tests.programs import Program

seeds = st.integers(0, 2**32)
SIZES_OF_MODELS = 1, 2, 3, 8, 64, 128, 1000, 4096, 7168, 50257, 2**20


def assert_same_values(results, expected):
    """The sign of a zero may differ, since it depends on the order of a sum or a maximum."""
    for result, reference in zip(in_memory(results), in_memory(expected), strict=True):
        assert result.dtype == reference.dtype
        torch.testing.assert_close(result.cpu().double(), reference.double(), rtol=0, atol=0, equal_nan=True)


@settings(max_examples=250)
@given(seeds, st.sampled_from(["h100", "a100"]))
def test_any_program_has_a_plan(seed, target):
    note(program := Program(seed, steps=12, largest=2**27, sizes=SIZES_OF_MODELS, device="meta"))
    plan = fuser.jit(program.function).plan(*program.arguments("meta"), target=target)
    assert all(kernel.segment.reasons and kernel.launch.geometry.grid[0] for kernel in plan.kernels)


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(seeds, st.data())
def test_kernels_agree_with_torch(device, seed, data):
    """One kernel is pinned to any of its candidates. Arguments are compared too, since they may be updated."""
    note(program := without_kernels(Program, seed))
    originals = without_kernels(program.arguments)
    expected = without_kernels(program.function, *originals)
    args, pins = program.arguments(device), {}
    if kernels := fuser.jit(program.function).plan(*args).kernels:
        index = data.draw(st.integers(0, len(kernels) - 1))
        pins[index] = data.draw(st.sampled_from(kernels[index].candidates)).schedule
    results = fuser.jit(program.function, schedule=pins)(*args)
    assert_same_values([*results, *args], [*expected, *originals])
