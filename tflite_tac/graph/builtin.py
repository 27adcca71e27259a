"""What TFLite's schema defines: builtin ops, tensor types, and each op's options."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from tflite_tac.graph.op import NO_OPTIONS, Options

SCHEMA: dict[str, Any] = json.loads(
    (Path(__file__).parents[1] / "generated" / "tflite_schema.json").read_bytes()
)
"""Each enum's names in order, and each option table's fields: slot, kind, format and default."""

OP_NAMES: dict[int, str] = dict(enumerate(SCHEMA["BuiltinOperator"]))
TYPE_NAMES: dict[int, str] = dict(enumerate(SCHEMA["TensorType"]))
OP_CODES = {name: code for code, name in OP_NAMES.items()}
TYPE_CODES = {name: code for code, name in TYPE_NAMES.items()}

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
_TABLE_BY_KEY: dict[str, str] = {
    table.upper().removesuffix("OPTIONS"): table
    for table in SCHEMA["BuiltinOptions"][1:] + SCHEMA["BuiltinOptions2"][1:]
} | {op.replace("_", ""): table for table, ops in _SHARED_TABLES.items() for op in ops.split()}


def table_for(op_type: str) -> str:
    """The name of the option table that goes with an op; empty if it has none."""
    return _TABLE_BY_KEY.get(op_type.replace("_", ""), "")


@cache
def default_options(table: str) -> dict[str, Any]:
    """The value of each field of an option table, where a file leaves it out."""
    empty = {"numbers": (), "bytes": b""}
    fields = SCHEMA.get(table, {}).items()
    return {name: empty.get(kind, default) for name, (_, kind, _, default) in fields}


def options_for(op_type: str, **values: Any) -> Options:
    """Options for a new op: the given fields, and the schema's defaults for the rest."""
    table = table_for(op_type)
    defaults = default_options(table)
    if unknown := values.keys() - defaults.keys():
        raise TypeError(f"{op_type} has no option {min(unknown)}; it has {list(defaults)}")
    given = {name: tuple(v) if isinstance(v, list) else v for name, v in values.items()}
    return Options(table, defaults | given) if table else NO_OPTIONS
