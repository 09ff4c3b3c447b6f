"""Tensor maps: how Hopper's TMA sees a row-major matrix."""

import ctypes
from functools import lru_cache, partial

from opforge.errors import DeviceError


@lru_cache(maxsize=4096)
def tensor_map(
    pointer: int, size: int, rows: int, columns: int, pitch: int, high: int, wide: int, fetch: int
) -> bytes:
    """The map's 128 bytes, for elements of `size` bytes and rows that are `pitch` bytes apart.

    A box is `high` by `wide`, and is swizzled over the whole of its width, which is 16, 32, 64 or
    128 bytes. Outside the matrix, loads give zeros and stores are dropped. L2 gets `fetch` bytes
    from memory at a time: 128 or 256. A map holds no reference to the memory.
    """
    import cupy
    from cuda.bindings import driver

    shape, box = (rows, columns), (high, wide)
    encode = partial(
        driver.cuTensorMapEncodeTiled,
        driver.CUtensorMapDataType(size.bit_length() - 1),  # UINT8, UINT16 or UINT32
        2,
        pointer,
        [driver.cuuint64_t(extent) for extent in reversed(shape)],
        [driver.cuuint64_t(pitch)],
        [driver.cuuint32_t(extent) for extent in reversed(box)],
        [driver.cuuint32_t(1)] * 2,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle((box[1] * size // 32).bit_length()),
        getattr(driver.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{fetch}B"),
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    status, encoded = encode()
    if status == driver.CUresult.CUDA_ERROR_INVALID_CONTEXT:  # This thread has not used the GPU.
        cupy.cuda.runtime.setDevice(cupy.cuda.runtime.getDevice())
        status, encoded = encode()
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"the driver refused a tensor map of shape {shape}: {status.name}")
    return ctypes.string_at(encoded.getPtr(), 128)
