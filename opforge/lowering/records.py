"""C structs that Python fills: one definition gives both the declaration and the bytes."""

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

# C type: (struct code, size, alignment)
_LAYOUTS = {
    "of_u16": ("H", 2, 2),
    "int": ("i", 4, 4),
    "of_u32": ("I", 4, 4),
    "float": ("f", 4, 4),
    "of_i64": ("q", 8, 8),
    "of_u64": ("Q", 8, 8),
    "of_tensor_map": ("128s", 128, 64),
}
_POINTER = ("Q", 8, 8)


@dataclass(frozen=True)
class Field:
    type: str  # A key of _LAYOUTS, or any type that ends in `*`.
    name: str
    note: str = ""

    @property
    def layout(self) -> tuple[str, int, int]:
        return _POINTER if self.type.endswith("*") else _LAYOUTS[self.type]


@dataclass(frozen=True)
class Record:
    name: str
    fields: tuple[Field, ...]

    @cached_property
    def _struct(self) -> struct.Struct:
        codes, at = "<", 0
        for field, (offset, size) in zip(self.fields, self.places, strict=True):
            codes, at = f"{codes}{offset - at}x{field.layout[0]}", offset + size
        widest = max((field.layout[2] for field in self.fields), default=1)
        return struct.Struct(f"{codes}{-at % widest}x")

    @property
    def places(self) -> list[tuple[int, int]]:
        """Each field's offset and size."""
        found, at = [], 0
        for field in self.fields:
            _, size, align = field.layout
            found.append((at + -at % align, size))
            at = sum(found[-1])
        return found

    @cached_property
    def _pick(self) -> "itemgetter[Any]":
        return itemgetter(*(field.name for field in self.fields))

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """For an array of them."""
        return np.dtype(
            {
                "names": [field.name for field in self.fields],
                "formats": [field.layout[0] for field in self.fields],
                "offsets": [offset for offset, _ in self.places],
                "itemsize": self.size,
            }
        )

    @property
    def packer(self) -> Callable[..., bytes]:
        """Takes each field's value, in order."""
        return self._struct.pack

    @property
    def size(self) -> int:
        return self._struct.size

    @property
    def declaration(self) -> str:
        lines = [
            f"  {f.type} {f.name};" + (f"  // {f.note}" if f.note else "") for f in self.fields
        ]
        check = f'static_assert(sizeof({self.name}) == {self.size}, "the host packs this");'
        return "\n".join([f"struct {self.name} {{", *lines, "};", check])

    def pack(self, values: Mapping[str, Any]) -> bytes:
        """Keys that are not fields are ignored, so one mapping can feed several records."""
        picked = self._pick(values)
        return self._struct.pack(*picked) if len(self.fields) > 1 else self._struct.pack(picked)

    def unpack(self, data: bytes) -> dict[str, Any]:
        return dict(zip((f.name for f in self.fields), self._struct.unpack(data), strict=True))
