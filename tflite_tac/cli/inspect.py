"""The `inspect` command."""

import os
from pathlib import Path
from typing import Annotated

import typer

import tflite_tac
from tflite_tac.cli import console
from tflite_tac.cli.options import (
    FORMAT_HELP,
    ConfigOption,
    ModelArgument,
    OpsOption,
    flags_for,
    format_by_suffix,
    option,
    planning_options,
    refuse_to_overwrite,
)
from tflite_tac.files import given_files, make_folder, write_file
from tflite_tac.planning.flags import as_flags
from tflite_tac.planning.options import PLANNING
from tflite_tac.report.report import EXPLORER, FORMATS, METRICS, Report, checked_format

_OUTPUT_HELP = "Write the report here. For every model-explorer overlay, name a folder."
FLAGS = flags_for(PLANNING)


def inspect(
    context: typer.Context,
    model: ModelArgument,
    output: Annotated[str | None, option("FILE", _OUTPUT_HELP, "-o", "--output")] = None,
    format: Annotated[str | None, option("FORMAT", FORMAT_HELP, "--format")] = None,
    ops: OpsOption = False,
    config: ConfigOption = None,
) -> None:
    """Show what a stock runtime will do with a model.

    It shows the stored plan. Without one, or with any planning option, it computes one.
    """
    planning = planning_options(context, model, config)
    format = checked_format(format or format_by_suffix(output, FORMATS) or "text")
    if output is not None:
        refuse_to_overwrite(output)
    report = tflite_tac.inspect(model, **planning)
    console.warn(report.warnings)
    if isinstance(report, Report) and report.plan.stored and "NPU" in report.devices:
        # `optimize` does not go by the stored plan's devices.
        planning = planning | {"devices": report.devices}
    invocation = [str(model), *as_flags(planning, rewrites=False)]
    if output is None:
        console.out(report.render(format, ops=ops, invocation=invocation))
    elif format == EXPLORER and (os.path.isdir(output) or output.endswith(("/", os.sep))):
        _write_overlays(report, Path(output))
    else:
        write_file(output, [report.render(format, ops=ops, invocation=invocation).encode(), b"\n"])


def _write_overlays(report: Report, folder: Path) -> None:
    make_folder(folder)
    paths = {metric: str(folder / f"{metric}.json") for metric in METRICS}
    for path in paths.values():
        given_files().refuse_to_overwrite(path)
    for metric, path in paths.items():
        write_file(path, [report.render(f"{EXPLORER}:{metric}").encode(), b"\n"])
    console.note(f"give model-explorer --node_data_paths {','.join(paths.values())}")
