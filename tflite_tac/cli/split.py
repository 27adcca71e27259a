"""The `split` command."""

from typing import Annotated, Any

import typer

import tflite_tac
from tflite_tac.cli import console
from tflite_tac.cli.options import ModelArgument, with_planning_options
from tflite_tac.cli.verify import PlainFormatOption
from tflite_tac.report.formats import is_json


@with_planning_options
def split(
    model: ModelArgument,
    output: Annotated[
        str, typer.Option("-o", "--output", metavar="DIR", help="The folder for the pieces.")
    ],
    format: PlainFormatOption = "text",
    **planning: Any,
) -> None:
    """Write one runnable .tflite for each partition of the plan, and a manifest."""
    as_json = is_json(format)
    result = tflite_tac.split(model, **planning)
    result.save(output)
    console.warn(result.warnings)
    console.out(result.manifest.to_json() if as_json else str(result))
    console.note(f"wrote {output}")
