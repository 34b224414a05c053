"""Times rival implementations fairly: in turn, in one process, each from a cold L2."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

from fuser.ir.errors import ArgumentError

Name = TypeVar("Name")

_HEAD_START_CLOCKS = 500_000
"""The GPU idles this long before each call, so that the host has queued it and host time is not counted."""


def require_gpu(device: torch.device | None) -> torch.device:
    """The GPU to time on: `device`, or else the current one."""
    if not torch.cuda.is_available() or (device is not None and device.type != "cuda"):
        raise ArgumentError("timing needs tensors on a CUDA GPU; without one, a plan gives the cost model's estimate")
    return torch.device("cuda", torch.cuda.current_device()) if device is None or device.index is None else device


@contextmanager
def preserving(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Put these tensors' values back afterwards, since timing repeats a function's in-place updates."""
    saved = [tensor.clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, values in zip(tensors, saved, strict=True):
            tensor.copy_(values)


def race(
    contenders: Mapping[Name, Callable[[], object]],
    rounds: int = 30,
    device: torch.device | None = None,
    dirty: bool = True,
) -> dict[Name, float]:
    """Each contender's median GPU time, in seconds. L2 starts full of other data, written if `dirty`."""
    if rounds < 1:
        raise ArgumentError(f"`rounds` must be at least 1, not {rounds}")
    with torch.cuda.device(require_gpu(device)):
        for run in contenders.values():
            run()  # Compiles, and lets the allocator settle.
        flush = torch.empty(4 * torch.cuda.get_device_properties().L2_cache_size, dtype=torch.uint8, device="cuda")
        events: dict[Name, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in contenders}
        for _ in range(rounds):
            for name, run in contenders.items():
                start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                torch.cuda._sleep(_HEAD_START_CLOCKS)
                flush.zero_() if dirty else flush.view(torch.int64).max()
                start.record()
                run()
                stop.record()
                events[name].append((start, stop))
        torch.cuda.synchronize()
    return {name: statistics.median(a.elapsed_time(b) for a, b in pairs) / 1e3 for name, pairs in events.items()}
