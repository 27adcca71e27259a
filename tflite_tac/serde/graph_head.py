"""A head that holds a changed graph, and points at the old tables for all that is unchanged."""

from typing import Any

from tflite_tac.errors import ModelError
from tflite_tac.graph import Model, Op, Subgraph, Tensor
from tflite_tac.serde import control_dependencies, encode, schema
from tflite_tac.serde.op_reader import read_op_code
from tflite_tac.serde.options import write_options
from tflite_tac.serde.reader import ModelFile
from tflite_tac.serde.root import Root
from tflite_tac.serde.tables import Field, Ref, Table, Writer

_OPTION_TAGS = (schema.Operator.builtin_options_type, schema.Operator.builtin_options_2_type)
_OPTION_TABLES = (schema.Operator.builtin_options, schema.Operator.builtin_options_2)


def write_graph_head(file: ModelFile, model: Model, table: Table, start: int, root: Root) -> bytes:
    """`model` is an edit of the file's, with the same subgraph count and signatures."""
    return _GraphWriter(file, table, start, root).write(model)


class _GraphWriter:
    def __init__(self, file: ModelFile, table: Table, start: int, root: Root) -> None:
        self.file, self.table, self.start, self.root = file, table, start, root
        self.writer = Writer()
        codes = table.tables(schema.Model.operator_codes)
        self.code_refs = [self._old(code.position) for code in codes]
        self.codes = {read_op_code(code): index for index, code in enumerate(codes)}
        # A tensor that shows a stored buffer in another shape shares it.
        self.buffers = {
            id(data): index for index, data in enumerate(file.buffers) if index and data
        }

    def write(self, model: Model) -> bytes:
        old_model, tables = self.file.model, self.table.tables(schema.Model.subgraphs)
        subgraphs = [
            self._old(table.position) if new is old else self._subgraph(new, old, stored, table)
            for new, old, stored, table in zip(
                model.subgraphs, old_model.subgraphs, self.file.tensors, tables, strict=True
            )
        ]
        self.root.pointers[schema.Model.subgraphs] = self.writer.references(subgraphs)
        self.root.pointers[schema.Model.operator_codes] = self.writer.references(self.code_refs)
        self._update_metadata(model)
        return self.root.finish(self.writer)

    def _update_metadata(self, model: Model) -> None:
        old, new = self.file.model.metadata, model.metadata
        for entry in set(old) - set(new):
            self.root.drop_metadata(entry.name)
        for entry in new:
            if entry not in old:
                self.root.add_metadata(self.writer, entry.name, entry.data)
        if any(subgraph.control_edges is not None for subgraph in model.subgraphs):
            data = control_dependencies.encode([s.control_edges or () for s in model.subgraphs])
            self.root.drop_metadata(control_dependencies.NAME)
            self.root.add_metadata(self.writer, control_dependencies.NAME, data)

    def _subgraph(self, new: Subgraph, old: Subgraph, stored: list[Tensor], table: Table) -> Ref:
        fields = schema.SubGraph
        if table.has_slot_past(fields.last):
            raise ModelError(f"subgraph {old.name!r} has a field that is unknown to tflite-tac")
        indices = _assign_indices(new, stored)
        tensors = self._tensors(indices, stored, table.positions(fields.tensors))
        old_ops = table.tables(fields.operators)
        operators = [self._op(op, old, old_ops, indices) for op in new.ops]
        return self.writer.table(
            {
                fields.tensors: tensors,
                fields.inputs: self._pointer(table, fields.inputs),
                fields.outputs: self._pointer(table, fields.outputs),
                fields.operators: operators,
                fields.name: self._pointer(table, fields.name),
                fields.debug_metadata_index: table.scalar(fields.debug_metadata_index),
            }
        )

    def _tensors(
        self, indices: dict[Tensor, int], stored: list[Tensor], positions: list[int]
    ) -> list[Ref]:
        by_index = {index: tensor for tensor, index in indices.items()}
        names = _Names({tensor.name for tensor in stored})
        refs = []
        for index in range(max(len(stored), max(by_index, default=-1) + 1)):
            # TFLite Micro allocates dead tensors too, so each becomes as small as can be.
            tensor = by_index.get(index) or Tensor(f"unused_{index}", "FLOAT32", (1,))
            if index < len(stored) and tensor is stored[index]:
                refs.append(self._old(positions[index]))
                continue
            name = tensor.name if tensor.origin == index else names.unique(tensor.name)
            refs.append(encode.write_tensor(self.writer, tensor, name, indices, self._buffer_for))
        return refs

    def _op(self, op: Op, old: Subgraph, tables: list[Table], indices: dict[Tensor, int]) -> Ref:
        fields = schema.Operator
        rest: dict[Field, Any] = {}
        before = None if op.origin is None else old.ops[op.origin]
        if before is not None and op.origin is not None:
            table = tables[op.origin]
            if op is before:
                return self._old(table.position)
            rest[fields.debug_metadata_index] = table.scalar(fields.debug_metadata_index)
            rest[fields.custom_options_format] = table.scalar(fields.custom_options_format)
            if op.options is before.options:
                rest |= {tag: table.scalar(tag) for tag in _OPTION_TAGS}
                rest |= {field: self._pointer(table, field) for field in _OPTION_TABLES}
        if before is None or op.options is not before.options:
            rest |= write_options(self.writer, op.options)
        return encode.write_op(self.writer, op, self._code_for(op), indices, rest)

    def _code_for(self, op: Op) -> int:
        code = encode.op_code(op)
        if code not in self.codes:
            self.codes[code] = len(self.code_refs)
            self.code_refs.append(encode.write_op_code(self.writer, code))
        return self.codes[code]

    def _buffer_for(self, data: memoryview) -> int:
        if id(data) not in self.buffers:
            self.buffers[id(data)] = self.root.add_buffer(self.writer, data)
        return self.buffers[id(data)]

    def _old(self, position: int) -> Ref:
        return Ref.following(position - self.start)

    def _pointer(self, table: Table, field: Field) -> Ref | None:
        target = table.target(field)
        return None if target is None else self._old(target)


def _assign_indices(subgraph: Subgraph, stored: list[Tensor]) -> dict[Tensor, int]:
    """Live tensors keep their index, so old operators and signatures stay right."""
    untouched = [t for t in subgraph.tensors if t.origin is not None and stored[t.origin] is t]
    indices: dict[Tensor, int] = {}
    taken: set[int] = set()
    appended = len(stored)
    for tensor in (*subgraph.inputs, *subgraph.outputs, *untouched, *subgraph.tensors):
        if tensor in indices:
            continue
        if tensor.origin is None or tensor.origin in taken:
            indices[tensor] = appended
            appended += 1
        else:
            indices[tensor] = tensor.origin
            taken.add(tensor.origin)
    return indices


class _Names:
    """LiteRT finds some buffers by tensor name, so a new tensor never repeats one."""

    def __init__(self, used: set[str]) -> None:
        self._used = used
        self._counts: dict[str, int] = {}

    def unique(self, wanted: str) -> str:
        name = wanted
        while not name or name in self._used:
            self._counts[wanted] = self._counts.get(wanted, 0) + 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._used.add(name)
        return name
