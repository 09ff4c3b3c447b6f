"""What a cubin or an AMD code object says about its kernels, read as a loader would."""

import re
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

from opforge.errors import CompileError
from opforge.lowering.targets import Target
from opforge.runtime.cache import Binary

_REGISTER_COUNT, _FRAME_SIZE = 0x2F, 0x11  # Attributes in a cubin's .nv.info.
_SIZED = 4  # The format of an attribute that has a payload.
_METADATA = 32  # The type of AMD's note.
_RESERVED = 1024  # Bytes of shared memory that CUDA keeps in each block.


@dataclass(frozen=True)
class Resources:
    registers: int  # Of a thread. On AMD, its vector and accumulation registers together.
    scalar_registers: int | None  # Of a wave, on AMD.
    shared_bytes: int  # Static.
    stack_bytes: int  # Of a thread.
    spill_bytes: int | None  # Of a thread. None if it has a stack and the compiler did not say.


class _Section(NamedTuple):
    address: int
    offset: int
    size: int
    link: int


class Elf:
    def __init__(self, data: bytes) -> None:
        (start,) = struct.unpack_from("<Q", data, 40)
        size, count, names = struct.unpack_from("<3H", data, 58)
        rows = [struct.unpack_from("<I12x3QI", data, start + i * size) for i in range(count)]
        self.data, self.numbered = data, [_Section(*row[1:]) for row in rows]
        self.sections = {self._string(names, row[0]): _Section(*row[1:]) for row in rows}

    def _string(self, table: int, at: int) -> str:
        at += self.numbered[table].offset
        return self.data[at : self.data.index(b"\0", at)].decode()

    def read(self, name: str) -> bytes:
        section = self.sections[name]
        return self.data[section.offset : section.offset + section.size]

    def symbols(self, table: str) -> list[tuple[str, int, int]]:
        """The name, section and address of each."""
        rows = struct.iter_unpack("<I2xHQ8x", self.read(table))
        names = self.sections[table].link
        return [(self._string(names, name), home, address) for name, home, address in rows]


def resources(binary: Binary, target: Target) -> dict[str, Resources]:
    """By the kernel's name."""
    data = binary.path.read_bytes()
    if not target.cdna:
        return _cubin_resources(Elf(data), binary.log)
    return {
        name: Resources(
            kernel["vgpr_count"],
            kernel["sgpr_count"],
            kernel["group_segment_fixed_size"],
            kernel["private_segment_fixed_size"],
            4 * kernel["vgpr_spill_count"],
        )
        for name, kernel in amd_kernels(data).items()
    }


def _cubin_resources(elf: Elf, log: str) -> dict[str, Resources]:
    """Only the compiler's log tells spills from the rest of the stack."""
    names, info, at = [name for name, _, _ in elf.symbols(".symtab")], elf.read(".nv.info"), 0
    values: dict[int, dict[str, int]] = {_REGISTER_COUNT: {}, _FRAME_SIZE: {}}
    while at < len(info):
        form, attribute, size = struct.unpack_from("<2BH", info, at)
        if attribute in values:
            symbol, value = struct.unpack_from("<2I", info, at + 4)
            values[attribute][names[symbol]] = value
        at += 4 + size * (form == _SIZED)
    spills = dict(re.findall(r"properties for (\w+)\n.*?(\d+) bytes spill stores", log))
    # From sm_90 on, a kernel's section also holds CUDA's own part, which the driver leaves out.
    reserved = _RESERVED * (".nv.shared.reserved.0" in elf.sections)
    found = {}
    for name, registers in values[_REGISTER_COUNT].items():
        shared, stack = elf.sections.get(f".nv.shared.{name}"), values[_FRAME_SIZE].get(name, 0)
        spilled = int(spills[name]) if name in spills else None if stack else 0
        static = max(shared.size - reserved, 0) if shared else 0
        found[name] = Resources(registers, None, static, stack, spilled)
    return found


def amd_kernels(data: bytes) -> dict[str, dict[str, Any]]:
    """By name: the metadata without its dots, the `target`, and whether it `keeps_subnormals`."""
    try:
        import msgpack
    except ImportError:
        raise CompileError("reading AMD's binaries needs msgpack: pip install msgpack") from None
    elf = Elf(data)
    note = elf.read(".note")
    name_size, size, kind = struct.unpack_from("<3I", note)
    assert kind == _METADATA
    metadata = msgpack.unpackb(note[12 + (name_size + 3) // 4 * 4 :][:size])
    symbols = {name: (home, address) for name, home, address in elf.symbols(".dynsym")}
    kernels = {}
    for kernel in metadata["amdhsa.kernels"]:
        home, address = symbols[kernel[".symbol"]]
        descriptor = address - elf.numbered[home].address + elf.numbered[home].offset
        (modes,) = struct.unpack_from("<I", data, descriptor + 48)
        kernels[kernel[".name"]] = {key[1:]: value for key, value in kernel.items()} | {
            "target": metadata["amdhsa.target"].rpartition("--")[2].partition(":")[0],
            "keeps_subnormals": modes >> 16 & 3 == 3,
        }
    return kernels
