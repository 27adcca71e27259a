"""Write a model from nothing: split pieces, calibration cases and test fixtures."""

import struct
from collections.abc import Iterator
from dataclasses import replace

from tflite_tac.errors import ModelError
from tflite_tac.graph import Metadata, Model, Subgraph, Tensor
from tflite_tac.serde import control_dependencies, encode, schema
from tflite_tac.serde.options import write_options
from tflite_tac.serde.tables import MAX_INLINE_BYTES, Ref, Writer

Bytes = bytes | memoryview

_ALIGNMENT = 16
_NO_BYTES = memoryview(b"")


def model_bytes(model: Model) -> bytes:
    return b"".join(model_chunks(model))


def model_chunks(model: Model, *, outside_buffers: bool = False) -> Iterator[Bytes]:
    """The file in pieces: its tables, then each buffer as a view, so no weights are copied.

    Buffers are addressed by absolute offset when they outgrow a flatbuffer, or on request.
    """
    head, buffers = _ModelWriter(model).write(None)
    if outside_buffers or sum(len(data) + 2 * _ALIGNMENT for data in buffers) > MAX_INLINE_BYTES:
        # Offsets count the head, whose length does not depend on their values.
        placeholder, _ = _ModelWriter(model).write(_ALIGNMENT)
        head, buffers = _ModelWriter(model).write(len(placeholder))
    yield head
    for data in buffers:
        yield struct.pack("<12xI", len(data) % 2**32)
        yield data
        yield bytes(-len(data) % _ALIGNMENT)


def _stored(tensor: Tensor, subgraph: Subgraph) -> Tensor:
    """An empty constant, such as the shape of a scalar, is one only if it has an empty buffer."""
    if tensor.elements or tensor in subgraph.producers or tensor in subgraph.inputs:
        return tensor
    return tensor if tensor.is_variable else replace(tensor, data=_NO_BYTES)


class _ModelWriter:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.writer = Writer()
        self.codes: dict[encode.OpCode, int] = {}
        self.buffers: dict[int, tuple[int, Bytes]] = {}
        self.indices = [
            {tensor: index for index, tensor in enumerate(subgraph.tensors)}
            for subgraph in model.subgraphs
        ]

    def write(self, head_bytes: int | None) -> tuple[bytes, list[Bytes]]:
        """The head and the buffers that follow it, inline unless the head's length is given."""
        writer, model, fields = self.writer, self.model, schema.Model
        subgraphs = list(map(self._subgraph, model.subgraphs, self.indices))
        metadata = [
            writer.table(
                {
                    schema.Metadata.name: entry.name,
                    schema.Metadata.buffer: self._buffer_for(entry.data),
                }
            )
            for entry in self._metadata(outside=head_bytes is not None)
        ]
        buffers = [data for _, data in self.buffers.values()]
        root = writer.table(
            {
                fields.version: schema.SCHEMA_VERSION,
                fields.operator_codes: [encode.write_op_code(writer, c) for c in self.codes],
                fields.subgraphs: subgraphs,
                fields.description: model.description,
                fields.buffers: list(self._buffer_tables(buffers, head_bytes)),
                fields.metadata: metadata,
                fields.signature_defs: [
                    encode.write_signature(writer, encode.numbered(each, self.indices))
                    for each in model.signatures
                ],
            }
        )
        return writer.finish(root, _ALIGNMENT, schema.IDENTIFIER), buffers

    def _metadata(self, outside: bool) -> list[Metadata]:
        derived = {}
        edges = [subgraph.control_edges for subgraph in self.model.subgraphs]
        if any(listed is not None for listed in edges):
            data = control_dependencies.encode([listed or () for listed in edges])
            derived[control_dependencies.NAME] = data
        if outside:
            derived["buffer_location"] = b"outside flatbuffers"
        stale = ("buffer_location", *derived)
        kept = [entry for entry in self.model.metadata if entry.name not in stale]
        return kept + [Metadata(name, data) for name, data in derived.items()]

    def _buffer_for(self, data: Bytes) -> int:
        # Tensors that share a buffer in a file share one view of it.
        return self.buffers.setdefault(id(data), (len(self.buffers) + 1, data))[0]

    def _buffer_tables(self, buffers: list[Bytes], head_bytes: int | None) -> Iterator[Ref]:
        yield self.writer.table({})
        position = 0
        for data in buffers:
            position += _ALIGNMENT
            if head_bytes is None:
                yield self.writer.table({schema.Buffer.data: Ref.following(position - 4)})
            else:
                where = {schema.Buffer.offset: head_bytes + position, schema.Buffer.size: len(data)}
                yield self.writer.table(where)
            position += len(data) + -len(data) % _ALIGNMENT

    def _subgraph(self, subgraph: Subgraph, indices: dict[Tensor, int]) -> Ref:
        writer, fields = self.writer, schema.SubGraph
        for tensor in indices:
            if tensor.external_buffer:
                raise ModelError(f"tensor {tensor.name!r} keeps its weights in another file")
        tensors = [
            encode.write_tensor(writer, _stored(t, subgraph), t.name, indices, self._buffer_for)
            for t in indices
        ]
        operators = [
            encode.write_op(
                writer,
                op,
                self.codes.setdefault(encode.op_code(op), len(self.codes)),
                indices,
                write_options(writer, op.options),
            )
            for op in subgraph.ops
        ]
        return writer.table(
            {
                fields.tensors: tensors,
                fields.inputs: encode.tensor_indices(subgraph.inputs, indices),
                fields.outputs: encode.tensor_indices(subgraph.outputs, indices),
                fields.operators: operators,
                fields.name: subgraph.name or None,
            }
        )
