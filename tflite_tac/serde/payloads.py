"""Weights and custom options, which a table holds inline or after the flatbuffer."""

from tflite_tac.errors import ModelError
from tflite_tac.serde.columns import Columns
from tflite_tac.serde.tables import Field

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
