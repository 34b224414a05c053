"""Define a fusion, read its plan and kernel, run it, check it against torch and, on a GPU, time it."""

import torch
import torch.nn.functional as F

import fuser


def mlp(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return F.gelu(x @ w.T + bias)


fused = fuser.jit(mlp)

has_gpu = torch.cuda.is_available()
m, n, k = (8192, 3072, 768) if has_gpu else (256, 256, 256)
x, w, bias = (
    torch.randn(shape, dtype=torch.bfloat16, device="cuda" if has_gpu else "cpu") for shape in ((m, k), (n, k), (n,))
)
w /= k**0.5

plan = fused.plan(x, w, bias)
print(plan.kernels[0].source, plan.fusion, plan, sep="\n\n", end="\n\n")

if has_gpu:
    y = fused(x, w, bias)
else:
    print(f"There is no GPU, so this kernel's compiled PTX runs in the simulator, at {m} x {n} x {k}.")
    with fuser.simulate(target=plan.target):
        y = fused(x, w, bias)

torch.testing.assert_close(y, mlp(x.double(), w.double(), bias.double()).bfloat16())
print("The result matches torch in float64, to bfloat16's rounding.")

if has_gpu:
    print(f"\n{fuser.benchmark(fused, x, w, bias)}")
