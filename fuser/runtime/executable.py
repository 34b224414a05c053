"""Runs a plan, as one generated Python function: a call only allocates, looks up and launches."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

from fuser.ir.arithmetic import MultiplySum
from fuser.plan import Kernel, Plan
from fuser.runtime import cache
from fuser.runtime.launcher import Launcher, pack_float, packed_launch
from fuser.schedulers.segment import Buffer, Window

Executable: TypeAlias = Callable[[list[Any]], list[torch.Tensor]]
"""From the values of a fusion's inputs to its outputs."""


def load(plan: Plan, device: torch.device) -> Executable:
    """Load a plan's kernels on a GPU or, for CPU tensors, hand them to the simulator.

    Straight-line code takes less host time than a loop over the steps. Its text holds only numbered names:

        def run(values):
            v0, v1, = values
            stream = current_stream(gpu)
            v2 = c0()
            launch(c1, stream, v0.data_ptr(), v1.data_ptr(), v2.data_ptr())()
            return [v2]
    """
    cache.fill(plan.recipes)
    scope: dict[str, Any] = {"launch": packed_launch, "pack_float": pack_float, "view": _view, "gpu": device.index}
    if device.type == "cuda":
        scope["current_stream"] = torch._C._cuda_getCurrentRawStream
    names: dict[Any, str] = {node: f"v{index}" for index, node in enumerate(plan.fusion.inputs)}
    lines = [
        f"{', '.join(names.values())}, = values",
        f"stream = {'current_stream(gpu)' if device.type == 'cuda' else 0}",
    ]

    def constant(value: object) -> str:
        scope[name := f"c{len(scope)}"] = value
        return name

    def define(buffer: Buffer, expression: str | None = None) -> None:
        if buffer.argument is not None:
            names[buffer] = f"v{buffer.argument}"
        elif buffer not in names:
            shape, strides = buffer.layout.shape, buffer.layout.strides
            allocate = functools.partial(torch.empty_strided, shape, strides, dtype=buffer.dtype, device=device)
            names[buffer] = f"v{len(names)}"
            lines.append(f"{names[buffer]} = {expression or f'{constant(allocate)}()'}")

    last_use = {buffer: kernel for kernel in plan.kernels for buffer in kernel.segment.buffers}
    returned = {window.buffer for window in plan.outputs}
    for kernel in plan.kernels:
        *operands, result = (window.buffer for window in kernel.segment.windows)
        for buffer in operands if kernel.scheduler == "torch" else kernel.segment.buffers:
            define(buffer)
        if kernel.scheduler == "torch":
            multiply = constant(functools.partial(_multiply_in_torch, kernel))
            define(result, f"{multiply}({', '.join(names[x] for x in operands)})")
        else:
            lines.append(_launch_line(launcher := Launcher(kernel, device), constant(launcher), names))
        # An intermediate lives only until the last kernel that reads it.
        done = (x for x in kernel.segment.buffers if last_use[x] is kernel and x.argument is None and x not in returned)
        lines += [f"del {names[x]}" for x in done]

    for window in plan.outputs:
        define(window.buffer)
    outputs = (
        names[w.buffer] if w.layout == w.buffer.layout else f"view({names[w.buffer]}, {constant(w)})"
        for w in plan.outputs
    )
    lines.append(f"return [{', '.join(outputs)}]")
    exec("\n    ".join(["def run(values):", *lines]), scope)
    return scope["run"]


def _launch_line(launcher: Launcher, name: str, names: Mapping[Any, str]) -> str:
    varying = [
        *(f"{names[x]}.data_ptr()" for x in launcher.buffers),
        *(f"pack_float({names[x]})" for x in launcher.floats),
    ]
    return f"launch({name}, stream, {', '.join(varying)})()"


def _view(tensor: torch.Tensor, window: Window) -> torch.Tensor:
    layout = window.layout
    return tensor.as_strided(layout.shape, layout.strides, tensor.storage_offset() + layout.offset)


def _multiply_in_torch(kernel: Kernel, *operands: torch.Tensor) -> torch.Tensor:
    a, b = map(_view, operands, kernel.segment.operands.values())
    result = kernel.segment.windows[-1].buffer
    op = MultiplySum(tuple(range(len(kernel.segment.shape), a.ndim)), result.dtype)
    with torch.autocast(a.device.type, enabled=False):
        return op.multiply(a, b).to(op.dtype).contiguous().view(result.layout.shape)
