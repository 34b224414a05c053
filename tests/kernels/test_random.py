"""Random schedules and random graphs, on small integers so that the answers are exact."""

import random

import pytest
import torch

import fuser
from tests.helpers import TINY_H100, check, operands, small_integers


@pytest.mark.parametrize("seed", range(40))
def test_every_accepted_schedule_is_exact(device, monkeypatch, seed):
    monkeypatch.setattr("fuser.jitted.default_target", lambda _: TINY_H100)
    draw = random.Random(seed)
    size = [draw.randint(1, 300) // unit * unit or 1 for unit in draw.choices([1, 8], [1, 3], k=3)]
    args = (
        *operands(device, draw.choice(["TT", "TN", "NT", "NN"]), *size),
        small_integers(device, size[1]),
        small_integers(device, *size[:2]),
    )

    def block(a, b, bias, residual):
        return a @ b + bias - residual

    while True:
        rows, instruction = draw.choice([(64, None), (64, None), (16, (16, 16, 16))])
        warp = rows * draw.randint(1, 2), 8 * draw.randint(1, 16), draw.choice([16, 32, 64, 128])
        cta = warp[0] * draw.randint(1, 3), warp[1] * draw.randint(1, 2), warp[2]
        roles = draw.choice(
            [{"ping_pong": True}, {"split_k": draw.randint(2, 8)}, {"cluster": (2, 1)}, {"cluster": (1, 2)}]
        )
        others = {"async_loads": seed % 2 == 0} if instruction else roles
        schedule = fuser.MatmulSchedule(
            cta, warp, instruction, draw.randint(2, 5), swap=seed % 3 == 0, band=draw.randint(1, 4), **others
        )
        try:
            fuser.jit(block, schedule=schedule).plan(*args)
        except fuser.ScheduleError:
            continue
        check(block, *args, exact=True, schedule=schedule)
        return


def random_program(seed):
    """A function of four 24 x 24 matrices. Clamping keeps every value a small integer."""

    def program(*inputs):
        draw, values = random.Random(seed), list(inputs)
        views = [
            lambda x: x,
            lambda x: x,
            lambda x: x.T,
            lambda x: x.T.contiguous(),
            lambda x: x.reshape(4, 6, 24).transpose(0, 1).reshape(24, 24),
            lambda x: (x.reshape(2, 12, 3, 8) * 1).transpose(1, 2).contiguous().view(24, 24),
            lambda x: (x.reshape(16, 36) + 1).reshape(24, 24),
            lambda x: x[5].expand(24, 24),
            lambda x: x[:, 7:8].expand(24, 24),
            lambda x: x[:12].expand(2, 12, 24).reshape(24, 24),
        ]
        for _ in range(draw.randint(2, 6)):
            a, b = (draw.choice(views)(draw.choice(values[-4:])) for _ in range(2))
            values.append(draw.choice([torch.matmul, torch.matmul, torch.add, torch.mul])(a, b).clamp(-3, 3))
        return values[-1], draw.choice(views)(draw.choice(values))

    return program


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs(device, seed):
    check(random_program(seed), *(small_integers(device, 24, 24) for _ in range(4)), exact=True)
