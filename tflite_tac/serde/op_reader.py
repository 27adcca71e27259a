"""Read the Operator tables of every subgraph."""

from collections.abc import Sequence
from itertools import islice

from tflite_tac.errors import ModelError
from tflite_tac.graph import Op, Tensor
from tflite_tac.graph.builtin import OP_NAMES
from tflite_tac.serde import schema
from tflite_tac.serde.columns import Columns
from tflite_tac.serde.encode import OpCode
from tflite_tac.serde.options import read_options
from tflite_tac.serde.payloads import Payloads
from tflite_tac.serde.tables import Table, out_of_range


def read_op_code(table: Table) -> OpCode:
    fields = schema.OperatorCode
    # Old files set only the first, and some new ones only the second.
    code = max(table.scalar(fields.deprecated_builtin_code), table.scalar(fields.builtin_code))
    name = OP_NAMES.get(code, f"BUILTIN_{code}")
    custom_code = table.string(fields.custom_code) if name == "CUSTOM" else ""
    return name, custom_code, table.scalar(fields.version)


def read_ops(
    subgraphs: Sequence[Table], tensors: list[list[Tensor]], codes: list[OpCode], payloads: Payloads
) -> list[tuple[Op, ...]]:
    fields = schema.Operator
    tables = Columns.within(subgraphs, schema.SubGraph.operators)
    rows = zip(
        tables.scalars(fields.opcode_index),
        tables.numbers(fields.inputs),
        tables.numbers(fields.outputs),
        tables.numbers(fields.intermediates),
        read_options(tables),
        payloads.read(
            tables,
            fields.custom_options,
            fields.large_custom_options_offset,
            fields.large_custom_options_size,
        ),
        tables.numbers(fields.mutating_variable_inputs),
        tables.has_slot_past(fields.last),
        strict=True,
    )
    found = []
    for index, (subgraph, own) in enumerate(zip(subgraphs, tensors, strict=True)):
        tensor_at = {-1: None, **dict(enumerate(own))}.__getitem__
        ops: list[Op] = []
        try:
            for row in islice(rows, subgraph.span(schema.SubGraph.operators)[1]):
                code, inputs, outputs, inner, options, custom, mutating, is_newer = row
                op_type, custom_code, version = codes[code]
                ops.append(
                    Op(
                        op_type,
                        tuple(map(tensor_at, inputs)),
                        tuple(filter(None, map(tensor_at, outputs))),
                        options,
                        version,
                        custom_code,
                        custom,
                        tuple(filter(None, map(tensor_at, inner))) if inner else (),
                        mutating,
                        # The graph has no place for a gap among these, so it couldn't write one.
                        is_newer or -1 in outputs or -1 in inner,
                        len(ops),
                    )
                )
        except KeyError as error:
            problem = out_of_range("tensor", error.args[0], own)
            raise ModelError(f"subgraph {index}, op {len(ops)}: {problem}") from None
        except IndexError:
            problem = out_of_range("op code", code, codes)
            raise ModelError(f"subgraph {index}, op {len(ops)}: {problem}") from None
        found.append(tuple(ops))
    return found
