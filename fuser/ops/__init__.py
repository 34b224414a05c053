"""Ready-made operations, with the interfaces of the kernels whose formats they take."""

from fuser.ops.compress import compress_sm90
from fuser.ops.nvfp4 import nvfp4_linear
from fuser.ops.w8a8 import gemm_w8a8

__all__ = ["compress_sm90", "gemm_w8a8", "nvfp4_linear"]
