"""The CUDA side of the launch boundary: loading cubins, encoding tensor maps and launching."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver

from fuser.codegen.boundary import Geometry, Parameter, TensorMap
from fuser.ir.errors import LaunchError

# Apart from rounding to tf32, TMA only moves bits, so an element's width is all that it needs to know.
_DATA_TYPES = {
    1: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT32,
    8: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT64,
}
_TF32 = driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
# Promoting misses to 256 bytes gains nothing on aligned lines, and costs up to a fifth on those that straddle.
_PROMOTION = driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B
_PORTABLE_CLUSTER = 8
_SWIZZLES = {
    0: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE,
    32: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_32B,
    64: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    128: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
}


class Function:
    """A kernel loaded on one device, with its launch size.

    With `overlap`, the kernel may start while the one before it on the stream is finishing, so it must execute
    `griddepcontrol.wait` before it touches global memory.
    """

    def __init__(self, cubin: bytes, entry: str, geometry: Geometry, device: int, overlap: bool = False) -> None:
        self._context = _primary_context(device)
        self._function = _load(cubin, entry, geometry.shared_bytes, device)
        self._geometry = geometry
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        self._attributes = [early] if overlap else []

    def bind(self, parameters: Sequence[Parameter], stream: int) -> Callable[[], None]:
        """Pack one launch. The result changes nothing when called, so any thread may repeat it."""
        context, function = self._context, self._function
        storage = [
            _encode(item, context) if isinstance(item, TensorMap) else ctypes.create_string_buffer(item, len(item))
            for item in parameters
        ]
        pointers = (ctypes.c_void_p * len(storage))(*map(ctypes.addressof, storage))
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = self._geometry.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = self._geometry.block
        config.sharedMemBytes = self._geometry.shared_bytes
        config.hStream = stream
        config.attrs, config.numAttrs = self._attributes, len(self._attributes)
        address = ctypes.addressof(pointers)

        def launch(_keep_alive: object = (storage, pointers)) -> None:
            if driver.cuCtxGetCurrent()[1] == context:
                result = driver.cuLaunchKernelEx(config, function, address, 0)
            else:  # The calling thread has no context yet, or another device's.
                with _current(context):
                    result = driver.cuLaunchKernelEx(config, function, address, 0)
            if result[0]:
                _checked(result)

        return launch


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise LaunchError(f"{result[0].name}: {driver.cuGetErrorString(result[0])[1].decode()}")
    return result[-1]


@functools.cache
def _primary_context(device: int) -> driver.CUcontext:
    """The context that torch uses for this device."""
    _checked(driver.cuInit(0))
    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device))))


@contextmanager
def _current(context: driver.CUcontext) -> Iterator[None]:
    _checked(driver.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


@functools.cache  # Never unloaded: a captured CUDA graph may launch the function at any later time.
def _load(cubin: bytes, entry: str, shared_bytes: int, device: int) -> driver.CUfunction:
    with _current(_primary_context(device)):
        function = _checked(driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(cubin)), entry.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
        cluster = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH
        if _checked(driver.cuFuncGetAttribute(cluster, function)) > _PORTABLE_CLUSTER:
            allowed = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            _checked(driver.cuFuncSetAttribute(function, allowed, 1))
    return function


@functools.lru_cache(maxsize=4096)
def _encode(record: TensorMap, context: driver.CUcontext) -> ctypes.Array[ctypes.c_char]:
    with _current(context):
        encoded = _checked(
            driver.cuTensorMapEncodeTiled(
                _TF32 if record.rounds_to_tf32 else _DATA_TYPES[record.element_bytes],
                len(record.shape),
                record.address,
                list(map(driver.cuuint64_t, record.shape)),
                list(map(driver.cuuint64_t, record.strides)),
                list(map(driver.cuuint32_t, record.box)),
                [driver.cuuint32_t(1)] * len(record.shape),
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                _SWIZZLES[record.swizzle],
                _PROMOTION,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
    return ctypes.create_string_buffer(ctypes.string_at(encoded.getPtr(), 128), 128)
