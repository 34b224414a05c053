"""Where a call runs, and which target its plan is made for."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch

from fuser.schedulers.target import TARGETS, Target, find_target

simulated_target: ContextVar[Target | None] = ContextVar("simulated_target", default=None)


@contextmanager
def simulate(target: str | Target = "h100") -> Iterator[None]:
    """Within this block, and in this thread, calls on CPU tensors run their compiled kernels in the PTX simulator."""
    token = simulated_target.set(find_target(target))
    try:
        yield
    finally:
        simulated_target.reset(token)


def has_kernels(device: torch.device, simulated: Target | None) -> bool:
    """Whether calls on this device run kernels. Any others are evaluated through torch."""
    return device.type == "cuda" or (simulated is not None and device.type == "cpu")


@functools.cache
def target_of(device: torch.device) -> Target:
    """A GPU's own sizes. Its rates come from the known target that is most like it."""
    gpu: Any = torch.cuda.get_device_properties(device)
    capability, sms = (gpu.major, gpu.minor), gpu.multi_processor_count
    for name, known in TARGETS.items():
        if name in gpu.name.lower().replace("-", " ").split() and (known.capability, known.sms) == (capability, sms):
            return known
    nearest = min(
        TARGETS.values(),
        key=lambda known: abs(10 * (known.capability[0] - gpu.major) + known.capability[1] - gpu.minor),
    )
    return replace(
        nearest,
        name=gpu.name,
        capability=capability,
        sms=sms,
        shared_bytes=gpu.shared_memory_per_block_optin,
        l2_bytes=gpu.L2_cache_size,
        bandwidth=2e3 * gpu.memory_clock_rate * gpu.memory_bus_width / 8,
    )


def default_target(device: torch.device) -> Target:
    """The target for tensors on `device`: their GPU, the simulated one, this machine's, or else an H100."""
    if device.type == "cuda":
        return target_of(device)
    if target := simulated_target.get():
        return target
    return (
        target_of(torch.device("cuda", torch.cuda.current_device())) if torch.cuda.is_available() else TARGETS["h100"]
    )
