"""The scheduler's decisions, tested as users would test them: from meta tensors, with no GPU."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import fuser
from fuser import MatmulSchedule, PointwiseSchedule, ScheduleError
from fuser.schedulers import TARGETS
from tests.helpers import H100, layouts, meta, operands, sizes


def plan(m, n, k, layout="TN", schedule=None, target="h100", function=torch.mm):
    args = operands("meta", layout, m, n, k, make=lambda _, *shape, dtype: meta(*shape, dtype=dtype))
    return fuser.jit(function, schedule=schedule).plan(*args, target=target)


def chosen(*args, **kwargs):
    return plan(*args, **kwargs).kernels[-1].schedule


@settings(max_examples=150)
@given(sizes(20_000), sizes(20_000), sizes(20_000), layouts, st.sampled_from(list(TARGETS.values())))
def test_every_chosen_schedule_fits_its_target(m, n, k, layout, target):
    kernel = plan(m, n, k, layout, MatmulSchedule(), target).kernels[-1]
    schedule, (grid, block, shared_bytes) = kernel.schedule, kernel.launch.geometry
    assert len(schedule.pinned()) == len(dataclasses.fields(schedule))
    assert schedule.instruction_tile[0] == (64 if target.is_hopper else 16)
    assert all(
        c % w == 0 and w % i == 0
        for c, w, i in zip(schedule.cta_tile, schedule.warp_tile, schedule.instruction_tile, strict=True)
    )
    assert (
        2 * schedule.stages * sum(schedule.cta_tile[:2]) * schedule.cta_tile[2] <= shared_bytes <= target.shared_bytes
    )
    assert block[0] <= 1024
    assert grid[0] % schedule.cluster_size == 0
    assert chosen(m, n, k, layout, schedule, target) == schedule


@settings(max_examples=60)
@given(sizes(20_000), sizes(20_000), sizes(20_000), layouts, st.sampled_from(["h100", "a100"]), st.integers(0, 2))
def test_no_chosen_kernel_spills_or_serialises(m, n, k, layout, target, epilogue):
    """Serialised wgmma would be a CompileError."""
    extra = [0.5, meta(n), meta(m, n)][epilogue]
    a, b = operands("meta", layout, m, n, k, make=lambda _, *shape, dtype: meta(*shape, dtype=dtype))
    kernel = fuser.jit(lambda a, b, extra: F.gelu(a @ b + extra)).plan(a, b, extra, target=target).kernels[-1]
    assert kernel.resources.spilled_bytes == 0


@pytest.mark.parametrize("layout", ["TN", "NT"])
def test_every_candidate_is_accepted_as_a_pin(layout):
    for candidate in plan(200, 200, 200, layout).kernels[0].candidates[::7]:
        assert chosen(200, 200, 200, layout, candidate.schedule) == candidate.schedule


def test_candidates_are_ranked_and_distinct():
    kernel = plan(2048, 3456, 1024).kernels[0]
    times = [candidate.microseconds for candidate in kernel.candidates]
    assert times == sorted(times)
    assert kernel.candidates[0].schedule == kernel.schedule
    assert len({candidate.schedule for candidate in kernel.candidates}) == len(times) > 100


@pytest.mark.parametrize(("m", "n"), [(2048, 3456), (256, 7168), (4096, 4096)])
def test_tiles_are_fitted_to_whole_waves(m, n):
    schedule = chosen(m, n, 4096)
    rows, columns = schedule.cta_tile[:2]
    tiles = -(-(n if schedule.swap else m) // rows) * -(-(m if schedule.swap else n) // columns) * schedule.split_k
    assert m * n * schedule.split_k / (-(-tiles // H100.sms) * H100.sms * rows * columns) > 0.8


def test_decisions_follow_the_problem():
    assert chosen(256, 256, 16384).split_k > 1
    assert chosen(8, 14336, 4096, schedule=MatmulSchedule()).swap
    assert chosen(8192, 3072, 768, function=lambda a, b: F.gelu(a @ b)).ping_pong


def test_a_new_m_rarely_needs_a_new_kernel():
    assert len({repr(plan(m, 4096, 4096).kernels[0].recipe) for m in range(1, 4097, 7)}) <= 24
    assert len({repr(plan(m, 4096, 4096).kernels[0].recipe) for m in range(161, 193)}) == 1


def test_constants_computed_from_sizes_do_not_recompile():
    sources = {plan(m, 512, 512, function=lambda a, b: a @ b / a.shape[0]).kernels[0].source for m in (130, 140)}
    assert len(sources) == 1


@pytest.mark.parametrize(
    "pins",
    [
        {"cta_tile": (192, 128, 64)},
        {"warp_tile": (64, 72, 64)},
        {"instruction_tile": (64, 24, 16)},
        {"instruction_tile": (16, 16, 16)},
        {"stages": 3},
        {"cluster": (2, 2)},
        {"ping_pong": True},
        {"split_k": 5},
        {"swap": True},
        {"band": 3},
        {"async_loads": False},
        {"double_buffer_reads": True},
    ],
    ids=str,
)
def test_any_field_can_be_pinned(pins):
    for candidate in plan(1024, 1024, 1024, schedule=MatmulSchedule(**pins)).kernels[0].candidates:
        assert candidate.schedule.pinned().items() >= pins.items()


@pytest.mark.parametrize("target", ["a100", "a10", "h100"])
@pytest.mark.parametrize("rows", [128, 256])
@pytest.mark.parametrize("stages", [3, 4])
def test_nvfusers_schedules_are_accepted_as_written(target, rows, stages):
    schedule = MatmulSchedule(
        cta_tile=(rows, 128, 32), warp_tile=(64, 64, 32), instruction_tile=(16, 16, 16), stages=stages
    )
    kernel = plan(2048, 3456, 512, schedule=schedule, target=target).kernels[0]
    assert kernel.schedule.pinned().items() >= schedule.pinned().items()
    assert kernel.launch.geometry.block[0] == rows


def test_cards_newer_than_hopper_use_mma_sync():
    blackwell = dataclasses.replace(H100, name="b200", capability=(10, 0))
    assert "mma.sync" in plan(256, 256, 256, target=blackwell).kernels[0].ptx


@pytest.mark.parametrize(
    ("pins", "target", "message"),
    [
        (
            {"cta_tile": (128, 256, 64), "stages": 5},
            "h100",
            r"need \d+ bytes of shared memory, but a block can have 232448",
        ),
        (
            {"cta_tile": (256, 128, 64), "stages": 4},
            "a10",
            "need 196608 bytes of shared memory, but a block can have 101376",
        ),
        ({"instruction_tile": (64, 128, 16)}, "a100", "wgmma needs sm_90a, but the target is sm_80"),
        ({"instruction_tile": (64, 20, 16)}, "h100", r"N a multiple of 8 up to 256.* not \(64, 20, 16\)"),
        ({"instruction_tile": (16, 16, 8)}, "h100", r"mma.sync computes .* not \(16, 16, 8\)"),
        ({"warp_tile": (128, 256, 64)}, "h100", "needs 288 registers a thread"),
        ({"cta_tile": (128, 128, 64), "warp_tile": (64, 96, 64)}, "h100", "must divide CTA tile"),
        ({"cta_tile": (100, 128, 64)}, "h100", "multiple of 64 rows"),
        ({"cta_tile": (128, 128, 48)}, "h100", "K must be one of .* not 48"),
        ({"stages": 1}, "h100", "at least 2 stages, not 1"),
        ({"cluster": (4, 4)}, "h100", r"at most 8 blocks, not \(4, 4\)"),
        ({"cluster": (2, 1)}, "a100", "belong to wgmma kernels"),
        ({"split_k": 9}, "h100", "at most 8 ways, not 9"),
        ({"split_k": 2, "ping_pong": True}, "h100", "neither ping-pong nor multicast"),
        ({"cta_tile": (128, 128)}, "h100", r"cta_tile must be 3 positive ints, not \(128, 128\)"),
        ({"stages": 2.5}, "h100", "stages must be a positive int"),
        ({}, "h1000", "unknown target 'h1000'"),
    ],
    ids=str,
)
def test_an_illegal_schedule_is_refused_with_its_numbers(pins, target, message):
    with pytest.raises(ScheduleError, match=message):
        plan(1024, 1024, 1024, schedule=MatmulSchedule(**pins), target=target)


def test_pins_by_kernel_index():
    def two(a, b):
        return (a.relu() @ b) @ b

    kernels = plan(
        256, 256, 256, function=two, schedule={0: PointwiseSchedule(run=2), 2: MatmulSchedule(stages=2)}
    ).kernels
    assert (kernels[0].schedule.run, kernels[2].schedule.stages) == (2, 2)
    assert kernels[1].schedule.stages > 2
    with pytest.raises(ScheduleError, match="kernel 0 takes a PointwiseSchedule"):
        plan(256, 256, 256, function=two, schedule={0: MatmulSchedule(stages=2)})
    with pytest.raises(ScheduleError, match="pinned for kernel 3, but the plan has 3 kernels"):
        plan(256, 256, 256, function=two, schedule={3: MatmulSchedule(stages=2)})
    with pytest.raises(ScheduleError, match=r"has a pinned schedule, but .* not float64"):
        plan(256, 256, 256, function=lambda a, b: a.double() @ b.double(), schedule=MatmulSchedule(stages=2))


def test_the_plan_explains_a_copy():
    text = str(plan(64, 64, 249))
    assert "its lines start on multiples of 2 bytes, not of 16" in text
    assert "float16 TN, batch 1, M 64, N 64, K 249" in text


def test_aligned_operands_need_no_memory_but_the_result():
    for m, n, k in ((8, 4096, 4096), (256, 256, 16384), (4096, 4096, 4096)):
        (kernel,) = plan(m, n, k).kernels
        assert [buffer.name for buffer in kernel.segment.buffers if buffer.argument is None] == ["out"]


def test_sizes_past_the_limit_are_refused():
    with pytest.raises(ScheduleError, match="sizes must be at most"):
        plan(2**31, 8, 8)


def test_tuning_with_no_gpu_keeps_the_cost_models_choice():
    args = meta(512, 512), meta(512, 512)
    assert (
        fuser.jit(torch.mm, tune=True).plan(*args).kernels[0].schedule
        == fuser.jit(torch.mm).plan(*args).kernels[0].schedule
    )
