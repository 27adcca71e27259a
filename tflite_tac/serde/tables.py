"""Read and write flatbuffer tables from a description of their fields.

The accessors that flatc generates check no bounds, can't tell an unknown field from a missing
one, and are several times slower than this, which shows on a model of 20,000 ops.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, Literal

import flatbuffers
from flatbuffers import number_types

from tflite_tac.errors import ModelError
from tflite_tac.limits import read_budget

MAX_FLATBUFFER_BYTES = 2**31 - 1
MAX_INLINE_BYTES = 2**31 - 2**27
"""Of buffers within the flatbuffer. It leaves room for the tables."""

_U16 = struct.Struct("<H").unpack_from
_I32 = struct.Struct("<i").unpack_from
_U32 = struct.Struct("<I").unpack_from
_TABLE_COST = 16
_FLAGS = {
    "?": number_types.BoolFlags,
    "b": number_types.Int8Flags,
    "B": number_types.Uint8Flags,
    "i": number_types.Int32Flags,
    "I": number_types.Uint32Flags,
    "q": number_types.Int64Flags,
    "Q": number_types.Uint64Flags,
    "f": number_types.Float32Flags,
}


@dataclass(frozen=True, slots=True, eq=False)
class Field:
    slot: int
    kind: Literal["scalar", "numbers", "bytes", "string", "table", "tables"]
    format: str = ""
    """The `struct` code of a scalar, or of each of the numbers."""
    default: Any = 0


def out_of_range(what: str, index: int, items: Sized) -> str:
    return f"{what} index {index} is out of range; there are {len(items)}"


class Reader:
    """A file's bytes, and a budget for the work of reading them.

    Reading outside the bytes raises `struct.error`, which the caller turns into a ModelError.
    """

    def __init__(self, data: memoryview) -> None:
        self.data = data
        self._budget = read_budget(len(data))
        self._vtables: dict[int, dict[int, int]] = {}

    def root(self, start: int = 0) -> Table:
        return self.table(start + _U32(self.data, start)[0])

    def table(self, position: int) -> Table:
        return Table(self, position, self.layout(position - _I32(self.data, position)[0]))

    def layout(self, vtable: int) -> dict[int, int]:
        """Where each field that is present starts in a table, by slot."""
        if vtable not in self._vtables:
            self._vtables[vtable] = self._read_vtable(vtable)
        return self._vtables[vtable]

    def spend(self, cost: int) -> None:
        self._budget -= cost
        if self._budget < 0:
            raise ModelError("its tables are shared so often that reading them passes the limit")

    def _read_vtable(self, position: int) -> dict[int, int]:
        size = _U16(self.data, position)[0] if position >= 0 else 0
        if size < 4:
            raise struct.error("a table has no field list")
        self.spend(size)
        offsets = struct.unpack_from(f"<{size // 2 - 2}H", self.data, position + 4)
        return {slot: offset for slot, offset in enumerate(offsets) if offset}


class Table:
    __slots__ = ("offsets", "position", "reader")

    def __init__(self, reader: Reader, position: int, offsets: dict[int, int]) -> None:
        self.reader = reader
        self.position = position
        self.offsets = offsets

    def has_slot_past(self, last: Field) -> bool:
        return bool(self.offsets) and next(reversed(self.offsets)) > last.slot

    def target(self, field: Field) -> int | None:
        """The file position of the table, vector or string that the field points at."""
        offset = self.offsets.get(field.slot)
        if not offset:
            return None
        address = self.position + offset
        target: int = address + _U32(self.reader.data, address)[0]
        return target

    def span(self, field: Field, item_bytes: int = 1) -> tuple[int, int]:
        """A vector's first position and length; (0, 0) if it is absent."""
        offset = self.offsets.get(field.slot)
        if not offset:
            return 0, 0
        data = self.reader.data
        vector = self.position + offset
        vector += _U32(data, vector)[0]
        length = _U32(data, vector)[0]
        if vector + 4 + length * item_bytes > len(data):
            raise struct.error("a vector ends past the file")
        return vector + 4, length

    def scalar(self, field: Field) -> Any:
        offset = self.offsets.get(field.slot)
        if not offset:
            return field.default
        return struct.unpack_from("<" + field.format, self.reader.data, self.position + offset)[0]

    def numbers(self, field: Field) -> tuple[Any, ...]:
        start, length = self.span(field)
        if not length:
            return ()
        self.reader.spend(4 * length)
        return struct.unpack_from(f"<{length}{field.format}", self.reader.data, start)

    def view(self, field: Field, item_bytes: int = 1) -> memoryview:
        start, length = self.span(field, item_bytes)
        return self.reader.data[start : start + length * item_bytes]

    def string(self, field: Field) -> str:
        """Bytes that are no UTF-8 become surrogates, and are written back as they were."""
        start, length = self.span(field)
        self.reader.spend(length)
        return str(self.reader.data[start : start + length], "utf-8", "surrogateescape")

    def table(self, field: Field) -> Table | None:
        target = self.target(field)
        return None if target is None else self.reader.table(target)

    def positions(self, field: Field) -> list[int]:
        """The file position of each item of a vector of tables."""
        start, length = self.span(field, 4)
        self.reader.spend(_TABLE_COST * length)
        jumps = struct.unpack_from(f"<{length}I", self.reader.data, start)
        return [start + 4 * index + jump for index, jump in enumerate(jumps)]

    def tables(self, field: Field) -> list[Table]:
        return [self.reader.table(position) for position in self.positions(field)]

    def strings(self, field: Field) -> list[str]:
        found = []
        for position in self.positions(field):
            length = _U32(self.reader.data, position)[0]
            self.reader.spend(length)
            (text,) = struct.unpack_from(f"{length}s", self.reader.data, position + 4)
            found.append(text.decode("utf-8", "surrogateescape"))
        return found

    def value(self, field: Field) -> Any:
        """A scalar, numbers, bytes or a string, as the field's kind says."""
        if field.kind == "bytes":
            view = self.view(field)
            self.reader.spend(len(view))
            return bytes(view)
        return getattr(self, field.kind)(field)


