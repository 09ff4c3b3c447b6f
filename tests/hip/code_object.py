"""What a .hsaco says about its kernels, read from the file as a loader would."""

import struct

import msgpack

_NOTE, _DYNAMIC_SYMBOLS, _METADATA = 7, 11, 32


def kernels_of(data):
    """By name: the metadata without its dots, the `target`, and whether it `keeps_subnormals`."""
    assert data[:4] == b"\x7fELF"
    (start,), (size, count) = (
        struct.unpack_from("<Q", data, 40),
        struct.unpack_from("<2H", data, 58),
    )
    # Of each section: its type, address, offset, size and link.
    sections = [struct.unpack_from("<4xI8x3QI", data, start + i * size) for i in range(count)]

    _, _, at, _, _ = next(section for section in sections if section[0] == _NOTE)
    name_size, note_size, kind = struct.unpack_from("<3I", data, at)
    assert kind == _METADATA
    at += 12 + (name_size + 3) // 4 * 4
    metadata = msgpack.unpackb(data[at : at + note_size])

    _, _, at, size, link = next(section for section in sections if section[0] == _DYNAMIC_SYMBOLS)
    places = {}
    for name, home, address in struct.iter_unpack("<I2xHQ8x", data[at : at + size]):
        text = data[sections[link][2] + name :].partition(b"\0")[0].decode()
        if text.endswith(".kd"):
            places[text] = address - sections[home][1] + sections[home][2]

    kernels = {}
    for kernel in metadata["amdhsa.kernels"]:
        (resources,) = struct.unpack_from("<I", data, places[kernel[".symbol"]] + 48)
        kernels[kernel[".name"]] = {key[1:]: value for key, value in kernel.items()} | {
            "target": metadata["amdhsa.target"].rpartition("--")[2].partition(":")[0],
            "keeps_subnormals": resources >> 16 & 3 == 3,
        }
    return kernels
