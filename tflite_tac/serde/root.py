"""The Model table, as references that a new head can reuse."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tflite_tac.errors import ModelError
from tflite_tac.serde import schema
from tflite_tac.serde.tables import Field, Ref, Table, Writer

# Every head's length is a multiple of this, so each buffer behind it keeps its alignment.
HEAD_ALIGNMENT = 64

_POINTERS = (
    schema.Model.operator_codes,
    schema.Model.subgraphs,
    schema.Model.description,
    schema.Model.metadata_buffer,
    schema.Model.signature_defs,
    schema.Model.external_buffer_groups,
    schema.Model.external_buffers,
)


@dataclass(frozen=True)
class Entry:
    """A Metadata table."""

    name: str
    buffer: int
    table: Ref


@dataclass
class Root:
    version: int
    pointers: dict[Field, Ref]
    buffers: list[Ref]
    metadata: list[Entry]

    @staticmethod
    def read(table: Table, start: int) -> Root:
        """For a head that will be followed by the file's bytes from `start` on."""
        if table.has_slot_past(schema.Model.last):
            raise ModelError("its Model table has a field that is unknown to tflite-tac")
        targets = {field: table.target(field) for field in _POINTERS}
        return Root(
            table.scalar(schema.Model.version),
            {field: Ref.following(at - start) for field, at in targets.items() if at is not None},
            [Ref.following(at - start) for at in table.positions(schema.Model.buffers)],
            [
                Entry(
                    entry.string(schema.Metadata.name),
                    entry.scalar(schema.Metadata.buffer),
                    Ref.following(entry.position - start),
                )
                for entry in table.tables(schema.Model.metadata)
            ],
        )

    def add_buffer(
        self, writer: Writer, fields: Mapping[Field, Any], slot: int | None = None
    ) -> int:
        if not self.buffers:
            # Buffer 0 stands for "no data".
            self.buffers.append(writer.table({}))
        table = writer.table(fields)
        if slot is None:
            self.buffers.append(table)
            return len(self.buffers) - 1
        self.buffers[slot] = table
        return slot

    def add_metadata(
        self, writer: Writer, name: str, data: bytes | memoryview, slot: int | None = None
    ) -> None:
        buffer = self.add_buffer(writer, {schema.Buffer.data: data}, slot)
        table = writer.table({schema.Metadata.name: name, schema.Metadata.buffer: buffer})
        self.metadata.append(Entry(name, buffer, table))

    def drop_metadata(self, name: str) -> None:
        self.metadata = [entry for entry in self.metadata if entry.name != name]

    def finish(self, writer: Writer) -> bytes:
        """The head's bytes. From then on this Root serves a further head in front of them."""
        values: dict[Field, Any] = {
            schema.Model.version: self.version,
            **self.pointers,
            schema.Model.buffers: self.buffers,
            schema.Model.metadata: [entry.table for entry in self.metadata],
        }
        head = writer.finish(writer.table(values), HEAD_ALIGNMENT, schema.IDENTIFIER)
        self.move(lambda refs: [ref - len(head) for ref in refs])
        return head

    def move(self, moved: Callable[[list[Ref]], list[int]]) -> None:
        """Follow the tables to their new places."""
        pointers = map(Ref, moved(list(self.pointers.values())))
        self.pointers = dict(zip(self.pointers, pointers, strict=True))
        self.buffers = list(map(Ref, moved(self.buffers)))
        tables = zip(self.metadata, moved([entry.table for entry in self.metadata]), strict=True)
        self.metadata = [Entry(entry.name, entry.buffer, Ref(table)) for entry, table in tables]
