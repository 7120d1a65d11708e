"""Linking one ELF object into an image for a given address, on every operating system.

LLVM's loader ends the process when it cannot map memory, takes several mappings for each object,
and on Windows and macOS cannot reach a far symbol. Here every outside symbol gets an entry in the
image, which is a jump followed by its address, so only the image's own parts need be near.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple

from tdsl.ir.errors import DeviceError

_X86_64 = 62
_SYMBOLS, _RELOCATIONS, _ZEROS, _UNWIND = 2, 4, 8, 0x70000001  # types of section
_WRITABLE, _LOADED = 1, 2
_ENTRY_BYTES = 16
_X86_JUMP, _ARM_JUMP = bytes.fromhex("ff2502000000cccc"), bytes.fromhex("5000005800021fd6")

# Types of relocation. The numbers of the two architectures do not overlap.
_ABSOLUTE, _RELATIVE_64 = {1, 257}, {24, 260}
_RELATIVE_32 = {2, 4, 9, 41, 42, 261}
_CALLS, _BY_ENTRY = {4, 282, 283}, {9, 41, 42, 311, 312}
_ARM_PAGES = {275, 311}
_ARM_PAGE_OFFSETS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4, 312: 3}  # log2 of the unit


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class ObjectFile:
    """Its image has code and constants up to `fixed_bytes`, and variables from there on."""

    def __init__(self, contents: bytes, page_bytes: int) -> None:
        self._contents = contents
        machine, start, count = struct.unpack_from("<18xH20xQ12xH", contents)
        self._jump = _X86_JUMP if machine == _X86_64 else _ARM_JUMP
        headers = struct.iter_unpack("<IIQQQQIIQQ", contents[start : start + 64 * count])
        self._sections = sections = list(map(_Section._make, headers))
        table = next(each for each in sections if each.type == _SYMBOLS)
        self._names, self._first_global = self._bytes(sections[table.link]), table.info
        self._symbols = list(struct.iter_unpack("<I2xHQ8x", self._bytes(table)))

        self.size = _ENTRY_BYTES * (len(self._symbols) - self._first_global)
        self._starts: dict[int, int] = {}
        self._place(writable=False)
        self.size = self.fixed_bytes = -(-max(self.size, 1) // page_bytes) * page_bytes
        self._place(writable=True)

    def exports(self, base: int) -> dict[str, int]:
        return {
            self._name(name): base + self._starts[section] + value
            for name, section, value in self._symbols[self._first_global :]
            if section in self._starts
        }

    def image(self, base: int, find: Callable[[str], int]) -> bytearray:
        """`find` gives the address of an outside symbol."""
        image = bytearray(self.size)
        for number, start in self._starts.items():
            if (section := self._sections[number]).type != _ZEROS:
                image[start : start + section.size] = self._bytes(section)
        addresses: dict[int, int] = {}
        for section in self._sections:
            if section.type != _RELOCATIONS or section.info not in self._starts:
                continue
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", self._bytes(section)):
                name, home, value = self._symbols[symbol]
                entry = _ENTRY_BYTES * (symbol - self._first_global)
                if (target := addresses.get(symbol)) is None:
                    target = base + self._starts[home] + value if home else find(self._name(name))
                    addresses[symbol] = target
                    if entry >= 0:
                        image[entry : entry + _ENTRY_BYTES] = self._jump + struct.pack("<Q", target)
                if kind in _BY_ENTRY or (kind in _CALLS and not home):
                    assert entry >= 0, "a local symbol needs no entry"
                    target = base + entry + len(self._jump) * (kind in _BY_ENTRY)
                at = self._starts[section.info] + offset
                if not _relocate(image, at, kind, target + addend, base + at):
                    raise DeviceError(f"cannot link to {self._name(name)!r} (relocation {kind})")
        return image

    def _place(self, writable: bool) -> None:
        for number, section in enumerate(self._sections):
            is_loaded = section.flags & _LOADED and section.type != _UNWIND
            if is_loaded and bool(section.flags & _WRITABLE) == writable:
                self._starts[number] = self.size + -self.size % max(section.alignment, 1)
                self.size = self._starts[number] + section.size

    def _bytes(self, section: _Section) -> bytes:
        return self._contents[section.offset : section.offset + section.size]

    def _name(self, start: int) -> str:
        return self._names[start : self._names.index(0, start)].decode()


def _relocate(image: bytearray, at: int, kind: int, target: int, place: int) -> bool:
    """Whether the relocation is of a known type, and reaches its target."""
    distance = target - place
    if kind in _RELATIVE_32:
        if -(1 << 31) <= distance < 1 << 31:
            struct.pack_into("<i", image, at, distance)
            return True
        return False
    if kind in _ABSOLUTE or kind in _RELATIVE_64:
        struct.pack_into("<Q", image, at, (target if kind in _ABSOLUTE else distance) % (1 << 64))
        return True
    if kind in _ARM_PAGES:
        pages = (target >> 12) - (place >> 12)
        bits, fits = (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5, abs(pages) < 1 << 20
    elif kind in _ARM_PAGE_OFFSETS:
        bits, fits = (target & 0xFFF) >> _ARM_PAGE_OFFSETS[kind] << 10, True
    else:
        bits, fits = distance >> 2 & 0x3FFFFFF, kind in _CALLS and abs(distance) < 1 << 27
    struct.pack_into("<I", image, at, struct.unpack_from("<I", image, at)[0] | bits)
    return fits
