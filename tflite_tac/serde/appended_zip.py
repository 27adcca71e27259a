"""The zip of labels or vocabularies that metadata tools append to a model.

Its directory holds offsets from the start of the whole file, so they move with the model.
"""

import re
import struct
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from tflite_tac.errors import ModelError

_END = struct.Struct("<4s8xIIH")
_END_64 = struct.Struct("<4s36xQQ")
_LOCATOR_64 = struct.Struct("<4s4xQ4x")
_ENTRY = struct.Struct("<4s4xHH4xI8xHHH12x")
# A member's header: the magic, a plausible version, flags, and stored or deflated.
_MEMBER = re.compile(rb"PK\x03\x04[\x0a-\x3f]\0..[\0\x08]\0", re.DOTALL)
_END_MARK = re.compile(rb"PK\x05\x06\0\0\0\0")
_MAX_FALSE_MATCHES = 4096
_IN_ZIP_64 = 0xFFFFFFFF


@dataclass(frozen=True)
class Offset:
    """A field that holds a position in the file, or a size."""

    address: int
    width: int
    target: int


@dataclass(frozen=True)
class Entry:
    """What the directory says of one member."""

    name: str
    flags: int
    method: int
    checksum: Offset
    size: Offset
    packed_size: Offset
    header: Offset


@dataclass(frozen=True)
class AppendedZip:
    start: int
    offsets: list[Offset]
    directory: int
    entries: list[Entry]


def find_zip(data: memoryview, after: int) -> AppendedZip | None:
    """A zip that was simply concatenated counts from its own start; `target` is right for both."""
    end = _find_end(data, after)
    if end is None:
        return None
    _, size, stated, _ = _END.unpack_from(data, end)
    directory_end, offsets = end, []
    has_narrow_offset = stated != _IN_ZIP_64
    locator = end - _LOCATOR_64.size
    if _starts(data, locator, b"PK\x06\x07"):
        directory_end = locator - _END_64.size
        if not _starts(data, directory_end, b"PK\x06\x06"):
            raise _damaged()
        _, size, stated = _END_64.unpack_from(data, directory_end)
        offsets.append(Offset(locator + 8, 8, directory_end))
        offsets.append(Offset(directory_end + 48, 8, directory_end - size))
    directory = directory_end - size
    if has_narrow_offset:
        offsets.append(Offset(end + 16, 4, directory))
    entries = list(_entries(data, directory, directory_end, directory - stated))
    offsets += [entry.header for entry in entries]
    start = min((offset.target for offset in offsets), default=end)
    return AppendedZip(start, offsets, directory, entries)


def _find_end(data: memoryview, after: int) -> int | None:
    """The end record is followed by its comment, and by nothing else but stray padding."""
    marks = deque((found.start() for found in _END_MARK.finditer(data, after)), _MAX_FALSE_MATCHES)
    for end in reversed(marks):
        if end + _END.size <= len(data):
            _, size, stated, comment = _END.unpack_from(data, end)
            slack = len(data) - end - _END.size - comment
            is_sound = (
                stated == end
                or _starts(data, end - size, b"PK\x01\x02")
                or _starts(data, end - _LOCATOR_64.size, b"PK\x06\x07")
            )
            if slack == 0 or (slack > 0 and is_sound):
                return end
    if _MEMBER.search(data, after):
        raise ModelError("the file is truncated or damaged: its appended zip has no end")
    return None


def _entries(data: memoryview, position: int, end: int, shift: int) -> Iterator[Entry]:
    while position < end:
        if not _starts(data, position, b"PK\x01\x02"):
            raise _damaged()
        _, flags, method, crc, name, extra, comment = _ENTRY.unpack_from(data, position)
        extras = position + _ENTRY.size + name
        size, packed, stated = wide_fields(
            data, [position + 24, position + 20, position + 42], extras, extras + extra
        )
        header = Offset(stated.address, stated.width, stated.target + shift)
        if not _starts(data, header.target, b"PK\x03\x04"):
            raise _damaged()
        text = str(data[extras - name : extras], "utf-8", "surrogateescape")
        yield Entry(text, flags, method, Offset(position + 16, 4, crc), size, packed, header)
        position = extras + extra + comment


def wide_fields(data: memoryview, addresses: list[int], extras: int, end: int) -> list[Offset]:
    """Each field where it really stands: zip64 moves it to the extra data, in this order."""
    fields, wide = [], 0
    for address in addresses:
        field = Offset(address, 4, struct.unpack_from("<I", data, address)[0])
        if field.target == _IN_ZIP_64:
            wide = wide + 8 if wide else _zip_64_fields(data, extras, end)
            field = Offset(wide, 8, struct.unpack_from("<Q", data, wide)[0])
        fields.append(field)
    return fields


def _zip_64_fields(data: memoryview, position: int, end: int) -> int:
    while position < end:
        tag, size = struct.unpack_from("<HH", data, position)
        if tag == 1:
            return position + 4
        position += 4 + size
    raise _damaged()


def _starts(data: memoryview, position: int, magic: bytes) -> bool:
    return position >= 0 and data[position : position + len(magic)] == magic


def _damaged() -> ModelError:
    return ModelError("its appended zip is damaged, so the offsets in it can't be moved")
