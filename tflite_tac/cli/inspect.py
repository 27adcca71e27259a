"""The `inspect` command."""

import os
from typing import Annotated, Any

import typer

import tflite_tac
from tflite_tac.cli import console
from tflite_tac.cli.options import FormatOption, ModelArgument, OpsOption, with_planning_options
from tflite_tac.errors import UsageError
from tflite_tac.files import write_file
from tflite_tac.report.formats import checked_format


@with_planning_options
def inspect(
    model: ModelArgument,
    output: Annotated[
        str | None,
        typer.Option("-o", "--output", metavar="FILE", help="Write the report to this file."),
    ] = None,
    format: FormatOption = "text",
    ops: OpsOption = False,
    **planning: Any,
) -> None:
    """Show the stored plan, or compute one; with any planning option, always compute one."""
    checked_format(format)
    report = tflite_tac.inspect(model, **planning)
    console.warn(report.warnings)
    text = report.render(format, ops=ops)
    if output is None:
        console.out(text)
    elif os.path.isfile(output) and model.samefile(output):
        raise UsageError(f"{output}: the report would overwrite the model")
    else:
        write_file(output, [text.encode(), b"\n"])
