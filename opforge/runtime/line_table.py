"""Mends a cubin's line table in place.

In the row for a call that was inlined, ptxas keeps the file of the row before. So each file's lines
are compiled with a multiple of `STRIDE` added, which tells the file of every row. A step from one
file to another then takes six bytes of DWARF: room to set the file and take the true step.
"""

import struct

from opforge.runtime.binaries import Elf

STRIDE = 1 << 28  # Room for seven specs. An op cites two at most: its own, and its optimizer's.
_EXTENDED, _ADVANCE_LINE, _SET_FILE, _FIXED_ADVANCE = 0, 3, 4, 9
_END_SEQUENCE = 1
_TABLES = (".debug_line", ".nv.merc.debug_line")  # From sm_100 on, there are both.


def mended(cubin: bytes, files: list[str]) -> bytes:
    """The lines of `files[i]` had `i * STRIDE` added. No byte outside the line tables changes.

    Raises `ValueError` or `LookupError` if a table is not laid out as ptxas has done so far.
    """
    data = bytearray(cubin)
    for name, section in Elf(cubin).sections.items():
        if name in _TABLES:
            at = section.offset
            while at < section.offset + section.size:
                at = _mend_unit(data, at, files)
    return bytes(data)


def _mend_unit(data: bytearray, start: int, files: list[str]) -> int:
    """Gives the start of the next."""
    size, version, header, base, span, specials = struct.unpack_from("<IHI2xbBB", data, start)
    if version > 3:
        raise ValueError(f"it is DWARF {version}")
    operands = data[start + 15 : start + 14 + specials]
    numbers = _file_numbers(data, start + 14 + specials)
    at, end, line = start + 10 + header, start + 4 + int(size), 1
    while at < end:
        opcode, first, at = data[at], at, at + 1
        if opcode >= specials:
            line += base + (opcode - specials) % span
        elif opcode == _EXTENDED:
            length, at = _number(data, at)
            line, at = 1 if data[at] == _END_SEQUENCE else line, at + length
        elif opcode == _ADVANCE_LINE:
            step, at = _number(data, at, signed=True)
            old, line = line, line + step
            if old // STRIDE != line // STRIDE:
                step, last = line % STRIDE - old % STRIDE, at - first - 4
                if last < 2:
                    raise ValueError("a step between files is too short")
                digits = [step >> 7 * i & 127 | (i < last) << 7 for i in range(last + 1)]
                data[first:at] = _SET_FILE, numbers[files[line // STRIDE]], _ADVANCE_LINE, *digits
        elif opcode == _FIXED_ADVANCE:
            at += 2
        else:
            for _ in range(operands[opcode - 1]):
                at = _number(data, at)[1]
    return end


def _file_numbers(data: bytearray, at: int) -> dict[str, int]:
    folders, numbers = [""], dict[str, int]()
    while (end := data.index(0, at)) > at:
        folders.append(data[at:end].decode(errors="replace").rstrip("/") + "/")
        at = end + 1
    at += 1
    while (end := data.index(0, at)) > at:
        name, (folder, at) = data[at:end].decode(errors="replace"), _number(data, end + 1)
        at = _number(data, _number(data, at)[1])[1]  # Its time and size.
        numbers[folders[folder] + name] = len(numbers) + 1
    return numbers


def _number(data: bytearray, at: int, signed: bool = False) -> tuple[int, int]:
    """A LEB128, and where it ends."""
    value = shift = 0
    while True:
        byte, at = data[at], at + 1
        value, shift = value | (byte & 127) << shift, shift + 7
        if byte < 128:
            return value - (1 << shift if signed and byte & 64 else 0), at
