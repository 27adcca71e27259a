"""The `split` command."""

from typing import Annotated, Any

import tflite_tac
from tflite_tac.cli import console
from tflite_tac.cli.options import ModelArgument, PlainFormatOption, option, with_planning_options
from tflite_tac.report.report import is_json


@with_planning_options
def split(
    model: ModelArgument,
    output: Annotated[str, option("DIR", "The folder for the pieces.", "-o", "--output")],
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
