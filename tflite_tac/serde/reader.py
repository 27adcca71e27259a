"""Read a .tflite file into the graph, checking every index and offset on the way."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

from tflite_tac import limits
from tflite_tac.errors import ModelError
from tflite_tac.graph import Metadata, Model, Op, Signature, Subgraph, Tensor
from tflite_tac.serde import control_dependencies, schema
from tflite_tac.serde.identify import why_not_a_model
from tflite_tac.serde.options import OptionsReader
from tflite_tac.serde.source import ModelInput, Source
from tflite_tac.serde.tables import Field, Reader, Table
from tflite_tac.serde.tensor_reader import read_tensors

T = TypeVar("T")


@dataclass(frozen=True)
class ModelFile:
    """A model, and what a writer needs to know of the file that it came from."""

    source: Source
    data: memoryview
    model: Model
    tensors: list[list[Tensor]]
    """Each subgraph's tensors in stored order."""
    buffers: list[memoryview | None]
    outside: dict[int, int]
    """Data kept after the flatbuffer: the position of each offset field, and its value."""
    payload_end: int
    """Where the last buffer or custom options end."""


def read_model(model: ModelInput) -> ModelFile:
    """Raises ModelError, naming the file and the cause, for anything but a whole model."""
    source = Source(model)
    with blaming(source.name):
        data = source.view()
        if reason := why_not_a_model(data):
            raise ModelError(reason)
        return _ModelReader(data).read(source)


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Put the file's name on every complaint about its content."""
    try:
        yield
    except struct.error as error:
        message = "the file is truncated or corrupt: it points at data past its end"
        raise ModelError(f"{name}: {message}") from error
    except ModelError as error:
        raise ModelError(f"{name}: {error}") from error


def _item(items: Sequence[T], index: int, what: str, user: str) -> T:
    if not 0 <= index < len(items):
        raise ModelError(f"{user}: {what} index {index} is out of range; there are {len(items)}")
    return items[index]


