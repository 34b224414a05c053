"""The work in a plan, and so the time to make it, grows in proportion to the program."""

from unittest.mock import Mock

import pytest
import torch

import fuser
from fuser.schedulers.placement import Placement
from tests.helpers import check, meta, small_integers


def wide_softmaxes(x, steps):
    for _ in range(steps // 2):
        x = x.softmax(-1)
    return x


def rolls(x, steps):
    for step in range(steps):
        x = x.roll(1, step % 2)
    return x


def doublings(x, steps):
    for _ in range(steps):
        x = torch.cat([x, x])
    return x


def appends(x, steps):
    y = x
    for step in range(steps):
        y = torch.cat([y, x + step])
    return y


def work_in(plan):
    return sum(len(kernel.segment.windows) for kernel in plan.kernels)


@pytest.mark.parametrize(
    ("function", "shape", "steps"), [(wide_softmaxes, (2, 2**21), 24), (rolls, (64, 64), 24), (doublings, (1,), 7)]
)
def test_twice_the_steps_make_about_twice_the_work(function, shape, steps):
    short, long = (work_in(fuser.jit(function).plan(meta(*shape), n, target="h100")) for n in (steps, 2 * steps))
    assert long < 2.6 * short


def test_nesting_deeper_than_pythons_stack():
    assert fuser.jit(appends).plan(meta(2, 8), 1100, target="h100").kernels


def test_writes_in_a_loop_do_not_stack_up_slices():
    def count(x):
        for row in range(30):
            x[row] += 1

    assert len(fuser.jit(count).plan(meta(64, 8), target="h100").fusion.nodes()) < 10 * 30


def test_pieces_that_are_stored_on_the_way(device):
    check(lambda x: rolls(x, 14), small_integers(device, 9, 8), exact=True)


def test_a_chain_of_refusals_takes_no_more_attempts_for_being_longer(monkeypatch):
    def attempts(steps):
        def alternate(x):
            for step in range(steps):
                x = x.softmax(step % 2)
            return x

        monkeypatch.setattr("fuser.schedulers.segmenter.Placement", counted := Mock(wraps=Placement))
        fuser.jit(alternate).plan(meta(2048, 2048), target="h100")
        return counted.call_count

    assert attempts(24) <= attempts(12) + 2
