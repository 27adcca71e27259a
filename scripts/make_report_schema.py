"""Write tflite_tac/report/report.schema.json from the dataclasses that the JSON forms mirror.

python scripts/make_report_schema.py
"""

import ast
import inspect
import json
import typing
from dataclasses import MISSING, fields, is_dataclass
from itertools import pairwise
from pathlib import Path
from types import NoneType

from tflite_tac.gate.formats import CheckResult
from tflite_tac.report.report import Report

PATH = Path(__file__).parents[1] / "tflite_tac" / "report" / "report.schema.json"
SCALARS = {bool: "boolean", int: "integer", float: "number", str: "string", NoneType: "null"}


def schema_text():
    definitions = {}
    forms = [describe(form, definitions) for form in (Report, CheckResult)]
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "tflite-tac report",
        "description": "The JSON of annotate and inspect, or of check. Releases may add keys.",
        "anyOf": forms,
        "$defs": definitions,
    }
    return json.dumps(schema, indent=1) + "\n"


def describe(kind, definitions):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if is_dataclass(kind):
        if kind.__name__ not in definitions:
            definitions[kind.__name__] = describe_class(kind, definitions)
        return {"$ref": f"#/$defs/{kind.__name__}"}
    if origin is typing.Literal:
        return {"enum": list(arguments)}
    if origin is list:
        return {"type": "array", "items": describe(arguments[0], definitions)}
    if origin is dict:
        return {"type": "object", "additionalProperties": describe(arguments[1], definitions)}
    if arguments:
        return {"anyOf": [describe(each, definitions) for each in arguments]}
    return {"type": SCALARS[kind]}


def describe_class(kind, definitions):
    hints = typing.get_type_hints(kind)
    properties = {name: describe(hint, definitions) for name, hint in hints.items()}
    owner = next(each for each in kind.__mro__ if inspect.get_annotations(each))
    for field, after in pairwise(ast.parse(inspect.getsource(owner)).body[0].body):
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
            properties[field.target.id]["description"] = " ".join(after.value.value.split())
    # A key that a later release added has a default, so that earlier reports stay valid.
    required = [f.name for f in fields(kind) if f.default is f.default_factory is MISSING]
    return {"type": "object", "required": required, "properties": properties}


if __name__ == "__main__":
    PATH.write_bytes(schema_text().encode())