class _ModelReader:
    def __init__(self, data: memoryview) -> None:
        self.data = data
        self.root = Reader(data).root()
        self.options = OptionsReader()
        self.outside: dict[int, int] = {}
        self.payload_end = 0
        self.codes = [read_op_code(code) for code in self.root.tables(schema.Model.operator_codes)]
        self.buffers = [
            self._payload(buffer, schema.Buffer.data, schema.Buffer.offset, schema.Buffer.size)
            for buffer in self.root.tables(schema.Model.buffers)
        ]

    def read(self, source: Source) -> ModelFile:
        tables = self._subgraph_tables()
        tensors = [read_tensors(table, index, self.buffers) for index, table in enumerate(tables)]
        model = Model(
            (),
            tuple(self._signatures(tensors)),
            tuple(self._metadata()),
            self.root.string(schema.Model.description),
        )
        entry = model.find_metadata(control_dependencies.NAME)
        edges = control_dependencies.decode(entry or b"", len(tables))
        subgraphs = [
            self._subgraph(table, index, tensors[index], edges[index] if edges else None)
            for index, table in enumerate(tables)
        ]
        model = replace(model, subgraphs=tuple(subgraphs))
        _check_calls(model)
        return ModelFile(
            source, self.data, model, tensors, self.buffers, self.outside, self.payload_end
        )

    def _subgraph_tables(self) -> list[Table]:
        _check_count(
            self.root.span(schema.Model.subgraphs, 4)[1], limits.MAX_SUBGRAPHS, "subgraphs"
        )
        tables = self.root.tables(schema.Model.subgraphs)
        if not tables:
            raise ModelError("the model has no subgraph")
        for field, limit, what in (
            (schema.SubGraph.operators, limits.MAX_OPS, "ops"),
            (schema.SubGraph.tensors, limits.MAX_TENSORS, "tensors"),
        ):
            _check_count(sum(table.span(field, 4)[1] for table in tables), limit, what)
        return tables

    def _payload(
        self, table: Table, inline: Field, offset: Field, size: Field
    ) -> memoryview | None:
        """Bytes kept in the table, or after the flatbuffer. An offset of 1 is a placeholder."""
        if not table.offsets:
            return None
        start, length = table.span(inline)
        if not length and (absolute := table.scalar(offset)) > 1:
            start, length = absolute, table.scalar(size)
            if start + length > len(self.data):
                raise ModelError(
                    f"the file is truncated: it has {len(self.data):,} bytes, "
                    f"and its data should end at {start + length:,}"
                )
            self.outside[table.position + table.offsets[offset.slot]] = start
        if not length:
            return None
        self.payload_end = max(self.payload_end, start + length)
        return self.data[start : start + length]

    def _subgraph(
        self,
        table: Table,
        index: int,
        tensors: list[Tensor],
        edges: control_dependencies.Edges | None,
    ) -> Subgraph:
        def ends(field: Field) -> tuple[Tensor, ...]:
            indices = [i for i in table.numbers(field) if i != -1]
            return tuple(_item(tensors, i, "tensor", f"subgraph {index}") for i in indices)

        by_index: dict[int, Tensor | None] = {-1: None, **dict(enumerate(tensors))}
        operators = table.tables(schema.SubGraph.operators)
        subgraph = Subgraph(
            table.string(schema.SubGraph.name),
            ends(schema.SubGraph.inputs),
            ends(schema.SubGraph.outputs),
            tuple([self._op(op, at, index, by_index) for at, op in enumerate(operators)]),
            edges,
        )
        if len(subgraph.tensors) == len(tensors):
            return subgraph
        used = set(subgraph.tensors)
        return replace(subgraph, unused_tensors=tuple(t for t in tensors if t not in used))

    def _op(self, table: Table, index: int, subgraph: int, tensors: dict[int, Tensor | None]) -> Op:
        fields = schema.Operator
        user = f"subgraph {subgraph}, op {index}"
        op_type, custom_code, version = _item(
            self.codes, table.scalar(fields.opcode_index), "op code", user
        )
        try:
            inputs = [tensors[i] for i in table.numbers(fields.inputs)]
            outputs = [tensors[i] for i in table.numbers(fields.outputs)]
            intermediates = [tensors[i] for i in table.numbers(fields.intermediates)]
        except KeyError as error:
            raise ModelError(
                f"{user}: tensor index {error} is out of range; there are {len(tensors) - 1}"
            ) from None
        return Op(
            op_type,
            tuple(inputs),
            tuple(filter(None, outputs)),
            self.options.read(table),
            version,
            custom_code,
            self._payload(
                table,
                fields.custom_options,
                fields.large_custom_options_offset,
                fields.large_custom_options_size,
            ),
            tuple(filter(None, intermediates)),
            table.numbers(fields.mutating_variable_inputs),
            table.has_slot_past(fields.last) or None in outputs or None in intermediates,
            index,
        )

    def _signatures(self, tensors: list[list[Tensor]]) -> Iterator[Signature]:
        for table in self.root.tables(schema.Model.signature_defs):
            key = table.string(schema.SignatureDef.signature_key)
            user = f"signature {key!r}"
            subgraph = table.scalar(schema.SignatureDef.subgraph_index)
            known = _item(tensors, subgraph, "subgraph", user)
            inputs, outputs = (
                tuple(
                    (
                        entry.string(schema.TensorMap.name),
                        _item(known, entry.scalar(schema.TensorMap.tensor_index), "tensor", user),
                    )
                    for entry in table.tables(field)
                )
                for field in (schema.SignatureDef.inputs, schema.SignatureDef.outputs)
            )
            yield Signature(key, subgraph, inputs, outputs)

    def _metadata(self) -> Iterator[Metadata]:
        for table in self.root.tables(schema.Model.metadata):
            name, index = table.string(schema.Metadata.name), table.scalar(schema.Metadata.buffer)
            data = _item(self.buffers or [None], index, "buffer", f"metadata {name!r}")
            yield Metadata(name, data or b"")


def read_op_code(table: Table) -> tuple[str, str, int]:
    fields = schema.OperatorCode
    # Old files set only the first, and some new ones only the second.
    code = max(table.scalar(fields.deprecated_builtin_code), table.scalar(fields.builtin_code))
    name = schema.OP_NAMES.get(code, f"BUILTIN_{code}")
    custom_code = table.string(fields.custom_code) if name == "CUSTOM" else ""
    return name, custom_code, table.scalar(fields.version)


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ModelError(f"the model has {count:,} {what}; the limit is {limit:,}")


def _check_calls(model: Model) -> None:
    for index, callees in enumerate(model.callees):
        for callee in callees:
            _item(model.subgraphs, callee, "subgraph", f"subgraph {index}")
    level = set(range(len(model.subgraphs)))
    for _ in range(limits.MAX_SUBGRAPH_NESTING + 1):
        level = {callee for index in level for callee in model.callees[index]}
    if level:
        raise ModelError(
            f"its subgraphs call each other in a circle, or more than "
            f"{limits.MAX_SUBGRAPH_NESTING} deep"
        )
