"""Safetensors files, streamed to and from a device. The library wants whole tensors in memory."""

import json
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from opforge.dsl import dtypes
from opforge.runtime.device import Device
from opforge.runtime.views import View, view_of

_PIECE_BYTES = 2**26
_MOST_HEADER_BYTES = 100_000_000  # As in the format's own readers.
_CODES = {
    dtypes.F32.numpy: "F32",
    dtypes.F16.numpy: "F16",
    dtypes.BF16.numpy: "BF16",
    dtypes.E4M3.numpy: "F8_E4M3",
    dtypes.E5M2.numpy: "F8_E5M2",
    dtypes.E4M3FNUZ.numpy: "F8_E4M3FNUZ",
    dtypes.E5M2FNUZ.numpy: "F8_E5M2FNUZ",
    dtypes.I8.numpy: "I8",
    dtypes.I16.numpy: "I16",
    dtypes.I32.numpy: "I32",
    dtypes.I64.numpy: "I64",
    np.dtype("u1"): "U8",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_BYTE = np.dtype("u1")


class Unreadable(Exception):
    """The message says what is wrong with the file."""


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    start: int  # In the file.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Computed:
    """A tensor of bytes that is made while it is written."""

    shape: tuple[int, ...]
    pieces: Iterable[np.ndarray[Any, Any]]
    dtype: np.dtype[Any] = _BYTE

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Contents:
    metadata: Mapping[str, str]
    tensors: Mapping[str, Stored]  # In the order of their bytes.


def write(
    file: BinaryIO,
    device: Device,
    tensors: Mapping[str, View | Computed],
    metadata: Mapping[str, str],
) -> None:
    """Adds `order` and `crc32` to the metadata.

    That is a checksum of the rest of it, and of all tensors' bytes in that order. Other programs
    arrange the tensors in their own way when they rewrite a file.
    """
    ordered = [(name, tensors[name]) for name in _widest_first(tensors)]
    metadata = {**metadata, "order": json.dumps([name for name, _ in ordered])}
    entries, end = {}, 0
    for name, view in ordered:
        span = [end, end := end + view.nbytes]
        entries[name] = {"dtype": _CODES[view.dtype], "shape": view.shape, "data_offsets": span}

    def header(checksum: int) -> bytes:
        text = json.dumps({"__metadata__": {**metadata, "crc32": f"{checksum:08x}"}, **entries})
        text += " " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text.encode()

    checksum = _checksum_of(metadata)
    file.write(header(checksum))
    for _, view in ordered:
        for piece in view.pieces if isinstance(view, Computed) else _downloaded(device, view):
            checksum = zlib.crc32(piece.data, checksum)
            file.write(piece.data)
    file.seek(0)
    file.write(header(checksum))


def _downloaded(device: Device, view: View) -> Iterator[np.ndarray[Any, Any]]:
    for at in range(0, view.nbytes, _PIECE_BYTES):
        size = min(_PIECE_BYTES, view.nbytes - at)
        yield device.download(view._replace(pointer=view.pointer + at, shape=(size,), dtype=_BYTE))


def contents(file: BinaryIO) -> Contents:
    """Reads the header, and checks that the file is as long as that says."""
    size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
    if size > 8 and (length > _MOST_HEADER_BYTES or file.read(1) != b"{"):
        raise Unreadable("it is not a safetensors file")
    if size < 9 or size < 8 + length:
        raise Unreadable(f"it is truncated: its {size:,} bytes end within the header")
    file.seek(8)
    tensors, end = {}, 8 + length
    try:
        header = json.loads(file.read(length))
        metadata = {key: str(value) for key, value in header.pop("__metadata__", {}).items()}
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in _DTYPES:
                raise Unreadable(f"{name} has the dtype {entry['dtype']}, which opforge lacks")
            tensors[name] = Stored(tuple(map(int, entry["shape"])), _DTYPES[entry["dtype"]], end)
            span = [end, end := end + tensors[name].nbytes]
            if [8 + length + offset for offset in entry["data_offsets"]] != span:
                raise ValueError(name)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise Unreadable("its header is damaged") from None
    if size != end:
        problem = "truncated" if size < end else "damaged"
        raise Unreadable(f"it is {problem}: it has {size:,} bytes, and should have {end:,}")
    return Contents(metadata, tensors)


def check_sum(file: BinaryIO, found: Contents, names: Iterable[str]) -> None:
    """Reads all of the file.

    An older file has no `order`. If that has been rearranged, it takes a second reading, and the
    `names` as they were given to `write`.
    """
    if "order" in found.metadata:
        orders = [_stated_order(found)]
    else:
        given = {name: found.tensors[name] for name in names if name in found.tensors}
        orders = [tuple(found.tensors), _widest_first({**given, **found.tensors})]
    for order in dict.fromkeys(orders):
        checksum = _checksum_of({k: v for k, v in found.metadata.items() if k != "crc32"})
        for name in order:
            for _, data in _pieces(file, found.tensors[name]):
                checksum = zlib.crc32(data, checksum)
        if found.metadata.get("crc32") == f"{checksum:08x}":
            return
    raise Unreadable("it is damaged, or was edited: its checksum does not match")


def read_into(file: BinaryIO, stored: Stored, device: Device, target: View) -> None:
    for at, data in _pieces(file, stored):
        device.copy(target.pointer + at, view_of("piece", np.frombuffer(data, np.uint8)))
        device.wait()


def _widest_first(tensors: Mapping[str, View | Stored | Computed]) -> tuple[str, ...]:
    """So that each is aligned for a reader that maps the file."""
    return tuple(sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize))


def _stated_order(found: Contents) -> tuple[str, ...]:
    with suppress(ValueError, TypeError, RecursionError):
        if sorted(order := tuple(json.loads(found.metadata["order"]))) == sorted(found.tensors):
            return order
    raise Unreadable("it is damaged, or was edited: its tensors are not those that were saved")


def _pieces(file: BinaryIO, stored: Stored) -> Iterator[tuple[int, bytes]]:
    file.seek(stored.start)
    for at in range(0, stored.nbytes, _PIECE_BYTES):
        data = file.read(size := min(_PIECE_BYTES, stored.nbytes - at))
        if len(data) < size:
            raise Unreadable("it was truncated while it was being read")
        yield at, data


def _checksum_of(metadata: Mapping[str, str]) -> int:
    return zlib.crc32(json.dumps(dict(metadata), sort_keys=True).encode())
