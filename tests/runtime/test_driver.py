"""The launch structs that are packed by hand, against NVIDIA's own bindings. No GPU is needed."""

import ctypes

from tests.needs import need_installed


def test_a_launch_is_packed_as_the_driver_declares_it():
    need_installed("cuda")
    from cuda.bindings import driver as bindings

    from opforge.runtime import driver

    packed = driver.CONFIGURATION.pack(2, 3, 4, 5, 6, 7, 8, 9, 0, 1)
    memory = ctypes.create_string_buffer(packed)
    config = bindings.CUlaunchConfig(_ptr=ctypes.addressof(memory))
    sizes = [getattr(config, f"{kind}Dim{axis}") for kind in ("grid", "block") for axis in "XYZ"]
    assert [*sizes, config.sharedMemBytes, int(config.hStream)] == list(range(2, 10))
    assert config.numAttrs == 1
    config.attrs = [overlap := bindings.CUlaunchAttribute(_ptr=ctypes.addressof(driver.OVERLAP))]
    changed = [at for at in range(len(packed)) if memory.raw[at] != packed[at]]
    assert changed and set(changed) <= set(range(40, 48))  # The zero in `packed`.
    assert overlap.id.name == "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION"
    assert overlap.value.programmaticStreamSerializationAllowed == 1
    assert bindings.CUresult(driver.NO_CONTEXT).name == "CUDA_ERROR_INVALID_CONTEXT"
