"""The matmul cost model. It counts clocks of one SM, and turns them into microseconds at the end."""

import math
from dataclasses import dataclass

from fuser.schedulers.choice import ceil_div
from fuser.schedulers.matmul.resources import Footprint
from fuser.schedulers.target import Target


@dataclass(frozen=True)
class Work:
    """The sizes that a schedule is chosen for."""

    batch: int
    m: int
    n: int
    k: int
    epilogue_instructions: int
    """Arithmetic instructions for one element of the result."""
    epilogue_bytes: int
    """Bytes read and written for one element of the result."""


def cluster_counts(footprint: Footprint, m: int, n: int) -> tuple[int, int]:
    """How many clusters' tiles cover the result, along M and along N."""
    s = footprint.schedule
    return ceil_div(m, s.cta_tile[0] * s.cluster[0]), ceil_div(n, s.cta_tile[1] * s.cluster[1])


def choose_band(footprint: Footprint, work: Work, target: Target) -> int:
    """Make the tiles that run at once cover a square, since that reads the fewest operand bytes."""
    s = footprint.schedule
    down, across = cluster_counts(footprint, work.m, work.n)
    at_once = target.sms // s.cluster_size
    square = math.sqrt(at_once * (s.cta_tile[1] * s.cluster[1]) / (s.cta_tile[0] * s.cluster[0]))
    return ceil_div(down, max(1, round(down / max(square, at_once / across))))


def estimate(footprint: Footprint, work: Work, target: Target) -> tuple[float, str]:
    """The expected microseconds, and the resource that bounds the mainloop."""
    s = footprint.schedule
    m, n, k = s.cta_tile
    a, b = footprint.operands
    clusters = work.batch * math.prod(cluster_counts(footprint, work.m, work.n))
    waves = ceil_div(clusters, target.sms // s.cluster_size)
    step, bound = max(
        (2 * m * n * k / target.flops_per_clock, "tensor cores"),
        ((a.bytes / s.cluster[1] + b.bytes / s.cluster[0]) / 40, "L2 bandwidth"),
        (1200 / (s.stages - 1), "latency"),
    )
    mainloop = ceil_div(work.k, k) * step
    epilogue = 500 + m * n * (work.epilogue_instructions + 3) / 100
    total = (
        waves * max(mainloop, (mainloop + epilogue) / 2) + epilogue if s.ping_pong else waves * (mainloop + epilogue)
    )
    return (4000 + total) / target.clock * 1e6, bound
