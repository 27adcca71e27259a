"""The zip of labels or vocabularies that metadata tools append to a model.

Its directory holds offsets from the start of the whole file, so they move with the model.
"""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from tflite_tac.errors import ModelError

_END = struct.Struct("<4s8xIIH")
_END_64 = struct.Struct("<4s36xQQ")
_LOCATOR_64 = struct.Struct("<4s4xQ4x")
_ENTRY = struct.Struct("<4s16xIIHHH8xI")
# A member's header: the magic, a plausible version, flags, and stored or deflated.
_MEMBER = re.compile(rb"PK\x03\x04[\x0a-\x3f]\0..[\0\x08]\0", re.DOTALL)
_MAX_FALSE_MATCHES = 4096
_IN_ZIP_64 = 0xFFFFFFFF


@dataclass(frozen=True)
class Offset:
    """A field that holds a position in the file."""

    address: int
    width: int
    target: int


@dataclass(frozen=True)
class AppendedZip:
    start: int
    offsets: list[Offset]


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
    offsets += _entries(data, directory, directory_end, directory - stated)
    return AppendedZip(min((offset.target for offset in offsets), default=end), offsets)


def _find_end(data: memoryview, after: int) -> int | None:
    """The end record is followed by its comment, and by nothing else but stray padding."""
    whole = cast(bytes, data.obj)
    end = len(data)
    for _ in range(_MAX_FALSE_MATCHES):
        if (end := whole.rfind(b"PK\x05\x06\0\0\0\0", after, end)) < 0:
            break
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


def _entries(data: memoryview, position: int, end: int, shift: int) -> Iterator[Offset]:
    while position < end:
        if not _starts(data, position, b"PK\x01\x02"):
            raise _damaged()
        _, packed, size, name, extra, comment, stated = _ENTRY.unpack_from(data, position)
        address, width = position + 42, 4
        position += _ENTRY.size + name
        if stated == _IN_ZIP_64:
            wide_before = [packed, size].count(_IN_ZIP_64)
            address, width = _zip_64_fields(data, position, position + extra) + 8 * wide_before, 8
            (stated,) = struct.unpack_from("<Q", data, address)
        if not _starts(data, stated + shift, b"PK\x03\x04"):
            raise _damaged()
        yield Offset(address, width, stated + shift)
        position += extra + comment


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
