"""Builtin option tables, whose layouts are learnt from the `tflite` package."""

import re
import struct
from functools import cache
from typing import Any

from tflite_tac.errors import ModelError
from tflite_tac.graph import NO_OPTIONS, Options
from tflite_tac.serde import schema
from tflite_tac.serde.columns import Columns
from tflite_tac.serde.tables import Field, Table, Writer
from tflite_tac.serde.tflite_package import enum_names, tflite_module

# An operator holds its options in one of two unions: the first ran out of tags.
_UNIONS = (
    (
        schema.Operator.builtin_options_type,
        schema.Operator.builtin_options,
        enum_names("BuiltinOptions"),
    ),
    (
        schema.Operator.builtin_options_2_type,
        schema.Operator.builtin_options_2,
        enum_names("BuiltinOptions2") | {23: "StablehloCaseOptions"},
    ),
)
_TAGS = {
    table: (tag_field, table_field, tag)
    for tag_field, table_field, tables in _UNIONS
    for tag, table in tables.items()
    if tag
}
_NEWER_FIELDS = {
    "FullyConnectedOptions": {"quant_spec": Field(5, "bytes")},
    "StablehloCaseOptions": {"branch_subgraph_indices": Field(0, "numbers", "i")},
}
_SCALAR_FORMATS = {
    "Bool": "?",
    "Int8": "b",
    "Uint8": "B",
    "Int32": "i",
    "Uint32": "I",
    "Int64": "q",
    "Uint64": "Q",
    "Float32": "f",
}

# Ops whose table is not their own name followed by "Options".
_SHARED_TABLES = {
    "Pool2DOptions": "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D",
    "ReducerOptions": "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_ANY REDUCE_ALL",
    "MaximumMinimumOptions": "MAXIMUM MINIMUM",
    "L2NormOptions": "L2_NORMALIZATION",
    "Conv3DOptions": "CONV_3D_TRANSPOSE",
    "SequenceRNNOptions": "UNIDIRECTIONAL_SEQUENCE_RNN",
    "RandomOptions": "RANDOM_STANDARD_NORMAL RANDOM_UNIFORM MULTINOMIAL",
}
_TABLE_BY_KEY = {table.upper().removesuffix("OPTIONS"): table for table in _TAGS} | {
    op.replace("_", ""): table for table, ops in _SHARED_TABLES.items() for op in ops.split()
}


class _Recorder:
    """Stands in for a builder, to see the one call that a generated function makes."""

    call: tuple[str, tuple[Any, ...]]

    def __getattr__(self, method: str) -> Any:
        return lambda *arguments: setattr(self, "call", (method, arguments))


def _learn_field(module: Any, table: str, name: str) -> Field:
    recorder = _Recorder()
    getattr(module, f"{table}Add{name}")(recorder, 0)
    method, (slot, _, default) = recorder.call
    if code := _SCALAR_FORMATS.get(method.removeprefix("Prepend").removesuffix("Slot")):
        return Field(slot, "scalar", code, bool(default) if code == "?" else default)
    start_vector = getattr(module, f"{table}Start{name}Vector", None)
    if start_vector is None:
        return Field(slot, "string")
    start_vector(recorder, 0)
    item_bytes = recorder.call[1][0]
    if item_bytes == 1:
        return Field(slot, "bytes")
    # The builder's call gives only a size, and this is the schema's one vector of floats.
    return Field(slot, "numbers", "f" if name == "Boundaries" else {4: "i", 8: "q"}[item_bytes])


@cache
def layout(table: str) -> dict[str, Field]:
    """The fields of an option table, by snake_case name."""
    fields = {}
    if table in _TAGS and (module := tflite_module(table)):
        for function in vars(module):
            if function.startswith(f"{table}Add"):
                name = function.removeprefix(f"{table}Add")
                snake_case = re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()
                fields[snake_case] = _learn_field(module, table, name)
    return fields | _NEWER_FIELDS.get(table, {})