class Ref(int):
    """Something already written, counted from the end of the builder's output.

    A negative one lies past that end, in bytes that the caller will append.
    """

    @staticmethod
    def following(position: int) -> Ref:
        return Ref(-position)


class Writer:
    """Builds the front of a file, whose tables may point into the bytes that will follow it."""

    def __init__(self) -> None:
        self._builder = flatbuffers.Builder(1024)

    def table(self, values: Mapping[Field, Any]) -> Ref:
        """None and defaults are left out. Any field but a scalar also takes a Ref."""
        builder = self._builder
        present = {field: value for field, value in values.items() if value is not None}
        refs = {
            field: value if isinstance(value, Ref) else self._child(field, value)
            for field, value in present.items()
            if field.kind != "scalar"
        }
        builder.StartObject(max((field.slot + 1 for field in present), default=0))
        for field, value in present.items():
            if field in refs:
                builder.PrependUOffsetTRelative(refs[field])
                builder.Slot(field.slot)
            else:
                builder.PrependSlot(_FLAGS[field.format], field.slot, value, field.default)
        return Ref(builder.EndObject())

    def vector(self, data: bytes | memoryview, length: int, alignment: int) -> Ref:
        builder = self._builder
        builder.StartVector(1, len(data), alignment)
        builder.head -= len(data)
        builder.Bytes[builder.head : builder.head + len(data)] = data
        builder.vectorNumElems = length
        return Ref(builder.EndVector())

    def string(self, text: str) -> Ref:
        return Ref(self._builder.CreateString(text.encode("utf-8", "surrogateescape")))

    def finish(self, root: Ref, alignment: int, identifier: bytes | None) -> bytes:
        """The output's length is a multiple of `alignment`, so what follows keeps its own."""
        self._builder.Prep(alignment, 0)
        self._builder.Finish(root, identifier)
        return bytes(self._builder.Output())

    def _child(self, field: Field, value: Any) -> Ref:
        if field.kind == "string":
            return self.string(value)
        if field.kind == "bytes":
            return self.vector(value, len(value), 16)
        if field.kind == "tables":
            return self.references(value)
        packed = struct.pack(f"<{len(value)}{field.format}", *value)
        return self.vector(packed, len(value), struct.calcsize(field.format))

    def references(self, refs: Sequence[Ref]) -> Ref:
        self._builder.Prep(4, 0)
        first = self._builder.Offset() + 4 * len(refs)
        jumps = [first - 4 * index - ref for index, ref in enumerate(refs)]
        return self.vector(struct.pack(f"<{len(refs)}I", *jumps), len(refs), 4)
