"""The `inspect` command."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

import tflite_tac
from tflite_tac.cli import console
from tflite_tac.cli.options import (
    FORMAT_HELP,
    ModelArgument,
    OpsOption,
    format_by_suffix,
    refuse_to_overwrite,
    with_planning_options,
)
from tflite_tac.errors import OutputError
from tflite_tac.files import write_file
from tflite_tac.report.formats import EXPLORER, FORMATS, METRICS, checked_format
from tflite_tac.report.report import Report


@with_planning_options
def inspect(
    model: ModelArgument,
    output: Annotated[
        str | None,
        typer.Option(
            "-o",
            "--output",
            metavar="FILE",
            help="Write the report here. For every model-explorer overlay, name a folder.",
        ),
    ] = None,
    format: Annotated[
        str | None, typer.Option("--format", metavar="FORMAT", help=FORMAT_HELP)
    ] = None,
    ops: OpsOption = False,
    **planning: Any,
) -> None:
    """Show the stored plan, or compute one; with any planning option, always compute one."""
    format = checked_format(format or format_by_suffix(output, FORMATS) or "text")
    if output is not None:
        refuse_to_overwrite(output)
    report = tflite_tac.inspect(model, **planning)
    console.warn(report.warnings)
    if output is None:
        console.out(report.render(format, ops=ops))
    elif format == EXPLORER and (os.path.isdir(output) or output.endswith(("/", os.sep))):
        _write_overlays(report, Path(output))
    else:
        write_file(output, [report.render(format, ops=ops).encode(), b"\n"])


def _write_overlays(report: Report, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise OutputError(f"{folder}: cannot make that folder: {error}") from error
    paths = {metric: str(folder / f"{metric}.json") for metric in METRICS}
    for metric, path in paths.items():
        write_file(path, [report.render(f"{EXPLORER}:{metric}").encode(), b"\n"])
    console.note(f"give model-explorer --node_data_paths {','.join(paths.values())}")
