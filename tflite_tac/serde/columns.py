"""Read one field of many tables at once, which is several times faster than table by table."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_tac.errors import ModelError
from tflite_tac.serde.tables import Field, Reader, Table

Ints = NDArray[np.int64]


class Columns:
    """Tables of one type. Like Table, it raises `struct.error` for anything outside the file."""

    def __init__(self, reader: Reader, positions: Sequence[int] | Ints) -> None:
        self.reader = reader
        self.positions = np.asarray(positions, np.int64)
        vtables = self.positions - self._gather("i", self.positions)
        distinct, self._layout_of = np.unique(vtables, return_inverse=True)
        self._layouts = [reader.layout(vtable) for vtable in distinct.tolist()]

    @staticmethod
    def within(parents: Sequence[Table], field: Field) -> Columns:
        """The tables that this field lists, one parent's after another's."""
        return Columns(
            parents[0].reader, [at for table in parents for at in table.positions(field)]
        )

    def __len__(self) -> int:
        return len(self.positions)

    def row(self, index: int) -> Table:
        return self.reader.table(int(self.positions[index]))

    def rows_with(self, field: Field) -> list[int]:
        rows: list[int] = np.flatnonzero(self._offsets(field)).tolist()
        return rows

    def has_slot_past(self, last: Field) -> list[bool]:
        by_layout = [max(layout, default=-1) > last.slot for layout in self._layouts]
        found: list[bool] = np.array(by_layout, bool)[self._layout_of].tolist()
        return found

    def scalars(self, field: Field) -> list[Any]:
        offsets = self._offsets(field)
        values = np.full(len(self), field.default, f"<{field.format}")
        values[offsets > 0] = self._gather(field.format, (self.positions + offsets)[offsets > 0])
        found: list[Any] = values.tolist()
        return found

    def targets(self, field: Field) -> Ints:
        """The file position that the field points at, or 0."""
        offsets = self._offsets(field)
        addresses = (self.positions + offsets)[offsets > 0]
        targets = np.zeros(len(self), np.int64)
        targets[offsets > 0] = addresses + self._gather("I", addresses)
        return targets

    def spans(self, field: Field, item_bytes: int = 1) -> tuple[Ints, Ints]:
        """Each vector's first position and length."""
        targets = self.targets(field)
        lengths = np.zeros(len(self), np.int64)
        lengths[targets > 0] = self._gather("I", targets[targets > 0])
        if (targets + 4 + item_bytes * lengths > len(self.reader.data)).any():
            raise struct.error("a vector ends past the file")
        return targets + 4, lengths

    def numbers(self, field: Field) -> list[tuple[Any, ...]]:
        size = struct.calcsize(field.format)
        starts, lengths = self.spans(field, size)
        total = int(lengths.sum())
        self.reader.spend(size * total)
        if not total:
            return [()] * len(self)
        ends = np.cumsum(lengths)
        addresses = np.repeat(starts - size * (ends - lengths), lengths) + size * np.arange(total)
        flat = tuple(self._gather(field.format, addresses).tolist())
        return [flat[a:b] for a, b in zip((ends - lengths).tolist(), ends.tolist(), strict=True)]

    def strings(self, field: Field) -> list[str]:
        starts, lengths = self.spans(field)
        self.reader.spend(int(lengths.sum()))
        data = self.reader.data
        spans = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        return [str(data[start:end], "utf-8", "surrogateescape") for start, end in spans]

    def _offsets(self, field: Field) -> Ints:
        by_layout = [layout.get(field.slot, 0) for layout in self._layouts]
        offsets: Ints = np.array(by_layout, np.int64)[self._layout_of]
        return offsets

    def _gather(self, format: str, addresses: Ints) -> NDArray[Any]:
        return gather(self.reader.data, format, addresses)


def gather(data: bytes | memoryview, format: str, addresses: Ints) -> NDArray[Any]:
    """The number at each address, by its `struct` code."""
    dtype = np.dtype(f"<{format}")
    count = len(data) - dtype.itemsize + 1
    if len(addresses) and addresses.max() >= count:
        raise struct.error("a field lies past the file")
    # A number starts at every byte, since a file need not be aligned.
    numbers: NDArray[Any] = np.ndarray((count,), dtype, data, strides=(1,))
    return numbers[addresses]


_PLACEHOLDER_OFFSET = 1


class Payloads:
    """Makes views of them, and notes what a writer will need to know."""

    def __init__(self) -> None:
        self.outside: dict[int, int] = {}
        """For data after the flatbuffer: the position of each offset field, and its value."""
        self.end = 0
        """Where the last of them ends."""

    def read(
        self, tables: Columns, inline: Field, offset: Field, size: Field
    ) -> list[memoryview | None]:
        data = tables.reader.data
        starts, lengths = (column.tolist() for column in tables.spans(inline))
        for row in tables.rows_with(offset):
            table = tables.row(row)
            if not lengths[row] and table.scalar(offset) > _PLACEHOLDER_OFFSET:
                starts[row], lengths[row] = table.scalar(offset), table.scalar(size)
                self.outside[table.position + table.offsets[offset.slot]] = starts[row]
        ends = [start + length for start, length in zip(starts, lengths, strict=True)]
        self.end = max([self.end, *ends])
        if self.end > len(data):
            raise ModelError(
                f"the file is truncated: it has {len(data):,} bytes, "
                f"and its data should end at {self.end:,}"
            )
        return [data[a:b] if b > a else None for a, b in zip(starts, ends, strict=True)]