def _empty_value(field: Field) -> Any:
    return {"scalar": field.default, "numbers": (), "bytes": b"", "string": ""}[field.kind]


def table_for(op_type: str) -> str:
    """The name of the option table that goes with an op; empty if it has none."""
    return _TABLE_BY_KEY.get(op_type.replace("_", ""), "")


def options_for(op_type: str, **values: Any) -> Options:
    """Options for a new op: the given fields, and the schema's defaults for the rest."""
    table = table_for(op_type)
    fields = layout(table)
    if unknown := values.keys() - fields.keys():
        raise TypeError(f"{op_type} has no option {min(unknown)}; it has {list(fields)}")
    if not table:
        return NO_OPTIONS
    complete = {name: _empty_value(field) for name, field in fields.items()} | values
    return Options(
        table, {name: tuple(v) if isinstance(v, list) else v for name, v in complete.items()}
    )


def read_options(operators: Columns) -> list[Options]:
    found = [NO_OPTIONS] * len(operators)
    decoder = _Decoder()
    for tag_field, table_field, names in reversed(_UNIONS):
        tags, targets = operators.scalars(tag_field), operators.targets(table_field).tolist()
        for row in operators.rows_with(table_field):
            if not tags[row]:
                continue
            if tags[row] in names:
                found[row] = decoder.read(names[tags[row]], operators.reader.table(targets[row]))
            else:
                found[row] = Options(f"Options{tags[row]}", {}, has_unknown_fields=True)
    return found


class _Decoder:
    """Decodes each distinct table of scalars once: models repeat a few of them many times."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, int, bytes], Options] = {}
        self._equal: dict[tuple[str, bool, Options], Options] = {}
        self._sizes: dict[tuple[str, int], int | None] = {}

    def read(self, name: str, table: Table) -> Options:
        shape = (name, id(table.offsets))
        if shape not in self._sizes:
            self._sizes[shape] = _scalar_bytes(name, table)
        size = self._sizes[shape]
        if size is None:
            return _decode(name, table)
        key = (*shape, bytes(table.reader.data[table.position + 4 : table.position + size]))
        if key not in self._seen:
            found = _decode(name, table)
            self._seen[key] = self._equal.setdefault((name, found.has_unknown_fields, found), found)
        return self._seen[key]


def _scalar_bytes(name: str, table: Table) -> int | None:
    """How far the table's fields reach, or None if one of them points elsewhere."""
    present = [field for field in layout(name).values() if field.slot in table.offsets]
    if any(field.kind != "scalar" for field in present):
        return None
    return max((table.offsets[f.slot] + struct.calcsize(f.format) for f in present), default=4)


def _decode(name: str, table: Table) -> Options:
    fields = layout(name)
    # A deprecated field leaves a gap in the slots, and old files may still fill it.
    unknown = max(table.offsets, default=-1) > max((f.slot for f in fields.values()), default=-1)
    return Options(name, {key: table.value(field) for key, field in fields.items()}, unknown)


def stored_fields(options: Options) -> dict[Field, Any]:
    """The fields that differ from their defaults, which are all that a file needs."""
    return {
        field: options[name]
        for name, field in layout(options.table).items()
        if options[name] != _empty_value(field)
    }


def write_options(writer: Writer, options: Options) -> dict[Field, Any]:
    """The fields of an Operator table that hold these options."""
    if options.has_unknown_fields:
        raise ModelError(f"{options.table} has a field that is unknown to tflite-tac")
    if not options.table:
        return {}
    tag_field, table_field, tag = _TAGS[options.table]
    fields = stored_fields(options)
    if table_field is schema.Operator.builtin_options_2:
        # LiteRT refuses a StableHLO table that leaves a vector out, though it may be empty.
        fields = {field: options[name] for name, field in layout(options.table).items()}
    return {tag_field: tag, table_field: writer.table(fields)}
