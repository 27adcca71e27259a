"""Write the table of op names, tensor types and option fields, from LiteRT's generated schema.

python -m scripts.make_schema_table
"""

import inspect
import json
import re
from pathlib import Path

from ai_edge_litert import schema_py_generated as schema

PATH = Path(__file__).parents[1] / "tflite_tac" / "generated" / "tflite_schema.json"
UNIONS = ("BuiltinOptions", "BuiltinOptions2")
STRUCT_CODES = {"Bool": "?", "Int8": "b", "Uint8": "B", "Int32": "i", "Uint32": "I"}
STRUCT_CODES |= {"Int64": "q", "Uint64": "Q", "Float32": "f"}


def table_text():
    """One line for each enum and for each option table that has fields."""
    rows = {name: enum(name) for name in ("BuiltinOperator", "TensorType", *UNIONS)}
    tables = [table for union in UNIONS for table in enum(union)[1:]]
    rows |= {table: found for table in tables if (found := fields(table))}
    lines = (f"{json.dumps(key)}: {json.dumps(row)}" for key, row in rows.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def enum(name):
    """The members' names, in the order of their values, which have no gaps."""
    names = {value: key for key, value in vars(getattr(schema, name)).items() if key[0] != "_"}
    return [names[value] for value in range(len(names))]


def fields(table):
    """Slot, kind, `struct` code and default, by snake_case name."""
    prefix = f"{table}Add"
    names = [name.removeprefix(prefix) for name in vars(schema) if name.startswith(prefix)]
    return {re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower(): field(table, name) for name in names}


def field(table, name):
    writer = inspect.getsource(getattr(schema, f"{table}Add{name}"))
    kind, slot, default = re.search(r"Prepend(\w+)Slot\((\d+), .*, (.*)\)", writer).groups()
    if kind in STRUCT_CODES:
        value = json.loads(default)
        return [int(slot), "scalar", STRUCT_CODES[kind], bool(value) if kind == "Bool" else value]
    reader = inspect.getsource(getattr(getattr(schema, table), name))
    if ".String(" in reader:
        return [int(slot), "string", "", ""]
    item = STRUCT_CODES[re.search(r"Get\(flatbuffers.number_types.(\w+)Flags", reader)[1]]
    return [int(slot), "bytes", "", None] if item in "?bB" else [int(slot), "numbers", item, None]


if __name__ == "__main__":
    PATH.write_text(table_text(), encoding="utf-8", newline="\n")
